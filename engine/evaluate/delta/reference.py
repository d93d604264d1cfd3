"""The plan in plain PyTorch, on whole maps: what the C++ and Triton executors must compute."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .plan import Kind, Plan, Stage
from .preprocessing import paste


def operate(stage: Stage, inputs: Sequence[Tensor]) -> Tensor:
    x = inputs[0]
    if stage.kind is Kind.PRODUCT:
        return x * inputs[1]
    if stage.kind is Kind.NORM:
        return F.layer_norm(x.movedim(1, -1), x.shape[1:2], eps=stage.epsilon).movedim(-1, 1)
    if stage.channels is not None:
        return F.pad(x, (0, 0, 0, 0, 0, 1))[:, stage.channels.to(x.device)]
    if stage.averaging:
        rows, columns = (matrix.to(x) for matrix in stage.averaging)
        return rows @ x @ columns.T
    if stage.kind in (Kind.INPUT, Kind.COPY):
        return torch.cat(list(inputs), 1)
    (top, bottom), (left, right) = (
        (stage.padding[axis], int(stage.reach(axis)[1][-1]) + 1 - x.shape[2 + axis]) for axis in (0, 1)
    )
    x = F.pad(x, (left, right, top, bottom), value=-torch.inf if stage.weight is None else 0)
    if stage.weight is None:
        return F.max_pool2d(x, stage.kernel, stage.stride, 0, stage.dilation)
    return F.conv2d(x, stage.weight.to(x), None, stage.stride, 0, stage.dilation, stage.groups)


def finish(stage: Stage, x: Tensor, earlier: dict[int, Tensor], bias: Tensor | None) -> Tensor:
    x = x if stage.scale is None else x * stage.scale.to(x).view(-1, 1, 1)
    x = x if bias is None else x + bias.to(x).view(-1, 1, 1)
    return x if stage.addend is None else x + earlier[stage.addend]


def bases_of(plan: Plan, images: Tensor) -> Iterator[tuple[int, Tensor]]:
    """An ordinary forward pass, which yields each value that a rule needs."""
    last_read = {source: number for number, stage in enumerate(plan.stages) for source in stage.inputs}
    values: dict[int, Tensor] = {}
    for number, stage in enumerate(plan.stages):
        x = finish(stage, operate(stage, [values[s] for s in stage.sources] or [images]), values, stage.bias)
        if stage.exposed or stage.activation:
            yield number, x
        values = {source: value for source, value in values.items() if last_read.get(source, 0) > number}
        values[number] = stage.activation(x) if stage.activation else x


class ReferenceExecutor:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def rebuild(self, images: Tensor) -> list[Tensor]:
        self.bases = {number: base.clone() for number, base in bases_of(self._plan, images)}
        return [self.bases[number].clone() for number in self._plan.outputs]

    def propagate(self, index: Tensor, change: Tensor) -> list[Tensor]:
        depth, rows = index.shape
        row = torch.arange(rows, device=index.device).repeat(depth)
        first = paste(change.flatten(0, 1), index.flatten(), self._plan.windows[0], self._plan.stages[0].shape)
        self.deltas: dict[int, Tensor] = {}
        self.journal: dict[int, Tensor] = {}
        for number, stage in enumerate(self._plan.stages):
            deltas = [self.deltas[s] for s in stage.sources] or [first]
            if stage.kind in (Kind.MAXIMUM, Kind.PRODUCT, Kind.NORM):
                bases = [self.bases[source][row] for source in stage.sources]
                x = operate(stage, [b + d for b, d in zip(bases, deltas, strict=True)]) - operate(stage, bases)
            else:
                x = operate(stage, deltas)
            self.journal[number] = x = finish(stage, x, self.deltas, bias=None)
            self.deltas[number] = stage.activation.difference(self.bases[number][row], x) if stage.activation else x
        if self._plan.tail is None:
            return [self.deltas[number] for number in self._plan.outputs]
        return [self.deltas[number] + self.bases[number][row] for number in self._plan.outputs]

    def commit(self, depth: Tensor) -> None:
        rows = (depth >= 0).nonzero()[:, 0]
        for number, base in self.bases.items():
            base[rows] += self.journal[number][depth[rows] * len(depth) + rows]
