"""Reading an exported graph: its constants, its in-place operations, and cutting off its tail."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from ...logs import suppressed_logs

# These may return their input or a view of it.
ALIASES = frozenset(
    {
        "view",
        "_unsafe_view",
        "reshape",
        "flatten",
        "unflatten",
        "squeeze",
        "unsqueeze",
        "contiguous",
        "alias",
        "detach",
    }
    | {"to", "type_as", "dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
)


def name_of(node: fx.Node) -> str:
    """The operation's name, the same for its in-place form."""
    return str(getattr(node.target, "__name__", node.target)).split(".")[0].removesuffix("_")


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """By their names in the operation's schema, with defaults filled in."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    values = {entry.name: entry.default_value for entry in schema}
    return values | dict(zip(values, node.args, strict=False)) | dict(node.kwargs)


def readers_of(node: fx.Node) -> list[fx.Node]:
    """The users that read its values, not only its size or type."""
    return [user for user in node.users if not name_of(user).startswith(("sym_size", "_assert"))]


def functional(program: ExportedProgram) -> ExportedProgram:
    """A program whose in-place operations can be read as plain ones. Rewriting takes seconds, so only if needed."""
    order = {node: number for number, node in enumerate(program.graph.nodes)}

    def aliases(node: fx.Node) -> bool:
        returns = node.target._schema.returns if hasattr(node.target, "_schema") else ()
        shares = any(entry.alias_info and not entry.alias_info.is_write for entry in returns)
        return shares or name_of(node) in ALIASES or node.op == "placeholder" or node.target is operator.getitem

    def seen_by_others(node: fx.Node) -> bool:
        if not (hasattr(node.target, "_schema") and node.target._schema.is_mutable):
            return False
        edited = node.args[0]
        if not isinstance(edited, fx.Node) or aliases(edited) or "out" in node.kwargs:
            return True
        return any(order[user] > order[node] or aliases(user) for user in readers_of(edited) if user is not node)

    if not any(map(seen_by_others, program.graph.nodes)):
        return program
    for node in list(program.graph.nodes):  # torch 2.11 would rewrite an idle dropout as a copy, which it is not
        if "dropout" in name_of(node) and name_of(node) in ALIASES and not arguments_of(node)["train"]:
            node.replace_all_uses_with(node.all_input_nodes[0])
            program.graph.erase_node(node)
    program.graph_module.recompile()
    with suppressed_logs():
        rewritten: ExportedProgram = program.run_decompositions({})
    return rewritten


def constants_of(program: ExportedProgram) -> dict[fx.Node, Any]:
    """The value of every node that does not depend on the images."""
    stored = {**program.constants, **program.state_dict}
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    known: dict[fx.Node, Any] = {}
    for node in program.graph.nodes:
        if node.op == "placeholder" and (target := targets[node.name]):
            value = stored[target]
            known[node] = value.detach() if isinstance(value, Tensor) else value
        elif node.op == "get_attr":
            known[node] = operator.attrgetter(node.target)(program.graph_module)
        elif node.op == "call_function" and all(source in known for source in node.all_input_nodes):
            arguments, keywords = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*arguments, **keywords)
    return known


def logits_node(program: ExportedProgram) -> fx.Node:
    node: fx.Node = program.graph.output_node().args[0][-1]
    return node


def ancestors_of(last: fx.Node) -> set[fx.Node]:
    found = {last}
    for node in reversed(last.graph.nodes):
        if node in found:
            found.update(node.all_input_nodes)
    return found


def cut_tail(
    program: ExportedProgram, head: Collection[fx.Node], constants: dict[fx.Node, Any]
) -> tuple[list[fx.Node], Callable[..., Tensor], list[fx.Node]]:
    """The head's nodes that the rest reads, the rest as a function of their values, and the rest's nodes."""
    needed = {logits_node(program)}
    rest: list[fx.Node] = []
    for node in reversed(program.graph.nodes):
        if node in needed and node not in head and node not in constants:
            rest.insert(0, node)
            needed.update(() if name_of(node) == "sym_size" and node.args[0] in head else node.all_input_nodes)
    frontier = [node for node in program.graph.nodes if node in needed and node in head]
    fixed = [node for node in program.graph.nodes if node in needed and node in constants]
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate((*frontier, *fixed))}
    for node in rest:
        if name_of(node) == "sym_size" and node.args[0] in head:  # in the head, only the batch size varies
            copies[node] = graph.call_function(torch.ops.aten.sym_size.int, (copies[frontier[0]], 0))
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[logits_node(program)])
    module, weights = fx.GraphModule({}, graph), [constants[node] for node in fixed]
    shapes = [tuple(node.meta["val"].shape[1:]) for node in frontier]

    def tail(*values: Tensor) -> Tensor:
        shaped = (value.reshape(-1, *shape).contiguous() for value, shape in zip(values, shapes, strict=True))
        logits: Tensor = module(*shaped, *weights)
        return logits

    return frontier, tail, rest
