"""What the delta kernels share: how a stage lies in memory, and the end of every stage, fused into each.

engine/evaluate/delta/reference.py is the reference for all of them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch import jit, tl
from .activation import difference
from .windows import BOX_FIELDS, find, read_box

CHANNEL_STEP = 32  # channels are padded to this, with zeros
_LARGEST_HALF = 65504


class Buffers(NamedTuple):
    """A stage on the device. Δ is (positions, channels) and bases are (rows, H, W, channels).

    Δ is stored in multiples of the stage's unit, a power of two that keeps it inside fp16's range.
    """

    boxes: Tensor
    owners: Tensor
    total: Tensor
    unit: Tensor
    delta: Tensor | None  # after the activation
    journal: Tensor | None  # before it, kept until the verdict, unless a commit computes it again
    base: Tensor | None  # fp32; or in its place, the next two
    gate: Tensor | None  # the base in units and in fp16, which is all that a query reads
    remainder: Tensor | None  # what the gate rounds away, so that small changes add up
    coarse: Tensor | None  # Δ in fp8, for convolutions to read
    coarse_units: Tensor | None  # one for each position and block of channels
    channels: int
    height: int
    width: int


def whole_maps(rows: int, slots: int, tokens: int, channels: int, unit: float, device: torch.device) -> Buffers:
    """An fp16 stage of one line of tokens, all of which any proposal may change."""
    boxes = torch.tensor([0, 0, 1, tokens, 0], dtype=torch.int32, device=device).repeat(slots, 1)
    boxes[:, BOX_FIELDS - 1] = torch.arange(slots, device=device) * tokens
    journal = torch.zeros(slots * tokens * channels, dtype=torch.float16, device=device)
    gate, remainder = torch.zeros((2, rows, 1, tokens, channels), dtype=torch.float16, device=device)
    units = torch.tensor([unit], dtype=torch.float32, device=device)
    owners = torch.arange(slots * tokens, dtype=torch.int32, device=device) // tokens
    places = (boxes, owners, boxes.new_tensor([len(owners)]))
    return Buffers(*places, units, None, journal, None, gate, remainder, None, None, channels, 1, tokens)


def write_base_(stage: Buffers, rows: slice | Tensor, value: Tensor) -> None:
    """`value` is (rows, H, W, channels), without the padding. ReLU does not mind a gate that saturates."""
    own = (rows, ..., slice(value.shape[3]))
    if stage.base is not None:
        stage.base[own] = value
        return
    assert stage.gate is not None
    assert stage.remainder is not None
    in_units = (value / stage.unit).clamp_(-_LARGEST_HALF, _LARGEST_HALF)
    stage.gate[own] = gate = in_units.to(stage.gate.dtype)
    stage.remainder[own] = in_units.sub_(gate).to(gate.dtype)


@jit()
def split_base(in_units: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    in_units = tl.minimum(tl.maximum(in_units, -65504.0), 65504.0)
    gate = in_units.to(tl.float16)
    return gate, (in_units - gate.to(tl.float32)).to(tl.float16)


@jit()
def locate_tile(out: tl.tensor, tile: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For a tile of positions: their numbers, which are real, their slots and their coordinates."""
    total = tl.load(out.total)
    position = tile * BLOCK + tl.arange(0, BLOCK)
    real = position < total
    position = tl.minimum(position, total - 1)  # the others repeat the last, so that only stores need a mask
    slot = tl.load(out.owners + position)
    top, left, _, width, first = read_box(out.boxes, slot)
    return position, real, slot, top + (position - first) // width, left + (position - first) % width


@jit()
def delta_offsets(stage: tl.tensor, position: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return position.to(tl.int64)[:, None] * stage.channels + channel[None, :]


@jit()
def base_offsets(stage: tl.tensor, row: tl.tensor, y: tl.tensor, x: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return delta_offsets(stage, (row.to(tl.int64) * stage.height + y) * stage.width + x, channel)


@jit()
def load_delta(
    stage: tl.tensor, box: tl.tensor, y: tl.tensor, x: tl.tensor, channel: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """True values in fp32; zero outside the window."""
    position, inside = find(box, y, x)
    stored = tl.load(stage.delta + delta_offsets(stage, position, channel), inside[:, None] & mask, other=0.0)
    return stored.to(tl.float32) * tl.load(stage.unit)


@jit()
def saturate(x: tl.tensor, buffer: tl.tensor) -> tl.tensor:
    if buffer.dtype.element_ty == tl.float16:
        x = tl.minimum(tl.maximum(x, -65504.0), 65504.0)
    return x.to(buffer.dtype.element_ty)


@jit()
def finish(
    change: tl.tensor, out: tl.tensor, addend: tl.tensor, spots: tl.tensor, channel: tl.tensor, wanted: tl.tensor,
    block: tl.tensor, rows: tl.tensor, ADDS: tl.constexpr, ACTIVATION: tl.constexpr, A: tl.constexpr, B: tl.constexpr,
) -> None:  # fmt: skip
    """From a tile of scaled Δ: add the residual, journal it, apply the nonlinear rule, and store."""
    position, real, slot, y, x = spots
    mask, unit = real[:, None] & wanted, tl.load(out.unit)
    if ADDS:  # Triton 3.6 cannot compare a tuple that holds None with None
        change += load_delta(addend, read_box(addend.boxes, slot), y, x, channel, wanted)
    change *= 1 / unit
    own = delta_offsets(out, position, channel)
    if ACTIVATION is not None:
        if out.journal is not None:
            tl.store(out.journal + own, saturate(change, out.journal), mask)
        base = base_offsets(out, slot % rows, y, x, channel)
        if out.gate is not None:
            change = difference(tl.load(out.gate + base, wanted).to(tl.float32), change, ACTIVATION, A, B)
        else:
            change = difference(tl.load(out.base + base, wanted), change * unit, ACTIVATION, A, B) * (1 / unit)
    if out.delta is not None:
        tl.store(out.delta + own, saturate(change, out.delta), mask)
    if out.coarse is not None:
        step = tl.maximum(tl.max(tl.abs(change), 1), 1e-20) * (1 / 448)
        tl.store(out.coarse + own, (change * (1 / step)[:, None]).to(tl.float8e4nv), mask)
        blocks = out.channels // channel.shape[0]
        tl.store(out.coarse_units + position.to(tl.int64) * blocks + block, step, real)
