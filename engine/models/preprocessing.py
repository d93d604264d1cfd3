"""The input shape and normalisation, from the user's options or else from what the model states."""

import math
from collections.abc import Sequence

import torch

from ..errors import SpoofError
from ..integers import whole_number
from .published import ASK_FOR_PREPROCESSING, IMAGENET_MEAN, IMAGENET_STD, Facts

MAX_IMAGE_VALUES = 2**26
PerChannel = float | Sequence[float] | None


def check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise SpoofError(f"input_shape must be (channels, height, width), not {shape}")
    sizes = tuple(whole_number("each size in input_shape", size, 1) for size in shape)
    if math.prod(sizes) > MAX_IMAGE_VALUES:
        raise SpoofError(f"input_shape {sizes} is past the limit of {MAX_IMAGE_VALUES:,} values an image")
    return sizes


def normalisation(
    facts: Facts, mean: PerChannel, std: PerChannel, normalize: str | bool, channels: int
) -> tuple[tuple[float, ...] | None, tuple[float, ...] | None]:
    if normalize not in ("auto", "imagenet", False):
        raise SpoofError(f'normalize must be "auto", "imagenet" or False, not {normalize!r}')
    if mean is not None or std is not None:
        if mean is None or std is None or normalize != "auto":
            raise SpoofError("give mean and std together, and without normalize")
    elif normalize == "imagenet":
        mean, std = IMAGENET_MEAN, IMAGENET_STD
    elif normalize and facts.doubt:
        raise SpoofError(f"{facts.doubt}: {ASK_FOR_PREPROCESSING}")
    elif normalize and facts.mean is not None:
        mean, std = facts.mean, facts.std
    else:
        return None, None
    means, stds = (torch.as_tensor(v, dtype=torch.float64).flatten().tolist() for v in (mean, std))
    means, stds = (values * channels if len(values) == 1 else values for values in (means, stds))
    if not len(means) == len(stds) == channels:
        raise SpoofError(f"the normalisation has {len(means)} means and {len(stds)} stds for {channels} input channels")
    if not all(map(math.isfinite, means + stds)) or min(stds) <= 0:
        raise SpoofError(f"mean must be finite and std above 0, not {means} and {stds}")
    return tuple(means), tuple(stds)
