"""Permutes, splits, shuffles and crops only change how a map is viewed. They make a stage when it is read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...graph.nodes import Node
from .builder import Builder, Map, View
from .no_rule import NoRule

MOVES = frozenset(
    {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "alias", "clone"}
    | {"detach", "permute", "transpose", "movedim", "slice", "select", "narrow", "index", "index_select", "flip"}
    | {"chunk", "split", "split_with_sizes", "unbind", "getitem", "channel_shuffle"}
)


def moved(builder: Builder, node: Node, sources: Mapping[Node, Map], sizes: Mapping[Node, Any]) -> tuple[int, View]:
    """The operation is run on two images' indices, and must keep them apart."""
    if node.name not in MOVES or len(sources) > 1:
        raise NoRule
    (source,) = sources.values()
    count = torch.Size(builder.stages[source.stage].shape).numel()

    def of_two(argument: Node) -> Any:
        if argument in sizes:
            return sizes[argument]
        return tree_map_only(Tensor, lambda view: torch.stack([view, view + count]), _view_of(source, argument))

    def of_one(pair: Tensor) -> Tensor:
        if pair.shape[:1] != (2,) or not pair.numel() or not pair[1].equal(pair[0] + count):
            raise NoRule
        return pair[0].contiguous()

    args, kwargs = tree_map_only(Node, of_two, tree_map_only(Tensor, Tensor.cpu, (node.args, node.kwargs)))
    try:
        pairs = node.operation(*args, **kwargs)
    except RuntimeError as error:  # its batch axis holds more than the images
        raise NoRule from error
    return source.stage, tree_map_only(Tensor, of_one, pairs)


def simplest(builder: Builder, stage: int, view: View) -> View:
    """None for a view that shows the stage as it is, or flattened."""
    shape = torch.Size(builder.stages[stage].shape)
    if not isinstance(view, Tensor) or view.shape not in (shape, (shape.numel(),)):
        return view
    return None if view.flatten().equal(torch.arange(shape.numel(), device="cpu")) else view


def channels_first(builder: Builder, value: Map) -> Map:
    """The same value with no view. Raises unless it takes whole channels, on an even grid of positions."""
    if value.view is None:
        return value
    _, height, width = builder.stages[value.stage].shape
    if not isinstance(value.view, Tensor) or not (value.view.ndim == 3 or value.view.ndim == height * width == 1):
        raise NoRule
    flat = value.view.ndim == 1
    grid = value.view[:, None, None] if flat else value.view
    channels, positions = _factored(grid.movedim(0, -1), height * width)
    rows, columns = positions[:, 0] // width, positions[0] % width
    if not positions.equal(rows[:, None] * width + columns):
        raise NoRule
    if positions.shape != (height, width) or not positions.flatten().diff().eq(1).all():
        (top, down), (left, across) = _as_range(rows), _as_range(columns)
        value = Map(builder.resample(value, positions.shape, (down, across), (-top, -left)), exclusive=True)
    return builder.gather(value, channels)._replace(flat=flat)


def channels_last(builder: Builder, value: Map, node: Node) -> tuple[Map, Tensor]:
    """For a view whose last axis is channels: the same value with no view, and the positions along its other axes."""
    view = _view_of(value, node)
    if not isinstance(view, Tensor):
        raise NoRule
    _, height, width = builder.stages[value.stage].shape
    channels, positions = _factored(view, height * width)
    return builder.gather(value, channels), positions


def last_axis_view(builder: Builder, stage: int, positions: Tensor) -> Tensor:
    channels, height, width = builder.stages[stage].shape
    return positions[..., None] + torch.arange(channels, device="cpu") * height * width


def _view_of(value: Map, node: Node) -> View:
    if value.view is not None:
        return value.view
    return torch.arange(torch.Size(node.shape[1:]).numel(), device="cpu").view(node.shape[1:])


def _factored(view: Tensor, area: int) -> tuple[Tensor, Tensor]:
    """The channel of each place on the last axis, and the position of each place on the others."""
    channels = view.reshape(-1, view.shape[-1])[0] // area
    positions = view[..., 0] % area
    if not view.equal(positions[..., None] + channels * area):
        raise NoRule
    return channels, positions


def _as_range(coordinates: Tensor) -> tuple[int, int]:
    """Its start and step."""
    steps = coordinates.diff().unique().tolist() or [1]
    if len(steps) > 1 or steps[0] < 1:
        raise NoRule
    return int(coordinates[0]), steps[0]
