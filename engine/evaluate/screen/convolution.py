"""A convolution for one image's forward and backward pass, many times over."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..delta.plan import Stage

Convolve = Callable[[Tensor], Tensor]


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, forward: Convolve, backward: Convolve) -> Tensor:
        context.back = backward
        return forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return context.back(gradient), None, None


def convolution(stage: Stage, source: Stage, weight: Tensor, bias: Tensor) -> Convolve:
    """On a CPU, `conv2d` lays its weights out again at each call, which costs nearly as much as one image's work."""
    back_padding = [
        (size - 1) * step - pad for size, step, pad in zip(stage.kernel, stage.dilation, stage.padding, strict=True)
    ]
    is_plain = stage.stride == (1, 1) and stage.groups == 1 and min(back_padding) >= 0
    if not (is_plain and weight.is_cpu and torch.backends.mkldnn.is_available()):
        return lambda x: F.conv2d(x, weight, bias, stage.stride, stage.padding, stage.dilation, stage.groups)

    def laid_out(weight: Tensor, bias: Tensor | None, padding: list[int], shape: tuple[int, ...]) -> Convolve:
        geometry = (padding, [1, 1], list(stage.dilation), 1)
        weight = weight.contiguous(memory_format=torch.channels_last)
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, [1, *shape])
        return lambda x: torch.ops.mkldnn._convolution_pointwise(x, packed, bias, *geometry, "none", [], "")

    forward = laid_out(weight, bias, list(stage.padding), source.shape)
    backward = laid_out(weight.transpose(0, 1).flip(2, 3), None, back_padding, stage.shape)
    return lambda x: _WithBackward.apply(x, forward, backward)
