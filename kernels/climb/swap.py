"""Write one value into each image of a batch, in place, and return the values that were there."""

from __future__ import annotations

import torch
from torch import Tensor

from ... import _native
from ...integers import ceil_div
from ..dispatch import buffers, jit, launch, tl, uses_triton


def swap_reference_(images: Tensor, index: Tensor, value: Tensor) -> Tensor:
    old = images.new_zeros(len(images))
    for row, image in enumerate(images):
        change = row % len(index)
        if index[change] >= 0:
            place = torch.unravel_index(index[change], image.shape)
            old[row] = image[place]
            image[place] = value[change]
    return old


def swap_(images: Tensor, index: Tensor, value: Tensor) -> Tensor:
    """Image i takes change i modulo the number of changes. A negative index leaves it alone."""
    count = images.shape[0]
    old = images.new_empty(count)
    if uses_triton(images.device):
        layout = (*images.shape[1:], *images.stride())
        grid = (ceil_div(count, 128),)
        launch(_swap, grid, images, index, value, old, count, index.numel(), *layout, BLOCK=128)
    else:
        _native.swap_values(*buffers(images, index, value, old))
    return old


@jit()
def locate(
    image: tl.tensor, index: tl.tensor, height: tl.tensor, width: tl.tensor,
    stride_n: tl.tensor, stride_c: tl.tensor, stride_h: tl.tensor, stride_w: tl.tensor,
) -> tl.tensor:  # fmt: skip
    line = index // width
    inside = line // height * stride_c + line % height * stride_h + index % width * stride_w
    return image.to(tl.int64) * stride_n + inside


@jit("count", "changes")
def _swap(
    images: tl.tensor, indices: tl.tensor, value: tl.tensor, old: tl.tensor,
    count: tl.tensor, changes: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor,
    stride_n: tl.tensor, stride_c: tl.tensor, stride_h: tl.tensor, stride_w: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    image = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + image % changes)
    live = (image < count) & (index >= 0) & (index < channels * height * width)
    place = images + locate(image, index, height, width, stride_n, stride_c, stride_h, stride_w)
    tl.store(old + image, tl.load(place, live, other=0), image < count)
    tl.store(place, tl.load(value + image % changes), live)
