"""Operators that move values without changing them."""

import itertools
import math

import torch
from torch import Tensor

from ...integers import ceil_div
from ..nodes import VARIES, Argument, Node
from .layout import TO_FIRST, TO_LAST
from .table import reads
from .tracer import Tracer, aten, constant, need, numbers

_PADDINGS = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@reads("Shape")
def _shape(tracer: Tracer, x: Node, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(tracer.sizes(x)[start:end], dtype=torch.int64, device="cpu")


@reads("Size")
def _size(tracer: Tracer, x: Node) -> Tensor:
    return _shape(tracer, x).prod()


@reads("Reshape")
def _reshape(tracer: Tracer, x: Node, shape: Argument, *, allowzero: int = 0) -> Node:
    before = tracer.sizes(x)
    sizes = [size if size or allowzero else before[axis] for axis, size in enumerate(numbers(shape))]
    rest = math.prod(before) // abs(math.prod(sizes))
    return tracer.reshape(x, [rest if size == -1 else size for size in sizes])


@reads("Flatten")
def flatten(tracer: Tracer, x: Node, *, axis: int = 1) -> Node:
    sizes = tracer.sizes(x)
    return tracer.reshape(x, [math.prod(sizes[:axis]), math.prod(sizes[axis:])])


@reads("Squeeze")
def squeeze(tracer: Tracer, x: Node, axes: Argument = None) -> Node:
    sizes = tracer.sizes(x)
    dropped = [axis % len(sizes) for axis in numbers(axes)] or [axis for axis, size in enumerate(sizes) if size == 1]
    return tracer.reshape(x, [size for axis, size in enumerate(sizes) if axis not in dropped])


@reads("Unsqueeze")
def unsqueeze(tracer: Tracer, x: Node, axes: Argument) -> Node:
    sizes = tracer.sizes(x)
    rank = len(sizes) + len(numbers(axes))
    for axis in sorted(axis % rank for axis in numbers(axes)):
        sizes.insert(axis, 1)
    return tracer.reshape(x, sizes)


@reads("Transpose")
def _transpose(tracer: Tracer, x: Node, *, perm: list[int] | None = None) -> Node:
    return tracer.permute(x, perm or range(len(x.shape))[::-1])


@reads("Concat")
def _concatenate(tracer: Tracer, *parts: Argument, axis: int) -> Node:
    x = next(part for part in parts if isinstance(part, Node))
    batch_axis = x.shape.index(VARIES)
    filled = [part if isinstance(part, Node) else tracer.for_each_image(part, batch_axis) for part in parts]
    return x if len(parts) == 1 else tracer.call(aten.cat.default, filled, _image_axis(x, axis))


@reads("Slice")
def _slice(
    tracer: Tracer, x: Node, starts: Argument, ends: Argument, axes: Argument = None, steps: Argument = None
) -> Node:
    count = len(numbers(starts))
    cuts = zip(
        numbers(axes) or range(count), numbers(starts), numbers(ends), numbers(steps) or [1] * count, strict=True
    )
    for axis, start, end, step in cuts:
        size = tracer.sizes(x)[axis]
        x = _take(tracer, x, axis, range(size)[max(start, -size) : end : step])
    return x


@reads("Split")
def _split(tracer: Tracer, x: Node, split: Argument = None, *, axis: int = 0, num_outputs: int) -> list[Node]:
    whole = range(tracer.sizes(x)[axis])
    lengths = numbers(split) or [ceil_div(len(whole), num_outputs)] * num_outputs
    edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return [_take(tracer, x, axis, whole[start:end]) for start, end in edges]


@reads("Gather")
def _gather(tracer: Tracer, x: Node, indices: Tensor, *, axis: int = 0) -> Node:
    sizes = tracer.sizes(x)
    axis %= len(sizes)
    places = constant(indices).flatten().long() % sizes[axis]
    first, *others = places.tolist()
    step = others[0] - first if others else 1
    if step and [first, *others] == list(even := range(first, first + step * len(places), step)):
        taken = _take(tracer, x, axis, even)
    else:
        taken = tracer.call(aten.index_select.default, x, _image_axis(x, axis), places)
    return tracer.reshape(taken, [*sizes[:axis], *indices.shape, *sizes[axis + 1 :]])


@reads("Expand")
def _expand(tracer: Tracer, x: Node, shape: Argument) -> Node:
    sizes = list(torch.broadcast_shapes(tracer.sizes(x), numbers(shape)))
    x = tracer.reshape(x, [1] * (len(sizes) - len(x.shape)) + tracer.sizes(x))
    wanted = [-1 if size == given else size for size, given in zip(sizes, tracer.sizes(x), strict=True)]
    return x if set(wanted) == {-1} else tracer.call(aten.expand.default, x, wanted)


@reads("Tile")
def _tile(tracer: Tracer, x: Node, repeats: Argument) -> Node:
    for axis, count in enumerate(numbers(repeats)):
        x = _concatenate(tracer, *[x] * count, axis=axis)
    return x


@reads("Pad")
def pad(
    tracer: Tracer, x: Node, pads: Argument, value: Argument = None, axes: Argument = None, *, mode: str = "constant"
) -> Node:
    rank = len(x.shape)
    padded = [axis % rank for axis in numbers(axes)] or range(rank)
    sides = numbers(pads)
    amounts = dict(zip(padded, zip(sides[: len(padded)], sides[len(padded) :], strict=True), strict=True))
    if not any(sides):
        return x
    if rank == 4 and any(amounts.get(1, ())) and not any(amounts.get(3, ())):  # channels last
        moved = pad(tracer, tracer.permute(x, TO_FIRST), pads, value, [TO_LAST[axis] for axis in padded], mode=mode)
        return tracer.permute(moved, TO_LAST)
    first = min(rank - 2, *(_image_axis(x, axis) for axis in amounts if any(amounts[axis])))
    listed = [side for axis in range(rank - 1, max(first, 0) - 1, -1) for side in amounts.get(axis, (0, 0))]
    filling = next(iter(numbers(value)), None) if mode == "constant" else None
    return tracer.call(aten.pad.default, x, listed, _PADDINGS[mode], filling)


@reads("SpaceToDepth")
def _space_to_depth(tracer: Tracer, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    if mode == "CRD":
        return tracer.call(aten.pixel_unshuffle.default, x, blocksize)
    count, channels, height, width = tracer.sizes(x)
    size = [height // blocksize, width // blocksize]
    blocks = tracer.reshape(x, [count, channels, size[0], blocksize, size[1], blocksize])
    return tracer.reshape(tracer.permute(blocks, (0, 3, 5, 1, 2, 4)), [count, channels * blocksize**2, *size])


@reads("DepthToSpace")
def _depth_to_space(tracer: Tracer, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    count, channels, *size = tracer.sizes(x)
    if mode == "DCR":
        blocks = tracer.reshape(x, [count, blocksize**2, channels // blocksize**2, *size])
        x = tracer.reshape(tracer.permute(blocks, (0, 2, 1, 3, 4)), [count, channels, *size])
    return tracer.call(aten.pixel_shuffle.default, x, blocksize)


def _take(tracer: Tracer, x: Node, axis: int, places: range) -> Node:
    size = tracer.sizes(x)[axis]
    if places == range(size):
        return x
    need(places, "it takes no values")
    axis = _image_axis(x, axis)
    if places.step < 0:
        return tracer.call(aten.flip.default, _take(tracer, x, axis, places[::-1]), [axis])
    return tracer.call(aten.slice.Tensor, x, axis, places[0], places[-1] + 1, places.step)


def _image_axis(x: Node, axis: int) -> int:
    need(x.shape[axis] != VARIES, "it works along the batch")
    return axis % len(x.shape)
