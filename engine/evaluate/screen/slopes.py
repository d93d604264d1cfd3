"""The weights that turn a proposal's Δ, known only in small windows, into an estimate of its gain.

    gain = ⟨input gradient, change⟩ + Σ over nonlinear f: ⟨gradient at f's output, f(b + Δ) - f(b) - f'(b)Δ⟩

With whole windows that is an identity. The last term is the gradient at f's input, times Δ there.
"""

import collections
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..delta.plan import Kind, Plan, Slopes, Stage, channel_vector
from ..delta.reference import finish, operate
from .narrowing import NONLINEAR, is_pooled

Layer = Callable[[list[Tensor]], Tensor]


class SlopeFinder:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan = plan
        self._layers = [_layer(plan, stage, device) for stage in plan.stages]

    def __call__(self, images: Tensor, score: Callable[[Tensor], Tensor]) -> list[Slopes]:
        """`images` are the first stage's input, and `score` takes logits."""
        plan = self._plan
        before: list[Tensor] = []
        after: list[Tensor] = []
        # A weight is a sum of gradients: by which tensor, with what sign, for which stage, and on which side.
        terms: list[tuple[Tensor, int, int, bool]] = []
        with torch.enable_grad():
            images = images.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
            for number, (stage, layer) in enumerate(zip(plan.stages, self._layers, strict=True)):
                inputs = [after[source] for source in stage.inputs] or [images]
                if bends := _bends(plan, stage):
                    inputs = [value.view_as(value) for value in inputs]  # each for this stage's gradient alone
                    terms += [(value, -1, source, True) for value, source in zip(inputs, stage.inputs, strict=True)]
                x = layer(inputs)
                before.append(x)
                after.append(stage.activation(x) if stage.activation else x)
                whole = bends or stage.kind is Kind.INPUT  # nothing earlier accounts for its Δ
                if whole or (stage.activation and not is_pooled(stage)):
                    terms.append((after[-1], 1, number, True))
                if stage.activation and not (whole or is_pooled(stage)):
                    terms.append((x, -1, number, False))
            outputs = [after[number] for number in plan.outputs]
            logits = plan.tail(*(output.clone() for output in outputs)) if plan.tail else outputs[0].flatten(1)
            gradients = torch.autograd.grad(score(logits).sum(), [term[0] for term in terms], materialize_grads=True)
        weights: dict[tuple[int, bool], Tensor | None] = collections.defaultdict(lambda: None)
        for gradient, (_, sign, *place) in zip(gradients, terms, strict=True):
            known = weights[tuple(place)]
            weights[tuple(place)] = (gradient if sign > 0 else -gradient) if known is None else known + sign * gradient
        return [
            Slopes(
                x.detach() if stage.exposed or stage.activation else None, weights[number, False], weights[number, True]
            )
            for number, (stage, x) in enumerate(zip(plan.stages, before, strict=True))
        ]


def _bends(plan: Plan, stage: Stage) -> bool:
    """Whether its operation is nonlinear in the Δ that reaches it. None reaches a pooled gate."""
    return stage.kind in NONLINEAR and not any(is_pooled(plan.stages[source]) for source in stage.sources)


def _layer(plan: Plan, stage: Stage, device: torch.device) -> Layer:
    """The stage up to its activation, as a function of its inputs."""
    count = len(stage.sources) or 1

    def plain(inputs: list[Tensor]) -> Tensor:
        addend = {} if stage.addend is None else {stage.addend: inputs[-1]}
        return finish(stage, operate(stage, inputs[:count]), addend, stage.bias)

    if stage.weight is None or not _is_padded_evenly(stage, plan.stages[stage.sources[0]]):
        return plain
    weight = stage.weight.to(device)
    if stage.scale is not None:
        weight = weight * channel_vector(stage.scale, 1.0, stage, device).view(-1, 1, 1, 1)
    weight = weight.contiguous(memory_format=torch.channels_last)
    bias = channel_vector(stage.bias, 0.0, stage, device)

    def folded(inputs: list[Tensor]) -> Tensor:
        x = F.conv2d(inputs[0], weight, bias, stage.stride, stage.padding, stage.dilation, stage.groups)
        return x if stage.addend is None else x.add_(inputs[-1])

    return folded


def _is_padded_evenly(stage: Stage, source: Stage) -> bool:
    axes = zip(
        source.shape[1:], stage.shape[1:], stage.kernel, stage.stride, stage.padding, stage.dilation, strict=True
    )
    return all(
        padding >= 0 and (size + 2 * padding - (kernel - 1) * dilation - 1) // stride + 1 == result
        for size, result, kernel, stride, padding, dilation in axes
    )
