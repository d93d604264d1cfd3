"""Operators that slide a window over a map: convolution and pooling."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...integers import ceil_div
from ..nodes import Argument, Node
from .arithmetic import multiply
from .movement import pad, squeeze, unsqueeze
from .table import reads
from .tracer import Tracer, aten, constant, need


class _Window(NamedTuple):
    """Each field has a number for the height, and one for the width."""

    sizes: list[int]  # of the map
    kernel: list[int]
    stride: list[int]
    dilation: list[int]
    before: list[int]  # padding
    after: list[int]

    def reach(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def outputs(self, ceil_mode: bool = False) -> list[int]:
        counts = []
        for axis, size in enumerate(self.sizes):
            room = self.before[axis] + size + self.after[axis] - self.reach(axis)
            last = ceil_div(room, self.stride[axis]) if ceil_mode else room // self.stride[axis]
            starts_outside = ceil_mode and last * self.stride[axis] >= self.before[axis] + size
            counts.append(last if starts_outside else last + 1)
        return counts

    def torchs_ceil_mode(self, ceil_mode: bool) -> bool | None:
        """That with which torch's pooling, which pads both sides alike, has the same windows. None if neither has."""
        if any(2 * amount > size for amount, size in zip(self.before, self.kernel, strict=True)):
            return None
        even = self._replace(after=self.before)
        return next((mode for mode in (False, True) if even.outputs(mode) == self.outputs(ceil_mode)), None)


def _window(
    tracer: Tracer, x: Node, kernel_shape: Sequence[int], strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1), pads: Sequence[int] = (0, 0, 0, 0), auto_pad: str = "NOTSET",
) -> _Window:  # fmt: skip
    need(len(x.shape) == 4, "its window is not two-dimensional")
    window = _Window(tracer.sizes(x)[2:], list(kernel_shape), list(strides), list(dilations), [0, 0], [0, 0])
    if auto_pad in ("NOTSET", ""):
        return window._replace(before=list(pads[:2]), after=list(pads[2:]))
    for axis, size in enumerate(window.sizes if auto_pad != "VALID" else ()):
        total = max((ceil_div(size, strides[axis]) - 1) * strides[axis] + window.reach(axis) - size, 0)
        window.before[axis] = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        window.after[axis] = total - window.before[axis]
    return window


def _padded(tracer: Tracer, x: Node, window: _Window, value: float = 0.0) -> Node:
    return pad(tracer, x, [*window.before, *window.after], value, [2, 3])


@reads("Conv")
def _convolution(
    tracer: Tracer, x: Node, weight: Argument, bias: Argument = None, *, group: int = 1, **geometry: Argument
) -> Node:
    if len(x.shape) == 3:  # along a line, as efficient channel attention does
        return _convolution_of_line(tracer, x, constant(weight), bias, group, geometry)
    window = _window(tracer, x, **geometry | {"kernel_shape": weight.shape[2:]})
    padding = window.before
    if window._replace(after=window.before).outputs() != window.outputs():
        x = _padded(tracer, x, window)
        padding = [0, 0]
    return tracer.call(aten.conv2d.default, x, weight, bias, window.stride, padding, window.dilation, group)


def _convolution_of_line(
    tracer: Tracer, x: Node, weight: Tensor, bias: Argument, group: int, geometry: dict[str, Argument]
) -> Node:
    """As that of a map with one row."""
    before, after = geometry.get("pads", (0, 0))
    planar = {name: [1, *geometry.get(name, [1])] for name in ("strides", "dilations")}
    planar["pads"] = [0, before, 0, after]
    row = unsqueeze(tracer, x, [2])
    return squeeze(tracer, _convolution(tracer, row, weight[:, :, None], bias, group=group, **geometry | planar), [2])


@reads("MaxPool")
def _max_pool(tracer: Tracer, x: Node, *, ceil_mode: int = 0, storage_order: int = 0, **geometry: Argument) -> Node:
    window = _window(tracer, x, **geometry)
    padding = window.before
    if (mode := window.torchs_ceil_mode(bool(ceil_mode))) is None:
        x = _padded(tracer, x, window, 0.0 if x.name == "relu" else -math.inf)  # only zeros have a delta rule
        padding = [0, 0]
        mode = window.outputs(bool(ceil_mode)) != window.outputs()
    return tracer.call(aten.max_pool2d.default, x, window.kernel, window.stride, padding, window.dilation, mode)


@reads("AveragePool")
def _average_pool(
    tracer: Tracer, x: Node, *, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Argument
) -> Node:
    window = _window(tracer, x, **geometry)
    need(window.dilation == [1, 1], "it is dilated")
    mode = window.torchs_ceil_mode(bool(ceil_mode))
    if mode is not None and (window.before == window.after or not count_include_pad):
        settings = (window.kernel, window.stride, window.before, mode, bool(count_include_pad))
        return tracer.call(aten.avg_pool2d.default, x, *settings)
    unpadded = (window.kernel, window.stride, [0, 0], window.outputs(bool(ceil_mode)) != window.outputs())
    averages = tracer.call(aten.avg_pool2d.default, _padded(tracer, x, window), *unpadded)
    if count_include_pad:
        return averages
    inside = torch.ones(1, *window.sizes, dtype=torch.float32, device="cpu")
    inside = F.pad(inside, (window.before[1], window.after[1], window.before[0], window.after[0]))
    return multiply(tracer, averages, 1 / aten.avg_pool2d.default(inside, *unpadded))


@reads("LRN")
def _local_response_norm(
    tracer: Tracer, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    need(size % 2, "its size is even")
    count, channels, *rest = tracer.sizes(x)
    squares = tracer.reshape(multiply(tracer, x, x), [count, 1, channels, math.prod(rest)])
    means = tracer.call(aten.avg_pool2d.default, squares, [size, 1], [1, 1], [size // 2, 0])
    divisor = tracer.call(aten.add.Tensor, multiply(tracer, tracer.reshape(means, tracer.sizes(x)), alpha), bias)
    return multiply(tracer, x, tracer.call(aten.pow.Tensor_Scalar, divisor, -beta))
