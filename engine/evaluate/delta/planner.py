"""From a graph to a plan. It knows operations, never models."""

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from ...graph.interpreter import Tail
from ...graph.nodes import VARIES, Graph, Node
from ...graph.simplify import with_constants_computed
from .builder import Builder, Map, NoRule
from .plan import Plan
from .rules import RULES


def make_plan(graph: Graph, mean: tuple[float, ...] | None, std: tuple[float, ...] | None) -> Plan:
    """The plan's input is the canvas in [0, 1]; `graph` takes it normalised."""
    graph = with_constants_computed(graph)
    builder = Builder(graph.input.shape[1:], mean, std)
    maps = {graph.input: Map(0, len(graph.readers[graph.input]) == 1)}
    for node in graph.nodes:
        try:
            stage = _apply_rule(builder, node, maps)
        except NoRule:
            continue
        shared = any(maps[n].stage == stage and not maps[n].exclusive for n in node.sources if n in maps)
        maps[node] = Map(stage, len(graph.readers[node]) <= 1 and not shared, flat=len(node.shape) == 2)

    last = maps.get(graph.output)
    if last and builder.stages[last.stage].shape[1:] == (1, 1):
        return Plan(builder.stages, [builder.expose(last)])
    tail = Tail(graph, maps)
    outputs = [builder.expose(maps[node]) for node in tail.inputs]
    with FlopCounterMode(display=False) as counter:
        tail(*(torch.zeros(1, *builder.stages[stage].shape, device=graph.device) for stage in outputs))
    return Plan(builder.stages, outputs, tail, f"dense from {tail.start} on", counter.get_total_flops() // 2)


def _apply_rule(builder: Builder, node: Node, maps: dict[Node, Map]) -> int:
    is_map = node.dtype is torch.float32 and len(node.shape) in (2, 4)
    if not (node.name in RULES and is_map and node.shape[0] == VARIES and min(node.shape[1:]) > 0):
        raise NoRule
    read = [source for source in node.sources if source.name != "sym_size"]
    if not read or not all(source in maps for source in read):
        raise NoRule
    arguments = tree_map_only(Node, lambda source: maps.get(source, source), list(node.arguments.values()))
    return RULES[node.name](builder, node.shape[1:], *arguments)
