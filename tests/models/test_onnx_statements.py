"""What an ONNX file states of its input, its outputs and its classes is used, and what it leaves open is asked for."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import engine
from engine import Classifier, SpoofError

SHAPE = (3, 6, 5)
WEIGHTS = torch.randn(90, 4, generator=torch.Generator().manual_seed(0)) / 4
NAMES = ["ant", "bee", "cat", "dog"]
ML = "ai.onnx.ml"


def node(operation, inputs, outputs, **attributes):
    return helper.make_node(operation, inputs.split(), outputs.split(), **attributes)


@pytest.fixture
def write(tmp_path):
    """A file in which `z` is the flattened input `x` times the weights, and `nodes` follow."""

    def write(*nodes, sizes=("N", *SHAPE), outputs="z", metadata=None, weights=WEIGHTS, about="", **constants):
        constants |= {"weights": weights.numpy(), "rows": [-1, len(weights)]}
        first = [node("Reshape", "x rows", "flat"), node("MatMul", "flat weights", "z")]
        graph = helper.make_graph(
            [*first, *nodes],
            "model",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, sizes, about)],
            [onnx.ValueInfoProto(name=name) for name in outputs.split()],
            [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
        )
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(ML, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        helper.set_model_props(model, metadata or {})
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


def assert_scores(model, said):
    """`said` gives the file's probabilities for images in [0, 1]."""
    result = engine.spoof(model, 20, device="cpu")
    assert (result.accepted > 0).all()
    torch.testing.assert_close(result.confidence, said(result.images).diagonal())
    torch.testing.assert_close(result.history.confidence[:, -1], result.confidence)
    return result


def softmax_of(pixels, weights=WEIGHTS):
    return (pixels.flatten(1) @ weights).softmax(1)


@pytest.mark.parametrize(
    ("stated", "pixels"),
    [
        ({"metadata": {"Image.NominalPixelRange": "NominalRange_0_255"}}, lambda x: 255 * x),
        ({"metadata": {"Image.NominalPixelRange": "Normalized_0_1"}}, lambda x: x),
        ({"metadata": {"image.nominalpixelrange": "normalized_1_1"}}, lambda x: 2 * x - 1),
        ({"metadata": {"Image.NominalPixelRange": "NominalRange_16_235"}}, lambda x: 16 + 219 * x),
        (
            {"metadata": {"Image.NominalPixelRange": "NominalRange_0_255", "Image.BitmapPixelFormat": "Bgr8"}},
            lambda x: 255 * x.flip(1),
        ),
        ({"about": "Image(s) in BGR format. It is a [N, C, H, W]-tensor."}, lambda x: 255 * x.flip(1)),
    ],
)
def test_stated_pixels(write, stated, pixels):
    weights = WEIGHTS / pixels(torch.ones(1, 1))
    assert_scores(write(weights=weights, **stated), lambda x: softmax_of(pixels(x), weights))


@pytest.mark.parametrize(
    "metadata",
    [{"Image.NominalPixelRange": "Other"}, {"Image.BitmapPixelFormat": "Rgb8"}, {"mean": "0.5", "std": "0.2"}],
)
def test_pixels_in_doubt_are_asked_for(write, metadata):
    with pytest.raises(SpoofError, match="or mean and std"):
        Classifier(path := write(metadata=metadata))
    assert_scores(Classifier(path, mean=0, std=0.5), lambda x: softmax_of(2 * x))


@pytest.mark.parametrize(
    "metadata",
    [
        {"names": str(dict(enumerate(NAMES)))},
        {"names": "{3: 'dog', 0: 'ant', 2: 'cat', 1: 'bee'}"},
        {"class_names": json.dumps(NAMES)},
        {"classes": "4", "labels": "ant,bee,cat,dog"},
        {"character": "\n".join(NAMES)},
    ],
)
def test_stated_names(write, metadata):
    path = write(metadata=metadata)
    assert Classifier(path).labels == NAMES
    assert Classifier(path, labels=list("abcd")).labels == list("abcd")


def test_stated_names_that_do_not_fit_are_an_error(write):
    with pytest.raises(SpoofError, match=r"pass labels.*2 labels for the model's 4 classes"):
        Classifier(write(metadata={"names": "['ant', 'bee']"}))


def test_a_free_size_is_ultralytics_own_or_is_asked_for(write):
    sizes = ("N", 3, "H", "W")
    assert Classifier(write(sizes=sizes, metadata={"imgsz": "[6, 5]"})).input_shape == SHAPE
    with pytest.raises(SpoofError, match="input_shape"):
        Classifier(write(sizes=sizes))


def test_core_mls_map_from_names_to_probabilities(write):
    path = write(
        node("Softmax", "z", "p"),
        node("ArgMax", "p", "best", axis=1),
        node("ArrayFeatureExtractor", "names best", "classLabel", domain=ML),
        node("ZipMap", "p", "loss", domain=ML, classlabels_strings=NAMES),
        outputs="classLabel loss",
        names=np.array(NAMES, object),
    )
    assert assert_scores(path, softmax_of).labels == NAMES


@pytest.mark.parametrize(("transform", "said"), [("SOFTMAX", lambda z: z.softmax(1)), ("LOGISTIC", torch.sigmoid)])
def test_scikit_learns_linear_classifier(write, transform, said):
    linear = {"coefficients": WEIGHTS.T.flatten().tolist(), "intercepts": [0.0] * 4, "post_transform": transform}
    path = write(
        node("LinearClassifier", "flat", "label p", domain=ML, classlabels_ints=[3, 5, 7, 9], **linear),
        node("ZipMap", "p", "probabilities", domain=ML, classlabels_int64s=[3, 5, 7, 9]),
        sizes=("N", 90),
        outputs="label probabilities",
    )
    result = assert_scores(Classifier(path, (1, 9, 10)), lambda x: said(x.flatten(1) @ WEIGHTS))
    assert result.labels == ["3", "5", "7", "9"]


def test_several_outputs_and_top_scores(write):
    nodes = node("Neg", "z", "embedding"), node("TopK", "z two", "scores indices")
    path = write(*nodes, outputs="embedding z", two=[2])
    with pytest.raises(SpoofError, match=r"embedding \(4 wide\), z \(4 wide\).*output="):
        Classifier(path)
    assert_scores(Classifier(path, output="z"), softmax_of)
    assert_scores(Classifier(path, output=1), softmax_of)
    with pytest.raises(SpoofError, match="2 best scores in order"):
        Classifier(write(*nodes, node("Softmax", "scores", "p"), outputs="p", two=[2]))


def test_what_goes_into_a_saturated_softmax_is_attacked(write):
    start = torch.ones(SHAPE)
    assert (softmax_of(start[None], 300 * WEIGHTS) == 0).any()
    path = write(node("Softmax", "z", "p"), node("Identity", "p", "y"), outputs="y", weights=300 * WEIGHTS)
    result = engine.spoof(path, 300, init=start, device="cpu")
    assert result.success.all()
    torch.testing.assert_close(result.confidence, softmax_of(result.images, 300 * WEIGHTS).diagonal())


@pytest.mark.parametrize("sizes", [("N", 9, 10), (1, 9, 10), (9, 10), ("N", 90), (2, 90), (90,), (1, 9, 10, 1)])
def test_a_grey_input_with_no_channel_axis_or_flat(write, sizes):
    assert_scores(Classifier(write(sizes=sizes), (1, 9, 10)), softmax_of)


def test_a_flat_input_needs_a_shape_and_in_colour_an_order(write):
    assert Classifier(write(sizes=("N", 9, 10))).input_shape == (1, 9, 10)
    path = write(sizes=("N", 90))
    with pytest.raises(SpoofError, match="input_shape"):
        Classifier(path)
    with pytest.raises(SpoofError, match="channels_last"):
        Classifier(path, SHAPE)
    assert_scores(Classifier(path, SHAPE, channels_last=False), softmax_of)
    assert_scores(Classifier(path, SHAPE, channels_last=True), lambda x: softmax_of(x.permute(0, 2, 3, 1)))


def test_a_file_that_declares_any_batch_but_takes_one_image(write):
    path = write(node("Reshape", "z one", "y"), outputs="y", one=[1, 4])
    assert_scores(path, softmax_of)
