"""What MAP-Elites knows of each cell's elite, other than its genes. It stays on the device."""

import math

import torch
from torch import Tensor

from ...results.result import History
from ..goal import HISTORY_POINTS, Goal, Verdicts

_FIELDS = ("best", "logits", "founders", "accepted", "first_success")
_PAST = ("past_odds", "past_top", "past_objective")


class Archive:
    def __init__(self, targets: Tensor, width: int, goal: Goal) -> None:
        self.targets, self.goal = targets, goal
        self.generation = 0  # how many are done
        self.best = torch.full_like(targets, -math.inf, dtype=torch.float64)  # +∞ once a cell rests
        self.logits = torch.full((len(targets), width), math.nan, dtype=torch.float32, device=targets.device)
        self.founders = torch.full_like(targets, -1)  # the first elites, as children of generation 0
        self.accepted = torch.zeros_like(targets)
        self.first_success = torch.full_like(targets, -1)
        self._past: dict[int, tuple[Tensor, ...]] = {}  # log-odds, success and objective, by generation

    def record_generation(self, winners: Tensor, logits: Tensor) -> None:
        """Note a generation's winners, given all its children's logits."""
        won = winners >= 0
        self.logits = logits[winners].where(won[:, None], self.logits)
        if self.generation == 0:
            self.founders = winners
        else:
            self.accepted += won
        self.generation += 1
        scores = self.goal.scores(self.logits, self.targets)
        self.first_success.masked_fill_(scores.success & (self.first_success < 0), self.generation)
        self.best.masked_fill_(self.goal.odds_for_stopping(scores) >= self.goal.stop_odds, math.inf)
        # The spacing doubles as the run grows, so the history does not depend on the budget.
        spacing = 1 << ((self.generation - 1) // HISTORY_POINTS).bit_length()
        if (self.generation - 1) % spacing == 0:
            self._past = {step: point for step, point in self._past.items() if (step - 1) % spacing == 0}
            self._past[self.generation] = scores.odds.float(), scores.success, scores.climbed.float()

    def all_reached(self) -> bool:
        return not math.isnan(self.goal.stop_odds) and bool((self.best == math.inf).all())

    def confidence(self) -> Tensor:
        plain = self.goal._replace(objective=None, success=None)
        return plain.scores(self.logits, self.targets).odds.sigmoid().float()

    def history(self, final: Verdicts) -> tuple[History, Tensor]:
        """With that of the objective."""
        points = {step: (odds.sigmoid(), *others) for step, (odds, *others) in self._past.items()}
        if not (points and final.logits.isnan().all()):
            points[self.generation] = final.confidence, final.success, final.extras.get("objective", final.confidence)
        columns = [torch.stack([point.cpu() for point in column], 1) for column in zip(*points.values(), strict=True)]
        return History(torch.tensor(list(points), device="cpu"), *columns[:2]), columns[2].float()

    def state(self) -> dict[str, Tensor]:
        state = {name: getattr(self, name) for name in _FIELDS}
        state["generations"] = torch.tensor([*self._past, self.generation], device="cpu")
        for name, column in zip(_PAST, zip(*self._past.values(), strict=True), strict=False):
            state[name] = torch.stack(column)
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        device = self.targets.device
        for name in _FIELDS:
            setattr(self, name, state[name].to(device, copy=True))
        *steps, self.generation = state["generations"].tolist()
        if steps:
            known = {"past_objective": torch.full_like(state["past_odds"], math.nan)} | state  # 0.2.0 kept none
            self._past = {step: tuple(known[name][i].to(device) for name in _PAST) for i, step in enumerate(steps)}
