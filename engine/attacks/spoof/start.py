"""The images that climbs start from."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from ...arrays import adopt
from ...errors import SpoofError
from ...kernels.climb.draw import Streams
from ...pixels import in_unit_range, pack

INITS = ("black", "white", "random")


def check_memory(rows: int, shape: tuple[int, ...], classes: int, population: int = 0) -> None:
    """Refuse a job whose result would not fit: its images as floats and as bytes, logits and history."""
    needed = rows * (5 * math.prod(shape) + 20 * classes + 2_000)
    if population:  # genes of the elites and the children, and each child's score for each cell
        needed += (rows + population) * (3 * math.prod(shape) + 20_000) + population * (24 * rows + 8 * classes)
    require_memory(needed, f"the results of {rows:,} targets")


def require_memory(needed: int, what: str) -> None:
    available = min([psutil.virtual_memory().available, *_group_limits()]) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if needed > available:
        raise SpoofError(
            f"{what} need {needed / 1e9:,.1f} GB of memory, and "
            f"{available / 1e9:,.1f} GB are free: take fewer at a time"
        )


def _group_limits() -> list[int]:
    """What Slurm or a container allows this process, through version 2 control groups."""
    try:
        group = Path(Path("/proc/self/cgroup").read_text().splitlines()[-1].partition("::/")[2])
        files = [Path("/sys/fs/cgroup", part, "memory.max") for part in (group, *group.parents)]
        return [int(limit) for file in files if file.exists() and (limit := file.read_text().strip()).isdigit()]
    except OSError:
        return []


def start_images(init: Any, shape: tuple[int, ...], streams: Streams) -> Tensor:
    """One image for all rows or one for each, rounded to the levels and packed."""
    if isinstance(init, str):
        if init not in INITS:
            raise SpoofError(f"init must be {', '.join(INITS)} or a tensor of images, not {init!r}")
        if init != "random":
            return torch.full((1, *shape), 255 * (init == "white"), dtype=torch.uint8, device="cpu")
        images = torch.empty((len(streams.targets), *shape), dtype=torch.float32, device="cpu")
        for image, *stream in zip(images, streams.targets.tolist(), streams.repeats.tolist(), strict=True):
            generator = np.random.Generator(np.random.Philox([streams.seed, *stream]))
            generator.random(dtype=np.float32, out=image.numpy())
    else:
        images = _given_images(init, shape, len(streams.targets))
    if streams.levels:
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
