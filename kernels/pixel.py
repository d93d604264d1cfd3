"""The public kernels, for a SPOOF loop of your own. They take torch, CuPy or NumPy arrays.

    best = log_odds(model(images), targets)
    for step in range(T):
        index, value = propose(images.shape[1:], targets, seed, step)
        old = mutate_(images, index, value)
        accepted = select_(images, index, old, log_odds(model(images), targets), best)

They work in place, on the caller's stream, and never wait for the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arrays import takes_arrays
from ..errors import SpoofError
from ..integers import MAX_STEPS, whole_number
from ..pixels import cast_values
from .climb.draw import draw, make_streams
from .climb.odds import target_odds
from .climb.select import keep_or_undo_
from .climb.swap import swap_

__all__ = ["log_odds", "mutate_", "propose", "select_"]

Array = Any  # a torch, CuPy or NumPy array


@takes_arrays
def propose(
    input_shape: Sequence[int], targets: Array, seed: int, step: int | Array, *, levels: int | None = 256
) -> tuple[Array, Array]:
    """Each target's proposal at `step`, which counts from 0: an index into C·H·W and a value in [0, 1].

    `step` may be an integer array on the targets' device, so that a CUDA graph can count it.
    """
    streams = make_streams(input_shape, _integers("targets", torch.as_tensor(targets)), seed, levels)
    if isinstance(step, Tensor):
        steps = _integers("step", step.to(streams.targets.device).expand(streams.targets.shape))
    else:
        steps = torch.full_like(streams.targets, whole_number("step", step, 0, MAX_STEPS))
    index, value = draw(streams, steps, steps + 1, depth=1)
    return index[0], value[0]


@takes_arrays
def mutate_(images: Array, index: Array, value: Array) -> Array:
    """Write `value[i]` at `index[i]` of image i, and return the old values.

    Images are N×C×H×W, in any memory layout. uint8 images take values in [0, 1] as 0 to 255.
    """
    _check_batch(images, index=index, value=value)
    return swap_(images, _integers("index", index), cast_values(value, images.dtype).contiguous())


@takes_arrays
def log_odds(logits: Array, targets: Array) -> Array:
    """`z[target] − logsumexp(z[others])` of each row, in float64. Its sigmoid is the confidence."""
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise SpoofError(f"logits must be N×K with two classes or more, not {tuple(logits.shape)}")
    targets = torch.as_tensor(targets, device=None if isinstance(targets, Tensor) else logits.device)
    _check_rows(logits, targets=targets)
    return target_odds(logits, _integers("targets", targets))[0]


@takes_arrays
def select_(images: Array, index: Array, old: Array, score: Array, best: Array) -> Array:
    """Keep the changes whose `score` is above `best`, raising `best`; undo the rest. Returns which stayed.

    A NaN score and a change to the same value are rejected.
    """
    _check_batch(images, index=index, old=old, score=score, best=best)
    if old.dtype != images.dtype:
        raise SpoofError(f"old is {old.dtype} but images are {images.dtype}: pass what mutate_ returned")
    if not (best.is_floating_point() and best.is_contiguous()):
        raise SpoofError("best is updated in place, so it must be a contiguous floating-point array")
    return keep_or_undo_(images, _integers("index", index), old.contiguous(), score.contiguous(), best)


def _integers(name: str, vector: Tensor) -> Tensor:
    if vector.ndim != 1 or vector.is_floating_point():
        raise SpoofError(f"{name} must be a vector of integers, not {vector.dtype} {tuple(vector.shape)}")
    return vector.long().contiguous()


def _check_batch(images: Tensor, **vectors: Tensor) -> None:
    if images.ndim != 4:
        raise SpoofError(f"images must be N×C×H×W, not {tuple(images.shape)}")
    if any(stride == 0 and size > 1 for stride, size in zip(images.stride(), images.shape, strict=True)):
        raise SpoofError("images are broadcast from shared memory, so cannot change in place: clone them")
    _check_rows(images, **vectors)


def _check_rows(batch: Tensor, **vectors: Tensor) -> None:
    if batch.device.type not in ("cpu", "cuda"):
        raise SpoofError(f"the kernels run on cpu and cuda, not on {batch.device}")
    for name, vector in vectors.items():
        if vector.shape != batch.shape[:1] or vector.device != batch.device:
            raise SpoofError(
                f"{name} must have shape ({len(batch)},) on {batch.device}, "
                f"not {tuple(vector.shape)} on {vector.device}"
            )
