"""`screen=True`: estimate a round of proposals from one gradient, and let the usual climb score those that pass.

Each accepted change is still verified alone, in order. Until a good proposal is missed, the climb is Algorithm 1's.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...evaluate.protocol import EditEvaluator, Estimator
from ...kernels.climb.advance import Kept
from ...kernels.climb.draw import draw
from ...kernels.climb.odds import odds_reference
from ...kernels.philox import AUDIT_STREAM, WORD, philox_reference
from .algorithm import climb
from .audit import Audit, Round, round_aside
from .wave import Wave


class Sieve(NamedTuple):
    first_step: int  # before which it stands aside
    estimator: Estimator | None  # None if the run ends before that step


def sieved_climb(wave: Wave, evaluator: EditEvaluator, sieve: Sieve) -> Iterator[int]:
    shortlist = Shortlist(wave, sieve)
    try:
        for _ in climb(shortlist, evaluator):
            yield shortlist.write_back()
    finally:  # after an error too, the log must account for the images
        shortlist.write_back()


class Shortlist(Wave):
    """The wave as the climb sees it: with only the proposals that are to be scored, which its steps count.

    Each row goes from round to round by itself, so what it does never depends on the others.
    """

    def __init__(self, wave: Wave, sieve: Sieve) -> None:
        super().__init__(wave.rows, wave.streams, wave.climbs.images, range(len(wave.steps)), wave.goal)
        self._wave, self._sieve = wave, sieve
        self.climbs = self.climbs._replace(best=wave.climbs.best, odds=wave.climbs.odds)
        # Rounds are planned for the whole slice, so that a short run is the beginning of a longer one.
        self._planned = wave.slice_end - wave.steps.start
        self._index, self._value = draw(wave.streams, wave.climbs.step, wave.climbs.step + self._planned, self._planned)
        steps = torch.arange(wave.steps.start, wave.slice_end, device=self._index.device)[:, None]
        counter = (steps, wave.streams.targets, wave.streams.repeats, torch.full_like(steps, AUDIT_STREAM))
        self._draws = (philox_reference(wave.streams.seed, *counter)[0].T / (WORD + 1)).cpu().numpy()
        # For each row and place on its list: the step within the slice, and what was gained there.
        self._moments = torch.zeros_like(self.climbs.trace_mark, dtype=torch.int64)
        self._gains = torch.zeros_like(self._moments, dtype=torch.float64)
        self._scored = self._moments.new_zeros(())
        self._audits = [Audit(*fields) for fields in wave.audits.tolist()]
        self._rounds: dict[int, Round] = {}  # of the rows that are in one
        self._reached = np.zeros(len(wave.rows), np.int64)  # the steps within the slice that have been learnt from
        self._listed = np.zeros_like(self._reached)

    def begin(self, score: Tensor, odds: Tensor, top: Tensor) -> None:
        self._wave.begin(score, odds, top)
        self.climbs.end.zero_()

    def propose(self, depth: int) -> tuple[Tensor, Tensor]:
        places = self.climbs.step + torch.arange(depth, device=self._moments.device)[:, None]
        moments = self._moments.T.gather(0, places.clamp(max=len(self.steps) - 1))
        index = self._index.gather(0, moments).where(places < self.climbs.end, -1)
        self._scored += (index >= 0).sum()
        return index.contiguous(), self._value.gather(0, moments).contiguous()

    def judge(self, index: Tensor, value: Tensor, logits: Tensor) -> Kept:
        before = self.climbs.best.clone()
        kept = super().judge(index, value, logits)
        gain = (self.climbs.best - before).nan_to_num(0, 0, 0)
        self._gains.scatter_add_(1, (self.climbs.step - 1).clamp(min=0)[:, None], gain[:, None])
        return kept

    def left(self) -> Tensor:
        """Rows that have come to the end of their lists first get their next round."""
        estimator = self._sieve.estimator
        while True:
            left = super().left()
            resting = (self.climbs.odds >= self.goal.stop_odds).cpu().numpy()
            idle = (left == 0).numpy()
            self._close_rounds([row for row in self._rounds if idle[row]], resting)
            due = (idle & ~resting & (self._reached < len(self.steps))).nonzero()[0].tolist()
            # Where gradients are taken in batches, wait for one to fill, unless a quarter of the wave is idle.
            if not due or len(due) < min(estimator.rows if estimator else 1, np.count_nonzero(~idle) / 3):
                return left
            self._open_rounds(due)

    def horizon(self, left: Tensor) -> int:
        return int(left[left > 0].median())

    def write_back(self) -> int:
        """Bring the real wave up to date, and return how many proposals were scored since the last call."""
        ours, theirs = self.climbs, self._wave.climbs
        row, place = ours.trace_mark.nonzero(as_tuple=True)
        theirs.trace_mark[row, self._moments[row, place]] = ours.trace_mark[row, place]
        theirs.trace_odds[row, self._moments[row, place]] = ours.trace_odds[row, place]
        self._wave.trace_objective[row, self._moments[row, place]] = self.trace_objective[row, place]
        decided = (self._moments.gather(1, (ours.step - 1).clamp(min=0)[:, None])[:, 0] + 1) * (ours.step > 0)
        theirs.step.copy_(self._wave.steps.start + decided.maximum(decided.new_tensor(self._reached)))
        scored = int(self._scored)
        self._scored.zero_()
        return scored

    def _close_rounds(self, rows: list[int], resting: np.ndarray) -> None:
        if not rows:
            return
        places = self.climbs.step.cpu().numpy()
        for row, gains in zip(rows, self._gains[rows].cpu().numpy(), strict=True):
            done = self._rounds.pop(row)
            gains = gains[self._listed[row] - len(done.scored) : places[row]]
            steps = int(done.scored[len(gains) - 1]) + 1 if resting[row] else len(done.steps)
            estimator = self._estimator_at(done.steps.start)
            self._audits[row].learn(done, steps, gains, estimator.costs if estimator else None)
            self._wave.audits[row] = dataclasses.astuple(self._audits[row])
            self._reached[row] += steps

    def _estimator_at(self, moment: int) -> Estimator | None:
        return self._sieve.estimator if self._wave.steps.start + moment >= self._sieve.first_step else None

    def _open_rounds(self, rows: list[int]) -> None:
        screened: dict[int, range] = {}
        for row in rows:
            audit, first = self._audits[row], int(self._reached[row])
            if (estimator := self._estimator_at(first)) and not audit.stands_aside(estimator.costs):
                left = self._planned - first  # which goes in equal rounds
                screened[row] = range(first, first + left // max(round(left / audit.round_length()), 1))
            else:
                self._rounds[row] = round_aside(first, len(self.steps))
        if estimator := self._sieve.estimator:
            for batch in itertools.batched(screened, estimator.rows):
                estimates = self._estimate(estimator, {row: screened[row] for row in batch})
                for row, own in zip(batch, estimates, strict=True):
                    steps = screened[row]
                    whole = self._audits[row].sift(steps, own[: len(steps)], self._draws[row, steps], estimator.costs)
                    self._rounds[row] = whole.until(len(self.steps))
        moments = self._moments[rows].cpu().numpy()
        for row, own in zip(rows, moments, strict=True):
            scored = self._rounds[row].steps.start + self._rounds[row].scored
            own[self._listed[row] : self._listed[row] + len(scored)] = scored
            self._listed[row] += len(scored)
        self._moments[rows] = self._moments.new_tensor(moments)
        self.climbs.end[rows] = self._moments.new_tensor(self._listed[rows])

    def _estimate(self, estimator: Estimator, rounds: dict[int, range]) -> np.ndarray:
        """For each of these rows, the estimates for its steps, and padding."""
        rows = self._moments.new_tensor(list(rounds))
        first, end = self._moments.new_tensor([(steps.start, steps.stop) for steps in rounds.values()]).T
        moments = first + torch.arange(max(map(len, rounds.values())), device=rows.device)[:, None]
        places = (moments.minimum(end - 1), rows)
        index = self._index[places].where(moments < end, -1).contiguous()

        def score(logits: Tensor) -> Tensor:
            return self.score(logits, odds_reference, rows)[0]

        return estimator.gains(self.climbs.images[rows], score, index, self._value[places]).T.cpu().numpy()
