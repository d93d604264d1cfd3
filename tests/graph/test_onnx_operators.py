"""Each ONNX operator, and each pattern that is fused, against ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from onnx_models import names, write

from engine import SpoofError
from engine.graph.from_onnx.reader import REWRITES, Reader
from engine.graph.from_onnx.table import OPERATORS
from engine.graph.from_onnx.tracer import Tracer
from engine.graph.interpreter import Interpreter

SHAPE = (4, 6, 8)
LAST, FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
END = 2**63 - 1


@pytest.fixture
def read(tmp_path):
    """Gives the graph, once it has agreed with ONNX Runtime on a batch of another size than it was read at."""

    def read(body, opset=20, batch="N"):
        path = write(tmp_path / "model.onnx", body, (batch, *SHAPE), opset)
        model = onnx.load(path)
        tracer = Tracer(11 if batch == "N" else batch, SHAPE, REWRITES)
        output = Reader(model, Path(), tracer, widens=False).read({"x": tracer.input}, model.graph.output[0].name)
        graph = tracer.graph(output, torch.device("cpu"))
        images = 3 * torch.randn(6, *SHAPE)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        parts = [session.run(None, {"x": part.numpy()})[0] for part in images.split(6 if batch == "N" else batch)]
        found = Interpreter(graph.nodes, [graph.input], graph.output)(images)
        torch.testing.assert_close(found, torch.from_numpy(np.concatenate(parts)), rtol=1e-4, atol=1e-4)
        return graph

    return read


def positive(g, x):
    return g.Add(g.Abs(x), 0.5)


def floats(g, x):
    return g.Cast(x, to=TensorProto.FLOAT)


def tokens(g, x):
    return g.Reshape(x, [0, 24, 8])


def branches(g, x):
    def branch(operator):
        output = helper.make_tensor_value_info(operator, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(operator, [x], [operator])], operator, [], [output])

    return g.If(g.Equal(g.Gather(g.Shape(x), 1), 4), then_branch=branch("Relu"), else_branch=branch("Tanh"))


UNARY = ["Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "HardSwish", "Mish", "Relu", "Round", "Sigmoid", "Sign", "Sin"]
UNARY += ["Softplus", "Tanh", "Neg", "Identity", "Dropout", "Softsign", "Selu", "Elu", "LeakyRelu", "HardSigmoid"]
UNARY += ["Gelu", "Celu", "GlobalAveragePool", "GlobalMaxPool", "Flatten", "Softmax", "LogSoftmax", "LpNormalization"]
CASES = {
    **{name: lambda g, x, name=name: getattr(g, name)(x) for name in UNARY},
    **{name: lambda g, x, name=name: getattr(g, name)(positive(g, x)) for name in ("Log", "Sqrt", "Reciprocal")},
    **{
        name: lambda g, x, name=name: getattr(g, name)(g.weights(6, 1), getattr(g, name)(g.Tanh(x), positive(g, x)))
        for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean")
    },
    **{
        name: lambda g, x, name=name: floats(g, getattr(g, name)(g.Round(x), 1.0))
        for name in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
    },
    **{
        f"Reduce{name}": lambda g, x, name=name: getattr(g, f"Reduce{name}")(x, [-1, 1], keepdims=0)
        for name in ("Mean", "Sum", "Max", "Min", "L1", "L2", "SumSquare")
    },
    "Max, Min with numbers": lambda g, x: g.Min(g.Max(-1.0, x), 2.0),
    "Where, And, Or, Not, IsNaN": lambda g, x: g.Where(
        g.Or(g.And(g.Less(x, 1.0), g.Not(g.Less(x, -1.0))), g.IsNaN(x)), 0.5, x
    ),
    "Pow": lambda g, x: g.Add(g.Pow(g.Pow(positive(g, x), 1.5), g.weights(4, 1, 8)), g.Pow(2.0, g.Pow(g.Tanh(x), 2.0))),
    "Clip": lambda g, x: g.Clip(g.Clip(x, "", 1.0), -2.0),
    "PRelu": lambda g, x: g.PRelu(g.PRelu(x, g.weights(4, 1, 1)), [0.3]),
    "Cast": lambda g, x: g.CastLike(g.Cast(x, to=TensorProto.INT32), x),
    "Shape, Size, Reshape": lambda g, x: g.Reshape(
        x, g.Concat(g.Shape(x, end=1), g.Div(g.Unsqueeze(g.Size(x), [0]), g.Mul(g.Shape(x, end=1), 2)), [-1], axis=0)
    ),
    "Squeeze, Unsqueeze": lambda g, x: g.Squeeze(g.Unsqueeze(x, [-1, 0, 2]), [0, -1]),
    "Transpose": lambda g, x: g.Transpose(g.Relu(g.Transpose(x)), perm=[3, 0, 2, 1]),
    "Concat, Expand": lambda g, x: g.Concat(g.Expand(g.weights(1, 4, 6, 8), g.Shape(x)), x, axis=-3),
    "Expand of the image": lambda g, x: g.Expand(g.GlobalAveragePool(x), [3, 2]),
    "Slice": lambda g, x: g.Slice(x, [0, -1, 1, -99], [END, -END, 99, -2], [0, 1, -1, 2], [1, -1, 3, 1]),
    "Split": lambda g, x: g.Concat(*g.Split(x, axis=3, num_outputs=3, outputs=3)[::-1], axis=3),
    "Split by lengths": lambda g, x: g.Split(x, [1, 3], axis=1, outputs=2)[1],
    "Gather": lambda g, x: g.Gather(g.Gather(g.Gather(x, [2, 1, 0], axis=1), [[0, -1], [2, 2]], axis=-1), -2, axis=2),
    "Tile": lambda g, x: g.Tile(x, [1, 2, 1, 3]),
    **{
        f"Pad by {mode}": lambda g, x, mode=mode: g.Pad(x, [0, 0, 1, 2, 0, 0, 3, 0], mode=mode)
        for mode in ("constant", "reflect", "edge", "wrap")
    },
    "Pad of some axes": lambda g, x: g.Pad(x, [1, 0, -1, 2], 0.5, [1, -1]),
    "Pad of channels last": lambda g, x: g.Pad(x, [0, 1, 2, 0, 0, 2, 1, 0], mode="edge"),
    "SpaceToDepth": lambda g, x: g.SpaceToDepth(x, blocksize=2),
    "DepthToSpace": lambda g, x: g.DepthToSpace(g.Tile(x, [1, 2, 1, 1]), blocksize=2),
    "DepthToSpace, CRD": lambda g, x: g.DepthToSpace(g.Tile(x, [1, 2, 1, 1]), blocksize=2, mode="CRD"),
    "Gemm": lambda g, x: g.Gemm(g.Flatten(x), g.weights(5, 192), g.weights(1, 5), alpha=0.5, beta=2.0, transB=1),
    "MatMul": lambda g, x: g.MatMul(g.weights(5, 6), g.MatMul(x, g.Transpose(x, perm=[0, 1, 3, 2]))),
    "Einsum": lambda g, x: g.Einsum(x, g.weights(4, 8, 3), equation="nchw,cwk->nkh"),
    "BatchNormalization": lambda g, x: g.BatchNormalization(x, *g.weights(3, 4), [1.0, 2, 3, 4], epsilon=0.1),
    "LayerNormalization": lambda g, x: g.LayerNormalization(x, *g.weights(2, 6, 8), axis=2, epsilon=0.1),
    "InstanceNormalization": lambda g, x: g.InstanceNormalization(x, *g.weights(2, 4)),
    "LRN": lambda g, x: g.LRN(x, size=3, alpha=0.3, beta=0.6, bias=2.0),
    "Conv of a line": lambda g, x: g.Conv(tokens(g, x), g.weights(2, 24, 3), pads=[2, 1], strides=[2], dilations=[2]),
    "If": branches,
}  # fmt: skip
AT_OPSETS = {
    "Softmax over the later axes": (11, lambda g, x: g.Softmax(x, axis=2)),
    "Clip, Slice, Pad by attributes": (9, lambda g, x: g.Pad(
        g.Slice(g.Clip(x, max=1.0), starts=[1], ends=[-1], axes=[2]), pads=[0, 0, 1, 0, 0, 0, 0, 2], value=0.5
    )),
    "Split, Squeeze, ReduceMean by attributes": (7, lambda g, x: g.ReduceMean(
        g.Squeeze(g.Split(x, split=[1, 3], axis=1, outputs=2)[0], axes=[1]), axes=[1]
    )),
    "Unsqueeze of a constant": (9, lambda g, x: g.Mul(x, g.Unsqueeze(g.weights(4), axes=[1, 2]))),
    "ImageScaler": (7, lambda g, x: g.ImageScaler(x, scale=0.5, bias=[1.0, 2, 3, 4])),
    "Upsample": (7, lambda g, x: g.Upsample(x, scales=[1.0, 1, 2, 3])),
    "Upsample, linear": (9, lambda g, x: g.Upsample(x, [1.0, 1, 2, 1.5], mode="linear")),
    "Resize down": (10, lambda g, x: g.Resize(x, [1.0, 1, 0.7, 0.6])),
    "GroupNormalization": (21, lambda g, x: g.GroupNormalization(x, *g.weights(2, 4), num_groups=2)),
    "RMSNormalization": (23, lambda g, x: g.RMSNormalization(x, g.weights(8))),
    "Attention": (23, lambda g, x: g.Attention(x, g.Tanh(x), g.Relu(x), g.weights(6, 6), scale=0.2)),
    "Attention, with heads": (23, lambda g, x: g.Attention(*[tokens(g, x)] * 3, q_num_heads=2, kv_num_heads=2)),
    "Swish": (24, lambda g, x: g.Swish(x, alpha=1.5)),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_an_operator(name, read):
    read(CASES[name])


@pytest.mark.parametrize("name", AT_OPSETS)
def test_an_operator_of_an_older_or_newer_opset(name, read):
    opset, body = AT_OPSETS[name]
    read(body, opset)


def test_every_operator_has_a_case():
    tested = {word.strip(",") for name in (*CASES, *AT_OPSETS) for word in name.split()}
    assert OPERATORS.keys() - tested == {"MaxPool", "AveragePool"}  # which come next


@pytest.mark.parametrize(
    "padding",
    [{}, {"pads": [1, 1, 1, 1]}, {"pads": [0, 1, 1, 0]}, {"pads": [2, 0, 0, 1]}, {"auto_pad": "VALID"},
     {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}],
)  # fmt: skip
@pytest.mark.parametrize("strides", [[1, 1], [2, 3]])
def test_windows(padding, strides, read):
    window = {"kernel_shape": [3, 4], "strides": strides, **padding}
    explicit = "auto_pad" not in padding
    read(lambda g, x: g.Conv(x, g.weights(6, 2, 3, 4), g.weights(6), group=2, dilations=[1 + explicit, 1], **window))
    for ceil in range(1 + explicit):
        read(lambda g, x, ceil=ceil: g.MaxPool(x, ceil_mode=ceil, **window))
        for counts in (0, 1):
            read(
                lambda g, x, ceil=ceil, counts=counts: g.AveragePool(
                    x, ceil_mode=ceil, count_include_pad=counts, **window
                )
            )


@pytest.mark.parametrize(
    ("method", "operation"),
    [
        ({"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}, "upsample_nearest2d"),
        ({"nearest_mode": "round_prefer_ceil"}, "_upsample_nearest_exact2d"),
        ({}, "index_select"),
        ({"mode": "linear"}, "upsample_bilinear2d"),
        ({"mode": "linear", "coordinate_transformation_mode": "align_corners"}, "upsample_bilinear2d"),
        ({"mode": "linear", "coordinate_transformation_mode": "asymmetric"}, "matmul"),
        ({"mode": "linear", "antialias": 1, "exclude_outside": 1}, "_upsample_bilinear2d_aa"),
        ({"mode": "linear", "antialias": 1}, "matmul"),
        ({"mode": "cubic", "coordinate_transformation_mode": "pytorch_half_pixel"}, "upsample_bicubic2d"),
        ({"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}, "_upsample_bicubic2d_aa"),
    ],
)
def test_resizing(method, operation, read):
    assert names(read(lambda g, x: g.Resize(x, "", "", [4, 10], axes=[2, 3], **method)))[0] == operation
    if "align_corners" not in method.values():  # where ONNX Runtime and ONNX's reference differ
        read(lambda g, x: g.Resize(x, "", [1.0, 1, 0.72, 1.33], **method))


def gelu_by_tanh(g, x):
    inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715)), 0.7978846)
    return g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))


def torchs_layer_norm(g, x, axis=-1, shape=(8,)):
    centred = g.Sub(x, g.ReduceMean(x, [axis]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [axis]), 1e-3))
    return g.Add(g.Mul(g.weights(*shape), g.Div(centred, deviation)), g.weights(*shape))


def keras_layer_norm(g, x):
    mean = g.ReduceMean(x, [3])
    centred = g.Sub(x, mean)
    factor = g.Mul(g.Reciprocal(g.Sqrt(g.Add(g.ReduceMean(g.Mul(centred, centred), [3]), 1e-3))), g.weights(8))
    return g.Add(g.Mul(x, factor), g.Add(g.Mul(g.Neg(mean), factor), g.weights(8)))


def newer_keras_layer_norm(g, x):
    mean = g.ReduceMean(x, [3])
    centred = g.Sub(x, mean)
    variance = g.Sub(g.ReduceMean(g.Pow(centred, 2.0), [3]), g.Pow(g.ReduceMean(centred, [3]), 2.0))
    factor = g.Mul(g.Reciprocal(g.Sqrt(g.Add(g.Max(variance, 0.0), 1e-3))), g.weights(8))
    return g.Add(g.Mul(g.Sub(x, mean), factor), g.weights(8))


def torchs_group_norm(g, x):
    return g.Reshape(g.InstanceNormalization(g.Reshape(x, [0, 2, -1]), *g.weights(2, 2)), g.Shape(x))


def keras_attention(g, x):
    rows = g.Reshape(x, [-1, 6, 8])
    scores = g.Reshape(g.MatMul(rows, g.Transpose(rows, perm=[0, 2, 1])), [-1, 4, 6, 6])
    return g.MatMul(g.Reshape(g.Softmax(g.Mul(scores, 0.1)), [-1, 6, 6]), rows)


def attention(g, x, axis=-1):
    scores = g.MatMul(g.Mul(x, 0.5), g.Transpose(g.Mul(g.Tanh(x), 0.7), perm=[0, 1, 3, 2]))
    return g.MatMul(g.Softmax(g.Add(g.Div(scores, 2.0), g.weights(6, 6)), axis=axis), x)


def keras_block(g, x):
    """Every step but the convolution is on channels last."""
    x = g.Pad(g.Sub(g.Transpose(x, perm=LAST), g.weights(4)), [0, 0, 0, 0, 0, 1, 1, 0])
    x = g.Relu(g.Transpose(g.Conv(g.Transpose(x, perm=FIRST), g.weights(5, 4, 3, 3)), perm=LAST))
    gate = g.Sigmoid(g.Reshape(g.ReduceMean(x, [1, 2], keepdims=0), [-1, 1, 1, 5]))
    return g.MatMul(g.Flatten(g.Concat(x, g.Mul(x, gate), axis=3)), g.weights(350, 3))


FUSED = [
    ("gelu", lambda g, x: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)),
    ("gelu", lambda g, x: g.Mul(x, g.Mul(0.5, g.Add(1.0, g.Erf(g.Mul(x, 0.5**0.5)))))),
    ("gelu", gelu_by_tanh),
    ("tanh silu", lambda g, x: g.Mul(g.Sigmoid(y := g.Tanh(x)), y)),
    ("silu mul", lambda g, x: g.Mul(x, g.Mul(g.Sigmoid(x), g.weights(4, 1, 1)))),
    ("hardswish", lambda g, x: g.Mul(x, g.HardSigmoid(x, alpha=1 / 6))),
    ("hardswish", lambda g, x: g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0)),
    ("hardsigmoid", lambda g, x: g.Mul(g.Min(g.Relu(g.Add(x, 3.0)), 6.0), 1 / 6)),
    ("mish", lambda g, x: g.Mul(x, g.Tanh(g.Softplus(x)))),
    ("linear", lambda g, x: g.Add(g.weights(5), g.MatMul(x, g.weights(8, 5)))),
    ("layer_norm", torchs_layer_norm),
    ("layer_norm", keras_layer_norm),
    ("permute layer_norm permute", lambda g, x: torchs_layer_norm(g, x, 1, (4, 1, 1))),
    ("group_norm", torchs_group_norm),
    ("layer_norm", newer_keras_layer_norm),
    ("linear", lambda g, x: g.Add(g.Reshape(g.Gemm(g.Flatten(x, axis=3), g.weights(8, 8)), g.Shape(x)), g.weights(8))),
    ("linear reshape", lambda g, x: g.Add(g.Reshape(g.MatMul(x, g.weights(8, 6)), [0, 0, 0, 2, 3]), g.weights(2, 3))),
    ("scaled_dot_product_attention reshape", keras_attention),
    ("permute max_pool2d permute", lambda g, x: g.ReduceMax(x, [1, 2])),
    ("tanh scaled_dot_product_attention", attention),
    ("sub pad conv2d relu mean sigmoid mul cat reshape linear", keras_block),
    # These only look alike.
    ("mul sigmoid mul", lambda g, x: g.Mul(x, g.Sigmoid(g.Mul(x, 1.001)))),
    ("clamp sigmoid mul", lambda g, x: g.Mul(g.Clip(x, -500.0, 500.0), g.Sigmoid(x))),
    ("linear add", lambda g, x: g.Add(g.weights(6, 5), g.MatMul(x, g.weights(8, 5)))),
    ("mul tanh mul permute matmul div add softmax matmul", lambda g, x: attention(g, x, axis=2)),
]  # fmt: skip


@pytest.mark.parametrize(("expected", "body"), FUSED)
@pytest.mark.parametrize("batch", ["N", 1])
def test_patterns_are_fused(expected, body, batch, read):
    assert names(read(body, batch=batch)) == expected.split()


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_a_fixed_batch_is_freed_from_shapes_and_constants(batch, read):
    def body(g, x):
        x = g.Concat(np.repeat(g.weights(1, 1, 8), batch, 0), g.Reshape(x, [batch, 24, 8]), axis=1)
        x = g.Transpose(g.Add(x, np.repeat(g.weights(1, 25, 8), batch, 0)), perm=[1, 0, 2])
        heads = g.Reshape(g.Relu(g.Reshape(x, [25, batch * 2, 4])), [25 * batch, 8])
        return g.Gather(g.Reshape(g.Gemm(heads, g.weights(8, 3)), [25, batch, 3]), 0)

    read(body, batch=batch)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda g, x: g.Hardmax(x), "its Hardmax node 'hardmax0' cannot be read: there is no rule for it"),
        (lambda g, x: g.Softmax(x, axis=0), "works along the batch"),
        (lambda g, x: g.ReduceMean(x, [0]), "does not keep the images of a batch apart"),
        (lambda g, x: g.Add(x, g.weights(2, 1, 1, 1)), "other constants for each image"),
        (lambda g, x: g.Relu(x, novelty=1), "novelty"),
        (lambda g, x: floats(g, g.Dropout(x, outputs=2)[1]), "no rule for its input 'dropout0:1'"),
    ],
)
def test_what_cannot_be_read_is_named(body, message, read):
    with pytest.raises(SpoofError, match=message):
        read(body, batch=2)
