"""From an exported graph to a plan. It knows operations, never models."""

import math
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils.flop_counter import FlopCounterMode

from .builder import Builder, Map, NoRule
from .graph import ancestors_of, arguments_of, constants_of, cut_tail, functional, logits_node, name_of, readers_of
from .plan import Plan
from .rules import RULES


def make_plan(program: ExportedProgram, mean: tuple[float, ...] | None, std: tuple[float, ...] | None) -> Plan:
    """The plan's input is the canvas in [0, 1]; `program` takes it normalised."""
    program = functional(program)
    constants = constants_of(program)
    (source,) = (node for node in program.graph.nodes if node.op == "placeholder" and node not in constants)
    builder = Builder(tuple(source.meta["val"].shape[1:]), mean, std)
    live = ancestors_of(logits_node(program))

    def read_once(node: fx.Node) -> bool:
        return sum(user in live or user.op == "output" for user in readers_of(node)) == 1

    maps = {source: Map(0, read_once(source))}
    for node in program.graph.nodes:
        if node in live and node.op == "call_function" and node not in constants and name_of(node) in RULES:
            try:
                stage = _apply_rule(builder, node, maps, constants)
            except NoRule:
                continue
            shared = any(maps[n].stage == stage and not maps[n].exclusive for n in node.all_input_nodes if n in maps)
            maps[node] = Map(stage, read_once(node) and not shared, flat=len(_shape_of(node)) == 1)

    last = maps.get(logits_node(program))
    if last and builder.stages[last.stage].shape[1:] == (1, 1):
        outputs = [builder.watch(last)]
        return Plan(builder.stages, outputs)
    frontier, tail, rest = cut_tail(program, maps, constants)
    outputs = [builder.watch(maps[node]) for node in frontier]
    device = program.example_inputs[0][0].device
    with FlopCounterMode(display=False) as counter:
        tail(*(torch.zeros(1, *builder.stages[stage].shape, device=device) for stage in outputs))
    first = next((name_of(node) for node in rest if name_of(node) != "sym_size"), "the output")
    return Plan(builder.stages, outputs, tail, f"dense from {first} on", counter.get_total_flops() // 2)


def _shape_of(node: fx.Node) -> tuple[int, ...]:
    """Without the batch."""
    value = node.meta.get("val")
    value = value[0] if isinstance(value, tuple | list) else value
    if not (isinstance(value, torch.Tensor) and value.dtype is torch.float32 and value.ndim in (2, 4)):
        raise NoRule
    if isinstance(value.shape[0], int) or not all(isinstance(size, int) for size in value.shape[1:]):
        raise NoRule
    return tuple(value.shape[1:])


def _apply_rule(builder: Builder, node: fx.Node, maps: dict[fx.Node, Map], constants: dict[fx.Node, Any]) -> int:
    def resolve(source: fx.Node) -> Any:
        if source in maps:
            return maps[source]
        if source not in constants and name_of(source) != "sym_size":
            raise NoRule
        return constants.get(source, source)

    shape = _shape_of(node)
    given = arguments_of(node) if hasattr(node.target, "_schema") else dict(enumerate(node.args))
    arguments = [fx.map_arg(value, resolve) for value in given.values()]
    if not math.prod(shape) or not any(source in maps for source in node.all_input_nodes):
        raise NoRule
    return RULES[name_of(node)](builder, shape, *arguments)
