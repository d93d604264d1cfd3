"""On a CPU: reject the clear losers after a rough pass in 16 bits, and score the rest in fp32.

Whatever is accepted was scored and committed in fp32, so the climb is that of the fp32 path, bit for bit.
"""

import collections
import math
import statistics
import time

from torch import Tensor

from ...kernels.climb.odds import target_odds
from ..job import Job
from .cpu import CpuExecutor, reads_lists
from .evaluator import DeltaEvaluator
from .plan import Plan

SIFTED = "int16+fp32"
_SAMPLE = 64  # proposals that are scored both ways, in each slice, before the rough gain is trusted
_TIMED_PASSES = 3
_MARGIN = 12  # in root mean square errors; ReLU gives them long tails
_SMALL_PASS = 1.15  # what a proposal costs in a pass of a few, against a full one
_LEAST_WORK = 1e7  # multiply-adds a query, for a second pass to cost little more than its arithmetic
_LEAST_QUERIES = 2000  # to repay packing the weights twice


def worth_sifting(job: Job, plan: Plan) -> bool:
    listed = [number for number, stage in enumerate(plan.stages) if reads_lists(plan, stage)]
    work = sum(plan.stage_multiply_adds(number, windowed=True) for number in listed)
    return job.queries >= _LEAST_QUERIES and work >= max(_LEAST_WORK, plan.multiply_adds(windowed=True) / 2)


class SiftingEvaluator(DeltaEvaluator):
    """It steps aside while so many proposals pass, as early in a climb, that two passes cost more than one."""

    executor: CpuExecutor
    tolerance = 1e-4
    has_rough_form = True
    rejection_cost = 0.7

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan, "fp32")
        self._rough_costs: collections.deque[float] = collections.deque(maxlen=15)  # as shares of an fp32 pass
        self._passing = 0.5

    def begin(self, images: Tensor, targets: Tensor) -> Tensor:
        self._targets = targets
        self._squared_error = 0.0
        self._compared = 0
        return super().begin(images, targets)

    def sifted_query(self, index: Tensor, value: Tensor) -> Tensor:
        index, change = self.plan.changes(self._images, index, value)
        if self._compared < _SAMPLE or len(self._rough_costs) < _TIMED_PASSES:
            return self._both_ways(index, change)
        if not self._saves_time():
            logits = self._score(index, change)
            self._passes(index, *self._gains(self._candidates))
            return logits
        gain, size = self._rough_gains(index, change)
        passes = self._passes(index, gain, size)
        logits = self._score(index.where(passes, -1), change)
        self._compare(gain, size, passes)
        return logits

    def _saves_time(self) -> bool:
        return statistics.median(self._rough_costs) + _SMALL_PASS * self._passing < 1

    def _both_ways(self, index: Tensor, change: Tensor) -> Tensor:
        began = time.perf_counter()
        gain, size = self._rough_gains(index, change)
        between = time.perf_counter()
        logits = self._score(index, change)
        self._rough_costs.append((between - began) / (time.perf_counter() - between))
        self._compare(gain, size, index >= 0)
        self._passes(index, gain, size)
        return logits

    def _rough_gains(self, index: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        (delta,) = self.executor.propagate(index, change, rough=True)
        return self._gains(self._logits + delta.reshape(*index.shape, -1))

    def _gains(self, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Each one's gain in log-odds, and the size of its change to the logits, which its error grows with."""
        odds = target_odds(candidates.flatten(0, 1), self._targets)[0].view(candidates.shape[:2])
        return odds - target_odds(self._logits, self._targets)[0], (candidates - self._logits).norm(dim=2)

    def _passes(self, index: Tensor, gain: Tensor, size: Tensor) -> Tensor:
        """Those that are no clear losers, as a gain that is not finite never is. Their share is noted."""
        margin = _MARGIN * math.sqrt(self._squared_error / max(self._compared, 1))
        passes = (index >= 0) & ~(gain.isfinite() & (gain < -margin * size))
        changing = size != 0
        # Over about the last two hundred proposals.
        self._passing = (200 * self._passing + int((passes & changing).sum())) / (200 + int(changing.sum()))
        return passes

    def _compare(self, rough_gain: Tensor, size: Tensor, scored: Tensor) -> None:
        errors = ((rough_gain - self._gains(self._candidates)[0]) / size)[scored]
        errors = errors[errors.isfinite()]
        self._squared_error += float(errors.square().sum())
        self._compared += len(errors)
