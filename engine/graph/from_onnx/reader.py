"""Reading an ONNX model's nodes into a tracer. Those that do not depend on the image are computed by `onnx` itself."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import SpoofError, reported_as, require
from ..nodes import Argument, Node
from . import activations, arithmetic, fusing, layers, layout, movement, resizing, windows  # noqa: F401  # for the table
from .table import OPERATORS
from .tracer import Tracer, aten, need

REWRITES = [*layout.REWRITES, *fusing.REWRITES, activations.fuse_activation]

_STANDARD = ("", "ai.onnx")
_HALVES = ("float16", "bfloat16")
_QUANTISED = ("Quantize", "QLinear", "Integer", "QGemm", "NBits")  # parts of the operators' names


class Reader:
    """All floats become fp32. Unless it `widens`, a model that computes in fewer bits is refused."""

    def __init__(self, model: Any, folder: Path, tracer: Tracer, widens: bool) -> None:
        self._onnx = require("onnx", "onnx")
        self._model = require("onnx.inliner", "onnx").inline_local_functions(model) if model.functions else model
        self._folder = folder
        self._tracer = tracer
        self._widens = widens
        self.widened = False  # whether it had to
        self._opsets = {
            "" if entry.domain in _STANDARD else entry.domain: entry.version for entry in model.opset_import
        }
        tracer.opset = self._opsets.get("", 0)
        self._values: dict[str, Any] = {"": None}  # nodes, arrays, and stored tensors that are not loaded yet

    def read(self, inputs: dict[str, Node], output: str) -> Node:
        self._values |= inputs
        (result,) = self._read_graph(self._model.graph, [output])
        if not isinstance(result, Node):
            raise SpoofError("its scores do not depend on the image")
        return result

    def _read_graph(self, graph: Any, outputs: Sequence[str]) -> list[Any]:
        self._values |= {weight.name: weight for weight in graph.initializer}
        for node in _needed(graph, outputs):
            self._tracer.origin = node.name or node.output[0]
            with reported_as(f"its {node.op_type} node {self._tracer.origin!r:.80} cannot be read"):
                results = self._read_node(node)
            self._values |= {name: value for name, value in zip(node.output, results, strict=False) if name}
        return [self._values[name] for name in outputs]

    def _read_node(self, node: Any) -> list[Any]:
        inputs = [self._loaded(name) for name in node.input]
        attributes = {entry.name: self._onnx.helper.get_attribute_value(entry) for entry in node.attribute}
        if node.op_type == "Constant" and "value" in attributes:
            return [attributes["value"]]
        if node.op_type == "If":
            need(not isinstance(inputs[0], Node), "it branches on the image")
            branch = attributes["then_branch" if inputs[0].item() else "else_branch"]
            return self._read_graph(branch, [entry.name for entry in branch.output])
        if node.op_type == "CastLike" and isinstance(inputs[1], Node):
            return [self._cast(inputs[0], np.dtype(str(inputs[1].dtype).removeprefix("torch.")))]
        if node.op_type == "CastLike":
            return [self._cast(inputs[0], inputs[1].dtype)]
        if node.op_type == "Cast":
            return [self._cast(inputs[0], self._onnx.helper.tensor_dtype_to_np_dtype(attributes["to"]))]
        if not any(isinstance(value, Node) for value in inputs):
            return self._computed(node, inputs)
        return self._traced(node, inputs, attributes)

    def _traced(self, node: Any, inputs: list[Any], attributes: dict[str, Any]) -> list[Any]:
        is_quantised = any(part.lower() in node.op_type.lower() for part in _QUANTISED)
        need(not is_quantised, "the file is quantised, and only ONNX Runtime rounds as it does")
        need(node.domain in _STANDARD and node.op_type in OPERATORS, "there is no rule for it")
        attributes = {name: value.decode() if isinstance(value, bytes) else value for name, value in attributes.items()}
        if node.op_type == "Split":
            attributes["num_outputs"] = len(node.output)
        while inputs[-1] is None:
            inputs.pop()
        given = OPERATORS[node.op_type](self._tracer, *map(self._as_argument, inputs), **attributes)
        results = given if isinstance(given, list) else [given]
        return [result.numpy() if isinstance(result, Tensor) else result for result in results]

    def _computed(self, node: Any, inputs: list[Any]) -> list[Any]:
        helper = self._onnx.helper
        feeds = dict(zip(node.input, inputs, strict=True))
        ends = [[helper.make_empty_tensor_value_info(name) for name in names] for names in (feeds, node.output)]
        # As a graph, since a lone node would be read in the latest opset.
        graph = helper.make_graph([node], "constant", *ends)
        evaluator = require("onnx.reference", "onnx").ReferenceEvaluator(graph, opsets=self._opsets)
        return list(evaluator.run(None, feeds))

    def _cast(self, value: Any, kind: np.dtype[Any]) -> Any:
        if not isinstance(value, Node):
            return value.astype(kind)
        dtype = self._dtype(kind)
        return value if value.dtype is dtype else self._tracer.call(aten.to.dtype, value, dtype)

    def _dtype(self, kind: np.dtype[Any]) -> torch.dtype:
        if kind.name in _HALVES:
            need(self._widens, f"the file computes in {kind.name}, and only ONNX Runtime rounds as it does")
            self.widened = True
        return torch.float32 if kind.name in (*_HALVES, "float64") else torch.from_numpy(np.empty(0, kind)).dtype

    def _as_argument(self, value: Any) -> Argument:
        if value is None or isinstance(value, Node):
            return value
        is_float = self._dtype(value.dtype) is torch.float32
        return torch.from_numpy(np.array(value, np.float32 if is_float else value.dtype, order="C"))

    def _loaded(self, name: str) -> Any:
        need(name in self._values, f"there is no rule for its input {name!r:.80}")
        value = self._values[name]
        if not isinstance(value, self._onnx.TensorProto):
            return value
        if value.external_data:  # loading would change the model's own entry
            value = self._onnx.TensorProto.FromString(value.SerializeToString())
        return self._onnx.numpy_helper.to_array(value, str(self._folder))


def _needed(graph: Any, outputs: Sequence[str]) -> list[Any]:
    """The nodes that these outputs depend on, each after those that it reads. Not every file is in that order."""
    makers = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    ordered: dict[int, Any] = {}
    opened = set()
    waiting = [makers[name] for name in outputs if name in makers]
    while waiting:
        place = waiting[-1]
        if place in opened:
            ordered.setdefault(waiting.pop(), graph.node[place])
        else:
            opened.add(place)
            earlier = {makers[name] for name in _names_read(graph.node[place]) if name in makers}
            waiting += sorted(earlier - opened, reverse=True)
    is_in_order = all(makers.get(name, -1) < place for place, node in ordered.items() for name in _names_read(node))
    return [ordered[place] for place in (sorted(ordered) if is_in_order else ordered)]


def _names_read(node: Any) -> Iterator[str]:
    yield from node.input
    for entry in node.attribute:  # a branch may read what lies outside it
        yield from (output.name for output in entry.g.output)
        for inner in entry.g.node:
            yield from _names_read(inner)
