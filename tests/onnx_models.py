"""Small ONNX files, written node by node."""

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

import engine
from engine.evaluate.placed import PlacedModel


class Writer:
    """`writer.Conv(x, weight, pads=…)` adds that node and gives its output's name. Other inputs become constants."""

    def __init__(self):
        self.nodes, self.constants = [], []
        self._random = np.random.default_rng(0)

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            name = f"{operator.lower()}{len(self.nodes)}"
            made = [f"{name}:{number}" for number in range(outputs)]
            self.nodes.append(helper.make_node(operator, list(map(self._name, inputs)), made, name, **attributes))
            return made[0] if outputs == 1 else made

        return add

    def weights(self, *shape, dtype=np.float32):
        return (self._random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(dtype)

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 and array is not value else array
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name


def write(path, body, sizes=("N", 3, 9, 8), opset=20, dtype=np.float32, metadata=None, external=False):
    """`body(writer, input)` gives the output."""
    writer = Writer()
    output = body(writer, "x")
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sizes)
    graph = helper.make_graph(writer.nodes, "model", [given], [onnx.ValueInfoProto(name=output)], writer.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path, save_as_external_data=external, location="weights.data", size_threshold=256)
    return path


def placed(path, shape=(3, 9, 8), **options):
    return PlacedModel(engine.Classifier(path, shape, **options), torch.device("cpu"))


def names(graph):
    return [node.name for node in graph.nodes]
