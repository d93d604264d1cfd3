"""A wave: the climbs that advance through one slice of steps together."""

import numpy as np
import torch
from torch import Tensor

from ...kernels.climb.advance import Climbs, Kept, Scored, advance_
from ...kernels.climb.draw import Streams, draw
from ...kernels.climb.odds import target_odds
from ...pixel_budget import PixelBudget
from ..goal import Goal, OddsKernel


class Wave:
    def __init__(self, rows: Tensor, streams: Streams, images: Tensor, steps: range, goal: Goal) -> None:
        self.rows, self.streams, self.steps, self.goal = rows, streams, steps, goal
        self.slice_end = steps.stop  # later, if the budget cuts the slice short
        count = len(rows)
        device = images.device
        self.effective_steps: Tensor | None = (
            None  # in the grouped search: when each accepted proposal's group was kept
        )
        self.budget: PixelBudget | None = None
        self.audits = np.empty((count, 0))  # under a sieve: the fields of each row's `Audit`
        self.climbs = Climbs(
            images=images,
            step=torch.full((count,), steps.start, device=device),
            end=torch.full((count,), steps.stop, device=device),
            best=torch.empty(count, dtype=torch.float64, device=device),
            odds=torch.empty(count, dtype=torch.float32, device=device),
            trace_odds=torch.zeros((count, len(steps)), dtype=torch.float32, device=device),
            trace_mark=torch.zeros((count, len(steps)), dtype=torch.int8, device=device),
        )
        self.trace_objective = torch.full_like(self.climbs.trace_odds, torch.nan)  # read where `trace_mark` is set

    def begin(self, score: Tensor, odds: Tensor, top: Tensor) -> None:
        """Take the fresh scores of the current images as the ones to beat."""
        self.start_top = top
        self.start_objective = score.clone() if self.goal.objective else torch.full_like(score, torch.nan)
        self.climbs.best.copy_(score.where(~score.isnan(), -torch.inf))
        self.start_odds = self.climbs.odds.copy_(odds).clone()
        self.climbs.end.masked_fill_(self.start_odds >= self.goal.stop_odds, self.steps.start)

    def left(self) -> Tensor:
        """How many proposals each row has yet to decide, on the host."""
        return (self.climbs.end - self.climbs.step).cpu()

    def horizon(self, left: Tensor) -> int:
        """How many proposals of a row may go by before `left` is asked again."""
        return int(left.max())

    def propose(self, depth: int) -> tuple[Tensor, Tensor]:
        return draw(self.streams, self.climbs.step, self.climbs.end, depth)

    def judge(self, index: Tensor, value: Tensor, logits: Tensor) -> Kept:
        scored = Scored(index, value, *self.score(logits))
        kept = advance_(self.climbs, scored, self.steps.start, self.goal.stop_odds)
        if self.goal.objective:
            moment = (self.climbs.step - self.steps.start - 1).clamp(min=0)
            self.trace_objective.scatter_(1, moment[:, None], self.climbs.best.float()[:, None])
        return kept

    def score(
        self, logits: Tensor, odds_of: OddsKernel = target_odds, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What is climbed, the log-odds that `stop_odds` is set against, and whether the attack has succeeded."""
        scores = self.goal.scores(logits, self.streams.targets if rows is None else self.streams.targets[rows], odds_of)
        return scores.climbed, self.goal.odds_for_stopping(scores), scores.success
