"""ONNX files on the delta, transformer and gradient paths. ONNX Runtime on the file itself is the reference."""

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from networks import NETWORKS, SHAPE
from onnx import TensorProto
from onnx_models import names, placed, write
from torch import nn

import engine
from engine.evaluate import placed as placing
from engine.evaluate.backend import Cost
from engine.evaluate.delta.planner import make_plan
from engine.evaluate.vit.plan import make_token_plan
from engine.graph.from_onnx.table import OPERATORS
from engine.graph.interpreter import Interpreter
from engine.pixels import to_picture

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def features(g, x, dtype=np.float32):
    return g.Relu(g.Conv(x, g.weights(6, 3, 3, 3, dtype=dtype), g.weights(6, dtype=dtype), auto_pad="SAME_UPPER"))


def head(g, x, classes=5, dtype=np.float32):
    return g.Gemm(g.Flatten(x), g.weights(classes, 432, dtype=dtype), transB=1)


def cnn(g, x, classes=5, dtype=np.float32):
    return head(g, features(g, x, dtype), classes, dtype)


def from_last(g, x):
    return g.Transpose(x, perm=[0, 3, 1, 2])


def floats(g, x):
    return g.Cast(x, to=TensorProto.FLOAT)


def with_half_weights(g, x):
    return head(g, g.Relu(g.Conv(x, floats(g, g.weights(6, 3, 1, 1, dtype=np.float16)))))


def with_integer_weights(g, x):
    weights = g.DequantizeLinear((50 * g.weights(6, 3, 1, 1)).astype(np.int8), 0.02)
    return head(g, g.Relu(g.Conv(x, weights)))


def quantised(g, x):
    return head(g, g.DequantizeLinear(g.QuantizeLinear(features(g, x), 0.01), 0.01))


FORMS = {
    "plain": {"body": cnn},
    "opset 7": {"body": lambda g, x: g.MatMul(g.Flatten(features(g, x)), g.weights(432, 5)), "opset": 7},
    "a batch of 1": {"body": cnn, "sizes": (1, *SHAPE)},
    "a batch of 4": {"body": cnn, "sizes": (4, *SHAPE)},
    "free sizes": {"body": cnn, "sizes": ("N", 3, "H", "W")},
    "no batch axis": {"body": lambda g, x: g.Squeeze(cnn(g, g.Unsqueeze(x, [0]))), "sizes": SHAPE},
    "flat": {"body": lambda g, x: cnn(g, g.Reshape(x, [-1, *SHAPE])), "sizes": ("N", 216)},
    "channels last": {"body": lambda g, x: cnn(g, from_last(g, g.Sub(x, [0.4, 0.5, 0.6]))), "sizes": ("N", 9, 8, 3)},
    "a softmax": {"body": lambda g, x: g.Softmax(cnn(g, x))},
    "sigmoids": {"body": lambda g, x: g.Sigmoid(cnn(g, x))},
    "external weights": {"body": cnn, "external": True},
    "fp16 weights": {"body": with_half_weights},
    "int8 weights": {"body": with_integer_weights},
    "fp64": {"body": lambda g, x: g.MatMul(g.Flatten(x), g.weights(216, 5, dtype=np.float64)), "dtype": np.float64},
    "BGR": {"body": cnn, "metadata": {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "Normalized_1_1"}},
    "uint8": {
        "body": lambda g, x: cnn(g, from_last(g, g.Div(floats(g, x), 255.0))),
        "sizes": (1, 9, 8, 3),
        "dtype": np.uint8,
    },
    "an fp16 input": {"body": lambda g, x: cnn(g, floats(g, x)), "dtype": np.float16},
}
PARTLY_DENSE = {
    "one logit": {"body": lambda g, x: g.Sigmoid(cnn(g, x, classes=1))},
    "a softmax spelt out": {"body": lambda g, x: g.Div(powers := g.Exp(cnn(g, x)), g.ReduceSum(powers, [1]))},
    "no delta rule": {"body": lambda g, x: g.MatMul(g.Sin(cnn(g, x)), g.weights(5, 5))},
}
HALF = {"body": lambda g, x: cnn(g, x, dtype=np.float16), "dtype": np.float16}


def classifier_of(tmp_path, **form):
    return engine.Classifier(write(tmp_path / "model.onnx", **form), SHAPE)


def assert_climbs_as_on_onnx_runtime(classifier, steps=40, device="cpu", **options):
    result = engine.spoof(classifier, steps, targets=[0, 1], device=device, **options)
    expected = engine.spoof(classifier, steps, targets=[0, 1], device="cpu", backend="reference")
    assert result.images.any()
    assert torch.equal(result.images, expected.images)
    assert torch.equal(result.confidence, expected.confidence) or device != "cpu"
    return result.config


@pytest.mark.parametrize("name", FORMS | PARTLY_DENSE)
def test_each_form_climbs_on_delta_as_on_onnx_runtime(name, tmp_path):
    classifier = classifier_of(tmp_path, **(FORMS | PARTLY_DENSE)[name])
    before = classifier.describe()
    config = assert_climbs_as_on_onnx_runtime(classifier, backend="delta")
    assert ("dense from" in config["backend_reason"]) == (name in PARTLY_DENSE)
    assert classifier.describe() == before


@pytest.mark.parametrize("name", ["uint8", "an fp16 input"])
def test_the_graph_rounds_its_input_as_the_file_does(name, tmp_path):
    model = placed(write(tmp_path / "model.onnx", **FORMS[name]))
    images = torch.rand(5, *SHAPE)
    found = Interpreter(model.graph.nodes, [model.graph.input], model.graph.output)(images)
    torch.testing.assert_close(found, model.network(images))


def test_the_chosen_output_is_read_and_nothing_else(tmp_path):
    path = write(tmp_path / "model.onnx", lambda g, x: g.Hardmax(cnn(g, x)))
    model = onnx.load(path)
    model.graph.output.add(name="gemm3:0")
    onnx.save(model, path)
    assert placed(path, output="gemm3:0").graph.output.origin == "gemm3"


EXPORTS = {
    "dynamo": {"dynamo": True, "dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},)},
    "opset 14, any batch": {"dynamo": False, "opset_version": 14, "dynamic_axes": {"x": {0: "N"}}},
    "opset 17, a batch of 2": {"dynamo": False, "opset_version": 17},
}


def exported(module, shape, path, **options):
    torch.onnx.export(module.eval(), (torch.zeros(2, *shape),), path, input_names=["x"], verbose=False, **options)
    return placed(path, shape)


@pytest.mark.parametrize("name", ["residual", "dense", "mobile", "activations"])
def test_an_exported_cnn_is_planned_whole(name, tmp_path):
    model = exported(NETWORKS[name](), SHAPE, tmp_path / "model.onnx", **EXPORTS["opset 14, any batch"])
    assert model.plan(make_plan).tail is None


@pytest.mark.parametrize("export", EXPORTS)
def test_an_exported_transformer_takes_its_own_path(export, tmp_path):
    module = timm.models.VisionTransformer(16, 4, num_classes=5, embed_dim=16, depth=2, num_heads=2)
    for weight in module.parameters():
        nn.init.normal_(weight, std=0.3)
    model = exported(module, (3, 16, 16), tmp_path / "model.onnx", **EXPORTS[export])
    assert len(model.plan(make_token_plan).blocks) == 2
    assert not {"softmax", "erf", "sqrt", "mul"} & set(names(model.graph))
    config = assert_climbs_as_on_onnx_runtime(model.classifier, backend="delta", precision="fp32")
    assert "transformer" in config["backend_reason"]


@pytest.fixture
def worth_tuning(monkeypatch):
    monkeypatch.setattr("engine.evaluate.choose._SHORT_RUN", 0)
    monkeypatch.setattr("engine.evaluate.probe._TIMING_SECONDS", 1e-3)
    monkeypatch.setattr("engine.evaluate.delta.backend._PROMISING", 0)
    monkeypatch.setattr(Cost, "seconds", lambda cost, job: 0)


@pytest.mark.usefixtures("worth_tuning")
def test_auto_times_delta_against_onnx_runtime(tmp_path):
    reason = assert_climbs_as_on_onnx_runtime(classifier_of(tmp_path, body=cnn))["backend_reason"]
    assert "queries/s when probed: onnx fp32" in reason
    assert ", delta fp32" in reason


@pytest.mark.parametrize("steps", [10, 2000])
def test_a_short_run_does_not_read_the_graph(steps, tmp_path, monkeypatch):
    monkeypatch.setattr(placing, "read_network", lambda *_: pytest.fail("it was read"))
    monkeypatch.setattr(Cost, "seconds", lambda cost, job: 100)
    assert engine.spoof(classifier_of(tmp_path, body=cnn), steps, device="cpu").config["backend"] == "onnx"


@pytest.mark.usefixtures("worth_tuning")
@pytest.mark.parametrize(
    ("form", "why"),
    [
        ({"body": lambda g, x: cnn(g, g.CumSum(x, 2))}, "its CumSum node 'cumsum0' cannot be read"),
        ({"body": quantised}, "the file is quantised"),
        (HALF, "the file computes in float16"),
        ({"body": lambda g, x: head(g, floats(g, g.Cast(features(g, x), to=TensorProto.FLOAT16)))}, "in float16"),
    ],
)
def test_a_file_that_cannot_be_read_exactly_stays_on_onnx_runtime(form, why, tmp_path):
    classifier = classifier_of(tmp_path, **form)
    config = engine.spoof(classifier, 10, device="cpu").config
    assert config["backend"] == "onnx"
    assert why in config["backend_reason"]
    with pytest.raises(engine.SpoofError, match=why):
        engine.spoof(classifier, 10, device="cpu", backend="delta")


def test_a_misread_file_is_caught(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Relu", OPERATORS["LeakyRelu"])
    with pytest.raises(engine.SpoofError, match="differs from ONNX Runtime"):
        engine.pgd(classifier_of(tmp_path, body=cnn), torch.rand(2, *SHAPE), targets=0, device="cpu")


def test_onnx_runtime_takes_no_other_precision(tmp_path):
    with pytest.raises(engine.SpoofError, match="in the file's own precision"):
        engine.spoof(classifier_of(tmp_path, body=cnn), 10, device="cpu", precision="bf16")


@pytest.mark.parametrize("attack", [engine.pgd, engine.cw])
@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_gradient_attacks_find_what_they_do_on_the_module(attack, backend, tmp_path):
    module = NETWORKS["residual"]()
    classifier = exported(module, SHAPE, tmp_path / "model.onnx", **EXPORTS["opset 17, a batch of 2"]).classifier
    images = torch.randint(256, (3, *SHAPE), dtype=torch.uint8)
    with torch.inference_mode():
        found = attack(classifier, images, targets=1, steps=5, device="cpu", backend=backend)
    expected = attack(module, images, targets=1, steps=5, device="cpu")
    assert (found.images == expected.images).float().mean() > 0.99
    assert torch.equal(found.logits, classifier(found.images))


@pytest.mark.parametrize("form", [HALF, FORMS["uint8"], FORMS["BGR"]])
def test_rounding_does_not_hide_a_files_gradient(form, tmp_path):
    classifier = classifier_of(tmp_path, **form)
    images = torch.randint(256, (3, *SHAPE), dtype=torch.uint8)
    assert engine.pgd(classifier, images, labels=classifier(images / 255).argmax(1), device="cpu").success.all()


def test_a_file_is_the_source_of_a_transfer(tmp_path):
    models = [engine.Classifier(write(tmp_path / f"{name}.onnx", cnn)) for name in ("source", "victim")]
    photographs = tmp_path / "photographs"
    photographs.mkdir()
    for number, image in enumerate(torch.rand(3, *SHAPE)):
        to_picture(image).save(photographs / f"{number}.png")
    study = engine.transfer(photographs, models, attacks=["pgd"], pgd={"steps": 5}, labelled=False, device="cpu")
    assert "source" in study.summary()


def test_a_quantised_file_gives_no_gradient(tmp_path):
    with pytest.raises(engine.SpoofError, match=r"gives none: .*quantised"):
        engine.pgd(classifier_of(tmp_path, body=quantised), torch.rand(2, *SHAPE), targets=0, device="cpu")


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_a_gpu_needs_no_cuda_provider(precision, gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr("engine.evaluate.choose.TRIAL_PROPOSALS", 4)
    classifier = classifier_of(tmp_path, **FORMS["channels last"])
    config = assert_climbs_as_on_onnx_runtime(classifier, 4, gpu, precision=precision)
    assert (config["backend"], config["precision"]) == ("delta", precision.replace("auto", "fp16"))
    with pytest.raises(engine.SpoofError, match="no CUDA provider"):
        engine.spoof(classifier, 6, device=gpu, backend="onnx")


def test_gradients_on_a_gpu(gpu, tmp_path):
    classifier = classifier_of(tmp_path, **FORMS["BGR"])
    images = torch.randint(256, (2, *SHAPE), dtype=torch.uint8)
    found, expected = (engine.pgd(classifier, images, targets=1, steps=3, device=device) for device in (gpu, "cpu"))
    assert (found.images == expected.images).float().mean() > 0.99


@pytest.mark.parametrize("name", ["plain", "opset 7", "a batch of 4", "free sizes", "no batch axis", "channels last"])
def test_a_files_work_is_counted_for_one_image(name, tmp_path):
    model = placing.PlacedModel(classifier_of(tmp_path, **FORMS[name]), torch.device("cpu"))
    assert model.multiply_adds == 432 * 27 + 432 * 5


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda g, x: g.Gemm(g.Transpose(g.Flatten(x)), g.weights(216, 5), transA=1), 216 * 5),
        (lambda g, x: g.Flatten(g.ConvTranspose(x, g.weights(3, 3, 2, 2), strides=[2, 2])), 216 * 12),
        (with_integer_weights, 432 * 3 + 432 * 5),
    ],
)
def test_transposed_and_quantised_layers_are_counted(body, expected, tmp_path):
    assert placing.PlacedModel(classifier_of(tmp_path, body=body), torch.device("cpu")).multiply_adds == expected


def test_a_file_and_its_module_take_the_same_batch(tmp_path):
    module = timm.create_model("mobilenetv2_035").eval()
    shape = (3, 96, 96)
    file = exported(module, shape, tmp_path / "model.onnx", **EXPORTS["opset 14, any batch"])
    plain = placing.PlacedModel(engine.Classifier(module, shape), torch.device("cpu"))
    assert (file.multiply_adds, file.usual_batch()) == (plain.multiply_adds, plain.usual_batch())
