"""The delta stages that multiply no matrices: input, copy, gather, depthwise, pooling, products and norms."""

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


class Proposals(NamedTuple):
    indices: Tensor  # into the canvas. The channel of each is that at which its box begins
    boxes: Tensor  # (slots, channels, height, width), each from the corner of its window
    area: int  # of the canvas
    channels: int
    height: int
    width: int


class Norm(NamedTuple):
    channels: int  # without the padding
    epsilon: float


class Operation(NamedTuple):
    kind: str  # input, copy, gather, sum, maximum, product or norm
    scale: Tensor
    source: Buffers | None = None
    second: Buffers | Taps | Proposals | Norm | Tensor | None = None  # Buffers are a gate, and a tensor has channels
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


@jit()
def _base_and_change(
    source: tl.tensor, norm: tl.tensor, box: tl.tensor, row: tl.tensor, y: tl.tensor, x: tl.tensor, channel: tl.tensor,
    mean: tl.tensor, mean_change: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each less its mean, and zero in the padding."""
    real = (channel < norm.channels)[None, :]
    base = tl.load(source.base + base_offsets(source, row, y, x, channel), real, other=0.0) - mean[:, None]
    change = load_delta(source, box, y, x, channel, real) - mean_change[:, None]
    return tl.where(real, base, 0.0), tl.where(real, change, 0.0)


@jit()
def _norm_change(
    source: tl.tensor, norm: tl.tensor, box: tl.tensor, row: tl.tensor, y: tl.tensor, x: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    """With r for 1 / std, it is Δ·r' + base·(r' − r), and the last factor comes from the variance's own change."""
    BLOCK: tl.constexpr = channel.shape[0]
    zero = tl.zeros(y.shape, tl.float32)
    mean, mean_change, variance, growth = zero, zero, zero, zero
    for first in range(0, norm.channels, BLOCK):
        base, change = _base_and_change(source, norm, box, row, y, x, first + tl.arange(0, BLOCK), zero, zero)
        mean += tl.sum(base, 1) / norm.channels
        mean_change += tl.sum(change, 1) / norm.channels
    for first in range(0, norm.channels, BLOCK):
        base, change = _base_and_change(source, norm, box, row, y, x, first + tl.arange(0, BLOCK), mean, mean_change)
        variance += tl.sum(base * base, 1) / norm.channels
        growth += tl.sum(change * (2 * base + change), 1) / norm.channels
    before = tl.sqrt(variance + norm.epsilon)
    after = tl.sqrt(tl.maximum(variance + growth, 0.0) + norm.epsilon)
    base, change = _base_and_change(source, norm, box, row, y, x, channel, mean, mean_change)
    return (change - base * (growth / (before * (before + after)))[:, None]) / after[:, None]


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
        top, left, _, _, _ = read_box(out.boxes, slot)
        plane = channel[None, :] - (tl.load(second.indices + slot) // second.area)[:, None]
        line = (slot[:, None] * second.channels + plane) * second.height + (y - top)[:, None]
        place = line * second.width + (x - left)[:, None]
        change = tl.load(second.boxes + place, (plane >= 0) & (plane < second.channels), other=0.0)
    else:
        box = read_box(source.boxes, slot)
    if KIND == "copy":
        change = load_delta(source, box, y, x, channel, wanted & (channel < source.channels)[None, :])
    if KIND == "gather":
        taken = tl.load(second + channel, channel < count, other=-1)
        change = load_delta(source, box, y, x, tl.maximum(taken, 0), (taken >= 0)[None, :])
    if KIND == "norm":
        change = _norm_change(source, second, box, row, y, x, channel)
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
