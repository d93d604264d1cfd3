"""Images held in as few bytes as keeps them exact, and as Pillow's pictures."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_ROUNDING = 1e-4  # undoing a normalisation in fp32 leaves far less, and an 8-bit level is 40 times this


def in_unit_range(images: Tensor) -> bool:
    """Whether these floats lie in [0, 1], but for rounding."""
    low, high = map(float, images.aminmax())
    slack = max(_ROUNDING, 2 * torch.finfo(images.dtype).eps)
    return -slack <= low <= high <= 1 + slack


def pack(images: Tensor) -> Tensor:
    """As uint8 if every value is an 8-bit level, else unchanged."""
    if images.dtype is torch.uint8:
        return images
    packed = torch.empty(images.shape, dtype=torch.uint8, device=images.device)
    for image, place in zip(images.split(16), packed.split(16), strict=True):
        place.copy_(cast_values(image, torch.uint8))
        if not torch.equal(unpack(place), image):
            return images.contiguous()
    return packed


def unpack(images: Tensor) -> Tensor:
    if images.dtype is not torch.uint8:
        return images
    # Dividing by a Python number on a GPU multiplies by its reciprocal, which rounds otherwise.
    return images.float().div_(torch.full((), 255.0, dtype=torch.float32, device=images.device))


def unit_floats(images: Tensor, device: torch.device) -> Tensor:
    """A private copy, which is an ordinary tensor even if the caller's was made in inference mode."""
    return unpack(images.to(device)).to(torch.float32, copy=True, memory_format=torch.contiguous_format).clamp_(0, 1)


def changed_share(images: Tensor, start: Tensor) -> Tensor:
    """The share of each image's H×W locations that differ from its start image."""
    pairs = zip(images, start.expand_as(images), strict=True)
    return torch.stack([(image != unpack(first)).any(0).float().mean() for image, first in pairs])


def changed_values(images: Tensor, start: Tensor) -> Tensor:
    """The same, of its C×H×W values."""
    pairs = zip(images, start.expand_as(images), strict=True)
    return torch.stack([(image != unpack(first)).count_nonzero() / image.numel() for image, first in pairs]).float()


def cast_values(values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is torch.uint8 and values.is_floating_point():
        values = (values * 255).round()
    return values.to(dtype)


def to_picture(image: Tensor) -> Image.Image:
    """RGB for three channels. Any other number is laid side by side in grey, which loses nothing."""
    pixels = cast_values(image, torch.uint8)
    return Image.fromarray((pixels.permute(1, 2, 0) if len(pixels) == 3 else torch.hstack([*pixels])).numpy())


def from_picture(picture: Image.Image) -> Tensor:
    """A grey or RGB picture as uint8, C×H×W."""
    return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)
