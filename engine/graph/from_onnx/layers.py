"""Operators that sum along axes: products of matrices, attention, norms and reductions."""

import functools

from torch import Tensor

from ..nodes import VARIES, Argument, Node
from .arithmetic import add, multiply
from .movement import flatten, squeeze
from .table import OPERATORS, reads
from .tracer import Tracer, aten, constant, need, numbers


@reads("MatMul")
def _product(tracer: Tracer, x: Argument, y: Argument) -> Node:
    if not (isinstance(y, Tensor) and y.ndim == 2):
        return tracer.call(aten.matmul.default, x, y)
    if len(x.shape) == 1:  # a file for one image may have dropped the batch's axis
        x = tracer.reshape(x, [1, len(y)])
    return tracer.call(aten.linear.default, x, y.T.contiguous(), None)


@reads("Gemm")
def _general_product(
    tracer: Tracer, x: Node, y: Argument, bias: Argument = None, *, alpha: float = 1.0, beta: float = 1.0,
    transA: int = 0, transB: int = 0,
) -> Node:  # fmt: skip
    def transposed(matrix: Argument) -> Argument:
        return tracer.permute(matrix, (1, 0)) if isinstance(matrix, Node) else matrix.T

    product = multiply(tracer, _product(tracer, transposed(x) if transA else x, transposed(y) if transB else y), alpha)
    if bias is None:
        return product
    return add(tracer, product, multiply(tracer, bias, beta) if isinstance(bias, Node) else bias * beta)


@reads("Einsum")
def _einsum(tracer: Tracer, *operands: Argument, equation: str) -> Node:
    return tracer.call(aten.einsum.default, equation, list(operands))


@reads("Attention")
def _attention(
    tracer: Tracer, q: Node, k: Node, v: Node, mask: Argument = None, *, scale: float | None = None,
    q_num_heads: int = 0, kv_num_heads: int = 0, **others: Argument,
) -> Node:  # fmt: skip
    def split(x: Node, heads: int) -> Node:
        count, tokens, width = tracer.sizes(x)
        return tracer.permute(tracer.reshape(x, [count, tokens, heads, width // heads]), (0, 2, 1, 3))

    need(all(value in (0, -1) for value in others.values()), "it is not plain attention")
    if len(q.shape) == 4:
        return attend(tracer, q, k, v, mask, scale)
    heads = attend(tracer, split(q, q_num_heads), split(k, kv_num_heads), split(v, kv_num_heads), mask, scale)
    return tracer.reshape(tracer.permute(heads, (0, 2, 1, 3)), [*tracer.sizes(q)[:2], q_num_heads * heads.shape[3]])


def attend(tracer: Tracer, q: Node, k: Node, v: Node, mask: Argument, scale: float | None) -> Node:
    operation = aten.scaled_dot_product_attention.default
    if isinstance(mask, Tensor):
        idle = not mask.any() if mask.is_floating_point() else mask.all()
        mask = None if idle else mask
    return tracer.broadcast(operation, q, k, v, *([] if mask is None else [mask]), scale=scale)


def _softmax(operation: Argument, tracer: Tracer, x: Node, *, axis: int | None = None) -> Node:
    if tracer.opset >= 13 or axis in (-1, len(x.shape) - 1):
        axis = -1 if axis is None else axis
        need(x.shape[axis] != VARIES, "it works along the batch")
        return tracer.call(operation, x, axis % len(x.shape))
    # Before opset 13, it spans every axis from this one on.
    rows = flatten(tracer, x, axis=1 if axis is None else axis)
    return tracer.reshape(_softmax(operation, tracer, rows, axis=1), tracer.sizes(x))


OPERATORS["Softmax"] = functools.partial(_softmax, aten.softmax.int)
OPERATORS["LogSoftmax"] = functools.partial(_softmax, aten.log_softmax.int)


@reads("BatchNormalization")
def _batch_norm(
    tracer: Tracer, x: Node, *statistics: Argument, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1,
    training_mode: int = 0,
) -> Node:  # fmt: skip
    need(spatial and not training_mode, "it is in training mode, or has statistics for each position")
    return tracer.call(aten.batch_norm.default, x, *statistics, False, 1 - momentum, epsilon, False)


@reads("LayerNormalization")
def _layer_norm(
    tracer: Tracer, x: Node, gain: Argument, shift: Argument = None, *, axis: int = -1, epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Node:  # fmt: skip
    plain = tracer.call(aten.layer_norm.default, x, tracer.sizes(x)[axis:], None, None, epsilon)
    scaled = multiply(tracer, plain, gain)
    return scaled if shift is None else add(tracer, scaled, shift)


@reads("RMSNormalization")
def _rms_norm(
    tracer: Tracer, x: Node, gain: Argument, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    return multiply(tracer, tracer.call(aten.rms_norm.default, x, tracer.sizes(x)[axis:], None, epsilon), gain)


@reads("GroupNormalization")
def _group_norm(
    tracer: Tracer, x: Node, gain: Tensor, shift: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    # Opset 18 has a gain and a shift for each group, and later ones for each channel.
    gain, shift = (constant(part).repeat_interleave(x.shape[1] // len(part)) for part in (gain, shift))
    return tracer.call(aten.group_norm.default, x, num_groups, gain, shift, epsilon)


@reads("InstanceNormalization")
def _instance_norm(tracer: Tracer, x: Node, gain: Tensor, shift: Tensor, *, epsilon: float = 1e-5) -> Node:
    return _group_norm(tracer, x, gain, shift, num_groups=x.shape[1], epsilon=epsilon)


def _reduce(
    operation: Argument, tracer: Tracer, x: Node, axes: Argument = None, *, keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:  # fmt: skip
    if noop_with_empty_axes and not numbers(axes):
        return x
    rank = len(x.shape)
    listed = sorted(axis % rank for axis in numbers(axes) or range(rank))
    # In a file for one image, a sum over the batch is that image's own.
    summed = [axis for axis in listed if x.shape[axis] != VARIES or tracer.sizes(x)[axis] > 1]
    reduced = tracer.call(operation, x, summed, True) if summed else x
    return reduced if keepdims else squeeze(tracer, reduced, listed)


def _globally(operation: Argument, tracer: Tracer, x: Node) -> Node:
    return _reduce(operation, tracer, x, list(range(2, len(x.shape))))


_REDUCTIONS = {"Mean": aten.mean.dim, "Sum": aten.sum.dim_IntList, "Max": aten.amax.default, "Min": aten.amin.default}
OPERATORS.update({f"Reduce{name}": functools.partial(_reduce, operation) for name, operation in _REDUCTIONS.items()})
OPERATORS["GlobalAveragePool"] = functools.partial(_globally, aten.mean.dim)
OPERATORS["GlobalMaxPool"] = functools.partial(_globally, aten.amax.default)


@reads("ReduceSumSquare")
def _sum_of_squares(tracer: Tracer, x: Node, axes: Argument = None, **options: int) -> Node:
    return _reduce(aten.sum.dim_IntList, tracer, multiply(tracer, x, x), axes, **options)


@reads("ReduceL1")
def _sum_of_sizes(tracer: Tracer, x: Node, axes: Argument = None, **options: int) -> Node:
    return _reduce(aten.sum.dim_IntList, tracer, tracer.call(aten.abs.default, x), axes, **options)


@reads("ReduceL2")
def _length(tracer: Tracer, x: Node, axes: Argument = None, **options: int) -> Node:
    return tracer.call(aten.sqrt.default, _sum_of_squares(tracer, x, axes, **options))


@reads("LpNormalization")
def _unit_length(tracer: Tracer, x: Node, *, axis: int = -1, p: int = 2) -> Node:
    length = (_length if p == 2 else _sum_of_sizes)(tracer, x, [axis])
    return tracer.call(aten.div.Tensor, x, tracer.call(aten.clamp.default, length, 1e-30, None))  # zeros stay zeros
