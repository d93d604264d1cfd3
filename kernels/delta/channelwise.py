"""The delta stages that treat each channel alone: input, copy, depthwise, pooling and products."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ...integers import ceil_div
from ..dispatch import jit, launch, tl
from .activation import Activation
from .convolve import channel_block
from .stage import Buffers, base_offsets, finish, load_delta, locate_tile
from .windows import read_box

_TILE_VALUES = 2048


class Taps(NamedTuple):
    """For each axis and output coordinate: the first input coordinate, and the weight of each tap."""

    first_y: Tensor
    first_x: Tensor
    shares_y: Tensor  # (H, taps down)
    shares_x: Tensor
    weights: Tensor | None  # a depthwise convolution's, as (taps, channels)
    down: int
    across: int
    dilation_y: int
    dilation_x: int


class Operation(NamedTuple):
    kind: str  # input, copy, sum, maximum or product
    scale: Tensor
    source: Buffers | None = None
    second: Buffers | Taps | tuple[Tensor, Tensor] | None = None  # a gate, taps, or the proposals' index and change
    offset: int = 0  # a copy writes this source's `count` channels from here on
    count_: int = 0


def channelwise_(
    out: Buffers,
    operation: Operation,
    addend: Buffers | None,
    activation: Activation | None,
    rows: int,
    positions: int,
) -> None:
    kind, *arguments, offset, count = operation
    count = count or out.channels
    block = channel_block(ceil_div(count, 32) * 32)
    tile = _TILE_VALUES // block
    grid = (ceil_div(positions, tile), ceil_div(count, block))
    constants = (kind, addend is not None, *(activation or (None, 0.0, 0.0)), tile, block)
    launch(_channelwise, grid, out.total, out, addend, *arguments, offset, count, rows, *constants)


@jit()
def _tap(taps: tl.tensor, tap: tl.tensor, y: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, ...]:
    down, across = tap // taps.across, tap % taps.across
    share = tl.load(taps.shares_y + y * taps.down + down) * tl.load(taps.shares_x + x * taps.across + across)
    return (
        tl.load(taps.first_y + y) + down * taps.dilation_y,
        tl.load(taps.first_x + x) + across * taps.dilation_x,
        share,
    )


@jit()
def _base_at(source: tl.tensor, row: tl.tensor, y: tl.tensor, x: tl.tensor, channel: tl.tensor) -> tl.tensor:
    inside = (y >= 0) & (y < source.height) & (x >= 0) & (x < source.width)
    return tl.load(source.base + base_offsets(source, row, y, x, channel), inside[:, None], other=float("-inf"))


@jit("rows")
def _channelwise(
    total: tl.tensor, out: tl.tensor, addend: tl.tensor, scale: tl.tensor, source: tl.tensor, second: tl.tensor,
    offset: tl.tensor, count: tl.tensor, rows: tl.tensor, KIND: tl.constexpr, ADDS: tl.constexpr,
    ACTIVATION: tl.constexpr, A: tl.constexpr, B: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(0) * BLOCK_M >= tl.load(total):
        return
    spots = locate_tile(out, tl.program_id(0), BLOCK_M)
    _, _, slot, y, x = spots
    channel = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    wanted, row = (channel < count)[None, :], slot % rows
    if KIND == "input":
        changed = tl.load(second[0] + slot) // (out.height * out.width)
        change = tl.where(changed[:, None] == channel[None, :], tl.load(second[1] + slot)[:, None], 0.0)
    else:
        box = read_box(source.boxes, slot)
    if KIND == "copy":
        change = load_delta(source, box, y, x, channel, wanted & (channel < source.channels)[None, :])
    if KIND == "sum":
        change = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for tap in range(second.down * second.across):
            from_y, from_x, share = _tap(second, tap, y, x)
            term = load_delta(source, box, from_y, from_x, channel, wanted) * share[:, None]
            if second.weights is not None:
                term *= tl.load(second.weights + tap * out.channels + channel)[None, :]
            change += term
    if KIND == "maximum":
        # max(base − max(base) + Δ): the old maximum's own term is Δ exactly, so nothing cancels.
        highest = tl.full((BLOCK_M, BLOCK_N), float("-inf"), tl.float32)
        change = highest
        for tap in range(second.down * second.across):
            from_y, from_x, share = _tap(second, tap, y, x)
            highest = tl.maximum(highest, _base_at(source, row, from_y, from_x, channel))
        for tap in range(second.down * second.across):
            from_y, from_x, share = _tap(second, tap, y, x)
            below = _base_at(source, row, from_y, from_x, channel) - highest
            change = tl.maximum(change, below + load_delta(source, box, from_y, from_x, channel, wanted))
    if KIND == "product":
        gate_y, gate_x = tl.minimum(y, second.height - 1), tl.minimum(x, second.width - 1)
        gate_change = load_delta(second, read_box(second.boxes, slot), gate_y, gate_x, channel, wanted)
        gate = _base_at(second, row, gate_y, gate_x, channel) + gate_change
        change = (
            load_delta(source, box, y, x, channel, wanted) * gate + _base_at(source, row, y, x, channel) * gate_change
        )
    change *= tl.load(scale + offset + channel[None, :], wanted, other=0.0)
    finish(change, out, addend, spots, offset + channel, wanted, tl.program_id(1), rows, ADDS, ACTIVATION, A, B)
