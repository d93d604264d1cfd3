"""A PNG for each target, and labelled gallery pages."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..models.labels import short_name
from ..pixels import cast_values
from .summary import tiles_of

if TYPE_CHECKING:
    from .result import Result

PER_PAGE = 100
_TILE, _GAP, _CAPTION = 224, 8, 38
FOOLED, NOT_FOOLED = "#16702b", "#b3261e"


def to_picture(image: Tensor) -> Image.Image:
    """RGB for three channels. Any other number is laid side by side in grey, which loses nothing."""
    pixels = cast_values(image, torch.uint8)
    return Image.fromarray((pixels.permute(1, 2, 0) if len(pixels) == 3 else torch.hstack([*pixels])).numpy())


def from_picture(picture: Image.Image) -> Tensor:
    """A grey or RGB picture as uint8, C×H×W."""
    return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)


def file_name(text: str) -> str:
    """A name from a model or its classes, as a short and harmless part of a file's name."""
    return re.sub(r"\W+", "-", text).strip("-")[:40]


def image_names(classes: list[int], labels: list[str]) -> list[str]:
    """Saved results do not list their pictures, so these names are part of the format."""
    names = []
    for row, index in enumerate(classes):
        name = file_name(short_name(labels[index]))
        suffix = f"_{name}" if name not in ("", str(index)) else ""
        names.append(f"images/{row:04}_class{index}{suffix}.png")
    return names


def gallery_names(count: int) -> list[str]:
    return ["gallery.png", *(f"gallery-{page}.png" for page in range(2, math.ceil(count / PER_PAGE) + 1))]


def write_images(images: Tensor, names: list[str], folder: Path) -> None:
    for image, name in zip(images, names, strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        to_picture(image).save(folder / name, compress_level=3)


def write_gallery(result: Result, folder: Path) -> None:
    rows = tiles_of(result, len(result))
    for page, name in enumerate(gallery_names(len(rows))):
        _page(rows[page * PER_PAGE : (page + 1) * PER_PAGE]).save(folder / name, compress_level=3)


def _page(rows: list[dict[str, Any]]) -> Image.Image:
    width, height = to_picture(rows[0]["image"]).size
    zoom = max(1, _TILE // max(width, height))  # whole numbers keep single pixels sharp
    shrink = math.ceil(max(width, height) / (2 * _TILE))
    size = (math.ceil(width * zoom / shrink), math.ceil(height * zoom / shrink))
    cell = (max(size[0], _TILE) + _GAP, size[1] + _CAPTION + _GAP)
    columns = min(len(rows), max(5, math.ceil(math.sqrt(len(rows)))))
    page = Image.new("RGB", (columns * cell[0] + _GAP, math.ceil(len(rows) / columns) * cell[1] + _GAP), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(14)
    for number, row in enumerate(rows):
        left, top = _GAP + number % columns * cell[0], _GAP + number // columns * cell[1]
        page.paste(to_picture(row["image"]).reduce(shrink).resize(size, Image.Resampling.NEAREST), (left, top))
        title, verdict = row["caption"].split("\n")
        pen.text((left, top + size[1] + 2), title, "black", font)
        pen.text((left, top + size[1] + 19), verdict, FOOLED if row["success"] else NOT_FOOLED, font)
    return page
