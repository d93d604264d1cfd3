"""Rewrites that undo a file's changes of layout.

A change to channels last is put off past each operation that can do without it, until it meets the change back.
"""

import torch
from torch import Tensor

from ..nodes import VARIES, Argument, Node
from .tracer import Rewrite, Tracer, aten

TO_LAST = [0, 2, 3, 1]
TO_FIRST = [0, 3, 1, 2]
_ALONG_AXES = ("cat", "slice", "index_select", "flip", "mean", "amax")  # which are their second argument
_ELEMENTWISE = ("to", "hardswish", "hardsigmoid", "elu", "leaky_relu", "gelu", "mish")  # but not always tagged so


def _is_channels_last(value: Argument) -> bool:
    return isinstance(value, Node) and value.name == "permute" and value.args[1] == TO_LAST


def _merge_permutes(tracer: Tracer, node: Node) -> Node | None:
    if node.name != "permute":
        return None
    x: Node = node.args[0]
    order = node.args[1]
    if order == sorted(order):
        return x
    return tracer.permute(x.args[0], [x.args[1][axis] for axis in order]) if x.name == "permute" else None


def _merge_reshapes(tracer: Tracer, node: Node) -> Node | None:
    if node.name != "reshape":
        return None
    x: Node = node.args[0]
    if x.shape == node.shape:
        return x
    if x.name == "reshape" or (x.name == "permute" and _keeps_order(x)):
        return tracer.call(aten.reshape.default, x.args[0], node.args[1])
    # Converters write a change of layout that moves no values as a reshape.
    if len(node.shape) == 4 and node.shape[0] == VARIES and node.shape[3] > 1:
        first = [node.shape[axis] for axis in TO_FIRST]
        if first[2:] == [1, 1] or (first[1] == 1 and list(x.shape) == first):
            return tracer.permute(tracer.call(aten.reshape.default, x, first), TO_LAST)
    return None


def _keeps_order(permute: Node) -> bool:
    moved = [axis for axis in permute.args[1] if permute.args[0].shape[axis] != 1]
    return moved == sorted(moved)


def _put_off_channels_last(tracer: Tracer, node: Node) -> Node | None:
    if len(node.shape) != 4 or not node.sources or not all(map(_is_channels_last, node.sources)):
        return None

    def moved(value: Argument) -> Argument:
        if isinstance(value, Tensor) and node.name != "index_select":
            return value.reshape([1] * (4 - value.ndim) + list(value.shape)).permute(TO_FIRST).contiguous()
        if isinstance(value, list):
            return [moved(part) for part in value]
        return value.args[0] if isinstance(value, Node) else value

    args = moved(list(node.args))
    if node.name in _ALONG_AXES:
        args[1] = sorted(TO_LAST[axis] for axis in args[1]) if isinstance(args[1], list) else TO_LAST[args[1]]
    elif torch.Tag.pointwise not in getattr(node.operation, "tags", ()) and node.name not in _ELEMENTWISE:
        return None
    return tracer.permute(tracer.call(node.operation, *args, **node.kwargs), TO_LAST)


def _flatten_channels_first(tracer: Tracer, node: Node) -> Node | None:
    """A linear layer on a flattened map takes its columns in the other order."""
    if node.name != "linear" or len(node.shape) != 2:
        return None
    flat, weight, bias = node.args
    if flat.name != "reshape" or not _is_channels_last(x := flat.args[0]) or tracer.sizes(flat)[0] != tracer.batch:
        return None
    columns = weight.view(-1, *x.shape[1:]).permute(TO_FIRST).flatten(1)
    return tracer.call(aten.linear.default, tracer.reshape(x.args[0], tracer.sizes(flat)), columns, bias)


REWRITES: list[Rewrite] = [_merge_permutes, _merge_reshapes, _put_off_channels_last, _flatten_channels_first]
