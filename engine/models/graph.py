"""A network as data: a JSON list of tensor operations, and its weights. Running one runs no code from a file."""

import collections
import copy
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ..errors import SpoofError, cause_of
from ..logs import suppressed_logs
from .network import Network, export

_ARITHMETIC = ("getitem", "add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "pos")  # on sizes
# Of ATen's tensor operations, those that reach files or raw storage are refused, and so are most private ones.
_REFUSED = re.compile(
    r"from_file|set_|resize|.*sparse|_(?!to_copy|unsafe_view|(log_)?softmax$|native_batch_norm|upsample|adaptive_avg)"
)
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
LINEAR, CONVOLUTION = "aten.linear.default", "aten.conv2d.default"


class Graph(NamedTuple):
    """A step is [operation, arguments, keyword arguments]. Value 0 is the input, and step n makes value n + 1.

    An argument is JSON, or {"value": n}, {"tensor": name}, {"torch": "float32"}, or {"device": "input"}.
    """

    steps: list[list[Any]]
    output: int
    roles: dict[str, str]  # of each tensor, in the model's order: parameter, buffer or constant
    tensors: dict[str, Tensor]


def trace(network: Network, example: Tensor) -> Graph:
    """The network's graph for any batch size. It shares the weights' memory, and keeps their names."""
    try:
        program = export(network, example)
        if any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in program.graph.nodes):
            with suppressed_logs():  # such as a no_grad block
                program = program.run_decompositions({})
        return _read(program, network)
    except Exception as error:
        raise SpoofError(f"the model cannot be exported as a graph: {cause_of(error)}") from error


def _read(program: torch.export.ExportedProgram, network: Network) -> Graph:
    assert isinstance(network.model, nn.Module)
    state = network.model.state_dict(keep_vars=True)
    tensors = {name: tensor.detach() for name, tensor in state.items() if isinstance(tensor, Tensor)}
    roles = {name: "parameter" if isinstance(state[name], nn.Parameter) else "buffer" for name in tensors}
    sources = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    known: dict[fx.Node, dict[str, Any]] = {}
    steps: list[list[Any]] = []

    def encode(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return known[value]
        if isinstance(value, list | tuple):
            return [encode(part) for part in value]
        if isinstance(value, torch.device):
            return {"device": "input"}
        if isinstance(value, _CONSTANTS):
            return {"torch": str(value).removeprefix("torch.")}
        if not isinstance(value, int | float | str | None):
            raise SpoofError(f"it has an argument of type {type(value).__name__}")
        return value

    *nodes, last = program.graph.nodes
    for node in nodes:
        if node.op == "placeholder":
            source = sources[node.name]
            name = source and source.removeprefix("model.")
            if source and name not in tensors:
                name = f"constant{len(tensors)}"
                tensors[name], roles[name] = program.constants[source].detach(), "constant"
            known[node] = {"tensor": name} if source else {"value": 0}
        elif not _is_assertion(node):
            operation = str(node.target) if hasattr(node.target, "_schema") else f"operator.{node.target.__name__}"
            _operation(operation)
            steps.append([operation, encode(node.args), {name: encode(value) for name, value in node.kwargs.items()}])
            known[node] = {"value": len(steps)}
    return Graph(steps, known[last.args[0][-1]]["value"], roles, tensors)


def _is_assertion(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", "")
    feeds_only_them = bool(node.users) and not isinstance(node.meta.get("val"), Tensor)
    return name.startswith(("_assert", "sym_constrain")) or (feeds_only_them and all(map(_is_assertion, node.users)))


def _operation(name: str) -> Callable[..., Any]:
    space, function, *overload = name.split(".")
    found: Any = None
    if space == "operator" and function in _ARITHMETIC:
        found = getattr(operator, function)
    elif space == "aten" and len(overload) == 1 and not _REFUSED.match(function):
        found = getattr(getattr(torch.ops.aten, function, None), overload[0], None)
        # TorchScript's own, such as save and manual_seed, have no kernel.
        found = (
            found if isinstance(found, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(found.name()) else None
        )
    if found is None:
        raise SpoofError(f"{name} is not a tensor operation that a saved model may hold")
    return found  # type: ignore[no-any-return]


def references(arguments: Any, kind: str) -> list[Any]:
    """The values or tensors that these arguments name."""
    if isinstance(arguments, dict):
        return [arguments[kind]] if kind in arguments else []
    return [found for part in arguments for found in references(part, kind)] if isinstance(arguments, list) else []


def uses_in(graph: Graph, kind: str) -> collections.Counter[Any]:
    everything = [[arguments, list(options.values())] for _, arguments, options in graph.steps]
    return collections.Counter(references([*everything, {"value": graph.output}], kind))


class GraphModel(nn.Module):
    """Runs a `Graph`. Its state dict is the traced model's, and its linear and convolutional layers are modules."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        uses = uses_in(graph, "tensor")
        layers = dict(filter(None, (_as_layer(step, graph, uses) for step in graph.steps)))
        for name, role in graph.roles.items():
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for depth, part in enumerate(path, start=1):
                if part not in owner._modules:
                    owner.add_module(part, layers.get(".".join(path[:depth]), nn.Module()))
                owner = owner.get_submodule(part)
            if role == "parameter":
                owner.register_parameter(leaf, nn.Parameter(graph.tensors[name], requires_grad=False))
            else:
                owner.register_buffer(leaf, graph.tensors[name], persistent=role == "buffer")
        last_read = {
            value: number
            for number, (_, arguments, options) in enumerate(graph.steps)
            for value in references([arguments, list(options.values())], "value")
        }
        spent: dict[int, list[int]] = collections.defaultdict(list)
        for value, number in last_read.items():
            spent[number] += [value] * (value != graph.output)
        self._plan: list[tuple[Any, ...]] = []
        for number, (name, arguments, options) in enumerate(graph.steps):
            weight = arguments[1].get("tensor", "") if name in (LINEAR, CONVOLUTION) else ""
            if (layer := weight.removesuffix(".weight")) in layers:
                self._plan.append((operator.call, [{"tensor": layer}, arguments[0]], {}, spent[number]))
            else:
                self._plan.append((_operation(name), arguments, options, spent[number]))
        self._output = graph.output
        self.eval()

    def forward(self, images: Tensor) -> Any:
        values: list[Any] = [images]
        for function, arguments, options, spent in self._plan:
            given = self._resolve(arguments, values, images.device)
            named = {name: self._resolve(value, values, images.device) for name, value in options.items()}
            values.append(given[0](given[1]) if function is operator.call else function(*given, **named))
            for value in spent:
                values[value] = None
        return values[self._output]

    def __deepcopy__(self, memo: dict[int, Any]) -> "GraphModel":
        memo[id(self._plan)] = self._plan  # it never changes, and is long
        twin = memo[id(self)] = object.__new__(GraphModel)
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def _resolve(self, argument: Any, values: list[Any], device: torch.device) -> Any:
        if isinstance(argument, list):
            return [self._resolve(part, values, device) for part in argument]
        if not isinstance(argument, dict):
            return argument
        if "value" in argument:
            return values[argument["value"]]
        if "tensor" in argument:
            found: Any = self
            for part in argument["tensor"].split("."):
                found = getattr(found, part)
            return found
        return getattr(torch, argument["torch"]) if "torch" in argument else device


def check_names(graph: Graph) -> None:
    """A graph from a file may name only its own tensors, and torch's types and layouts."""
    if unknown := uses_in(graph, "tensor").keys() - graph.roles.keys():
        raise SpoofError(f"it has no tensor {min(unknown)}")
    for name in uses_in(graph, "torch"):
        if not isinstance(vars(torch).get(name), _CONSTANTS):
            raise SpoofError(f"torch.{name} is no type or layout")


def _as_layer(step: list[Any], graph: Graph, uses: collections.Counter[str]) -> tuple[str, nn.Module] | None:
    """An empty module that can stand for this step, and its name."""
    operation, arguments, options = step
    if operation not in (LINEAR, CONVOLUTION) or options:
        return None
    weight, bias, geometry = arguments[1], (arguments[2:] or [None])[0], arguments[3:]
    name, _, leaf = weight.get("tensor", "").rpartition(".")
    own = [f"{name}.weight", *([f"{name}.bias"] if bias else [])]
    if not name or leaf != "weight" or (bias and bias.get("tensor") != own[1]) or references(geometry, "value"):
        return None
    if any(uses[tensor] != 1 or graph.roles[tensor] != "parameter" for tensor in own):
        return None
    outputs, inputs, *kernel = graph.tensors[own[0]].shape
    if operation == LINEAR:
        return name, nn.Linear(inputs, outputs, bool(bias), device="meta")
    stride, padding, dilation, groups = geometry + [1, 0, 1, 1][len(geometry) :]
    size = (kernel[0], kernel[1])
    return name, nn.Conv2d(inputs * groups, outputs, size, stride, padding, dilation, groups, bool(bias), device="meta")
