"""Score a proposal by carrying only its difference from the current image through the network."""

from typing import Protocol

import torch
from torch import Tensor

from ...kernels.climb.advance import Kept
from ...kernels.cpu import instruction_set
from ...kernels.dispatch import uses_triton
from ..job import Job
from ..probe import extreme_images
from ..protocol import EditEvaluator
from ..waves import best_depth, even_wave_size, fit_gpu_wave
from .cpu import CpuExecutor, borrow_bases
from .gpu import GpuExecutor
from .gpu_memory import bytes_needed
from .gpu_tuning import seconds_to_spend, tune
from .outlook import NON_ZERO, limit_of, values_in_flight
from .plan import Plan

_CPU_BUDGET = 1.5e9  # bytes of bases and of differences in flight


class Executor(Protocol):
    def rebuild(self, images: Tensor) -> list[Tensor]:
        """Compute the bases of these images afresh, and return the plan's outputs."""

    def propagate(self, index: Tensor, change: Tensor) -> list[Tensor]:
        """The outputs for changes shaped (depth, rows, *plan.box): Δ, or base + Δ if the plan has a tail."""

    def commit(self, depth: Tensor) -> None:
        """Add the Δ of each row's proposal at this depth (−1: none) to its bases."""


class DeltaEvaluator(EditEvaluator):
    has_rough_form = False  # whether the weights are also packed in 16 bits

    def __init__(self, job: Job, plan: Plan, precision: str) -> None:
        self.plan, self._fixed_depth = plan, job.speculation
        self._tail_batch = job.dense_batch()
        self.capturable = job.device.type == "cuda"
        self.executor = self._on_gpu(job, precision) if uses_triton(job.device) else self._on_cpu(job)
        kernels = "Triton" if uses_triton(job.device) else instruction_set()
        self.note = ", ".join(filter(None, [f"{kernels} kernels", limit_of(plan)]))

    def _on_cpu(self, job: Job) -> Executor:
        plan = self.plan
        borrow_bases(plan)
        work = plan.multiply_adds(windowed=True) * NON_ZERO + 40 * values_in_flight(plan)
        # A pass reads the weights from memory once, however many proposals share it.
        self._overhead = (6 * plan.weight_values() + 1e7) / work
        wanted = max(8 * torch.get_num_threads(), min(24 * self._overhead, 256))
        room = _CPU_BUDGET / 4 / (plan.base_values() + values_in_flight(plan))
        self.batch_size = job.batch_size or int(max(min(wanted, 4 * room), job.speculation or 1))
        self.wave_size = even_wave_size(job.rows, min(self.batch_size // (job.speculation or 1), int(room)))
        self.burst = max(1, min(int(3e9 / (work * self.batch_size)), 32))
        if job.model.is_heavy:
            # Each row's bases cost a dense pass, so a short job is timed more roughly.
            self.rows_to_time = max(2 * torch.get_num_threads(), job.queries // 1000)
        return CpuExecutor(plan, self.wave_size, self.has_rough_form)

    def _on_gpu(self, job: Job, precision: str) -> Executor:
        sizes = (*bytes_needed(self.plan, precision), self.plan.multiply_adds(windowed=True))
        self.wave_size, self._fixed_depth, self.burst = fit_gpu_wave(job, *sizes)
        self.batch_size = self.wave_size * self._fixed_depth
        samples = self.plan.first_inputs(extreme_images(job), self._tail_batch)
        executor = GpuExecutor(self.plan, precision, self.wave_size, self.batch_size, samples)
        tune(executor, seconds_to_spend(executor, job.queries))
        return executor

    def begin(self, images: Tensor, targets: Tensor) -> Tensor:
        self._images = images
        outputs = self.executor.rebuild(self.plan.first_inputs(images, self._tail_batch))
        self._logits = self.plan.finish(outputs, self._tail_batch) if self.plan.tail else outputs[0].flatten(1).double()
        return self._logits

    def depth(self, climbing: Tensor, acceptance: float) -> int:
        rows = int(climbing.count_nonzero())
        return self._fixed_depth or best_depth(rows, acceptance, self._overhead, self.batch_size // rows)

    def query(self, index: Tensor, value: Tensor) -> Tensor:
        return self._score(*self.plan.changes(self._images, index, value))

    def commit(self, kept: Kept) -> None:
        self.executor.commit(kept.depth)
        if not self.plan.tail:
            self._logits.copy_(kept.chosen(self._candidates, self._logits))

    def _score(self, index: Tensor, change: Tensor) -> Tensor:
        outputs = self.executor.propagate(index, change)
        if self.plan.tail:
            return self.plan.finish(outputs, self._tail_batch)
        # In fp64 the sum keeps every bit of Δ that matters, so comparing scores decides on the gain itself.
        self._candidates = self._logits + outputs[0].reshape(*index.shape, -1)
        return self._candidates.flatten(0, 1)
