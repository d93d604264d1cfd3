"""The operations that can carry a difference. Each rule takes the operation's arguments in schema order."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.nodes import ScaledWeight
from ...kernels.delta.activation import Activation
from .builder import Builder, Map
from .no_rule import NoRule
from .plan import Kind, Pair, Stage

Shape = tuple[int, ...]  # of the operation's output, without the batch
Rule = Callable[..., int]
RULES: dict[str, Rule] = {}
_LARGEST = torch.finfo(torch.float32).max


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _need(condition: object) -> None:
    if not condition:
        raise NoRule


def _pair(value: int | Sequence[int]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _fixed(*values: object) -> None:
    _need(all(value is None or isinstance(value, Tensor | int | float) for value in values))


@rule("to", "_to_copy", "type_as")
def _same_values(builder: Builder, shape: Shape, x: Map, *_: object) -> int:
    own = builder.shape(x)
    _need(shape in (own, (math.prod(own),)))
    return x.stage


@rule("getitem")
def _first_output(builder: Builder, shape: Shape, x: Map, position: int) -> int:
    _need(position == 0)
    return x.stage


@rule("conv2d")
def _convolution(
    builder: Builder, shape: Shape, x: Map, weight: Tensor | ScaledWeight, bias: Tensor | None, stride: Pair,
    padding: Pair | str, dilation: Pair, groups: int,
) -> int:  # fmt: skip
    if isinstance(weight, ScaledWeight):  # a stage has a scale of its own, so the weight need not be copied
        unscaled = _convolution(builder, shape, x, weight.weight, None, stride, padding, dilation, groups)
        return builder.affine(Map(unscaled, exclusive=True), weight.scale.flatten(), bias)
    _fixed(weight, bias)
    kernel, dilation = _pair(weight.shape[2:]), _pair(dilation)
    if isinstance(padding, str):
        same = _pair([(size - 1) * step // 2 for size, step in zip(kernel, dilation, strict=True)])
        padding = same if padding == "same" else (0, 0)
    depthwise = groups > 1 and groups == builder.shape(x)[0] == shape[0]
    kind = Kind.DEPTHWISE if depthwise else Kind.CONVOLUTION
    stage = Stage(kind, shape, (x.stage,), weight, groups, kernel, _pair(stride), _pair(padding), dilation)
    return builder.affine(Map(builder.add_stage(stage), exclusive=True), None, bias)


@rule("linear")
def _linear(builder: Builder, shape: Shape, x: Map, weight: Tensor, bias: Tensor | None) -> int:
    _fixed(weight, bias)
    if isinstance(x.view, Tensor) and x.view.ndim == 1:  # flattened in another order
        unordered = weight.new_zeros(len(weight), math.prod(builder.shape(x)))
        weight = unordered.index_add_(1, x.view.to(weight.device), weight)
        x = x._replace(flat=True)
    kernel = weight.reshape(-1, *builder.shape(x, flat=True))
    return _convolution(builder, (*shape, 1, 1), x, kernel, bias, (1, 1), (0, 0), (1, 1), 1)


@rule("pad", "constant_pad_nd")
def _zero_padding(builder: Builder, shape: Shape, x: Map, amounts: list[int], *options: object) -> int:
    _need(all(option in ("constant", None, 0) for option in options) and all(isinstance(n, int) for n in amounts))
    left, right, top, bottom, front = [*amounts, 0, 0, 0, 0][:5]
    count = builder.shape(x, flat=False)[0]
    _need(not any(amounts[6:]))
    channels = torch.arange(shape[0], device="cpu") - front
    x = builder.gather(x, channels.where((channels >= 0) & (channels < count), -1))
    return builder.resample(x, shape[1:], (1, 1), (top, left)) if left or right or top or bottom else x.stage


@rule("batch_norm")
def _unfolded_batch_norm(
    builder: Builder, shape: Shape, x: Map, weight: Tensor | None, bias: Tensor | None, mean: Tensor,
    variance: Tensor, training: bool, momentum: float, epsilon: float, cudnn: bool,
) -> int:  # fmt: skip
    _fixed(weight, bias, mean, variance)
    _need(not training and builder.shape(x)[0] == shape[0])
    scale = (variance.double() + epsilon).rsqrt() * (1 if weight is None else weight)
    return builder.affine(x, scale, (0 if bias is None else bias) - mean * scale)


def _per_channel(builder: Builder, shape: Shape, x: Map, constant: object) -> Tensor:
    _fixed(constant)
    own = builder.shape(x)
    values = torch.as_tensor(constant, dtype=torch.float64)
    _need(shape == ((math.prod(own),) if x.flat else own))
    spread = (own[0],) if x.flat else (own[0], 1, 1)
    _need(values.numel() == 1 or (shape[0] == own[0] and values.shape in (spread, (1, *spread))))
    return values.flatten()


@rule("add")
def _add(builder: Builder, shape: Shape, x: Any, y: Any, alpha: float = 1) -> int:
    _need(alpha == 1)
    x, y = (x, y) if isinstance(x, Map) else (y, x)
    if not isinstance(y, Map):
        return builder.affine(x, None, _per_channel(builder, shape, x, y))
    _need(builder.shape(x) == builder.shape(y, x.flat))
    return builder.add(x, y)


@rule("sub")
def _subtract(builder: Builder, shape: Shape, x: Map, y: object, alpha: float = 1) -> int:
    return builder.affine(x, None, -alpha * _per_channel(builder, shape, x, y))


@rule("div")
def _divide(builder: Builder, shape: Shape, x: Map, y: object, rounding: str | None = None) -> int:
    _need(rounding is None)
    return builder.affine(x, 1 / _per_channel(builder, shape, x, y), None)


@rule("mul")
def _multiply(builder: Builder, shape: Shape, x: Any, y: Any) -> int:
    x, y = (x, y) if isinstance(x, Map) else (y, x)
    if not isinstance(y, Map):
        return builder.affine(x, _per_channel(builder, shape, x, y), None)
    gate, x = sorted((x, y), key=builder.shape)
    own = builder.shape(x, gate.flat)
    _need(builder.shape(gate) in (own, (own[0], 1, 1)))
    return builder.add_stage(Stage(Kind.PRODUCT, own, (builder.expose(x), builder.expose(gate))))


@rule("cat", "concat", "concatenate")
def _concatenate(builder: Builder, shape: Shape, parts: Sequence[Map], dimension: int) -> int:
    own = shape if len(shape) == 3 else (*shape, 1, 1)
    _need(dimension % (len(shape) + 1) == 1 and all(builder.shape(part)[1:] == own[1:] for part in parts))
    return builder.add_stage(Stage(Kind.COPY, own, tuple(part.stage for part in parts)))


@rule("max_pool2d", "max_pool2d_with_indices")
def _max_pool(
    builder: Builder, shape: Shape, x: Map, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair, *_: object
) -> int:
    activation = builder.take_rising_activation(x)
    geometry = (_pair(kernel), _pair(stride or kernel), _pair(padding), _pair(dilation))
    stage = Stage(Kind.MAXIMUM, shape, (builder.expose(x),), None, 1, *geometry, activation=activation)
    return builder.add_stage(stage)


@rule("adaptive_max_pool2d")
def _adaptive_max_pool(builder: Builder, shape: Shape, x: Map, *_: object) -> int:
    sizes = list(zip(builder.shape(x)[1:], shape[1:], strict=True))
    _need(all(before % after == 0 for before, after in sizes))
    kernel = [before // after for before, after in sizes]
    return _max_pool(builder, shape, x, kernel, kernel, 0, 1)


def _average(builder: Builder, shape: Shape, x: Map, pool: Callable[[Tensor, int], Tensor]) -> int:
    """Averages are separable, so torch's own pooling of an identity matrix gives each axis's weights."""
    sizes = builder.shape(x, flat=False)[1:]
    eyes = (torch.eye(size, dtype=torch.float32, device="cpu")[None] for size in sizes)
    rows, columns = (pool(eye, axis)[0].T for axis, eye in enumerate(eyes))
    if all(matrix.equal(torch.eye(len(matrix), device="cpu")) for matrix in (rows, columns)):
        return x.stage
    own = (shape[0], len(rows), len(columns))
    return builder.add_stage(Stage(Kind.AVERAGE, own, (x.stage,), averaging=(rows, columns)))


@rule("avg_pool2d")
def _average_pool(
    builder: Builder, shape: Shape, x: Map, kernel: Pair, stride: Pair, padding: Pair, ceil_mode: bool,
    count_padding: bool, divisor: int | None,
) -> int:  # fmt: skip
    def pool(eye: Tensor, axis: int) -> Tensor:
        size, step, pad = (_pair(value)[axis] for value in (kernel, stride or kernel, padding))
        share = divisor and (1, divisor)[axis]
        return F.avg_pool2d(eye, (1, size), (1, step), (0, pad), ceil_mode, count_padding, share)

    return _average(builder, shape, x, pool)


@rule("adaptive_avg_pool2d", "_adaptive_avg_pool2d")
def _adaptive_average_pool(builder: Builder, shape: Shape, x: Map, *_: object) -> int:
    return _average(builder, shape, x, lambda eye, axis: F.adaptive_avg_pool1d(eye, shape[1 + axis]))


@rule("mean")
def _spatial_mean(builder: Builder, shape: Shape, x: Map, dimensions: Sequence[int] | None, *_: object) -> int:
    _need(dimensions and sorted(dimension % 4 for dimension in dimensions) == [2, 3])
    return _adaptive_average_pool(builder, (shape[0], 1, 1), x)


def _activation(make: Callable[..., Activation | None], builder: Builder, shape: Shape, x: Map, *options: Any) -> int:
    _need(isinstance(x, Map) and all(isinstance(option, int | float | str | None) for option in options))
    activation = make(*options)
    if activation is None:
        raise NoRule
    return builder.activate(x, activation)


def _clamp(low: float | None = None, high: float | None = None) -> Activation:
    low = -_LARGEST if low is None else max(float(low), -_LARGEST)
    high = _LARGEST if high is None else min(float(high), _LARGEST)
    return Activation("clamp", low, high)


_PLAIN = ("relu", "sigmoid", "tanh", "hardsigmoid", "hardswish", "silu", "mish")
_ACTIVATIONS: dict[str, Callable[..., Activation | None]] = {
    **{name: functools.partial(Activation, name) for name in _PLAIN},
    **dict.fromkeys(("hardtanh", "clamp", "clip", "clamp_min"), _clamp),
    "relu6": lambda: _clamp(0, 6),
    "leaky_relu": lambda slope: Activation("leaky_relu", float(slope)),
    "elu": lambda alpha, *scales: Activation("elu", float(alpha)) if scales == (1, 1) else None,
    "gelu": lambda approximate: Activation("gelu_tanh" if approximate == "tanh" else "gelu"),
}
RULES.update({name: functools.partial(_activation, make) for name, make in _ACTIVATIONS.items()})


def _position_wise_linear(builder: Builder, shape: Shape, x: Map, weight: Tensor, bias: Tensor | None) -> int:
    _fixed(weight)
    return _convolution(builder, shape, x, weight[..., None, None], bias, (1, 1), (0, 0), (1, 1), 1)


def _layer_norm(
    builder: Builder, shape: Shape, x: Map, normalised: Sequence[int], weight: Tensor | None, bias: Tensor | None,
    epsilon: float, *_: object,
) -> int:  # fmt: skip
    _fixed(weight, bias)
    _need(len(normalised) == 1)
    stage = builder.add_stage(Stage(Kind.NORM, builder.shape(x), (builder.expose(x),), epsilon=epsilon))
    return builder.affine(Map(stage, exclusive=True), weight, bias)


def _with_constants_by_channel(function: Rule, builder: Builder, shape: Shape, *arguments: Any) -> int:
    def by_channel(argument: Any) -> Any:
        if not isinstance(argument, Tensor) or not argument.ndim:
            return argument
        _need(argument.numel() == argument.shape[-1])
        return argument.reshape(-1, 1, 1)

    return function(builder, shape, *map(by_channel, arguments))


# For maps whose channels come last. Each is given them as C×H×W.
LAST_AXIS_RULES: dict[str, Rule] = {
    "linear": _position_wise_linear,
    "layer_norm": _layer_norm,
    "mean": lambda builder, shape, x, *_: _adaptive_average_pool(builder, (shape[0], 1, 1), x),
    **{
        name: functools.partial(_with_constants_by_channel, RULES[name])
        for name in ("add", "sub", "mul", "div", "to", "_to_copy", "type_as", *_ACTIVATIONS)
    },
}
