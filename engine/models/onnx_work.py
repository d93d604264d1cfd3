"""The work that an ONNX file does for one image, counted from its shapes. Batches are sized by it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import require
from .onnx import OnnxModel

_LARGEST_SHAPE_DATA = 64  # values: a larger initializer is a weight, whose values no shape depends on


class Work(NamedTuple):
    multiply_adds: int  # 0 if they cannot be counted
    linear_weights: int


def count_work(model: OnnxModel, image_shape: Sequence[int]) -> Work:
    graph = model.graph.model.graph
    weights = {weight.name: list(weight.dims) for weight in graph.initializer}
    nested = any(entry.HasField("g") for node in graph.node for entry in node.attribute)
    if nested or model.graph.model.functions:
        return Work(0, 0)
    batch = model.allocate(1, tuple(image_shape))
    shapes = _inferred_shapes(model, model.as_stored(batch).shape) | weights
    multiply_adds = linear_weights = 0
    for node in graph.node:
        is_convolution = "Conv" in node.op_type
        if not (is_convolution or "MatMul" in node.op_type or "Gemm" in node.op_type):
            continue
        factor = node.input[3 if node.op_type.startswith("Q") else 1]  # a quantised input has a scale and a zero
        if not {node.input[0], factor, node.output[0]} <= shapes.keys():
            return Work(0, 0)
        given, weight, made = shapes[node.input[0]], shapes[factor], shapes[node.output[0]]
        if is_convolution:
            multiply_adds += math.prod(weight[1:]) * math.prod(given if node.op_type == "ConvTranspose" else made)
        elif len(weight) == 2:  # a linear layer, whichever way round it is stored
            multiply_adds += math.prod(weight) * math.prod(made[:-1])
            linear_weights += math.prod(weight)
        else:
            multiply_adds += given[-1] * math.prod(made)
    return Work(multiply_adds // len(batch), linear_weights)


def _inferred_shapes(model: OnnxModel, input_shape: Sequence[int]) -> dict[str, list[int]]:
    """Those that are wholly known. Inference copies its model, so it gets one without the weights."""
    onnx = require("onnx", "onnx")
    whole, images = model.graph.model, model.graph.inputs[0]
    describe = onnx.helper.make_tensor_value_info
    inputs = [describe(images.name, images.type.tensor_type.elem_type, input_shape)]
    small: list[Any] = []
    for weight in whole.graph.initializer:
        if math.prod(weight.dims) > _LARGEST_SHAPE_DATA or weight.external_data:
            inputs.append(describe(weight.name, weight.data_type, weight.dims))
        else:
            small.append(weight)
    outline = onnx.helper.make_graph(whole.graph.node, "outline", inputs, [], small)
    try:
        inferred = onnx.shape_inference.infer_shapes(
            onnx.helper.make_model(outline, opset_imports=whole.opset_import), data_prop=True
        ).graph
    except onnx.shape_inference.InferenceError:
        return {}
    types = {entry.name: entry.type.tensor_type for entry in (*inferred.input, *inferred.value_info)}
    shapes = {name: [axis.dim_value for axis in kind.shape.dim] for name, kind in types.items()}
    return {name: shape for name, shape in shapes.items() if shape and all(shape)}
