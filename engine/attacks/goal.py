"""What a fooling attack raises, and when a target may rest."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import SpoofError, check_function
from ..models.confidence import SOFTMAX
from ..run.runner import Run

HISTORY_POINTS = 250

Objective = Callable[[Tensor, Tensor], Tensor]


class Goal(NamedTuple):
    objective: Objective | None = None  # raised in place of the log-odds
    stop_at: float | None = None
    activation: str = SOFTMAX
    untargeted: bool = False  # the "target" is a class to leave
    stops_at_success: bool = False

    def as_climbed(self, odds: Tensor, top: Tensor) -> tuple[Tensor, Tensor]:
        """From the class's log-odds and whether it is top-1: the log-odds to raise, and whether that is success."""
        return (-odds, ~top & ~odds.isnan()) if self.untargeted else (odds, top)

    def confidence(self, climbed: Tensor) -> Tensor:
        """In the class."""
        return (-climbed if self.untargeted else climbed).sigmoid()

    @property
    def stop_odds(self) -> float:
        """As the kernels hold it. NaN: never stop."""
        if self.stops_at_success:
            return math.inf  # which a success counts as
        return math.nan if self.stop_at is None else float(np.float32(math.log(self.stop_at / (1 - self.stop_at))))

    def settings(self) -> dict[str, Any]:
        name = None if self.objective is None else getattr(self.objective, "__name__", type(self.objective).__name__)
        stop_at = "success" if self.stops_at_success else self.stop_at and float(self.stop_at)
        return {"stop_at": stop_at, "objective": name}

    def identity(self, run: Run, targets: Tensor) -> dict[str, Any]:
        """The objective's value on fixed logits tells it from others, where its name may not."""
        identity: dict[str, Any] = {"targets": targets.tolist()}
        if self.objective and (run.checkpoint or run.workers.count > 1):
            rows = torch.arange(64, device=run.device)
            logits = (rows[:, None] + torch.arange(run.classifier.num_classes, device=run.device) ** 2).float().sin()
            logits = logits * 2.0 ** (rows[:, None] % 8 - 3) + (rows[:, None] % 5 - 2)  # from flat to very sure
            value = torch.as_tensor(self.objective(logits, targets.to(run.device)[rows % len(targets)]))
            identity["the objective's value"] = {"sample": value.nan_to_num(0, 0, 0).flatten().tolist()}
        return identity


def make_goal(objective: Objective | None, stop_at: float | str | None) -> Goal:
    check_function("objective", objective, "logits", "targets")
    if stop_at is not None and not (isinstance(stop_at, int | float | np.floating) and 0 < stop_at < 1):
        raise SpoofError(f"stop_at is a confidence between 0 and 1, such as 0.99, not {stop_at!r}")
    return Goal(objective, stop_at if stop_at is None else float(stop_at))
