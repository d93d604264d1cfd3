"""A PNG for each target, and labelled gallery pages."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..kernels.pixel import cast_values
from ..models.labels import short_name
from .tables import printable, records

if TYPE_CHECKING:
    from .result import Result

PER_PAGE = 100
_TILE, _GAP, _CAPTION = 224, 8, 38
_FOOLED, _NOT_FOOLED = "#16702b", "#b3261e"


def to_picture(image: Tensor) -> Image.Image:
    """RGB for three channels. Any other number is laid side by side in grey, which loses nothing."""
    pixels = cast_values(image, torch.uint8)
    return Image.fromarray((pixels.permute(1, 2, 0) if len(pixels) == 3 else torch.hstack([*pixels])).numpy())


def write_images(result: Result, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for row, target in enumerate(result.targets.tolist()):
        name = re.sub(r"\W+", "-", short_name(result.labels[target])).strip("-")[:40]
        suffix = f"_{name}" if name not in ("", str(target)) else ""
        to_picture(result.images[row]).save(folder / f"{row:04}_class{target}{suffix}.png", compress_level=3)


def write_gallery(result: Result, folder: Path) -> None:
    rows = records(result)
    for page, first in enumerate(range(0, len(rows), PER_PAGE), start=1):
        part = slice(first, first + PER_PAGE)
        name = "gallery.png" if page == 1 else f"gallery-{page}.png"
        _page(result.images[part], rows[part]).save(folder / name, compress_level=3)


def _page(images: Tensor, rows: list[dict[str, Any]]) -> Image.Image:
    width, height = to_picture(images[0]).size
    zoom = max(1, _TILE // max(width, height))  # whole numbers keep single pixels sharp
    shrink = math.ceil(max(width, height) / (2 * _TILE))
    size = (math.ceil(width * zoom / shrink), math.ceil(height * zoom / shrink))
    cell = (max(size[0], _TILE) + _GAP, size[1] + _CAPTION + _GAP)
    columns = min(len(rows), max(5, math.ceil(math.sqrt(len(rows)))))
    page = Image.new("RGB", (columns * cell[0] + _GAP, math.ceil(len(rows) / columns) * cell[1] + _GAP), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(14)
    for number, (image, row) in enumerate(zip(images, rows, strict=True)):
        left, top = _GAP + number % columns * cell[0], _GAP + number // columns * cell[1]
        page.paste(to_picture(image).reduce(shrink).resize(size, Image.Resampling.NEAREST), (left, top))
        name = printable(short_name(row["name"]))[:26]
        title = f"class {name}" if name == str(row["target"]) else f"{row['target']} {name}"
        verdict = (
            f"{row['confidence']:.2%}, {'top-1' if row['success'] else 'not top-1'}" + ", screened" * row["screened"]
        )
        pen.text((left, top + size[1] + 2), title, "black", font)
        pen.text((left, top + size[1] + 19), verdict, _FOOLED if row["success"] else _NOT_FOOLED, font)
    return page
