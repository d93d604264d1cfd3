"""A graph as data: a JSON list of tensor operations, and its weights. Running one runs no code from a file."""

import functools
import operator
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import SpoofError
from .interpreter import Interpreter
from .nodes import CONVOLUTION, LINEAR, Argument, Graph, Node

_ARITHMETIC = ("getitem", "add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "pos")  # on sizes
# Of ATen's tensor operations, those that reach files or raw storage are refused, and so are most private ones.
_REFUSED = re.compile(
    r"from_file|set_|resize|.*sparse|_(?!to_copy|unsafe_view|(log_)?softmax$|native_batch_norm|upsample|adaptive_avg)"
)
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class StoredGraph(NamedTuple):
    """A step is [operation, arguments, keyword arguments]. Value 0 is the input, and step n makes value n + 1.

    An argument is JSON, or {"value": n}, {"tensor": name}, {"torch": "float32"}, or {"device": "input"}.
    """

    steps: list[list[Any]]
    output: int
    roles: dict[str, str]  # of each tensor, in the model's order: parameter, buffer or constant
    tensors: dict[str, Tensor]


def encode(graph: Graph, named: dict[str, Tensor], model: nn.Module, prefix: str) -> StoredGraph:
    """`named` has the graph's tensors. Those of the model's state dict, named there after `prefix`, keep its names."""
    state = model.state_dict(keep_vars=True)
    tensors = {name: tensor.detach() for name, tensor in state.items() if isinstance(tensor, Tensor)}
    roles = {name: "parameter" if isinstance(state[name], nn.Parameter) else "buffer" for name in tensors}
    known: dict[object, Argument] = {node: {"value": n} for n, node in enumerate((graph.input, *graph.nodes))}
    for name, tensor in named.items():
        name = name.removeprefix(prefix)
        if name not in tensors:
            name = f"constant{len(tensors)}"
            tensors[name] = tensor
            roles[name] = "constant"
        known[tensor] = {"tensor": name}

    def encoded(value: Argument) -> Argument:
        if isinstance(value, Node | Tensor):
            return known[value]
        if isinstance(value, list | tuple):
            return [encoded(part) for part in value]
        if isinstance(value, torch.device):
            return {"device": "input"}
        if isinstance(value, _CONSTANTS):
            return {"torch": str(value).removeprefix("torch.")}
        if not isinstance(value, int | float | str | None):
            raise SpoofError(f"it has an argument of type {type(value).__name__}")
        return value

    steps = []
    for node in graph.nodes:
        name = str(node.operation) if node.schema else f"operator.{node.operation.__name__}"
        _allowed(name)
        steps.append([name, encoded(node.args), {key: encoded(value) for key, value in node.kwargs.items()}])
    return StoredGraph(steps, known[graph.output]["value"], roles, tensors)


def _decode(stored: StoredGraph) -> Graph:
    """It may name only tensor operations, its own tensors, and torch's types and layouts. Its nodes have no shapes."""
    values = [Node()]
    device = Node(getattr, (values[0], "device"))

    def decoded(value: Argument) -> Argument:
        match value:
            case list():
                return [decoded(part) for part in value]
            case {"value": number}:
                return values[number]
            case {"tensor": name} if name in stored.roles:
                return stored.tensors[name]
            case {"torch": name} if isinstance(vars(torch).get(name), _CONSTANTS):
                return getattr(torch, name)
            case {"device": _}:
                return device
            case dict():
                raise SpoofError(f"{value} is none of its tensors, and no type or layout")
        return value

    for name, args, kwargs in stored.steps:
        values.append(Node(_allowed(name), tuple(decoded(args)), {key: decoded(kwargs[key]) for key in kwargs}))
    return Graph(values[0], [device, *values[1:]], values[stored.output], torch.device("cpu"))


def _allowed(name: str) -> object:
    space, function, *overload = name.split(".")
    if space == "operator" and function in _ARITHMETIC:
        return getattr(operator, function)
    if space == "aten" and len(overload) == 1 and not _REFUSED.match(function):
        found = getattr(getattr(torch.ops.aten, function, None), overload[0], None)
        # TorchScript's own, such as save and manual_seed, have no kernel.
        if isinstance(found, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(found.name()):
            return found
    raise SpoofError(f"{name} is not a tensor operation that a saved model may hold")


class GraphModel(nn.Module):
    """Its state dict is the traced model's, and its linear and convolutional layers are modules, to be retrained."""

    def __init__(self, stored: StoredGraph) -> None:
        super().__init__()
        graph = _decode(stored)
        uses = graph.uses()
        parameters = {id(stored.tensors[name]): name for name, role in stored.roles.items() if role == "parameter"}
        unshared = {tensor: name for tensor, name in parameters.items() if uses[tensor] == 1}
        layers: dict[str, nn.Module] = {}
        for node in graph.nodes:
            if name := _layer_name(node, unshared):
                layers[name] = _empty_layer(node)
                node.operation = lambda layer, x: layer(x)  # torch 2.11 cannot compile operator.call
                node.args = (layers[name], node.args[0])
        for name, role in stored.roles.items():
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for depth, part in enumerate(path, start=1):
                if part not in owner._modules:
                    owner.add_module(part, layers.get(".".join(path[:depth]), nn.Module()))
                owner = owner.get_submodule(part)
            if role == "parameter":
                owner.register_parameter(leaf, nn.Parameter(stored.tensors[name], requires_grad=False))
            else:
                owner.register_buffer(leaf, stored.tensors[name], persistent=role == "buffer")
        uses = graph.uses()  # without the layers' own
        # These are looked up at each pass, since they may have been moved or replaced.
        read = {name: tensor for name, tensor in stored.tensors.items() if id(tensor) in uses} | layers
        self._paths = [name.split(".") for name in read]
        self._run = Interpreter(graph.nodes, [graph.input, *read.values()], graph.output)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self._run(images, *(functools.reduce(getattr, path, self) for path in self._paths))


def _layer_name(node: Node, unshared: dict[int, str]) -> str | None:
    """That of a module which can stand for this node. `unshared` names the parameters that are used once, by id."""
    if node.operation not in (LINEAR, CONVOLUTION) or node.kwargs or node.sources != [node.args[0]]:
        return None
    name, _, leaf = unshared.get(id(node.args[1]), "").rpartition(".")
    bias = node.arguments["bias"]
    return name if leaf == "weight" and (bias is None or unshared.get(id(bias)) == f"{name}.bias") else None


def _empty_layer(node: Node) -> nn.Module:
    _, weight, bias, *geometry = node.arguments.values()
    outputs, inputs, *kernel = weight.shape
    if node.operation is LINEAR:
        return nn.Linear(inputs, outputs, bias is not None, device="meta")
    stride, padding, dilation, groups = geometry
    size = (kernel[0], kernel[1])
    return nn.Conv2d(inputs * groups, outputs, size, stride, padding, dilation, groups, bias is not None, device="meta")
