"""The climb under `max_pixels`, on any evaluator.

A trade is two distant edits. The evaluator is therefore given each image with the offered location restored already,
so that a proposal is one edit of that, and must beat the score of the whole image.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...evaluate.protocol import EditEvaluator
from ...kernels.climb.advance import Kept
from ...pixel_budget import TURN, PixelBudget
from .algorithm import climb
from .wave import Wave


def trading_climb(wave: Wave, evaluator: EditEvaluator, budget: PixelBudget) -> Iterator[int]:
    evaluator.capturable = False  # edits between the steps would replace tensors that a graph holds
    trading = _Trading(wave, evaluator, budget)
    for count in climb(trading, evaluator):
        yield count + trading.uncounted_calls()


class _Trading(Wave):
    """It shares all but its images and ends with the real wave. A row pauses when its offer has to change."""

    def __init__(self, wave: Wave, evaluator: EditEvaluator, budget: PixelBudget) -> None:
        super().__init__(wave.rows, wave.streams, wave.climbs.images, wave.steps, wave.goal)
        self._wave, self._evaluator, self._budget = wave, evaluator, budget
        images = wave.climbs.images
        self.climbs = wave.climbs._replace(images=images.clone(), end=wave.climbs.step.clone())
        self.trace_objective = wave.trace_objective
        self._offered = torch.full(images.shape[:2], -1, device=images.device)
        self._calls = 0

    def begin(self, score: Tensor, odds: Tensor, top: Tensor) -> None:
        self._wave.begin(score, odds, top)

    def judge(self, index: Tensor, value: Tensor, logits: Tensor) -> Kept:
        kept = super().judge(index, value, logits)
        rows = (kept.depth >= 0).nonzero()[:, 0]
        self._wave.climbs.images[rows] = self.climbs.images[rows]
        self._offered[rows] = -1
        self.climbs.end[rows] = self.climbs.step[rows]
        return kept

    def left(self) -> Tensor:
        """Rows that have paused first get their next offer."""
        state = self.climbs
        going = (state.step < self.steps.stop) & ~(state.odds >= self.goal.stop_odds)
        if len(rows := (going & (state.step >= state.end)).nonzero()[:, 0]):
            whole = self._wave.climbs.images[rows]
            withdrawn = self._offered[rows]
            self._edit(rows, withdrawn, whole.flatten(1).gather(1, withdrawn.clamp(min=0)))
            offered, clean = self._budget.offered(whole, rows, state.step[rows])
            self._edit(rows, offered, clean)
            self._offered[rows] = offered
            state.end[rows] = ((state.step[rows] // TURN + 1) * TURN).clamp(max=self.steps.stop)
        return super().left()

    def horizon(self, left: Tensor) -> int:
        return 1

    def uncounted_calls(self) -> int:
        calls, self._calls = self._calls, 0
        return calls

    def _edit(self, rows: Tensor, index: Tensor, value: Tensor) -> None:
        """Both are (rows, channels). The values that are to be written go first, so that they share a pass."""
        index, order = index.sort(dim=1, descending=True)
        for own, new in zip(index.T, value.gather(1, order).T, strict=True):
            if (own >= 0).any():
                places = torch.full_like(self.climbs.step, -1).index_copy_(0, rows, own)
                self._calls += self._evaluator.edit(
                    self.climbs.images, places, torch.zeros_like(self.climbs.odds).index_copy_(0, rows, new)
                )
