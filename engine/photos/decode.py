"""From a file, picture or array to the 8-bit image that a model takes."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import SpoofError, reported_as
from ..pixels import cast_values, from_picture, to_picture

_MARGIN = (1 - 224 / 256) / 2  # ImageNet's usual centre crop


def read_file(path: Path, shape: tuple[int, ...]) -> Tensor:
    # Pillow's decoders raise many kinds of exception.
    with reported_as(f"cannot read the image {path}; mend or remove it"), Image.open(path) as picture:
        return fit(ImageOps.exif_transpose(picture), shape)


def fit(image: Any, shape: tuple[int, ...]) -> Tensor:
    """An image of the model's size is left as it is. Any other is scaled, and its middle cut out."""
    if not isinstance(image, Image.Image):
        levels = _levels(image, shape)
        if levels.shape == shape:
            return levels
        image = to_picture(levels)
    if shape[0] not in (1, 3):
        raise SpoofError(f"a model with {shape[0]} channels needs tensors shaped {shape}")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise SpoofError("it has 32-bit values, whose range is not known")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if shape[0] == 1 else "RGB")
    size = (shape[2], shape[1])
    return from_picture(image if image.size == size else ImageOps.fit(image, size, Image.Resampling.BILINEAR, _MARGIN))


def _levels(image: Any, shape: tuple[int, ...]) -> Tensor:
    try:
        values = (image.detach() if isinstance(image, Tensor) else torch.from_numpy(np.array(image))).cpu()
    except (TypeError, ValueError) as error:
        raise SpoofError(f"it is a {type(image).__name__}, not a picture, tensor or array") from error
    values = values[None] if values.ndim == 2 else values
    if values.ndim == 3 and len(values) not in (1, 3, shape[0]):
        values = values.permute(2, 0, 1)
    if values.shape != shape and (values.ndim != 3 or len(values) not in (1, 3)):
        raise SpoofError(f"it is shaped {tuple(np.shape(image))}, and the model takes {shape}")
    if values.dtype is torch.uint8:
        return values
    low, high = map(float, values.aminmax())
    if not (values.is_floating_point() and -0.01 <= low <= high <= 1.01):
        raise SpoofError(
            f"its {values.dtype} values span {low:.4g} to {high:.4g}, but must be uint8, or floats in [0, 1]: "
            "leave Normalize out of the transform, since each model gets its own"
        )
    return cast_values(values.float().clamp(0, 1), torch.uint8)
