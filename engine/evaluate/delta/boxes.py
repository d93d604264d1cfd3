"""The delta executors on images that differ from a stored one inside a box."""

import collections
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ...errors import SpoofError
from ...kernels.dispatch import uses_triton
from ..job import Job
from ..probe import TOLERANCE, extreme_images, require_close
from .cpu import CpuExecutor, borrow_bases
from .gpu import GpuExecutor
from .gpu_memory import bytes_needed
from .outlook import delta_work, dense_work, values_in_flight
from .plan import Pair, Plan
from .widening import BoxPlan, widened

MOST_COMMITS = 256  # to a row, before its bases are computed afresh, so that rounding cannot build up
_MOST_ROWS = 1024
_LEAST_SPEEDUP = 1.3
_PASS_WORK = {"cpu": 3e7, "cuda": 1e11}  # what a pass costs beyond its arithmetic, in multiply-adds


def largest_box(shape: Sequence[int]) -> Pair:
    """Room is kept for the windows of a box up to this size. A larger one saves too little."""
    return math.ceil(shape[-2] / 2), math.ceil(shape[-1] / 2)


class BoxPlans:
    """One plan for each of a few sizes of box, and which of them beat a dense pass. That is counted, not timed."""

    def __init__(self, plan: Plan, device: torch.device, forced: bool) -> None:
        self.plan, self._device, self._forced = plan, device, forced
        self._largest = largest_box(plan.canvas_size)
        self._plans: dict[Pair, tuple[BoxPlan, float]] = {}
        self._dense_work = dense_work(plan)

    def holding(self, size: Pair) -> BoxPlan:
        return self._with_work(size)[0]

    def pays(self, size: Pair, count: int) -> bool:
        """Whether `count` boxes of this size are cheaper as differences than as whole images."""
        if size[0] > self._largest[0] or size[1] > self._largest[1]:
            return False
        work = _LEAST_SPEEDUP * self._with_work(size)[1] + _PASS_WORK[self._device.type] / count
        return self._forced or work < self._dense_work

    def _with_work(self, size: Pair) -> tuple[BoxPlan, float]:
        height, width = (min(_rounded_up(side), most) for side, most in zip(size, self._largest, strict=True))
        if (height, width) not in self._plans:
            plan = widened(self.plan, (height, width))
            self._plans[height, width] = plan, delta_work(plan, skips_zeros=not uses_triton(self._device))
        return self._plans[height, width]


def _rounded_up(side: int) -> int:
    """To three significant bits."""
    step = 1 << max(side.bit_length() - 3, 0)
    return math.ceil(side / step) * step


class BoxEvaluator:
    """Each of its rows stores an image. It has `job.rows` of them, or as many as fit in `memory` bytes."""

    def __init__(self, job: Job, plans: BoxPlans, precision: str, memory: int) -> None:
        self._plans, self._batch, self._depth = plans, job.dense_batch(), job.speculation or 1
        self._plan = plan = plans.holding(largest_box(plans.plan.canvas_size))
        if uses_triton(job.device):
            row, slot = bytes_needed(plan, precision)
            row += self._depth * slot
        else:
            borrow_bases(plan)
            row = int(4 * (plan.base_values() + values_in_flight(plan)))
        self.rows = min(job.rows, memory // row, _MOST_ROWS)
        if not self.rows:
            raise SpoofError(f"one image's activations take {row:,} bytes, which is more than memory allows")
        self._executor: CpuExecutor | GpuExecutor
        if uses_triton(job.device):
            samples = plan.first_inputs(extreme_images(job), self._batch)
            self._executor = GpuExecutor(plan, precision, self.rows, self.rows * self._depth, samples)
        else:
            self._executor = CpuExecutor(plan, self.rows)
        self._device = job.device
        self._inputs = torch.zeros((self.rows, *plan.stages[0].shape), dtype=torch.float32, device=job.device)
        self._logits = self._inputs.new_zeros((self.rows, job.model.classifier.num_classes), dtype=torch.float64)
        self._commits = np.full(self.rows, MOST_COMMITS)
        self._check(job, precision)

    def forget(self, rows: Sequence[int] | np.ndarray) -> None:
        self._commits[rows] = MOST_COMMITS

    def is_stale(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Which of these need a `store` before they are scored."""
        return np.asarray(self._commits[rows] >= MOST_COMMITS)

    def store(self, rows: np.ndarray, images: Tensor) -> Tensor:
        """Compute these rows' bases afresh, and return their logits. The last `score` can no longer be kept."""
        self.forget(rows)  # in case of an interruption
        places = torch.tensor(rows, device=self._device)
        self._inputs[places] = inputs = self._plan.first_inputs(images, self._batch).contiguous()
        outputs = [output[places] for output in self._executor.rebuild_rows(places, inputs)]
        logits = self._plan.finish(outputs, self._batch) if self._plan.tail else outputs[0].flatten(1)
        self._logits[places] = logits.double()
        self._commits[rows] = 0
        return logits.float()

    def passes(self, rows: Sequence[int]) -> Iterator[list[int]]:
        """The places in `rows`, in groups that one `score` can take."""
        group: list[int] = []
        counts: collections.Counter[int] = collections.Counter()
        for place, row in enumerate(rows):
            if counts[row] == self._depth or len(group) == max(self.rows, self._depth):
                yield group
                group, counts = [], collections.Counter()
            group.append(place)
            counts[row] += 1
        if group:
            yield group

    def score(self, rows: np.ndarray, images: Tensor, corners: np.ndarray, size: Pair) -> Tensor:
        """The logits of images that differ from those of `rows` only in a box with this top left corner and size."""
        plan = self._plans.holding(size)
        if plan is not self._plan:
            self._executor.take_windows(plan)
            self._plan = plan
        depths = np.tril(rows[:, None] == rows, -1).sum(1)
        inputs = plan.first_inputs(images, self._batch)
        level, row = torch.tensor(np.stack([depths, rows]), device=self._device)
        index = row.new_full((int(depths.max()) + 1, self.rows), -1)
        index[level, row] = row.new_tensor(corners[:, 0] * plan.canvas_size[1] + corners[:, 1])
        change = inputs.new_zeros((*index.shape, *plan.box))
        down, across = (self._lines(corners, axis) for axis in (0, 1))
        box = (slice(None), down[:, :, None], across[:, None])
        own = torch.arange(len(rows), device=self._device)
        difference = inputs[own[:, None, None], *box] - self._inputs[row[:, None, None], *box]
        change[level, row] = difference.permute(0, 3, 1, 2)
        outputs = [output[level * self.rows + row] for output in self._executor.propagate(index, change)]
        logits = plan.finish(outputs, self._batch) if plan.tail else self._logits[row] + outputs[0].flatten(1)
        self._last = rows, depths, inputs.clone(), logits
        return logits.to(torch.float32, copy=True)

    def keep(self, places: np.ndarray) -> None:
        """These images of the last `score` become their rows' own. At most one for a row, and once."""
        rows, depths, inputs, logits = self._last
        rows = rows[places]
        commits = self._commits[rows]
        self.forget(rows)  # in case of an interruption
        depth = np.full(self.rows, -1)
        depth[rows] = depths[places]
        self._executor.commit(torch.tensor(depth, device=self._device))
        own, row = torch.tensor(np.stack([places, rows]), device=self._device)
        self._inputs[row], self._logits[row] = inputs[own], logits[own].double()
        is_finite = logits[own].isfinite().all(1).cpu().numpy()
        self._commits[rows] = np.where(is_finite, commits + 1, MOST_COMMITS)

    def _lines(self, corners: np.ndarray, axis: int) -> Tensor:
        """The first stage's coordinates in each box. Those past its window are not read."""
        lines = self._plan.windows[0][axis][corners[:, axis], :1] + np.arange(self._plan.box[1 + axis])
        return torch.tensor(lines.clip(max=self._inputs.shape[2 + axis] - 1), device=self._device)

    def _check(self, job: Job, precision: str) -> None:
        """Against the plain model, through one edit that is kept and another."""
        first = np.zeros(1, np.int64)
        images = extreme_images(job)[-1:].repeat(3, 1, 1, 1)
        self.store(first, images[:1])
        logits = []
        for step in (1, 2):
            corner = np.array([self._plan.canvas_size]) * step // 3
            images[step:, :, corner[0, 0], corner[0, 1]] = step - 1
            logits.append(self.score(first, images[step : step + 1], corner, (1, 1)))
            self.keep(first)
        self.forget(first)
        ours, truth = (values.nan_to_num(0, 0, 0) for values in (torch.cat(logits), job.plain_logits(images[1:])))
        require_close(ours, truth, TOLERANCE[precision])
