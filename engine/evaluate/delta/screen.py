"""Estimate a proposal's gain on a CNN: its exact Δ up to a middle stage, against the gradient there."""

import itertools
import os

import torch
from torch import Tensor

from ...errors import SpoofError
from ..job import Job
from .cpu import CpuExecutor
from .plan import Kind, Plan, Stage
from .reference import forward_stage

_HEAD_SHARE = float(os.environ.get("SHARE", 0.2))  # of the delta plan's multiply-adds


class CutScreen:
    wave_size = 1

    def __init__(self, job: Job, plan: Plan) -> None:
        self._plan, stages = plan, plan.stages
        work = list(itertools.accumulate(plan.stage_multiply_adds(n, windowed=True) for n in range(len(stages))))
        necks = [n for n in range(len(stages)) if all(s >= n for later in stages[n + 1 :] for s in later.inputs)]
        self._cut = cut = min(necks, key=lambda n: abs(work[n] - _HEAD_SHARE * work[-1]))
        head = Plan([*stages[: cut + 1], Stage(Kind.COPY, stages[cut].shape, (cut,), watched=True)], [cut + 1])
        self._head = CpuExecutor(head, 1)
        self.note = f"screened at stage {cut} of {len(stages)}"

    def begin(self, rows: int) -> None:
        pass

    def score(self, images: Tensor) -> Tensor:
        self._images, values = images, {}
        with torch.enable_grad():
            for number, stage in enumerate(self._plan.stages):
                x = forward_stage(stage, values, images.contiguous(memory_format=torch.channels_last))
                values[number] = stage.activation(x) if stage.activation else x
                if number == self._cut:
                    self._middle = values[number].requires_grad_()
            return values[self._plan.outputs[0]].flatten(1)

    def adopt(self, score: Tensor, chosen: Tensor, rows: Tensor) -> None:
        self._gradient = torch.autograd.grad(score, self._middle, torch.ones_like(score))[0].contiguous().flatten()
        self._head.rebuild(self._images)

    def estimate(self, index: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        parts = zip(index.T.contiguous().split(16), change.T.contiguous().split(16), strict=True)
        gain = torch.cat([self._head.propagate(*part)[0].flatten(1) @ self._gradient for part in parts])
        _, height, width = self._plan.stages[0].shape
        return gain[None], index // width % height // 16 * width + index % width // 16
