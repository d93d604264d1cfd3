"""Operators that work on each value alone."""

import functools

import torch
from torch import Tensor

from ..nodes import Argument, Node
from .table import OPERATORS, reads
from .tracer import Tracer, aten, need, numbers

_UNARY = {
    "Abs": aten.abs, "Ceil": aten.ceil, "Cos": aten.cos, "Erf": aten.erf, "Exp": aten.exp, "Floor": aten.floor,
    "HardSwish": aten.hardswish, "IsNaN": aten.isnan, "Log": aten.log, "Mish": aten.mish, "Not": aten.logical_not,
    "Reciprocal": aten.reciprocal, "Relu": aten.relu, "Round": aten.round, "Sigmoid": aten.sigmoid, "Sign": aten.sign,
    "Sin": aten.sin, "Softplus": aten.softplus, "Sqrt": aten.sqrt, "Tanh": aten.tanh,
}  # fmt: skip
_PAIRWISE = {
    "Max": aten.maximum.default, "Min": aten.minimum.default, "Equal": aten.eq.Tensor, "Greater": aten.gt.Tensor,
    "GreaterOrEqual": aten.ge.Tensor, "Less": aten.lt.Tensor, "LessOrEqual": aten.le.Tensor,
    "And": aten.logical_and.default, "Or": aten.logical_or.default,
}  # fmt: skip


def _unary(operation: Argument, tracer: Tracer, x: Node) -> Node:
    return tracer.call(operation.default, x)


def _pairwise(operation: Argument, tracer: Tracer, *operands: Argument) -> Node:
    if operation in (aten.maximum.default, aten.minimum.default):
        operands = _image_first(*operands)
    x: Node = operands[0]
    for other in operands[1:]:
        if isinstance(bound := _plain(other, x), float) and operation is aten.maximum.default:
            x = _clip(tracer, x, min=bound)
        elif isinstance(bound, float) and operation is aten.minimum.default:
            x = _clip(tracer, x, max=bound)
        else:
            x = tracer.broadcast(operation, x, other)
    return x


OPERATORS.update({name: functools.partial(_unary, operation) for name, operation in _UNARY.items()})
OPERATORS.update({name: functools.partial(_pairwise, operation) for name, operation in _PAIRWISE.items()})


def _image_first(*operands: Argument) -> tuple[Argument, ...]:
    return tuple(sorted(operands, key=lambda operand: not isinstance(operand, Node)))


def _plain(operand: Argument, x: Argument) -> Argument:
    """A constant with one value as a number, as `torch.export` gives it."""
    is_number = isinstance(operand, Tensor) and operand.numel() == 1 and operand.ndim <= len(x.shape)
    return operand.item() if is_number else operand


@reads("Add", "Sum")
def add(tracer: Tracer, *operands: Argument) -> Node:
    x, *others = _image_first(*operands)
    total: Node = x
    for other in others:
        total = tracer.broadcast(aten.add.Tensor, total, _plain(other, total))
    return total


@reads("Mul")
def multiply(tracer: Tracer, x: Argument, y: Argument) -> Node:
    x, y = _image_first(x, y)
    return tracer.broadcast(aten.mul.Tensor, x, _plain(y, x))


@reads("Mean")
def _mean(tracer: Tracer, *operands: Argument) -> Node:
    return _divide(tracer, add(tracer, *operands), len(operands))


@reads("Neg")
def _negate(tracer: Tracer, x: Node) -> Node:
    return multiply(tracer, x, -1)


@reads("Sub")
def _subtract(tracer: Tracer, x: Argument, y: Argument) -> Node:
    if not isinstance(x, Node):
        return add(tracer, _negate(tracer, y), x)
    return tracer.broadcast(aten.sub.Tensor, x, _plain(y, x))


@reads("Div")
def _divide(tracer: Tracer, x: Argument, y: Argument) -> Node:
    need(x.dtype.is_floating_point, "it divides whole numbers")
    if not isinstance(x, Node):
        return multiply(tracer, tracer.call(aten.reciprocal.default, y), x)
    return tracer.broadcast(aten.div.Tensor, x, _plain(y, x))


@reads("Pow")
def _power(tracer: Tracer, x: Argument, y: Argument) -> Node:
    y = _plain(y, x)
    if not isinstance(y, int | float):
        return tracer.broadcast(aten.pow.Tensor_Tensor, x, y)
    return multiply(tracer, x, x) if y == 2 else tracer.call(aten.pow.Tensor_Scalar, x, y)


@reads("Where")
def _where(tracer: Tracer, condition: Argument, x: Argument, y: Argument) -> Node:
    return tracer.broadcast(aten.where.self, condition, x, y)


@reads("Clip")
def _clip(tracer: Tracer, x: Node, min: Argument = None, max: Argument = None) -> Node:
    bounds = [next(iter(numbers(bound)), None) for bound in (min, max)]
    return x if bounds == [None, None] else tracer.call(aten.clamp.default, x, *bounds)


@reads("LeakyRelu")
def _leaky_relu(tracer: Tracer, x: Node, *, alpha: float = 0.01) -> Node:
    return tracer.call(aten.leaky_relu.default, x, alpha)


@reads("PRelu")
def _parametric_relu(tracer: Tracer, x: Node, slope: Argument) -> Node:
    if isinstance(alpha := _plain(slope, x), float):
        return _leaky_relu(tracer, x, alpha=alpha)
    positive = tracer.call(aten.relu.default, x)
    return add(tracer, positive, multiply(tracer, _clip(tracer, x, max=0.0), slope))


@reads("Elu")
def _elu(tracer: Tracer, x: Node, *, alpha: float = 1.0) -> Node:
    return tracer.call(aten.elu.default, x, alpha)


@reads("Selu")
def _selu(tracer: Tracer, x: Node, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Node:
    return multiply(tracer, _elu(tracer, x, alpha=alpha), gamma)


@reads("Celu")
def _celu(tracer: Tracer, x: Node, *, alpha: float = 1.0) -> Node:
    return multiply(tracer, _elu(tracer, _divide(tracer, x, alpha)), alpha)


@reads("HardSigmoid")
def _hard_sigmoid(tracer: Tracer, x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return _clip(tracer, add(tracer, multiply(tracer, x, alpha), beta), 0.0, 1.0)


@reads("Gelu")
def _gelu(tracer: Tracer, x: Node, *, approximate: str = "none") -> Node:
    return tracer.call(aten.gelu.default, x, approximate=approximate)


@reads("Swish")
def _swish(tracer: Tracer, x: Node, *, alpha: float = 1.0) -> Node:
    return multiply(tracer, x, tracer.call(aten.sigmoid.default, multiply(tracer, x, alpha)))


@reads("Softsign")
def _softsign(tracer: Tracer, x: Node) -> Node:
    return _divide(tracer, x, add(tracer, tracer.call(aten.abs.default, x), 1.0))


@reads("ImageScaler")
def _image_scaler(tracer: Tracer, x: Node, *, scale: float = 1.0, bias: Argument = 0.0) -> Node:
    shift = torch.tensor(bias, dtype=torch.float32, device="cpu").view(-1, 1, 1)
    return add(tracer, multiply(tracer, x, scale), shift)


@reads("Identity")
def _identity(tracer: Tracer, x: Node) -> Node:
    return x


@reads("Dropout")
def _dropout(tracer: Tracer, x: Node, ratio: Argument = None, training: Argument = None, *, seed: int = 0) -> Node:
    need(not any(numbers(training)), "it is in training mode")
    return x
