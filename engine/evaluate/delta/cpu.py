"""Hands a plan to the C++ executor in csrc/delta/."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _native
from ...kernels.cpu import instruction_set
from ...kernels.delta.activation import FUNCTIONS, Activation
from ...kernels.dispatch import buffers
from ...models.modes import CPU
from .plan import Kind, Plan, Slopes, Stage, channel_vector

_FLAT_IN_PARTS = ("relu", "clamp", "hardsigmoid")
_VECTOR = 16  # channels that the kernels take at once


def borrow_bases(plan: Plan) -> None:
    """Let activated copies use their sources' bases: a DenseNet would store each feature map many times."""
    for stage in plan.stages:
        sources = [plan.stages[source] for source in stage.sources]
        plain = all(source.activation is None and source.shape[0] % _VECTOR == 0 for source in sources)
        if stage.kind is Kind.COPY and stage.activation and stage.addend is None and plain:
            stage.borrows_base = True
            for source in sources:
                source.exposed = True


def reads_lists(plan: Plan, stage: Stage) -> bool:
    """Whether it is a convolution that takes only the non-zero values. Every other reader takes whole windows."""
    if stage.kind is not Kind.CONVOLUTION:
        return False
    source = plan.stages[stage.sources[0]]
    if source.activation:
        return stage.groups > 1 or source.activation.name in _FLAT_IN_PARTS
    return stage.groups > 1 or source.kind not in (Kind.CONVOLUTION, Kind.DEPTHWISE, Kind.NORM)


class CpuExecutor:
    def __init__(self, plan: Plan, rows: int, has_rough_form: bool = False) -> None:
        self._plan, self._rows = plan, rows
        self.native = _native.Delta(instruction_set(), torch.get_num_threads(), rows, has_rough_form)
        listed = {stage.sources[0] for stage in plan.stages if reads_lists(plan, stage)}
        whole = {s for stage in plan.stages for s in (stage.inputs[1:] if reads_lists(plan, stage) else stage.inputs)}
        dense = plan.share_buffers(lambda number: number in whole and not plan.stages[number].exposed)
        lists = plan.share_buffers(listed.__contains__)
        for number, stage in enumerate(plan.stages):
            name, a, b = stage.activation or Activation("none")
            weights = [stage.weight] if stage.weight is not None else stage.averaging or []
            self.native.add_stage(
                kind=stage.kind,
                shape=stage.shape,
                sources=stage.sources,
                addend=-1 if stage.addend is None else stage.addend,
                geometry=(stage.groups, *stage.kernel, *stage.stride, *stage.padding, *stage.dilation),
                activation=(["none", *FUNCTIONS].index(name), a, b),
                keeps_base=stage.keeps_base,
                reads_lists=reads_lists(plan, stage),
                buffers=(dense[number], lists[number]),
                weights=buffers(*(weight.contiguous() for weight in weights)),
                scale=channel_vector(stage.scale, 1.0, stage, CPU).numpy(),
                bias=channel_vector(stage.bias, 0.0, stage, CPU).numpy(),
                windows=plan.windows[number],
                gathered=[] if stage.channels is None else stage.channels.tolist(),
                epsilon=stage.epsilon,
            )

    def rebuild(self, images: Tensor) -> list[Tensor]:
        self.native.rebuild(images.numpy(), np.arange(len(images)), len(images))
        return self._read(len(images), base=True, delta=False)

    def rebuild_rows(self, rows: Tensor, images: Tensor) -> list[Tensor]:
        """The outputs are those of all its rows, and mean nothing for one that was never built."""
        self.native.rebuild(images.numpy(), rows.numpy(), self._rows)
        return self._read(self._rows, base=True, delta=False)

    def take_windows(self, plan: Plan) -> None:
        """Of a plan with the same stages."""
        for number, windows in enumerate(plan.windows):
            self.native.set_windows(number, windows)

    def propagate(self, index: Tensor, change: Tensor, rough: bool = False) -> list[Tensor]:
        """A `rough` pass convolves its lists in 16 bits, and cannot be committed."""
        self.native.propagate(*buffers(index, change), rough)
        return self._read(index.numel(), base=self._plan.tail is not None, delta=True)

    def take_slopes(self, slopes: list[Slopes]) -> None:
        """For an executor with no rows of its own. Maps whose channels come last and need no padding are not copied."""

        def laid_out(values: Tensor) -> np.ndarray:
            values, spare = values.permute(0, 2, 3, 1), -values.shape[1] % _VECTOR
            return (F.pad(values, (0, spare)) if spare else values).contiguous().numpy()

        self._slopes = [[None if values is None else laid_out(values) for values in stage] for stage in slopes]

    def estimate(self, index: Tensor, change: Tensor) -> Tensor:
        gains = torch.empty(index.shape, dtype=torch.float32, device=CPU)
        self.native.estimate(*buffers(index, change), self._slopes, gains.numpy())
        return gains

    def commit(self, depth: Tensor) -> None:
        self.native.commit(depth.numpy())

    def _read(self, count: int, base: bool, delta: bool) -> list[Tensor]:
        outputs = []
        for number in self._plan.outputs:
            outputs.append(torch.empty((count, *self._plan.stages[number].shape), dtype=torch.float32, device=CPU))
            self.native.read(number, base, delta, outputs[-1].numpy())
        return outputs
