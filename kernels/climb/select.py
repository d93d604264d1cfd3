"""Keep each image's last change if its score rose, and undo it otherwise."""

from __future__ import annotations

import torch
from torch import Tensor

from ... import _native
from ...integers import ceil_div
from ..dispatch import buffers, jit, launch, tl, uses_triton
from .swap import locate, swap_reference_


def select_reference_(images: Tensor, index: Tensor, old: Tensor, score: Tensor, best: Tensor) -> Tensor:
    new = swap_reference_(images, index, old)
    accepted = (index >= 0) & (score > best) & (new != old)
    swap_reference_(images, index.where(accepted, -1), new)
    best[accepted] = score[accepted].to(best.dtype)
    return accepted


def keep_or_undo_(images: Tensor, index: Tensor, old: Tensor, score: Tensor, best: Tensor) -> Tensor:
    count = len(images)
    accepted = torch.empty(count, dtype=torch.bool, device=images.device)
    # Rounded as `best` will hold it, or an equal score could beat its own rounded copy.
    score = score.to(best.dtype)
    if uses_triton(images.device):
        layout = (*images.shape[1:], *images.stride())
        grid = (ceil_div(count, 128),)
        launch(_select, grid, images, index, old, score, best, accepted, count, *layout, BLOCK=128)
    else:
        wide = best.double()
        _native.select(*buffers(images, index, old, score.double(), wide, accepted))
        best.copy_(wide)
    return accepted


@jit("count")
def _select(
    images: tl.tensor, indices: tl.tensor, olds: tl.tensor, scores: tl.tensor, best: tl.tensor,
    accepted: tl.tensor, count: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor,
    stride_n: tl.tensor, stride_c: tl.tensor, stride_h: tl.tensor, stride_w: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    image = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + image, image < count, other=-1)
    live = (index >= 0) & (index < channels * height * width)
    place = images + locate(image, index, height, width, stride_n, stride_c, stride_h, stride_w)
    old, score = tl.load(olds + image, live), tl.load(scores + image, live)
    keep = live & (score > tl.load(best + image, live)) & (tl.load(place, live) != old)
    tl.store(place, old, live & ~keep)
    tl.store(best + image, score, keep)
    tl.store(accepted + image, keep, image < count)
