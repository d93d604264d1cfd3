"""Rewrites that put together what exporters take apart: linear layers, norms and attention.

Each looks back from a new node, and gives the one operation that `torch.export` would have in its place.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..nodes import VARIES, Argument, Node
from .layers import attend
from .tracer import Rewrite, Tracer, aten

# A pattern is (operation, its first arguments…), or a name: in lower case for a node, in capitals for a constant.
type Pattern = str | tuple[Pattern, ...]
type Found = dict[str, Argument]

_MEAN = ("mean", "x", "AXES")
_CENTRED = ("sub", "x", _MEAN)
_VARIANCES = (
    ("mean", ("mul", _CENTRED, _CENTRED), "AXES"),
    ("sub", ("mean", ("mul", "x", "x"), "AXES"), ("mul", _MEAN, _MEAN)),
)


def _matches(pattern: Pattern, value: Argument, found: Found) -> Iterator[Found]:
    if isinstance(pattern, str):
        earlier = found.get(pattern, value)
        is_same = earlier is value or (isinstance(earlier, list) and earlier == value)
        if is_same and isinstance(value, Node) == pattern.islower():
            yield found | {pattern: value}
    elif isinstance(value, Node) and value.name == pattern[0]:
        for args in (value.args, value.args[::-1]) if value.name in ("add", "mul") else (value.args,):
            ways = [found]
            for part, arg in zip(pattern[1:], args, strict=False):
                ways = [way for known in ways for way in _matches(part, arg, known)]
            yield from ways


def _match(node: Argument, *patterns: Pattern) -> Found | None:
    return next((found for pattern in patterns for found in _matches(pattern, node, {})), None)


def _along_last(values: Argument, sizes: list[int]) -> Tensor | None:
    """A constant in the shape of these last axes, if it varies along no others."""
    tensor = torch.as_tensor(values, dtype=torch.float32, device="cpu")
    if math.prod(tensor.shape[: -len(sizes)]) != 1:
        return None
    return tensor.reshape(tensor.shape[-len(sizes) :]).expand(sizes).contiguous()


def _drop_idle_arithmetic(tracer: Tracer, node: Node) -> Node | None:
    idle = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(node.name)
    if idle is None or isinstance(node.args[1], Node):
        return None
    x: Node = node.args[0]
    is_idle = torch.as_tensor(node.args[1] == idle, device="cpu").all()
    return x if is_idle and x.shape == node.shape and x.dtype is node.dtype else None


def _fuse_gain_and_bias(tracer: Tracer, node: Node) -> Node | None:
    if node.name not in ("add", "mul") or isinstance(node.args[1], Node) or node.args[0].shape != node.shape:
        return None
    layer, values = node.args
    if layer.name == "linear" and node.name == "add" and layer.args[2] is None:
        bias = _along_last(values, [layer.shape[-1]])
        return None if bias is None else tracer.call(layer.operation, *layer.args[:2], bias)
    if layer.name != "layer_norm":
        return None
    x, sizes, gain, shift, epsilon = layer.args
    if shift is not None or (values := _along_last(values, sizes)) is None:
        return None
    if node.name == "add":
        return tracer.call(layer.operation, x, sizes, gain, values, epsilon)
    return tracer.call(layer.operation, x, sizes, values if gain is None else gain * values, None, epsilon)


def _layer_norm_patterns() -> Iterator[Pattern]:
    for variance in _VARIANCES:
        deviation = ("sqrt", ("add", variance, "EPSILON"))
        inverse = ("reciprocal", deviation)
        yield ("div", _CENTRED, deviation)
        yield ("mul", _CENTRED, inverse)
        for factor in (inverse, ("mul", inverse, "GAIN")):  # Keras multiplies the input and its mean apart
            for offset in (("mul", ("mul", _MEAN, "SIGN"), factor), ("mul", ("mul", _MEAN, factor), "SIGN")):
                yield ("add", ("mul", "x", factor), offset)
                yield ("add", ("mul", "x", factor), ("add", offset, "SHIFT"))


_LAYER_NORMS = list(_layer_norm_patterns())


def _fuse_layer_norm(tracer: Tracer, node: Node) -> Node | None:
    found = _match(node, *_LAYER_NORMS) if len(node.sources) == 2 else None
    if not found or any(isinstance(found.get(name), Tensor) for name in ("EPSILON", "SIGN")):
        return None
    x = found["x"]
    axes = found["AXES"]
    rank = len(x.shape)
    # A norm over the channels of a map becomes one over the last axis, between two permutes.
    order = [axis for axis in range(rank) if axis not in axes] + axes
    sizes = [x.shape[axis] for axis in axes]
    if x.shape != node.shape or found.get("SIGN", -1) != -1:
        return None

    def moved(values: Argument) -> Tensor | None:
        tensor = torch.as_tensor(values, dtype=torch.float32, device="cpu")
        return _along_last(tensor.reshape([1] * (rank - tensor.ndim) + list(tensor.shape)).permute(order), sizes)

    parts = {name: moved(found[name]) for name in ("GAIN", "SHIFT") if name in found}
    if any(part is None for part in parts.values()):
        return None
    settings = (sizes, parts.get("GAIN"), parts.get("SHIFT"), found["EPSILON"])
    normed = tracer.call(aten.layer_norm.default, tracer.permute(x, order), *settings)
    return tracer.permute(normed, [order.index(axis) for axis in range(rank)])


def _fuse_group_norm(tracer: Tracer, node: Node) -> Node | None:
    """torch writes it as an instance norm of the groups."""
    found = _match(node, ("reshape", ("group_norm", ("reshape", "x"), "GROUPS", "GAIN", "SHIFT", "EPSILON")))
    if not found or found["x"].shape != node.shape or node.shape[1] % found["GROUPS"]:
        return None
    if tracer.sizes(node.args[0])[:2] != [tracer.sizes(node)[0], found["GROUPS"]]:
        return None
    gain, shift = (found[name].repeat_interleave(node.shape[1] // found["GROUPS"]) for name in ("GAIN", "SHIFT"))
    return tracer.call(aten.group_norm.default, found["x"], found["GROUPS"], gain, shift, found["EPSILON"])


def _fuse_global_maximum(tracer: Tracer, node: Node) -> Node | None:
    if node.name != "amax" or len(node.shape) != 4 or node.args[1] != [2, 3] or node.shape[0] != VARIES:
        return None
    plane = list(node.args[0].shape[2:])
    return tracer.call(aten.max_pool2d.default, node.args[0], plane, plane)


def _unscaled(tracer: Tracer, x: Node) -> tuple[Node, float]:
    """Without the numbers that it was multiplied by, and their product."""
    if x.name in ("mul", "div") and isinstance(x.args[1], int | float):
        source, scale = _unscaled(tracer, x.args[0])
        return source, scale * x.args[1] if x.name == "mul" else scale / x.args[1]
    if x.name in ("permute", "reshape"):
        source, scale = _unscaled(tracer, x.args[0])
        return (x if source is x.args[0] else tracer.call(x.operation, source, x.args[1])), scale
    return x, 1.0


def _fuse_attention(tracer: Tracer, node: Node) -> Node | None:
    weights = ("softmax", "scores", "AXIS")
    guarded = ("where", ("isnan", weights), "ZERO", weights)  # torch's attention also gives zeros for a masked row
    found = _match(node, ("matmul", weights, "v"), ("matmul", guarded, "v"))
    rank = len(node.shape)
    if not found or found["AXIS"] != rank - 1 or found.get("ZERO", torch.zeros(1, device="cpu")).any():
        return None
    scores, mask = found["scores"].args if found["scores"].name == "add" else (found["scores"], None)
    scores, scale = _unscaled(tracer, scores)
    if not (product := _match(scores, ("matmul", "q", "k"))) or rank not in (3, 4) or isinstance(mask, int | float):
        return None
    q, q_scale = _unscaled(tracer, product["q"])
    k, k_scale = _unscaled(tracer, product["k"])
    parts = [q, _transposed(tracer, k), found["v"]]
    if any(part.shape[0] != VARIES or tracer.sizes(part)[:-2] != tracer.sizes(node)[:-2] for part in parts):
        return None
    if rank == 3:  # the heads are part of the batch
        if mask is not None:
            return None
        heads = [tracer.batch, tracer.sizes(node)[0] // tracer.batch]
        parts = [tracer.reshape(part, [*heads, *part.shape[1:]]) for part in parts]
    attended = attend(tracer, parts[0], parts[1], parts[2], mask, scale * q_scale * k_scale)
    return tracer.reshape(attended, tracer.sizes(node))


def _transposed(tracer: Tracer, x: Node) -> Node:
    """In its last two axes. torch's exporter transposes the keys between two reshapes, which this undoes."""
    *outer, rows, columns = tracer.sizes(x)
    if x.name == "reshape" and x.args[0].name == "permute" and x.args[0].shape[-2:] == x.shape[-2:]:
        return tracer.reshape(_transposed(tracer, x.args[0]), [*outer, columns, rows])
    return tracer.permute(x, [*range(len(outer)), len(outer) + 1, len(outer)])


REWRITES: list[Rewrite] = [
    _drop_idle_arithmetic, _fuse_gain_and_bias, _fuse_layer_norm, _fuse_group_norm, _fuse_global_maximum,
    _fuse_attention,
]  # fmt: skip
