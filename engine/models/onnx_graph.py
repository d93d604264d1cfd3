"""An ONNX file's graph: what its ends show, and the small edits that let every file be read alike."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import reported_as, require
from .confidence import SIGMOID, SOFTMAX
from .ending import LINEAR, LOG_SOFTMAX, RANKING

_KEEP_VALUES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast", "Dropout")
_ELEMENTWISE = ("Cast", "Identity", "Add", "Sub", "Mul", "Div", "Clip", "QuantizeLinear", "DequantizeLinear")
_OPERATIONS = {"Softmax": SOFTMAX, "Sigmoid": SIGMOID, "LogSoftmax": LOG_SOFTMAX, "TopK": RANKING}
_OPERATIONS |= dict.fromkeys(("Gemm", "MatMul", "Conv"), LINEAR)
_POST_TRANSFORMS = {b"SOFTMAX": SOFTMAX, b"LOGISTIC": SIGMOID}  # of the classifiers in ai.onnx.ml
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")


class OnnxGraph:
    def __init__(self, path: Path) -> None:
        self._onnx = require("onnx", "onnx")
        with reported_as(f"ONNX Runtime cannot load {path}"):
            self.model = self._onnx.load(path, format="protobuf", load_external_data=False)
        self._graph = self.model.graph
        self._makers = {name: node for node in self._graph.node for name in node.output}
        weights = {weight.name for weight in self._graph.initializer}
        self.inputs = [entry for entry in self._graph.input if entry.name not in weights]
        self.metadata: dict[str, str] = {entry.key.lower(): entry.value for entry in self.model.metadata_props}
        self.draws = any(node.op_type in _RANDOM for node in self._graph.node)
        self.sorts = any(node.op_type == "TopK" for node in self._graph.node)
        self._edited = False

    def output_names(self) -> list[str]:
        return [entry.name for entry in self._graph.output]

    def count_layers(self) -> int:
        return sum(node.op_type != "Constant" for node in self._graph.node)

    def external_files(self) -> set[str]:
        entries = (entry for weight in self._graph.initializer for entry in weight.external_data)
        return {entry.value for entry in entries if entry.key == "location"}

    def edited_bytes(self) -> bytes | None:
        """None if the file can be run as it is."""
        return self.model.SerializeToString() if self._edited else None

    def constant(self, name: str) -> Any:
        """As an array, or None if it is computed or kept in another file."""
        stored = [weight for weight in self._graph.initializer if weight.name == name]
        if (node := self._makers.get(name)) and node.op_type == "Constant":
            stored = [entry.t for entry in node.attribute if entry.name == "value"]
        return self._onnx.numpy_helper.to_array(stored[0]) if stored and not stored[0].external_data else None

    def attributes(self, node: Any) -> dict[str, Any]:
        return {entry.name: self._onnx.helper.get_attribute_value(entry) for entry in node.attribute}

    def first_steps(self) -> Iterator[Any]:
        """The nodes that the images go through, up to the first that depends on their layout."""
        name = self.inputs[0].name
        while node := next((n for n in self._graph.node if name in n.input and n.op_type != "Shape"), None):
            yield node
            if node.op_type not in _ELEMENTWISE:
                return
            name = node.output[0]

    def class_labels(self) -> list[str] | None:
        """Where converters from Core ML and scikit-learn put them, in the order of the scores."""
        for node in reversed(self._graph.node):
            stated = self.attributes(node) if node.domain == "ai.onnx.ml" else {}
            labels = next((value for name, value in stated.items() if name.startswith("classlabels_") and value), None)
            if node.op_type == "ArrayFeatureExtractor" and self._operation_before(node.input[1]) == "ArgMax":
                labels = self.constant(node.input[0])
            if labels is not None:
                names = np.ravel(labels).tolist()
                return [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in names]
        return None

    def unzip_maps(self) -> None:
        """A ZipMap pairs each score with its label, in Python objects. Return the scores themselves."""
        for entry in self._graph.output:
            node = self._maker(entry.name, through=("Identity",))
            if node and node.op_type == "ZipMap":
                node.CopyFrom(self._onnx.helper.make_node("Identity", node.input, node.output, node.name))
                self._forget_types()
                entry.ClearField("type")
                self._require_standard_operators()
                self._edited = True

    def expose_logits(self) -> tuple[dict[str, str], dict[str, str]]:
        """Each output's last operation, if known, and a new output for what goes into a softmax or sigmoid."""
        operations = {}
        logits_of = {}
        for name in self.output_names():
            operation, node = self._ending(name)
            if operation:
                operations[name] = operation
            if operation in (SOFTMAX, SIGMOID, LOG_SOFTMAX):
                logits_of[name] = f"logits of {name}"
                self._graph.node.append(self._copy_of_logits(node, logits_of[name]))
                self._graph.output.add(name=logits_of[name])
                self._edited = True
        return operations, logits_of

    def swap_red_and_blue(self, axis: int, channels: int) -> None:
        name = self.inputs[0].name
        swapped, order = "images in BGR", "BGR order"
        for node in self._graph.node:
            node.input[:] = [swapped if given == name else given for given in node.input]
        indices = self._onnx.numpy_helper.from_array(np.array([2, 1, 0, 3][:channels], np.int64))
        self._graph.node.insert(0, self._onnx.helper.make_node("Gather", [name, order], [swapped], axis=axis))
        self._graph.node.insert(0, self._onnx.helper.make_node("Constant", [], [order], value=indices))
        self._edited = True

    def _maker(self, name: str, through: tuple[str, ...] = _KEEP_VALUES) -> Any:
        node = self._makers.get(name)
        while node and node.op_type in through:
            node = self._makers.get(node.input[0])
        return node

    def _operation_before(self, name: str) -> str | None:
        node = self._maker(name)
        return node.op_type if node else None

    def _ending(self, name: str) -> tuple[str | None, Any]:
        node = self._maker(name)
        if node is None:
            return None, None
        if node.op_type in ("Gemm", "MatMul") and self._operation_before(node.input[0]) == "Softmax":
            return None, None  # it sums probabilities, as into superclasses
        if node.op_type == "Add" and {"MatMul", "Conv"} & set(map(self._operation_before, node.input)):
            return LINEAR, node
        if node.op_type in ("Normalizer", "Log"):  # scikit-learn divides a softmax by its sum once more
            operation, earlier = self._ending(node.input[0])
            if operation != SOFTMAX:
                return None, None
            return (LOG_SOFTMAX if node.op_type == "Log" else SOFTMAX), earlier
        if node.op_type == "LinearClassifier":
            return _POST_TRANSFORMS.get(self.attributes(node).get("post_transform", b"")), node
        return _OPERATIONS.get(node.op_type), node

    def _copy_of_logits(self, node: Any, name: str) -> Any:
        if node.op_type != "LinearClassifier":
            return self._onnx.helper.make_node("Identity", node.input[:1], [name])
        stated = self.attributes(node) | {"post_transform": "NONE"}
        outputs = [f"label by {name}", name]
        return self._onnx.helper.make_node(node.op_type, node.input, outputs, domain=node.domain, **stated)

    def _forget_types(self) -> None:
        kept = [entry for entry in self._graph.value_info if entry.type.HasField("tensor_type")]
        del self._graph.value_info[:]
        self._graph.value_info.extend(kept)

    def _require_standard_operators(self) -> None:
        if not any(entry.domain in ("", "ai.onnx") for entry in self.model.opset_import):
            self.model.opset_import.add(domain="", version=13)
