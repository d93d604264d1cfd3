"""The sieve's two estimators, which of them serves a model, and from what step it is worth having."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import SpoofError, cause_of
from ...kernels.dispatch import uses_triton
from ..backend import Cost
from ..delta.cpu import CpuExecutor
from ..delta.evaluator import DeltaEvaluator
from ..delta.gpu import GpuExecutor
from ..delta.outlook import delta_work, dense_work, map_values
from ..delta.plan import Plan
from ..delta.planner import make_plan
from ..job import Job
from ..probe import extreme_images
from ..protocol import Costs, EditEvaluator, Estimator
from .follower import Follower
from .narrowing import narrowed
from .slopes import SlopeFinder

_BREADTHS = (0.7, 0.55, 0.4)  # the first is taken whose estimate costs at most this share of an exact evaluation
_ESTIMATE_SHARE = 1 / 6
_TOKENS = 4  # that a proposal is followed in: its own, and those that attention moves most
_GRADIENT_PASSES = 2.4
_GRADIENT_WORK_PER_VALUE = 250  # in multiply-adds, since a backward pass keeps and reads every map
_FIRST_STEP = 256  # on a blank image, each accepted change turns the gradient
LEAST_WORK = 2e7  # multiply-adds a query, for a round's bookkeeping to be small beside it
_MULTIPLY_ADDS_A_SECOND = {"cpu": 7e10, "cuda": 1e14}
_SET_UP = Cost(headroom=1, fixed=0.5, per_module=0.003, per_gigabyte=5)
_PATIENCE = 12  # a run must have lasted this many times the set-up, so that one which then ends loses little


class WindowEstimator(Estimator):
    """For convolutional networks: the delta executors, on narrow windows."""

    def __init__(self, job: Job, plan: Plan, exact_work: float) -> None:
        on_gpu = uses_triton(job.device)
        for breadth in _BREADTHS:
            self._plan = narrowed(plan, breadth)
            if (work := delta_work(self._plan, not on_gpu)) <= _ESTIMATE_SHARE * exact_work:
                break
        gradient = _GRADIENT_PASSES * plan.multiply_adds(windowed=False) + _GRADIENT_WORK_PER_VALUE * map_values(plan)
        self.costs = Costs(gradient / exact_work, work / exact_work)
        self.rows = _rows_at_once(job)
        self._slots = (32 if on_gpu else 128) * self.rows
        self._find_slopes = SlopeFinder(plan, job.device)
        self._executor: CpuExecutor | GpuExecutor
        if on_gpu:
            samples = plan.first_inputs(extreme_images(job), self.rows)
            self._executor = GpuExecutor(self._plan, "fp16", self.rows, self._slots, samples)
            self._executor.keep_journals(True)
        else:
            self._executor = CpuExecutor(self._plan, rows=0, has_rough_form=True)

    def gains(self, images: Tensor, score: Callable[[Tensor], Tensor], index: Tensor, value: Tensor) -> Tensor:
        slopes = self._find_slopes(self._plan.first_inputs(images, self.rows), score)
        self._executor.take_slopes(slopes[: len(self._plan.stages)])
        count = math.ceil(len(index) / (self._slots // len(images)))
        parts = zip(index.tensor_split(count), value.tensor_split(count), strict=True)
        return torch.cat([self._executor.estimate(*self._plan.changes(images, *part)) for part in parts])


class TokenEstimator(Estimator):
    """For transformers, and whatever else the delta plan does not cover."""

    def __init__(self, job: Job, exact_work: float) -> None:
        passes = job.model.multiply_adds / exact_work
        self.costs = Costs(_GRADIENT_PASSES * passes, _ESTIMATE_SHARE * passes)
        self.rows = _rows_at_once(job)
        self._classifier = job.model.classifier
        self._follower = Follower(job.model.gradient_graph, job.model.blank(self.rows), _TOKENS)

    def gains(self, images: Tensor, score: Callable[[Tensor], Tensor], index: Tensor, value: Tensor) -> Tensor:
        rows = len(images)
        inputs = self._classifier.normalise(F.pad(images, (0, 0, 0, 0, 0, 0, 0, self.rows - rows)))
        cache = self._follower.look(inputs, lambda logits: score(logits[:rows]))
        place = index.clamp(min=0) + images[0].numel() * torch.arange(rows, device=index.device)
        change = value - images.flatten()[place]
        if self._classifier.std:
            change /= change.new_tensor(self._classifier.std)[index // images[0, 0].numel()]
        gains = torch.zeros_like(change)
        for live in (index >= 0).flatten().nonzero()[:, 0].split(64 * self.rows):
            gains.view(-1)[live] = self._follower.gains(cache, place.flatten()[live], change.flatten()[live])
        return gains


def _rows_at_once(job: Job) -> int:
    """On a CPU one, so that no climb's estimates depend on which others are due."""
    return max(min(job.dense_batch() // 32, job.rows), 1) if uses_triton(job.device) else 1


def first_screened_step(job: Job, exact: EditEvaluator, targets: int) -> int | None:
    """None if the model is too light for a screen to save anything. It does not depend on the budget."""
    work = _exact_work(job, exact)
    if work < LEAST_WORK or work * targets < job.model.overhead * job.model.multiply_adds:
        return None
    steps = _PATIENCE * _SET_UP.seconds(job) * _MULTIPLY_ADDS_A_SECOND[job.device.type] / (work * targets)
    return max(math.ceil(steps), _FIRST_STEP)


def make_estimator(job: Job, exact: EditEvaluator) -> Estimator:
    """It is tried once, so that a model with no gradient is refused before the climb."""
    try:
        estimator = _suited_to(job, exact)
        estimator.costs = estimator.costs._replace(rejection=exact.rejection_cost)
        index = torch.zeros((1, 1), dtype=torch.int64, device=job.device)
        estimator.gains(job.model.blank(1), lambda logits: logits[:, 0], index, index + 1.0)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise SpoofError(f"{job.model.classifier.name} cannot be screened: {cause_of(error)}") from error
    job.model.probe_queries += 1
    return estimator


def _suited_to(job: Job, exact: EditEvaluator) -> Estimator:
    plan = job.model.plan(make_plan)
    if 2 * plan.tail_multiply_adds > plan.multiply_adds(windowed=False):
        return TokenEstimator(job, _exact_work(job, exact))
    return WindowEstimator(
        job, plan, _exact_work(job, exact) if isinstance(exact, DeltaEvaluator) else dense_work(plan)
    )


def _exact_work(job: Job, exact: EditEvaluator) -> float:
    if isinstance(exact, DeltaEvaluator):
        return delta_work(exact.plan, skips_zeros=not uses_triton(job.device))
    return job.model.multiply_adds
