"""Move each climb past its scored proposals, up to and including the first that raises its score.

Later proposals were scored on an image that is no longer current, so they are drawn again. That is why
the depth of speculation cannot change a trajectory.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _native
from ...integers import power_of_two
from ..dispatch import buffers, jit, launch, tl, uses_triton

ACCEPTED, ACCEPTED_ON_TOP = 1, 2


class Climbs(NamedTuple):
    """The state of one slice, a row per climb."""

    images: Tensor  # float32, contiguous
    step: Tensor  # int64: proposals decided so far
    end: Tensor  # int64: the step at which the row rests
    best: Tensor  # float64: the score to beat
    odds: Tensor  # float32: the target's log-odds
    trace_odds: Tensor  # float32 (rows, slice): the log-odds after each accepted step
    trace_mark: Tensor  # int8 (rows, slice): 0, ACCEPTED or ACCEPTED_ON_TOP


class Scored(NamedTuple):
    """Proposals shaped (depth, rows), and their scores in the same order."""

    place: Tensor
    value: Tensor
    score: Tensor
    odds: Tensor
    top: Tensor


class Kept(NamedTuple):
    """Each row's accepted proposal. `depth` and `place` are −1 where there is none."""

    depth: Tensor
    place: Tensor
    value: Tensor

    def chosen(self, candidates: Tensor, current: Tensor) -> Tensor:
        """Each row's accepted one of `candidates`, (depth, rows, …), or else its `current` value."""
        depth = self.depth.view(1, -1, *[1] * (current.ndim - 1))
        return candidates.take_along_dim(depth.clamp(min=0), 0).where(depth >= 0, current)[0]


def advance_reference_(climbs: Climbs, scored: Scored, first: int, stop_odds: float) -> Kept:
    depth, rows = scored.place.shape
    kept = Kept(torch.full((rows,), -1), torch.full((rows,), -1), torch.zeros(rows))
    for row, image in enumerate(climbs.images.view(rows, -1)):
        for ahead in range(depth):
            index, value, score, odds, top = (field.view(depth, rows)[ahead, row] for field in scored)
            if index < 0:
                break
            moment = climbs.step[row] - first
            climbs.step[row] += 1
            if score > climbs.best[row] and value != image[index]:
                kept.depth[row] = ahead
                kept.place[row] = index
                kept.value[row] = value
                image[index] = value
                climbs.best[row] = score
                climbs.odds[row] = odds
                climbs.trace_odds[row, moment] = odds
                climbs.trace_mark[row, moment] = ACCEPTED_ON_TOP if top else ACCEPTED
                if odds >= stop_odds:
                    climbs.end[row] = climbs.step[row]
                break
    return kept


def advance_(climbs: Climbs, scored: Scored, first: int, stop_odds: float) -> Kept:
    """`first` is the step at which the slice began. A row rests once its log-odds reach `stop_odds`."""
    depth, rows = scored.place.shape
    kept = Kept(torch.empty_like(climbs.step), torch.empty_like(climbs.step), torch.empty_like(climbs.odds))
    tensors = (*climbs, *scored, *kept)
    if uses_triton(climbs.step.device):
        sizes = (rows, depth, climbs.images.numel() // rows, climbs.trace_odds.shape[1])
        launch(_advance, (rows,), *tensors, first, stop_odds, *sizes, BLOCK=power_of_two(depth), num_warps=1)
    else:
        _native.advance(*buffers(*tensors), first, stop_odds)
    return kept


@jit("first", "rows", "depth", "values", "length")
def _advance(
    images: tl.tensor, steps: tl.tensor, ends: tl.tensor, best: tl.tensor, odds: tl.tensor,
    trace_odds: tl.tensor, trace_mark: tl.tensor,
    new_index: tl.tensor, new_value: tl.tensor, new_score: tl.tensor, new_odds: tl.tensor, new_top: tl.tensor,
    kept_depth: tl.tensor, kept_index: tl.tensor, kept_value: tl.tensor,
    first: tl.tensor, stop_odds: tl.tensor, rows: tl.tensor, depth: tl.tensor, values: tl.tensor,
    length: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    image, step = images + row * values, tl.load(steps + row)
    ahead = tl.arange(0, BLOCK)
    slots = ahead * rows + row
    indices = tl.load(new_index + slots, ahead < depth, other=-1)
    live = indices >= 0
    changes = tl.load(new_value + slots, live) != tl.load(image + indices, live)
    wins = live & changes & (tl.load(new_score + slots, live) > tl.load(best + row))
    winner = tl.min(tl.where(wins, ahead, BLOCK), 0)
    won = winner < BLOCK
    reached = step + tl.where(won, winner + 1, tl.sum(live.to(tl.int32), 0))
    slot = winner * rows + row
    index, value = tl.load(new_index + slot, won, other=-1), tl.load(new_value + slot, won, other=0.0)
    now = tl.load(new_odds + slot, won, other=0.0)
    moment = row * length + step + winner - first
    tl.debug_barrier()  # every thread has read the state that is overwritten below
    tl.store(steps + row, reached)
    tl.store(ends + row, reached, won & (now >= stop_odds))
    tl.store(image + index, value, won)
    tl.store(best + row, tl.load(new_score + slot, won), won)
    tl.store(odds + row, now, won)
    tl.store(trace_odds + moment, now, won)
    tl.store(trace_mark + moment, 1 + tl.load(new_top + slot, won, other=0).to(tl.int8), won)
    tl.store(kept_depth + row, tl.where(won, winner, -1))
    tl.store(kept_index + row, index)
    tl.store(kept_value + row, value)
