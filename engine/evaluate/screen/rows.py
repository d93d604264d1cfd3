"""A Δ that is zero but for a few rows along the last axis, and how it follows rearrangements of its tensor."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_PIECES = 128  # into which a row may be cut. A transposed row has one for each value, and would fill the tensor


class Rows(NamedTuple):
    proposal: Tensor  # (m,): whose each row is
    row: Tensor  # (m,): its place among the tensor's rows
    values: Tensor  # (m, width)

    def largest(self, count: int) -> "Rows":
        """At most that many rows of each proposal."""
        order = self.values.norm(dim=1).argsort(descending=True, stable=True)
        proposal, by_proposal = self.proposal[order].sort(stable=True)
        rank = torch.arange(len(order), device=order.device) - torch.searchsorted(proposal, proposal)
        kept = order[by_proposal][rank < count]
        return Rows(*(field[kept] for field in self))


class Numbering:
    """Numbers the elements of each value that has a Δ, so that a rearrangement of the numbers shows where they go."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._next = 1  # 0 is for an element that no Δ reaches
        self.ranges: dict[Hashable, tuple[int, int, int]] = {}  # the first number, the count, and a row's width

    def add(self, key: Hashable, shape: Sequence[int]) -> Tensor:
        first, count = self._next, math.prod(shape)
        self.ranges[key] = first, count, shape[-1]
        self._next += count
        return torch.arange(first, first + count, dtype=torch.float64, device=self._device).view(*shape)


class Route:
    """Takes Δ to the rows of a tensor that has these `numbers`. Of an element's several copies, only one gets it."""

    def __init__(self, numbering: Numbering, numbers: Tensor) -> None:
        self._width, self._rows = numbers.shape[-1], numbers.numel() // numbers.shape[-1]
        # For each source: the length of the pieces that stay together, and where each goes, or -1.
        self._parts: list[tuple[Hashable, int, Tensor]] = []
        numbers = numbers.flatten().long()
        lowest, highest = int(numbers.where(numbers > 0, numbers.max()).min()), int(numbers.max())
        for key, (first, count, width) in numbering.ranges.items():
            if first > highest or first + count <= lowest:
                continue
            origins = (numbers - first).where((numbers >= first) & (numbers < first + count), -1)
            length = _piece_length(origins, math.gcd(width, self._width)) if origins.max() >= 0 else 0
            if length and width // length <= _MOST_PIECES:
                origins = origins[::length]
                taken = (origins >= 0).nonzero()[:, 0]
                places = origins.new_full((count // length,), -1)
                self._parts.append((key, length, places.scatter_reduce_(0, origins[taken] // length, taken, "amax")))
        self._unmoved = len(self._parts) == 1 and self._leaves_in_place(numbering, *self._parts[0])

    def __bool__(self) -> bool:
        return bool(self._parts)

    def __call__(self, deltas: Mapping[Hashable, Rows]) -> Rows:
        if self._unmoved:
            return deltas[self._parts[0][0]]
        moved = []
        for key, length, places in self._parts:
            proposal, row, values = deltas[key]
            pieces, across = values.shape[1] // length, self._width // length
            place = places.view(-1, pieces)[row].flatten()
            taken = (place >= 0).nonzero()[:, 0]
            spread = values.new_zeros((len(taken), across, length))
            order = torch.arange(len(taken), device=taken.device)
            spread[order, place[taken] % across] = values.reshape(-1, length)[taken]
            moved.append(Rows(proposal[taken // pieces], place[taken] // across, spread.flatten(1)))
        proposal, row, parts = aligned(moved, self._rows)
        return Rows(proposal, row, sum(parts[1:], parts[0]))

    def _leaves_in_place(self, numbering: Numbering, key: Hashable, length: int, places: Tensor) -> bool:
        is_whole = length == self._width == numbering.ranges[key][2]
        return is_whole and places.equal(torch.arange(len(places), device=places.device))


def _piece_length(origins: Tensor, longest: int) -> int:
    """The most elements that always lie together, in the source as here."""
    for length in range(longest, 1, -1):
        if longest % length == 0:
            pieces = origins.view(-1, length)
            run = pieces[:, :1] // length * length + torch.arange(length, device=origins.device)
            if pieces.equal(run.where(pieces[:, :1] >= 0, -1)):
                return length
    return 1


def aligned(deltas: Sequence[Rows], rows: int) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The rows that any of them has, in a tensor of this many, and each one's values there."""
    keys, places = torch.cat([delta.proposal * rows + delta.row for delta in deltas]).unique(return_inverse=True)
    parts = [
        delta.values.new_zeros((len(keys), delta.values.shape[1])).index_put_((place,), delta.values, accumulate=True)
        for delta, place in zip(deltas, places.split([len(delta.row) for delta in deltas]), strict=True)
    ]
    return keys // rows, keys % rows, parts
