"""What a fooling attack raises, what counts as success, and when a target may rest."""

import dis
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import SpoofError, check_function
from ..kernels.climb.odds import target_odds
from ..models.classifier import Classifier
from ..models.confidence import SOFTMAX, confidence_in, stated_odds
from ..models.features import Features
from ..models.labels import as_list
from ..results.base import predicted_by, succeeds
from ..run.runner import Run

HISTORY_POINTS = 250
_OPTIONAL = ("success", "features", "stop_at_objective")  # in a config only if they are set

Objective = Callable[..., Tensor]  # of logits, targets and, if any are named, features
OddsKernel = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Scores(NamedTuple):
    climbed: Tensor
    odds: Tensor  # the log-odds of the target or, if untargeted, against it
    success: Tensor


class Verdicts(NamedTuple):
    """Of final images."""

    logits: Tensor
    confidence: Tensor
    success: Tensor
    extras: dict[str, Tensor]  # what the user's own functions said


class Goal(NamedTuple):
    objective: Objective | None = None  # raised in place of the log-odds
    stop_at: float | None = None
    success: Objective | None = None  # tested in place of top-1
    feature_names: tuple[str, ...] = ()
    stop_at_objective: float | None = None
    stops_at_success: bool = False
    untargeted: bool = False  # the "target" is a class to leave
    activation: str = SOFTMAX
    features: Features | None = None  # which follow the logits in the model's outputs

    def on(self, classifier: Classifier) -> "Goal":
        return self._replace(activation=classifier.activation, features=classifier.features)

    @property
    def calls_the_user(self) -> bool:
        return self.objective is not None or self.success is not None

    @property
    def hides_odds(self) -> bool:
        """Whether a climb may rest at any confidence, which the kernels are then told is infinite."""
        return self.stops_at_success or self.stop_at_objective is not None

    @property
    def stop_odds(self) -> float:
        """As the kernels hold it. NaN: never stop."""
        if self.stop_at is None:
            return math.inf if self.hides_odds else math.nan
        return float(np.float32(math.log(self.stop_at / (1 - self.stop_at))))

    def scores(self, outputs: Tensor, targets: Tensor, odds_of: OddsKernel = target_odds) -> Scores:
        """Row i is scored for target i modulo the number of targets."""
        logits = self.logits_in(outputs)
        odds, top = stated_odds(logits, targets, *odds_of(logits, targets), self.activation)
        if self.untargeted:
            odds, top = -odds, ~top & ~odds.isnan()
        if not self.calls_the_user:
            return Scores(odds, odds, top)
        targets = targets.repeat(len(outputs) // len(targets))
        climbed = odds if self.objective is None else self.objective_of(outputs, targets)
        return Scores(climbed, odds, top if self.success is None else self._success_of(outputs, targets))

    def odds_for_stopping(self, scores: Scores) -> Tensor:
        odds = scores.odds.masked_fill(scores.success, torch.inf) if self.stops_at_success else scores.odds
        if self.stop_at_objective is None:
            return odds
        return odds.masked_fill(scores.climbed >= self.stop_at_objective, torch.inf)

    def logits_in(self, outputs: Tensor) -> Tensor:
        return self.features.split(outputs)[0] if self.features else outputs

    def objective_of(self, outputs: Tensor, targets: Tensor) -> Tensor:
        value = self._ask("objective", outputs, targets)
        if outputs.requires_grad and not value.requires_grad:
            raise SpoofError("screening follows the objective's gradient, so it must be made of torch operations")
        return value.to(outputs.device, torch.float64).contiguous()

    def verdicts(self, outputs: Tensor, targets: Tensor, device: torch.device) -> Verdicts:
        """All on the CPU. The user's functions are called on `device`, as they were in the search."""
        logits = self.logits_in(outputs)
        success = succeeds(predicted_by(logits, self.activation), targets, not self.untargeted)
        own = {"objective": torch.full_like(targets, math.nan, dtype=torch.float64)} if self.objective else {}
        if self.calls_the_user and not outputs.isnan().all():
            scores = self.scores(outputs.to(device), targets.to(device))
            own = dict.fromkeys(own, scores.climbed.cpu())
            success = scores.success.cpu() if self.success else success
        own |= {"success": success} if self.success else {}
        return Verdicts(logits, confidence_in(logits, targets, self.activation), success, own)

    def confidence(self, odds: Tensor) -> Tensor:
        """In the class."""
        return (-odds if self.untargeted else odds).sigmoid()

    def settings(self) -> dict[str, Any]:
        stop_at = "success" if self.stops_at_success else self.stop_at
        optional = zip(_OPTIONAL, self._optional(), strict=True)
        always = {"stop_at": stop_at, "objective": _name_of(self.objective)}
        return always | {name: value for name, value in optional if value is not None}

    def identity(self, run: Run, targets: Tensor) -> dict[str, Any]:
        """The functions' values on fixed outputs tell them from others, where their names may not."""
        identity: dict[str, Any] = {"targets": targets.tolist()} | dict(zip(_OPTIONAL, self._optional(), strict=True))
        if self.calls_the_user and (run.checkpoint or run.workers.count > 1):
            rows = torch.arange(64, device=run.device)
            width = run.classifier.num_classes + (self.features.width if self.features else 0)
            outputs = (rows[:, None] + torch.arange(width, device=run.device) ** 2).float().sin()
            outputs = outputs * 2.0 ** (rows[:, None] % 8 - 3) + (rows[:, None] % 5 - 2)  # from flat to very sure
            for name, title in (("objective", "the objective's value"), ("success", "the success test's value")):
                if getattr(self, name):
                    value = self._ask(name, outputs, targets.to(run.device)[rows % len(targets)])
                    identity[title] = {"sample": value.double().nan_to_num(0, 0, 0).tolist()}
            if self.success:
                identity["the success test's numbers"] = _numbers_in(self.success)
        return identity

    def _optional(self) -> tuple[Any, ...]:
        return _name_of(self.success), list(self.feature_names) or None, self.stop_at_objective

    def _success_of(self, outputs: Tensor, targets: Tensor) -> Tensor:
        passed = self._ask("success", outputs, targets)
        if passed.dtype is not torch.bool:
            raise SpoofError(f"success must give booleans, not {passed.dtype}")
        return passed.to(outputs.device) & ~outputs.isnan().any(1)

    def _ask(self, name: str, outputs: Tensor, targets: Tensor) -> Tensor:
        logits, *features = self.features.split(outputs) if self.features else [outputs]
        value = torch.as_tensor(getattr(self, name)(logits, targets, *features))
        if value.shape != (len(outputs),):
            raise SpoofError(f"{name} must give one score an image, ({len(outputs)},), not {tuple(value.shape)}")
        return value


def make_goal(
    objective: Objective | None, stop_at: float | str | None, success: Objective | None = None,
    features: Sequence[str] | str | None = None, stop_at_objective: float | None = None,
) -> Goal:  # fmt: skip
    names = [] if features is None else as_list(features)
    if not all(isinstance(name, str) for name in names):
        raise SpoofError(f"features must be names of the model's outputs or layers, not {features!r:.60}")
    if names and objective is None and success is None:
        raise SpoofError("features are handed to an objective or a success test: give one of those")
    for name, function in (("objective", objective), ("success", success)):
        check_function(name, function, "logits", "targets", *["features"] * bool(names))
    at_success = isinstance(stop_at, str) and stop_at == "success"
    if not (stop_at is None or at_success or (isinstance(stop_at, numbers.Real) and 0 < float(stop_at) < 1)):
        raise SpoofError(f'stop_at is a confidence between 0 and 1, such as 0.99, or "success", not {stop_at!r}')
    if stop_at_objective is not None:
        if objective is None:
            raise SpoofError("stop_at_objective needs an objective")
        if not (isinstance(stop_at_objective, numbers.Real) and math.isfinite(stop_at_objective)):
            raise SpoofError(f"stop_at_objective must be a finite number, not {stop_at_objective!r}")
        stop_at_objective = float(stop_at_objective)
    confidence = None if stop_at is None or at_success else float(stop_at)
    return Goal(objective, confidence, success, tuple(dict.fromkeys(names)), stop_at_objective, at_success)


def _name_of(function: Objective | None) -> str | None:
    return None if function is None else getattr(function, "__name__", type(function).__name__)


def _numbers_in(test: Any) -> str:
    """Those that it holds or names. A test is false on most outputs, so its threshold does not show in a sample."""
    values = [
        *getattr(test, "__dict__", {}).values(),
        *getattr(getattr(test, "__self__", None), "__dict__", {}).values(),
    ]
    if isinstance(test, functools.partial):
        values, test = [*test.args, *test.keywords.values()], test.func
    if inspect.isfunction(test) or inspect.ismethod(test):
        named = inspect.getclosurevars(test)
        values += [*test.__code__.co_consts, *(test.__defaults__ or ())]
        values += [value for _, value in sorted({**named.globals, **named.nonlocals}.items())]
        # Python 3.14 keeps small whole numbers in the instructions.
        values += [step.argval for step in dis.get_instructions(test) if step.opname == "LOAD_SMALL_INT"]
    scalars = [value for value in values if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()]
    return ", ".join(sorted({f"{float(value):.4g}" for value in scalars}))
