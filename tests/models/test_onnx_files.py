"""ONNX files as other tools write them, built here with onnx's own helpers."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import engine

SHAPE = (3, 6, 5)
WEIGHTS = np.random.default_rng(0).normal(size=(90, 4)).astype(np.float32)


def write_model(path, batch="N", nhwc=False, kind=TensorProto.FLOAT, softmax=False, external=False, opset=17):
    weights = WEIGHTS.reshape(*SHAPE, 4).transpose(1, 2, 0, 3).reshape(90, 4) if nhwc else WEIGHTS
    nodes = [
        helper.make_node("Cast", ["pixels"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["floats"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weights"], ["z"]),
        helper.make_node("ArgMax", ["z"], ["label"], axis=1),
        helper.make_node("Softmax" if softmax else "Identity", ["z"], ["y"]),
    ]
    pixels = helper.make_tensor_value_info("pixels", kind, [batch, *(SHAPE[1:] + SHAPE[:1] if nhwc else SHAPE)])
    outputs = [
        helper.make_tensor_value_info("label", TensorProto.INT64, [batch, 1]),
        helper.make_tensor_value_info("y", TensorProto.FLOAT, [batch, 4]),
    ]
    stored = numpy_helper.from_array(weights / np.float32(255 if kind == TensorProto.UINT8 else 1), "weights")
    graph = helper.make_graph(nodes, "model", [pixels], outputs, [stored])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    onnx.save(model, path, save_as_external_data=external, location="weights.data", size_threshold=0)
    return path


@pytest.mark.parametrize(
    "form",
    [
        {}, {"batch": 1}, {"batch": 3}, {"nhwc": True}, {"kind": TensorProto.FLOAT16}, {"softmax": True},
        {"external": True}, {"kind": TensorProto.UINT8, "nhwc": True, "batch": 2},
    ],
)  # fmt: skip
def test_each_form_climbs_as_the_same_model_in_torch(form, tmp_path):
    twin = engine.Classifier(lambda x: x.flatten(1) @ torch.from_numpy(WEIGHTS), SHAPE)
    result = engine.spoof(write_model(tmp_path / "model.onnx", **form), 60, device="cpu")
    expected = engine.spoof(twin, 60, device="cpu")
    assert result.config["backend"] == "onnx"
    assert torch.equal(result.images, expected.images)
    torch.testing.assert_close(result.confidence, expected.confidence, atol=1e-4, rtol=0)


def test_the_hash_covers_external_weights(tmp_path):
    path = write_model(tmp_path / "model.onnx", external=True)
    before = engine.Classifier(path).describe()
    (tmp_path / "weights.data").write_bytes((2 * WEIGHTS).tobytes())
    assert engine.Classifier(path).describe() != before


def test_files_that_cannot_run_get_one_line(tmp_path):
    (tmp_path / "text.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    write_model(tmp_path / "old.onnx", opset=1)
    write_model(tmp_path / "alone.onnx", external=True)
    (tmp_path / "weights.data").unlink()
    (tmp_path / "cut.onnx").write_bytes(write_model(tmp_path / "cut.onnx").read_bytes()[:900])
    for name in ("text.onnx", "old.onnx", "alone.onnx", "cut.onnx"):
        with pytest.raises(engine.SpoofError, match=f"cannot load .*{name}") as caught:
            engine.Classifier(tmp_path / name)
        assert "\n" not in str(caught.value)
