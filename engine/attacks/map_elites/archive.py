"""What MAP-Elites knows of each cell's elite, other than its genes. It stays on the device."""

import math

import torch
from torch import Tensor

from ...kernels.climb.odds import target_odds
from ...models.confidence import confidence_in, stated_odds
from ...results.base import predicted_by
from ...results.result import History
from ..goal import HISTORY_POINTS, Goal

_FIELDS = ("best", "logits", "founders", "accepted", "first_success")


class Archive:
    def __init__(self, targets: Tensor, classes: int, goal: Goal) -> None:
        self.targets, self.goal = targets, goal
        self.generation = 0  # how many are done
        self.best = torch.full_like(targets, -math.inf, dtype=torch.float64)  # +∞ once a cell rests
        self.logits = torch.full((len(targets), classes), math.nan, dtype=torch.float32, device=targets.device)
        self.founders = torch.full_like(targets, -1)  # the first elites, as children of generation 0
        self.accepted = torch.zeros_like(targets)
        self.first_success = torch.full_like(targets, -1)
        self._past: dict[int, tuple[Tensor, Tensor]] = {}  # log-odds and success, by generation

    def record_generation(self, winners: Tensor, logits: Tensor) -> None:
        """Note a generation's winners, given all its children's logits."""
        won = winners >= 0
        self.logits = logits[winners].where(won[:, None], self.logits)
        if self.generation == 0:
            self.founders = winners
        else:
            self.accepted += won
        self.generation += 1
        odds, top = self._odds()
        self.first_success.masked_fill_(top & (self.first_success < 0), self.generation)
        self.best.masked_fill_(odds >= self.goal.stop_odds, math.inf)
        # The spacing doubles as the run grows, so the history does not depend on the budget.
        spacing = 1 << ((self.generation - 1) // HISTORY_POINTS).bit_length()
        if (self.generation - 1) % spacing == 0:
            self._past = {step: point for step, point in self._past.items() if (step - 1) % spacing == 0}
            self._past[self.generation] = odds.float(), top

    def all_reached(self) -> bool:
        return not math.isnan(self.goal.stop_odds) and bool((self.best == math.inf).all())

    def confidence(self) -> Tensor:
        return self._odds()[0].sigmoid().float()

    def history(self, final_logits: Tensor) -> History:
        targets = self.targets.cpu()
        points = {step: (odds.cpu().sigmoid(), top.cpu()) for step, (odds, top) in self._past.items()}
        if not (points and final_logits.isnan().all()):
            fooled = predicted_by(final_logits, self.goal.activation) == targets
            points[self.generation] = confidence_in(final_logits, targets, self.goal.activation), fooled
        confidence, success = (torch.stack(column, 1) for column in zip(*points.values(), strict=True))
        return History(torch.tensor(list(points), device="cpu"), confidence, success)

    def state(self) -> dict[str, Tensor]:
        state = {name: getattr(self, name) for name in _FIELDS}
        state["generations"] = torch.tensor([*self._past, self.generation], device="cpu")
        for name, column in zip(("past_odds", "past_top"), zip(*self._past.values(), strict=True), strict=False):
            state[name] = torch.stack(column)
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        device = self.targets.device
        for name in _FIELDS:
            setattr(self, name, state[name].to(device, copy=True))
        *steps, self.generation = state["generations"].tolist()
        self._past = {
            s: (state["past_odds"][i].to(device), state["past_top"][i].to(device)) for i, s in enumerate(steps)
        }

    def _odds(self) -> tuple[Tensor, Tensor]:
        return stated_odds(self.logits, self.targets, *target_odds(self.logits, self.targets), self.goal.activation)
