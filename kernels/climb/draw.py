"""Draw proposals: a place in the image and a value, as a pure function of (seed, target, step)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _native
from ...errors import SpoofError
from ...integers import MAX_SEED, ceil_div, whole_number
from ..dispatch import buffers, jit, launch, tl, uses_triton
from ..philox import philox_reference

MAX_LEVELS = 2**24
_WIDEST = 2**63 - 1


class Allowed(NamedTuple):
    """Where each row may write: `places[first : first + size]`, as indices through C, H and W."""

    places: Tensor  # int32
    first: Tensor
    sizes: Tensor

    def pick(self, drawn: Tensor) -> Tensor:
        return self.places[self.first + drawn % self.sizes].long().where(drawn >= 0, -1)


class Streams(NamedTuple):
    """One stream of proposals per row."""

    seed: int
    values: int  # C·H·W
    levels: int | None
    targets: Tensor
    repeats: Tensor  # how many earlier rows have the same target
    allowed: Allowed | None = None  # None: everywhere

    @property
    def modulus(self) -> int:
        """Of a drawn number. Under a mask, each row's own is taken afterwards."""
        return _WIDEST if self.allowed else self.values

    def of(self, rows: Tensor | slice, device: torch.device | None = None) -> Streams:
        own = self._replace(targets=self.targets[rows].to(device), repeats=self.repeats[rows].to(device))
        if not self.allowed:
            return own
        places, first, sizes = self.allowed
        return own._replace(allowed=Allowed(places.to(device), first[rows].to(device), sizes[rows].to(device)))

    def within(self, mask: Tensor | None) -> Streams:
        """`mask` is one C×H×W image of booleans, or one for each row. If it is all true, the draws stay the same."""
        if mask is None:
            return self
        places = [own.nonzero()[:, 0].int() for own in mask.flatten(1)]
        sizes = self.targets.new_tensor([len(own) for own in places])
        rows = len(self.targets)
        return self._replace(
            allowed=Allowed(torch.cat(places), (sizes.cumsum(0) - sizes).expand(rows), sizes.expand(rows))
        )


def make_streams(input_shape: Sequence[int], targets: Tensor, seed: int, levels: int | None) -> Streams:
    if len(input_shape) != 3 or min(input_shape) < 1:
        raise SpoofError(f"input_shape must be (channels, height, width), not {tuple(input_shape)}")
    seed = whole_number("seed", seed, 0, MAX_SEED)
    levels = None if levels is None else whole_number("levels", levels, 2, MAX_LEVELS)
    return Streams(seed, math.prod(input_shape), levels, targets, count_repeats(targets))


def count_repeats(targets: Tensor) -> Tensor:
    ordered, order = targets.sort(stable=True)
    rank = torch.arange(len(targets), device=targets.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(rank).scatter_(0, order, rank)


def draw_reference(streams: Streams, step: Tensor, end: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    steps = step + torch.arange(depth, device=step.device)[:, None]
    a, b, c, _ = philox_reference(streams.seed, steps, streams.targets, streams.repeats, 0 * steps)
    index = ((a >> 1) << 32 | b) % streams.modulus
    index = streams.allowed.pick(index) if streams.allowed else index
    levels = streams.levels
    value = (c * levels >> 32).double() / (levels - 1) if levels else (c >> 8).double() / 2**24
    return index.where(steps < end, -1), value.float()


def draw(streams: Streams, step: Tensor, end: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """Each row's proposals for steps `step` to `step + depth`, shaped (depth, rows).

    The index counts through C, H and W. It is −1, an idle slot, from a row's `end` on.
    """
    rows = step.shape[0]
    index = torch.empty((depth, rows), dtype=torch.int64, device=step.device)
    value = torch.empty((depth, rows), dtype=torch.float32, device=step.device)
    inputs = (streams.targets, streams.repeats, step, end)
    settings = (streams.seed, streams.modulus, streams.levels or 0)
    if uses_triton(step.device):
        slots = depth * rows
        launch(_draw, (ceil_div(slots, 128),), *inputs, index, value, rows, slots, *settings, BLOCK=128)
    else:
        _native.draw(*buffers(*inputs), *settings, depth, *buffers(index, value))
    return streams.allowed.pick(index) if streams.allowed else index, value


@jit("rows", "slots", "seed", "values")
def _draw(
    targets: tl.tensor, repeats: tl.tensor, steps: tl.tensor, ends: tl.tensor,
    index: tl.tensor, value: tl.tensor, rows: tl.tensor, slots: tl.tensor,
    seed: tl.tensor, values: tl.tensor, LEVELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = slot % rows
    step = tl.load(steps + row) + slot // rows
    target, repeat = tl.load(targets + row).to(tl.uint32), tl.load(repeats + row).to(tl.uint32)
    a, b, c, _ = tl.philox(seed, step.to(tl.uint32), target, repeat, tl.zeros_like(target))
    place = ((a >> 1).to(tl.int64) << 32 | b.to(tl.int64)) % values
    if LEVELS:
        # Triton's fp32 division is approximate; the fp64 one rounds as the CPU does.
        drawn = ((c.to(tl.int64) * LEVELS >> 32).to(tl.float64) / (LEVELS - 1)).to(tl.float32)
    else:
        drawn = (c >> 8).to(tl.float32) * (1.0 / 16777216)
    tl.store(index + slot, tl.where(step < tl.load(ends + row), place, -1), slot < slots)
    tl.store(value + slot, drawn, slot < slots)
