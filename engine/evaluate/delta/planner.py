"""From a graph to a plan. It knows operations, never models."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from ...graph.interpreter import Interpreter, Tail
from ...graph.nodes import VARIES, Graph, Node, ScaledWeight
from ...graph.simplify import with_constants_computed
from .builder import Builder, Map, View
from .layouts import channels_first, channels_last, last_axis_view, moved, simplest
from .no_rule import NoRule
from .plan import Plan
from .preprocessing import Preprocessing
from .rules import LAST_AXIS_RULES, RULES

PerChannel = tuple[float, ...] | None

_IMAGE_CHANNELS = 12  # a map with more is the network's own. A stem may first fold 2×2 pixels into one


def make_plan(graph: Graph, mean: PerChannel, std: PerChannel) -> Plan:
    """The plan's input is the canvas in [0, 1]; `graph` takes it normalised."""
    graph = with_constants_computed(graph)
    planners = [_Planner(graph, graph.input, mean, std)]
    # While the rules stop at something that is still an image, start again after it.
    for node in graph.nodes:
        if _is_layer(node):
            break
        is_unplanned_image = _is_image(node) and not graph.gives_several(node) and not planners[-1].reaches(node)
        if is_unplanned_image and graph.passes_through(node):
            planners.append(_Planner(graph, node, None, None))
    obstacles: list[Node] = []
    for planner in reversed(planners[1:]):
        try:
            return planner.plan(Preprocessing(_from_canvas(graph, planner.start, mean, std)))
        except NoRule as refusal:
            obstacles += refusal.args
    plan = planners[0].plan(None)
    return dataclasses.replace(plan, tail_start=obstacles[0]) if obstacles and plan.tail else plan


def _is_layer(node: Node) -> bool:
    """Whether it is a convolution of the network's own. A blur takes channels alone, and a recolouring pixels."""
    if node.name != "conv2d" or node.sources != [node.args[0]]:
        return False
    weight = node.args[1].weight if isinstance(node.args[1], ScaledWeight) else node.args[1]
    return not _is_image(node.sources[0]) or (weight.shape[1] > 1 and weight[0, 0].numel() > 1)


def _is_image(node: Node) -> bool:
    return node.dtype is torch.float32 and len(node.shape) == 4 and 0 < node.shape[1] <= _IMAGE_CHANNELS


def _from_canvas(graph: Graph, last: Node, mean: PerChannel, std: PerChannel) -> Graph:
    """The graph up to that node, with the normalisation before it."""
    canvas = graph.input
    part = dataclasses.replace(graph, nodes=graph.ancestors(last)[1:], output=last)
    if mean is None:
        return part
    means, stds = torch.tensor([mean, std], dtype=torch.float32, device=graph.device)[..., None, None]
    centred = dataclasses.replace(canvas, operation=torch.ops.aten.sub.Tensor, args=(canvas, means))
    scaled = dataclasses.replace(canvas, operation=torch.ops.aten.div.Tensor, args=(centred, stds))

    def reading_scaled(_: Node, node: Node) -> Node:
        node.args, node.kwargs = tree_map_only(Node, lambda n: scaled if n is canvas else n, (node.args, node.kwargs))
        return node

    part = part.rewritten(reading_scaled)
    return dataclasses.replace(part, nodes=[centred, scaled, *part.nodes])


class _Planner:
    """Applies the rules from `start` on, as far as they go."""

    def __init__(self, graph: Graph, start: Node, mean: PerChannel, std: PerChannel) -> None:
        self._graph, self.start = graph, start
        self._builder = Builder(start.shape[1:], mean, std)
        self._maps = {start: Map(0, len(graph.readers[start]) == 1)}
        self._sizes: dict[Node, Any] = {}  # for a batch of two
        for node in graph.nodes:
            if node.name == "sym_size" and (node.args[0] in self._maps or node.args[0] is graph.input):
                self._sizes[node] = 2
            elif node.dtype is None and all(source in self._sizes for source in node.sources):
                self._sizes[node] = Interpreter([node], list(self._sizes), node)(*self._sizes.values())
            else:
                self._take(node)

    def reaches(self, node: Node) -> bool:
        """Whether the rules give this node in a form that a convolution can read."""
        count = len(self._builder.stages)
        try:
            channels_first(self._builder, self._maps[node])
        except (KeyError, NoRule):
            return False
        finally:
            del self._builder.stages[count:]
        return True

    def plan(self, preprocessing: Preprocessing | None) -> Plan:
        builder, graph = self._builder, self._graph
        last = self._maps.get(graph.output)
        if last and builder.stages[last.stage].shape[1:] == (1, 1) and self.reaches(graph.output):
            return Plan(builder.stages, [builder.expose(channels_first(builder, last))], preprocessing)
        head = {node for node, value in self._maps.items() if not isinstance(value.view, list)}
        rest = Tail(graph, head | {graph.input})
        inputs = [self._maps[node] for node in rest.inputs]
        outputs = [builder.expose(value) for value in inputs]
        views = tree_map_only(Tensor, lambda view: view.to(graph.device), [value.view for value in inputs])

        def tail(*values: Tensor) -> Tensor:
            pairs = zip(values, views, strict=True)
            return rest(*(value if view is None else value.flatten(1)[:, view] for value, view in pairs))

        with FlopCounterMode(display=False) as counter:
            tail(*(torch.zeros(1, *builder.stages[stage].shape, device=graph.device) for stage in outputs))
        return Plan(builder.stages, outputs, preprocessing, tail, rest.start, counter.get_total_flops() // 2)

    def _take(self, node: Node) -> None:
        read = [source for source in node.sources if source not in self._sizes]
        is_map = node.dtype is torch.float32 and node.shape[:1] == (VARIES,) and min(node.shape[1:], default=0) > 0
        if not (is_map and read and all(source in self._maps for source in read)):
            return
        builder, sources = self._builder, {source: self._maps[source] for source in read}
        builder.origin = node
        for way in (_by_rule, _on_last_axis, functools.partial(moved, sizes=self._sizes)):
            count = len(builder.stages)
            try:
                stage, view = way(builder, node, sources)
            except NoRule:
                del builder.stages[count:]  # they only served this way
                continue
            shared = any(source.stage == stage and not source.exclusive for source in sources.values())
            exclusive = len(self._graph.readers[node]) <= 1 and not shared
            view = simplest(builder, stage, view)
            self._maps[node] = Map(stage, exclusive, view is None and len(node.shape) == 2, view)
            return


def _arguments(node: Node, maps: Mapping[Node, Map]) -> list[Any]:
    arguments: list[Any] = tree_map_only(Node, lambda source: maps.get(source, source), list(node.arguments.values()))
    return arguments


def _by_rule(builder: Builder, node: Node, sources: Mapping[Node, Map]) -> tuple[int, View]:
    if node.name not in RULES or len(node.shape) not in (2, 4):
        raise NoRule
    if node.name != "linear":  # which can take any order of a flattened map
        sources = {source: channels_first(builder, value) for source, value in sources.items()}
    return RULES[node.name](builder, node.shape[1:], *_arguments(node, sources)), None


def _on_last_axis(builder: Builder, node: Node, sources: Mapping[Node, Map]) -> tuple[int, View]:
    """An operation that treats each position alone, or averages them all, on maps whose channels come last."""
    if node.name not in LAST_AXIS_RULES:
        raise NoRule
    found = {source: channels_last(builder, value, source) for source, value in sources.items()}
    main, positions = max(found.values(), key=lambda pair: pair[1].numel())
    _, height, width = builder.shape(main)
    for value, own in found.values():
        size = builder.shape(value)[1:]
        if size != (1, 1) and not (size == (height, width) and own.equal(positions)):
            raise NoRule
    arguments = _arguments(node, {source: value for source, (value, _) in found.items()})
    if node.name == "mean":
        axes = sorted(axis % (positions.ndim + 2) for axis in arguments[1] or ())
        if axes != list(range(1, positions.ndim + 1)) or not height * width == positions.numel() == len(
            positions.unique()
        ):
            raise NoRule
        positions = positions.new_zeros(node.shape[1:-1])
    if positions.shape != node.shape[1:-1]:
        raise NoRule
    stage = LAST_AXIS_RULES[node.name](builder, (node.shape[-1], height, width), *arguments)
    return stage, last_axis_view(builder, stage, positions)
