"""The weights that turn a proposal's Δ, known only in small windows, into an estimate of its gain.

    gain = ⟨input gradient, change⟩ + Σ over nonlinear f: ⟨gradient at f's output, f(b + Δ) - f(b) - f'(b)Δ⟩

With whole windows that is an identity. The last term is the gradient at f's input, times Δ there.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..delta.plan import Kind, Plan, Slopes, Stage, channel_vector
from ..delta.reference import finish, operate
from .convolution import convolution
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
        # For each stage, the tensors whose gradients are its weights.
        subtracted: dict[int, Tensor] = {}
        added: dict[int, Tensor] = {}
        bent: list[tuple[int, Tensor]] = []  # its Δ as a nonlinear operation takes it, which is subtracted too
        with torch.enable_grad():
            images = images.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
            for number, (stage, layer) in enumerate(zip(plan.stages, self._layers, strict=True)):
                inputs = [after[source] for source in stage.inputs] or [images]
                if bends := _bends(plan, stage):
                    inputs = [value.view_as(value) for value in inputs]  # each for this stage's gradient alone
                    bent += zip(stage.inputs, inputs, strict=True)
                before.append(layer(inputs))
                after.append(stage.activation(before[-1]) if stage.activation else before[-1])
                if bends or stage.kind is Kind.INPUT:
                    added[number] = after[-1]
                elif stage.activation and not is_pooled(stage):
                    subtracted[number], added[number] = before[-1], after[-1]
            outputs = [after[number] for number in plan.outputs]
            logits = plan.tail(*(output.clone() for output in outputs)) if plan.tail else outputs[0].flatten(1)
            wanted = [*subtracted.values(), *added.values(), *(value for _, value in bent)]
            gradients = iter(torch.autograd.grad(score(logits).sum(), wanted, materialize_grads=True))
        subtracted = {number: next(gradients) for number in subtracted}
        added = {number: next(gradients) for number in added}
        for number, _ in bent:
            added[number] = added.get(number, 0) - next(gradients)
        return [
            Slopes(x.detach() if stage.exposed or stage.activation else None, subtracted.get(number), added.get(number))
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

    def pooled(inputs: list[Tensor]) -> Tensor:
        assert stage.averaging
        share = float(stage.averaging[0][0, 0] * stage.averaging[1][0, 0])
        addend = {} if stage.addend is None else {stage.addend: inputs[-1]}
        return finish(stage, inputs[0].sum((2, 3), keepdim=True) * share, addend, stage.bias)

    if stage.averaging and is_pooled(stage) and all(shares.all() for shares in stage.averaging):
        return pooled
    if stage.weight is None or not _is_padded_evenly(stage, plan.stages[stage.sources[0]]):
        return plain
    weight = stage.weight.to(device)
    if stage.scale is not None:
        weight = weight * channel_vector(stage.scale, 1.0, stage, device).view(-1, 1, 1, 1)
    weight = weight.contiguous(memory_format=torch.channels_last)
    bias = channel_vector(stage.bias, 0.0, stage, device)
    convolve = convolution(stage, plan.stages[stage.sources[0]], weight, bias)
    return lambda inputs: convolve(inputs[0]) if stage.addend is None else convolve(inputs[0]).add_(inputs[-1])


def _is_padded_evenly(stage: Stage, source: Stage) -> bool:
    axes = zip(
        source.shape[1:], stage.shape[1:], stage.kernel, stage.stride, stage.padding, stage.dilation, strict=True
    )
    return all(
        padding >= 0 and (size + 2 * padding - (kernel - 1) * dilation - 1) // stride + 1 == result
        for size, result, kernel, stride, padding, dilation in axes
    )
