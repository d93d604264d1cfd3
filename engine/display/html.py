"""HTML from the templates, with every picture inside it."""

import base64
import functools
import io
from typing import Any

import jinja2
from PIL import Image
from torch import Tensor

from ..pixels import to_picture
from .pictures import FOOLED, NOT_FOOLED

_MOST_BYTES = 24_000  # of an image in a long gallery: sparse ones take a few thousand, and noise 150,000
_PREVIEW_SIDE = 96


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def data_address(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def image_address(image: Tensor, may_shrink: bool = False) -> str:
    """A PNG of the very pixels; or if that is large and it `may_shrink`, a small JPEG."""
    picture = to_picture(image)
    data = _encoded(picture, "png", compress_level=3)
    if may_shrink and len(data) > _MOST_BYTES:
        picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE), Image.Resampling.NEAREST)
        return data_address(_encoded(picture, "jpeg"), "jpeg")
    return data_address(data, "png")


def _encoded(picture: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__ or "")
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}
    templates = jinja2.Environment(loader=loader, autoescape=True, **options)
    templates.globals.update(colours=(FOOLED, NOT_FOOLED), image_address=image_address)
    return templates
