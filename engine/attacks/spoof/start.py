"""The images that climbs start from."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...arrays import adopt
from ...errors import SpoofError
from ...kernels.climb.draw import Streams
from ...photos.given import Given
from ...pixels import in_unit_range, pack

INITS = ("black", "white", "random")


def start_images(init: Any, shape: tuple[int, ...], streams: Streams) -> Tensor:
    """One image for all rows or one for each, packed. Given ones are rounded to 8 bits if what is written is too."""
    if isinstance(init, str):
        if init not in INITS:
            raise SpoofError(f"init must be {', '.join(INITS)} or a tensor of images, not {init!r}")
        if init != "random":
            return torch.full((1, *shape), 255 if init == "white" else 0, dtype=torch.uint8, device="cpu")
        images = torch.empty((len(streams.targets), *shape), dtype=torch.float32, device="cpu")
        for image, *stream in zip(images, streams.targets.tolist(), streams.repeats.tolist(), strict=True):
            generator = np.random.Generator(np.random.Philox([streams.seed, *stream]))
            generator.random(dtype=np.float32, out=image.numpy())
    elif isinstance(init, Given):
        return init.images
    else:
        images = _given_images(init, shape, len(streams.targets))
    if streams.levels and (isinstance(init, str) or streams.levels == 256):
        images.mul_(streams.levels - 1).round_().div_(streams.levels - 1)
    return pack(images)


def _given_images(init: Any, shape: tuple[int, ...], rows: int) -> Tensor:
    try:
        given = torch.as_tensor(adopt(init))
    except (TypeError, RuntimeError, ValueError) as error:
        raise SpoofError(f"init must be {', '.join(INITS)} or a tensor, not a {type(init).__name__}") from error
    if given.shape not in (shape, (1, *shape), (rows, *shape)):
        raise SpoofError(f"start images must be shaped {shape} or {(rows, *shape)}, not {tuple(given.shape)}")
    images = given.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format).view(-1, *shape)
    if not in_unit_range(given if given.is_floating_point() else images):
        low, high = map(float, images.aminmax())
        raise SpoofError(f"start images must lie in [0, 1], not normalised; these span {low:.5g} to {high:.5g}")
    return images.clamp_(0, 1)
