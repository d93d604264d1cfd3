"""Rewrites that put together what exporters take apart: linear layers, norms and attention.

Each looks back from a new node, and gives the one operation that `torch.export` would have in its place.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..nodes import VARIES, Argument, Node
from .layers import attend
from .layout import TO_FIRST, TO_LAST
from .tracer import Rewrite, Tracer, aten

# A pattern is (operation, its first arguments…), or a name: in lower case for a node, in capitals for a constant.
type Pattern = str | tuple[Pattern, ...]
type Found = dict[str, Argument]


def _matches(pattern: Pattern, value: Argument, found: Found) -> Iterator[Found]:
    if isinstance(pattern, str):
        earlier = found.get(pattern, value)
        is_same = earlier is value or (isinstance(earlier, list) and earlier == value)
        if is_same and isinstance(value, Node) == pattern.islower():
            yield found | {pattern: value}
    elif isinstance(value, Node) and value.name == pattern[0]:
        commutes = value.name in ("add", "mul") and len(value.sources) == 2  # a constant always comes second
        for args in (value.args, value.args[::-1]) if commutes else (value.args,):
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


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _unshaped(x: Node) -> Node:
    source: Node = x.args[0] if x.name == "reshape" else x
    return source


def _drop_idle_arithmetic(tracer: Tracer, node: Node) -> Node | None:
    idle = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(node.name)
    if idle is None or isinstance(node.args[1], Node):
        return None
    x: Node = node.args[0]
    is_idle = torch.as_tensor(node.args[1] == idle, device="cpu").all()
    return x if is_idle and x.shape == node.shape and x.dtype is node.dtype else None


def _fuse_rows(tracer: Tracer, node: Node) -> Node | None:
    """A linear layer needs no matrix: it takes any axes before the last."""
    found = _match(node, ("linear", ("reshape", "x")))
    if not found or len(node.shape) != 2 or tracer.sizes(node)[0] == tracer.batch:
        return None
    if found["x"].shape[-1] != node.args[0].shape[-1]:
        return None
    return tracer.call(aten.reshape.default, tracer.call(node.operation, found["x"], *node.args[1:]), list(node.shape))


def _fuse_bias(tracer: Tracer, node: Node) -> Node | None:
    """Also where the outputs are first split into heads."""
    if not _match(node, ("add", ("linear",), "BIAS"), ("add", ("reshape", ("linear",)), "BIAS")):
        return None
    layer = _unshaped(node.args[0])
    sizes = tracer.sizes(node)
    outputs = next((sizes[-count:] for count in (1, 2) if math.prod(sizes[-count:]) == layer.shape[-1]), None)
    if layer.args[2] is not None or node.args[0].shape != node.shape or not outputs:
        return None
    if (bias := _along_last(node.args[1], outputs)) is None:
        return None
    biased = tracer.call(layer.operation, *layer.args[:2], bias.flatten())
    return tracer.call(aten.reshape.default, biased, list(node.shape))


def _fuse_gain_and_shift(tracer: Tracer, node: Node) -> Node | None:
    if node.name not in ("add", "mul") or isinstance(node.args[1], Node) or node.args[0].shape != node.shape:
        return None
    norm, given = node.args
    order = list(range(len(node.shape)))
    if norm.name == "permute":
        norm, order = norm.args
    if norm.name != "layer_norm":
        return None
    x, sizes, gain, shift, epsilon = norm.args
    values = torch.as_tensor(given, dtype=torch.float32, device="cpu")
    values = values.reshape([1] * (len(order) - values.ndim) + list(values.shape)).permute(_inverse(order))
    if shift is not None or (own := _along_last(values, sizes)) is None:
        return None
    affine = (gain, own) if node.name == "add" else (own if gain is None else gain * own, None)
    return tracer.permute(tracer.call(norm.operation, x, sizes, *affine, epsilon), order)


def _layer_norm_patterns() -> Iterator[Pattern]:
    """As torch, transformers and several versions of Keras write it."""

    def mean(x: Pattern) -> Pattern:
        return ("mean", x, "AXES")

    centred = ("sub", "x", mean("x"))
    variances = [mean(("mul", centred, centred))]
    variances += [("sub", mean(("mul", x, x)), ("mul", mean(x), mean(x))) for x in ("x", centred)]
    for variance in (*variances, *(("clamp", variance, "LOW", "HIGH") for variance in variances)):
        deviation = ("sqrt", ("add", variance, "EPSILON"))
        yield ("div", centred, deviation)
        for factor in (("reciprocal", deviation), ("mul", ("reciprocal", deviation), "GAIN")):
            yield ("mul", centred, factor)
            for offset in (("mul", ("mul", mean("x"), "SIGN"), factor), ("mul", ("mul", mean("x"), factor), "SIGN")):
                yield ("add", ("mul", "x", factor), offset)
                yield ("add", ("mul", "x", factor), ("add", offset, "SHIFT"))


_LAYER_NORMS = list(_layer_norm_patterns())
_USUAL = {"SIGN": -1, "LOW": 0, "HIGH": None}


def _fuse_layer_norm(tracer: Tracer, node: Node) -> Node | None:
    found = _match(node, *_LAYER_NORMS) if len(node.sources) == 2 else None
    if not found or any(isinstance(found.get(name), Tensor) for name in ("EPSILON", *_USUAL)):
        return None
    x = found["x"]
    axes = found["AXES"]
    if x.shape != node.shape or any(found.get(name, usual) != usual for name, usual in _USUAL.items()):
        return None
    # A norm over the channels of a map becomes one over the last axis, between two permutes.
    order = [axis for axis in range(len(x.shape)) if axis not in axes] + axes
    sizes = [x.shape[axis] for axis in axes]
    normed = tracer.call(aten.layer_norm.default, tracer.permute(x, order), sizes, None, None, found["EPSILON"])
    scaled = tracer.call(aten.mul.Tensor, tracer.permute(normed, _inverse(order)), found.get("GAIN", 1))
    return tracer.call(aten.add.Tensor, scaled, found.get("SHIFT", 0))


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
    if node.name != "amax" or len(node.shape) != 4 or node.shape[0] != VARIES:
        return None
    if node.args[1] == [1, 2]:  # channels last
        return tracer.permute(
            tracer.call(node.operation, tracer.permute(node.args[0], TO_FIRST), [2, 3], True), TO_LAST
        )
    if node.args[1] != [2, 3]:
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
    """The heads may have an axis of their own, or be part of the batch, in each of its steps."""
    plain = ("softmax", "scores", "AXIS")
    guarded = ("where", ("isnan", plain), "ZERO", plain)  # torch's attention also gives zeros for a masked row
    found = _match(node, *(("matmul", weights, "v") for weights in (plain, guarded, ("reshape", plain))))
    if not found or found["AXIS"] != len(found["scores"].shape) - 1 or ("ZERO" in found and found["ZERO"].any()):
        return None
    scores, mask = found["scores"].args if found["scores"].name == "add" else (found["scores"], None)
    scores, scale = _unscaled(tracer, scores)
    if not (product := _match(_unshaped(scores), ("matmul", "q", "k"))) or isinstance(mask, int | float):
        return None
    q, q_scale = _unscaled(tracer, product["q"])
    k, k_scale = _unscaled(tracer, product["k"])
    *outer, queries, _ = tracer.sizes(node)
    heads = [tracer.batch, math.prod(outer) // tracer.batch] if len(outer) == 1 else outer
    parts = [q, k, found["v"]]
    if len(heads) != 2 or any(part.shape[0] != VARIES or tracer.sizes(part)[:-2] != outer for part in parts):
        return None
    square = [queries, tracer.sizes(k)[-1]]
    allowed = [[*heads, *square]] if mask is not None else [[*heads, *square], [*outer, *square]]
    if tracer.sizes(found["scores"]) not in allowed or tracer.sizes(_unshaped(scores)) != [*outer, *square]:
        return None
    q, k, v = (tracer.reshape(part, [*heads, *part.shape[-2:]]) for part in (q, _transposed(tracer, k), found["v"]))
    return tracer.reshape(attend(tracer, q, k, v, mask, scale * q_scale * k_scale), tracer.sizes(node))


def _transposed(tracer: Tracer, x: Node) -> Node:
    """In its last two axes. torch's exporter transposes the keys between two reshapes, which this undoes."""
    *outer, rows, columns = tracer.sizes(x)
    if x.name == "reshape" and x.args[0].name == "permute" and x.args[0].shape[-2:] == x.shape[-2:]:
        return tracer.reshape(_transposed(tracer, x.args[0]), [*outer, columns, rows])
    return tracer.permute(x, [*range(len(outer)), len(outer) + 1, len(outer)])


REWRITES: list[Rewrite] = [
    _drop_idle_arithmetic, _fuse_rows, _fuse_bias, _fuse_gain_and_shift, _fuse_layer_norm, _fuse_group_norm,
    _fuse_global_maximum, _fuse_attention,
]  # fmt: skip
