"""Reading a module's graph with `torch.export`."""

import operator

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from ..logs import suppressed_logs
from .nodes import VARIES, Argument, Graph, Node
from .simplify import folded

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


@suppressed_logs()
def export(network: nn.Module, example: Tensor) -> ExportedProgram:
    """For any batch size. The example has two images: export specialises on one."""
    return torch.export.export(network, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


@suppressed_logs()
def simplified_graph(program: ExportedProgram) -> Graph:
    """With batch norms folded, and in-place operations that can be read as plain ones. It shares the weights."""
    for node in list(program.graph.nodes):  # here, since torch 2.11 would rewrite an idle dropout as a copy
        if Node(node.target).name in _DROPOUTS and not all(node.args[1:]):
            node.replace_all_uses_with(node.all_input_nodes[0])
            program.graph.erase_node(node)
    graph, _ = _read(program)
    if any(_edits_a_shared_value(node, graph) for node in graph.nodes):  # rewriting takes seconds
        program.graph_module.recompile()
        graph = _read(program.run_decompositions({}))[0].rewritten(_with_usual_batch_norm)
    return folded(graph)


@suppressed_logs()
def literal_graph(program: ExportedProgram) -> tuple[Graph, dict[str, Tensor]]:
    """As it was exported, but with blocks such as `no_grad` opened, and its tensors by their names in the module."""
    has_blocks = any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in program.graph.nodes)
    return _read(program.run_decompositions({}) if has_blocks else program)


def _read(program: ExportedProgram) -> tuple[Graph, dict[str, Tensor]]:
    names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    state = {**program.constants, **program.state_dict}
    tensors = {name: state[name] for name in names.values() if name}
    tensors |= {name: value.detach() for name, value in tensors.items() if isinstance(value, Tensor)}
    known: dict[fx.Node, Argument] = {}
    *body, last = program.graph.nodes
    for node in body:
        if name := names.get(node.name):
            known[node] = tensors[name]
        elif node.op == "get_attr":  # the body of a block
            known[node] = operator.attrgetter(node.target)(program.graph_module)
        elif not _is_assertion(node):
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            operation = None if node.op == "placeholder" else node.target
            known[node] = Node(operation, args, dict(kwargs), *_type_of(node), _origin_of(node))
    images, *nodes = (node for node in known.values() if isinstance(node, Node))
    return Graph(images, nodes, known[last.args[0][-1]], program.example_inputs[0][0].device), tensors


def _type_of(node: fx.Node) -> tuple[tuple[int, ...], torch.dtype | None]:
    value = node.meta.get("val")
    value = value[0] if isinstance(value, tuple | list) and value else value
    if not isinstance(value, Tensor):
        return (), None
    return tuple(size if isinstance(size, int) else VARIES for size in value.shape), value.dtype


def _origin_of(node: fx.Node) -> str:
    """The path of the innermost module that called it, without that of the wrapper that was exported."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1]).partition(".")[2] if paths else ""


def _is_assertion(node: fx.Node) -> bool:
    if node.op == "placeholder" or isinstance(node.meta.get("val"), Tensor):
        return False
    feeds_only_them = bool(node.users) and all(map(_is_assertion, node.users))
    return feeds_only_them or Node(node.target).name.startswith(("_assert", "sym_constrain"))


def _edits_a_shared_value(node: Node, graph: Graph) -> bool:
    if not (node.schema and node.schema.is_mutable):
        return False
    edited = node.args[0]
    if not isinstance(edited, Node) or _may_alias(edited) or "out" in node.kwargs:
        return True
    *earlier, last = graph.readers[edited]
    return last is not node or any(map(_may_alias, earlier))


def _may_alias(node: Node) -> bool:
    returns = node.schema.returns if node.schema else ()
    is_view = any(entry.alias_info and not entry.alias_info.is_write for entry in returns)
    return is_view or node.name in ("input", "getitem", "type_as", "_unsafe_view")  # no schema marks these


def _with_usual_batch_norm(_: Node, node: Node) -> Node:
    """torch's rewriting gives a batch norm another name, and three results."""
    if node.name == "_native_batch_norm_legit_no_training":
        node.operation = torch.ops.aten.batch_norm.default
        node.args = (*node.args[:5], False, *node.args[5:], torch.backends.cudnn.enabled)
    is_its_result = node.name == "getitem" and any(source.name == "batch_norm" for source in node.sources)
    return node.sources[0] if is_its_result else node
