"""Add the accepted proposals' Δ to their rows' bases, for every stage in one launch.

A stage's Δ comes from its journal or, for a cheap 1×1 convolution, is multiplied out again. Most proposals are
rejected, so that moves fewer bytes than writing a journal for each.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch import jit, launch, tl
from .convolve import Filter
from .stage import Buffers, split_base
from .windows import find, read_box

TILE = 64  # positions, channels, and inputs at a time
_LANES = 16  # programs that share the rows of one block of channels


class Commit(NamedTuple):
    """A stage with a base. One with no journal also has what it is computed from."""

    stage: Buffers
    kernel: Filter | None = None
    source: Buffers | None = None
    addend: Buffers | None = None


class Commits(NamedTuple):
    table: Tensor  # int64: addresses and sizes, a row for each block of a stage's channels
    half: bool  # whether Δ is fp16
    multiplies: bool


def list_commits(commits: Sequence[Commit]) -> Commits:
    """The table holds only addresses, so the caller must keep the tensors."""
    rows = []
    for stage, kernel, source, addend in commits:
        fields = [*_differences(stage, stage.journal), _address(stage.base), _address(stage.gate)]
        fields += [_address(stage.remainder), stage.height, stage.width]
        fields += _differences(source, source and source.delta) + _differences(addend, addend and addend.delta)
        fields += (
            [_address(kernel.weights), _address(kernel.scale), kernel.stride_y, kernel.stride_x] if kernel else [0] * 4
        )
        rows += [[first, *fields] for first in range(0, stage.channels, TILE)]
    half = any(commit.stage.journal is not None and commit.stage.journal.dtype is torch.float16 for commit in commits)
    table = torch.tensor(rows, dtype=torch.int64, device=commits[0].stage.unit.device)
    return Commits(table, half, any(commit.kernel for commit in commits))


def commit_(commits: Commits, depth: Tensor) -> None:
    """`depth` is that of each row's accepted proposal, or −1."""
    table, half, multiplies = commits
    grid = (len(table), min(len(depth), _LANES))
    launch(_commit, grid, depth, table, len(depth), table.shape[1], half, multiplies, TILE)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _differences(stage: Buffers | None, values: Tensor | None) -> list[int]:
    return [_address(stage.boxes), _address(stage.unit), _address(values), stage.channels] if stage else [0] * 4


@jit()
def _pointer(field: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(TYPE)), 16)


@jit()
def _offsets(fields: tl.tensor, position: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return position.to(tl.int64)[:, None] * tl.multiple_of(tl.load(fields + 3), 8) + channel[None, :]


@jit()
def _unit(fields: tl.tensor) -> tl.tensor:
    return tl.load(_pointer(fields + 1, tl.float32))


@jit()
def _find(fields: tl.tensor, slot: tl.tensor, y: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    place, inside = find(read_box(tl.load(fields).to(tl.pointer_type(tl.int32)), slot), y, x)
    return place, inside


@jit()
def _multiply_out(
    job: tl.tensor, slot: tl.tensor, y: tl.tensor, x: tl.tensor, channel: tl.tensor, wanted: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The Δ before the activation, in true values."""
    source, addend, kernel = job + 10, job + 14, job + 18
    inputs, inner = tl.multiple_of(tl.load(source + 3).to(tl.int32), TILE), tl.arange(0, TILE)
    position, inside = _find(source, slot, y * tl.load(kernel + 2).to(tl.int32), x * tl.load(kernel + 3).to(tl.int32))
    left = _pointer(source + 2, tl.float16) + _offsets(source, position, inner)
    right = _pointer(kernel, tl.float16) + channel[None, :] * inputs + inner[:, None]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, inputs, TILE):
        sums = tl.dot(tl.load(left + start, inside[:, None], other=0.0), tl.load(right + start, wanted), sums)
    sums *= tl.load(_pointer(kernel + 1, tl.float32) + channel[None, :], wanted) * _unit(source)
    if tl.load(addend) != 0:
        position, inside = _find(addend, slot, y, x)
        values = _pointer(addend + 2, tl.float16) + _offsets(addend, position, channel)
        sums += tl.load(values, inside[:, None] & wanted, other=0.0).to(tl.float32) * _unit(addend)
    return sums


@jit("rows")
def _commit(
    depths: tl.tensor, table: tl.tensor, rows: tl.tensor, FIELDS: tl.constexpr, HALF: tl.constexpr,
    MULTIPLIES: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    job = table + tl.program_id(0) * FIELDS
    own = job + 1
    channel = tl.multiple_of(tl.load(job).to(tl.int32), TILE) + tl.arange(0, TILE)
    wanted = (channel < tl.multiple_of(tl.load(own + 3).to(tl.int32), 8))[None, :]
    for row in range(tl.program_id(1), rows, tl.num_programs(1)):
        depth = tl.load(depths + row).to(tl.int32)
        slot = tl.maximum(depth, 0) * rows + row
        top, left, height, width, first = read_box(tl.load(own).to(tl.pointer_type(tl.int32)), slot)
        for start in range(0, tl.where(depth >= 0, height * width, 0), TILE):
            spot = start + tl.arange(0, TILE)
            y, x, mask = top + spot // width, left + spot % width, (spot < height * width)[:, None] & wanted
            if MULTIPLIES and tl.load(own + 2) == 0:
                change = _multiply_out(job, slot, y, x, channel, wanted, TILE) * (1 / _unit(own))
            else:
                journal = _pointer(own + 2, tl.float16 if HALF else tl.float32)
                change = tl.load(journal + _offsets(own, first + spot, channel), mask).to(tl.float32)
            place = _offsets(own, (row * tl.load(job + 8) + y) * tl.load(job + 9) + x, channel)
            if tl.load(job + 5) != 0:
                base = _pointer(job + 5, tl.float32) + place
                tl.store(base, tl.load(base, mask) + change * _unit(own), mask)
            else:
                gate, remainder = _pointer(job + 6, tl.float16) + place, _pointer(job + 7, tl.float16) + place
                high, low = split_base(tl.load(remainder, mask).to(tl.float32) + change + tl.load(gate, mask))
                tl.store(gate, high, mask)
                tl.store(remainder, low, mask)
