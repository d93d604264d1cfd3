"""A convolution of Δ as an implicit GEMM on tensor cores, over the changed positions of all slots."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...integers import ceil_div
from ..dispatch import jit, launch, tl
from .activation import Activation
from .stage import Buffers, delta_offsets, finish, locate_tile
from .windows import find, read_box


class Tiling(NamedTuple):
    """None of these changes the order of a sum."""

    positions: int
    warps: int
    stages: int
    registers: int | None = None  # a cap, met by finishing the tile in strips, so that more blocks share an SM


_UNCAPPED = (Tiling(128, 8, 3), Tiling(64, 8, 4), Tiling(128, 8, 4))
_STRIP = 32  # channels


class Filter(NamedTuple):
    weights: Tensor  # (outputs, taps, inputs read by the output's block)
    scale: Tensor  # fp32, for each output
    first_inputs: Tensor  # for each block of outputs: above 0 only in a grouped convolution
    inputs: int
    taps: int
    kernel_width: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int


def tilings_on(device: torch.device) -> tuple[Tiling, ...]:
    """The default first. Only Hopper multiplies straight from shared memory: elsewhere, the tight caps would spill."""
    if torch.cuda.get_device_capability(device)[0] == 9:
        return Tiling(128, 8, 3, 128), Tiling(64, 4, 3, 168), *_UNCAPPED
    return Tiling(64, 4, 3, 255), *_UNCAPPED


def channel_block(channels: int, limit: int = 128) -> int:
    return min(channels & -channels, limit)


def inner_block(channels: int, dtype: torch.dtype) -> int:
    """128 bytes of a row at a time. In fp8, that is also the block that shares a unit."""
    return channel_block(channels, 128 // dtype.itemsize)


def pack_filter(
    weight: Tensor,
    scale: Tensor,
    groups: int,
    geometry: tuple[int, ...],
    source: Buffers,
    out: Buffers,
    dtype: torch.dtype,
) -> Filter:
    """`geometry` is the stride, padding and dilation, each for y and x."""
    outputs, inputs, kernel_height, kernel_width = weight.shape
    block = channel_block(out.channels)
    step = inner_block(source.channels, dtype)
    # Each output's weights are scaled to fill the type's range.
    largest = weight.abs().amax((1, 2, 3)).clamp(min=1e-30) / (448 if dtype.itemsize == 1 else 1)
    scaled = (weight / largest.view(-1, 1, 1, 1)).flatten(2).mT
    begins = torch.arange(outputs, device=weight.device) // (outputs // groups) * inputs
    first = begins[::block] // step * step
    offsets = begins - first.repeat_interleave(block)[:outputs]
    span = ceil_div(int(offsets.max()) + inputs, step) * step
    if groups > 1:
        first = first.clamp(max=source.channels - span)
        offsets = begins - first.repeat_interleave(block)[:outputs]
        places = (offsets[:, None, None] + torch.arange(inputs, device=weight.device)).expand_as(scaled)
        scaled = scaled.new_zeros(outputs, scaled.shape[1], span).scatter_(2, places, scaled)
    weights = F.pad(scaled, (0, span - scaled.shape[2], 0, 0, 0, out.channels - outputs)).to(dtype).contiguous()
    scale = F.pad(scale * largest, (0, out.channels - outputs))
    return Filter(weights, scale, first.int(), span, kernel_height * kernel_width, kernel_width, *geometry)


def convolve_(
    out: Buffers, source: Buffers, addend: Buffers | None, kernel: Filter, activation: Activation | None,
    rows: int, positions: int, tiling: Tiling, tf32: bool,
) -> None:  # fmt: skip
    """`positions` is the most that the stage's windows can hold."""
    block = channel_block(out.channels)
    grid = (ceil_div(positions, tiling.positions) * (out.channels // block),)
    launch(
        _convolve, grid, out.total, out, source, addend, kernel, rows, addend is not None,
        *(activation or (None, 0.0, 0.0)), "tf32" if tf32 else "ieee",
        tiling.positions, block, inner_block(source.channels, kernel.weights.dtype),
        _STRIP if tiling.registers else block,
        num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
    )  # fmt: skip


@jit("rows")
def _convolve(
    total: tl.tensor, out: tl.tensor, source: tl.tensor, addend: tl.tensor, kernel: tl.tensor, rows: tl.tensor,
    ADDS: tl.constexpr, ACTIVATION: tl.constexpr, A: tl.constexpr, B: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STRIP: tl.constexpr,
) -> None:  # fmt: skip
    # Neighbouring programs share their positions, so the source is read from memory once.
    blocks = out.channels // BLOCK_N
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    if tile * BLOCK_M >= tl.load(total):
        return
    spots = locate_tile(out, tile, BLOCK_M)
    _, _, slot, y, x = spots
    box = read_box(source.boxes, slot)
    y, x = y * kernel.stride_y - kernel.padding_y, x * kernel.stride_x - kernel.padding_x
    channel, inner = block * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    first_input = tl.load(kernel.first_inputs + block) // BLOCK_K
    weights = kernel.weights + channel.to(tl.int64)[None, :] * (kernel.taps * kernel.inputs) + inner[:, None]
    steps = kernel.inputs // BLOCK_K
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    # One flat loop, whose addresses need no loads, so that the compiler can pipeline all of it.
    for step in range(kernel.taps * steps):
        tap, part = step // steps, first_input + step % steps
        down, across = (
            tap // kernel.kernel_width * kernel.dilation_y,
            tap % kernel.kernel_width * kernel.dilation_x,
        )
        position, inside = find(box, y + down, x + across)
        offsets = delta_offsets(source, position, part * BLOCK_K + inner)
        right = tl.load(weights + step * BLOCK_K)
        if source.coarse is not None:
            left = tl.load(source.coarse + offsets, inside[:, None], other=0.0)
            units = source.coarse_units + position.to(tl.int64) * (source.channels // BLOCK_K) + part
            # Each block's product leaves the tensor core for an fp32 sum, so fp8 never accumulates far.
            sums += tl.dot(left, right) * tl.load(units, inside, other=0.0)[:, None]
        else:
            left = tl.load(source.delta + offsets, inside[:, None], other=0.0)
            sums = tl.dot(left, right, sums, input_precision=PRECISION)
    _finish_in_strips(sums, block * BLOCK_N, out, source, addend, kernel, spots, rows, ADDS, ACTIVATION, A, B, STRIP)


@jit()
def _finish_in_strips(
    sums: tl.tensor, first: tl.tensor, out: tl.tensor, source: tl.tensor, addend: tl.tensor, kernel: tl.tensor,
    spots: tl.tensor, rows: tl.tensor, ADDS: tl.constexpr, ACTIVATION: tl.constexpr, A: tl.constexpr, B: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:  # fmt: skip
    """`first` is the channel of the first column."""
    WIDTH: tl.constexpr = sums.shape[1]
    if WIDTH > STRIP:
        halves = tl.split(tl.permute(tl.reshape(sums, (sums.shape[0], 2, WIDTH // 2)), (0, 2, 1)))
        for half in tl.static_range(2):
            start = first + half * (WIDTH // 2)
            _finish_in_strips(
                halves[half], start, out, source, addend, kernel, spots, rows, ADDS, ACTIVATION, A, B, STRIP
            )
    else:
        channel, everything = tl.multiple_of(first, WIDTH) + tl.arange(0, WIDTH), tl.full((1, WIDTH), True, tl.int1)
        change = sums * (tl.load(kernel.scale + channel) * tl.load(source.unit))[None, :]
        finish(change, out, addend, spots, channel, everything, first // WIDTH, rows, ADDS, ACTIVATION, A, B)
