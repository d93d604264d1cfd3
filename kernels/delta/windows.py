"""Lay out the windows that proposals can change, on the device.

For each geometry (stages with equal windows share one), the windows of all slots are packed one after
another, position by position. Kernels are launched for the worst case and read the real count here.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch import jit, launch, tl

BOX_FIELDS = 5  # top, left, height, width, first position


class Layout(NamedTuple):
    reach: Tensor  # int32 (geometries, 2 axes, longest side, 2): [low, high) by the pixel's coordinate
    boxes: Tensor  # int32 (geometries, slots, BOX_FIELDS)
    totals: Tensor  # int32 (geometries, 4): the number of positions, padded so that each row is aligned
    owners: Tensor  # int32: each position's slot, a geometry's part beginning at `starts`
    starts: Tensor  # int64 (geometries,)


def boxes_reference(reach: Tensor, index: Tensor, height: int, width: int) -> Tensor:
    down = reach[:, 0, index // width % height]
    across = reach[:, 1, index % width]
    heights, widths = (bounds.diff()[..., 0] * (index >= 0) for bounds in (down, across))
    areas = heights * widths
    return torch.stack([down[..., 0], across[..., 0], heights, widths, areas.cumsum(1) - areas], 2).int()


def lay_out_(layout: Layout, index: Tensor, height: int, width: int) -> None:
    """Fill `boxes`, `totals` and `owners` for proposals at `index` in images of this size."""
    geometries, _, side, _ = layout.reach.shape
    slots = index.numel()
    capacity = layout.boxes.shape[1]
    launch(_boxes, (geometries,), *layout[:3], index, slots, capacity, side, height, width, BLOCK=1024)
    launch(_owners, (slots, geometries), layout.boxes, layout.owners, layout.starts, capacity, BLOCK=256)


@jit()
def read_box(boxes: tl.tensor, slot: tl.tensor) -> tuple[tl.tensor, ...]:
    box = boxes + slot * 5
    return tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3), tl.load(box + 4)


@jit()
def find(box: tl.tensor, y: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The position of (y, x), and whether the box holds it."""
    top, left, height, width, first = box
    down, across = y - top, x - left
    return first + down * width + across, (down >= 0) & (down < height) & (across >= 0) & (across < width)


@jit("slots", "capacity")
def _boxes(
    reach: tl.tensor, boxes: tl.tensor, totals: tl.tensor, indices: tl.tensor, slots: tl.tensor,
    capacity: tl.tensor, side: tl.tensor, height: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    geometry = tl.program_id(0)
    total = tl.zeros((), tl.int32)
    for start in range(0, slots, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        index = tl.load(indices + slot, slot < slots, other=-1)
        place = tl.where(index >= 0, index, height * width - 1)
        down = reach + (geometry * 2 * side + place // width % height) * 2
        across = reach + ((geometry * 2 + 1) * side + place % width) * 2
        top, left = tl.load(down), tl.load(across)
        rows = tl.where(index >= 0, tl.load(down + 1) - top, 0)
        columns = tl.where(index >= 0, tl.load(across + 1) - left, 0)
        box = boxes + (geometry * capacity + slot) * 5
        tl.store(box, top, slot < slots)
        tl.store(box + 1, left, slot < slots)
        tl.store(box + 2, rows, slot < slots)
        tl.store(box + 3, columns, slot < slots)
        tl.store(box + 4, total + tl.cumsum(rows * columns, 0) - rows * columns, slot < slots)
        total += tl.sum(rows * columns, 0)
    tl.store(totals + geometry * 4, total)


@jit("capacity")
def _owners(boxes: tl.tensor, owners: tl.tensor, starts: tl.tensor, capacity: tl.tensor, BLOCK: tl.constexpr) -> None:
    slot, geometry = tl.program_id(0), tl.program_id(1)
    _, _, height, width, first = read_box(boxes, geometry * capacity + slot)
    for start in range(0, height * width, BLOCK):
        inside = start + tl.arange(0, BLOCK)
        tl.store(owners + tl.load(starts + geometry) + first + inside, slot, inside < height * width)
