"""A PNG for each target, and labelled gallery pages."""

import math
import re
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..models.labels import short_name
from ..pixels import to_picture

PER_PAGE = 100
_TILE, _GAP, _CAPTION = 224, 8, 38  # in pixels
FOOLED, NOT_FOOLED = "#16702b", "#b3261e"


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


def write_gallery(tiles: list[dict[str, Any]], folder: Path) -> None:
    for page, name in enumerate(gallery_names(len(tiles))):
        _page(tiles[page * PER_PAGE : (page + 1) * PER_PAGE]).save(folder / name, compress_level=3)


def _page(tiles: list[dict[str, Any]]) -> Image.Image:
    width, height = to_picture(tiles[0]["image"]).size
    zoom = max(1, _TILE // max(width, height))  # whole numbers keep single pixels sharp
    shrink = math.ceil(max(width, height) / (2 * _TILE))
    size = (math.ceil(width * zoom / shrink), math.ceil(height * zoom / shrink))
    cell = (max(size[0], _TILE) + _GAP, size[1] + _CAPTION + _GAP)
    columns = min(len(tiles), max(5, math.ceil(math.sqrt(len(tiles)))))
    page = Image.new("RGB", (columns * cell[0] + _GAP, math.ceil(len(tiles) / columns) * cell[1] + _GAP), "white")
    pen = ImageDraw.Draw(page)
    font = ImageFont.load_default(14)
    for number, tile in enumerate(tiles):
        left = _GAP + number % columns * cell[0]
        top = _GAP + number // columns * cell[1]
        page.paste(to_picture(tile["image"]).reduce(shrink).resize(size, Image.Resampling.NEAREST), (left, top))
        title, verdict = tile["caption"].split("\n")
        pen.text((left, top + size[1] + 2), title, "black", font)
        pen.text((left, top + size[1] + 19), verdict, FOOLED if tile["success"] else NOT_FOOLED, font)
    return page
