import argparse
import sys
from collections import namedtuple

import pytest
import torch
import torchscript
import torchvision
from networks import Apply, small_cnn
from safetensors.torch import save_file
from torch import nn

import engine
from engine import Classifier, SpoofError
from engine.models.labels import imagenet_labels, resolve_targets
from engine.models.lenet import build_lenet
from engine.models.published import IMAGENET_MEAN, IMAGENET_STD

SHAPE = (3, 12, 10)
IMAGES = torch.rand(5, *SHAPE, generator=torch.Generator().manual_seed(1))


def assert_climbs_truly(classifier, probabilities, **options):
    result = engine.spoof(classifier, 30, targets=[0, 1], device="cpu", **options)
    torch.testing.assert_close(result.confidence, probabilities(result.images)[[0, 1], [0, 1]], atol=1e-5, rtol=1e-3)
    assert (result.history.confidence[:, -1] > result.history.confidence[:, 0]).all()
    return result


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: z,
        lambda z: z.softmax(1),
        lambda z: z.log_softmax(1),
        lambda z: z[:, :, None, None],
        lambda z: (z.argmax(1), z),
        lambda z: [z.softmax(1), z],
        lambda z: {"features": z * 2, "logits": z},
        lambda z: namedtuple("Output", "aux logits")(-z, z),
    ],
)
@pytest.mark.parametrize("backend", ["eager", "delta"])
def test_output_forms(wrap, backend):
    model = small_cnn()
    classifier = Classifier(Apply(lambda x, cnn: wrap(cnn(x)), model), SHAPE)
    assert_climbs_truly(classifier, lambda x: model(x).softmax(1), backend=backend)


@pytest.mark.parametrize("convert", [lambda z: z.numpy(), lambda z: z.softmax(1).tolist()])
def test_a_callable_may_answer_without_torch(convert):
    model = small_cnn()
    assert_climbs_truly(Classifier(lambda x: convert(model(x)), SHAPE), lambda x: model(x).softmax(1))


@pytest.mark.parametrize("wrap", [lambda z: z, lambda z: z.squeeze(), lambda z: z.sigmoid().squeeze(1)])
def test_a_single_output_is_two_classes(wrap):
    model = small_cnn(classes=1)
    model[-1].weight.data *= 0.01
    model[-1].bias.data[:] = 0.5  # logits that look like probabilities
    classifier = Classifier(Apply(lambda x, cnn: wrap(cnn(x)), model), SHAPE)
    assert_climbs_truly(classifier, lambda x: torch.cat([-model(x), model(x)], 1).sigmoid())


def test_an_opaque_output_in_the_unit_range_is_ambiguous():
    model = small_cnn(classes=1).requires_grad_(False)
    with pytest.raises(SpoofError, match="pass outputs="):
        Classifier(lambda x: model(x).sigmoid(), SHAPE).refresh()
    declared = Classifier(lambda x: model(x).sigmoid(), SHAPE, outputs="probabilities")
    torch.testing.assert_close(declared(IMAGES).softmax(1)[:, 1], model(IMAGES)[:, 0].sigmoid())


@pytest.mark.parametrize("shape", [(1, 7, 9), (2, 5, 4), (13, 3, 3)])
def test_any_shape(shape):
    model = small_cnn(shape)
    assert_climbs_truly(Classifier(model, shape, 0.5, 0.25), lambda x: model((x - 0.5) / 0.25).softmax(1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_model_in_another_precision_and_training_mode_is_run_in_fp32_and_left_alone(dtype):
    model = small_cnn().to(dtype).train()
    twin = small_cnn()
    twin.load_state_dict(model.state_dict())
    assert_climbs_truly(Classifier(model, SHAPE), lambda x: twin(x).softmax(1))
    assert model.training
    assert model[0].weight.dtype is dtype


@pytest.mark.parametrize("backend", ["eager", "delta", "onnx"])
def test_under_inference_mode_and_autocast(backend):
    with torch.inference_mode():
        model = small_cnn()
        with torch.autocast("cpu"):
            result = engine.spoof(Classifier(model, SHAPE), 20, backend=backend, device="cpu")
        torch.testing.assert_close(result.logits, model(result.images))


@pytest.mark.parametrize("backend", ["reference", "eager", "delta"])
def test_a_model_that_edits_its_input_gets_a_copy(backend):
    model = small_cnn()
    classifier = Classifier(Apply(lambda x, cnn: cnn(x.sub_(0.5).mul_(2)), model), SHAPE)
    assert_climbs_truly(classifier, lambda x: model(2 * x - 1).softmax(1), backend=backend)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_models_that_use_view_or_torchscript():
    model = small_cnn()
    viewing = Apply(lambda x, body, head: head(body(x).view(len(x), -1)), model[:4], model[5])
    for variant in (viewing, torchscript.trace(model, IMAGES), nn.DataParallel(model).cpu()):
        assert_climbs_truly(Classifier(variant, SHAPE), lambda x: model(x).softmax(1))


def test_a_model_that_squeezes_a_lone_image_away():
    model = small_cnn()
    classifier = Classifier(Apply(lambda x, cnn: cnn(x).squeeze(), model), SHAPE)
    assert_climbs_truly(classifier, lambda x: model(x).softmax(1), batch_size=1)


def test_a_leading_background_class_shifts_the_names():
    classifier = Classifier(small_cnn(classes=1001), SHAPE)
    assert resolve_targets(["background", "peacock"], classifier.labels).tolist() == [0, 85]


def test_labels_as_a_mapping_go_by_its_indices():
    for labels in ({"b": 1, "a": 0}, {1: "b", 0: "a"}):
        assert Classifier(small_cnn(classes=2), SHAPE, labels=labels).labels == ["a", "b"]
    with pytest.raises(SpoofError, match="count from 0"):
        Classifier(small_cnn(classes=2), SHAPE, labels={1: "a", 2: "b"})


def test_targets_by_name():
    labels = imagenet_labels()
    assert resolve_targets([84, "Manhole_Cover", "Tinca tinca"], labels).tolist() == [84, 640, 0]
    assert resolve_targets("peacock", labels).tolist() == resolve_targets(torch.tensor(84), labels).tolist() == [84]
    with pytest.raises(SpoofError, match=r"134 \(crane\); 517 \(crane\)"):
        resolve_targets(["crane"], labels)
    with pytest.raises(SpoofError, match=r"did you mean .*84 \(peacock\)"):
        resolve_targets(["peacok"], labels)


def test_the_class_names_are_in_torchvisions_order():
    theirs = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]
    assert sum(ours.split(",")[0] == name for ours, name in zip(imagenet_labels(), theirs, strict=True)) >= 995


def test_a_bare_torchvision_model_gets_a_preprocessing_only_with_its_published_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    model, published = torchvision.models.efficientnet_b1(), torchvision.models.EfficientNet_B1_Weights.IMAGENET1K_V2
    (tmp_path / "checkpoints").mkdir()
    torch.save(model.state_dict(), download := tmp_path / "checkpoints" / published.url.split("/")[-1])
    classifier = Classifier(model)
    assert (classifier.mean, classifier.std, classifier.input_shape) == (IMAGENET_MEAN, IMAGENET_STD, (3, 240, 240))
    model.classifier[1].weight.data *= 2
    with pytest.raises(SpoofError, match='normalize="imagenet"'):
        Classifier(model)
    with pytest.raises(SpoofError, match='normalize="imagenet"'):
        Classifier("efficientnet_b1", weights=download)
    tuned = torchvision.models.squeezenet1_1(num_classes=7)
    with pytest.raises(SpoofError, match='normalize="imagenet"'):
        Classifier(tuned)
    assert Classifier(tuned, normalize=False, outputs="logits").mean is None


@pytest.mark.parametrize(
    "save",
    [
        lambda state, path: torch.save(state, path),
        lambda state, path: torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}, path),
        lambda state, path: save_file(state, path.with_suffix(".safetensors")),
    ],
)
def test_a_users_own_checkpoint(save, tmp_path):
    model = build_lenet(4)
    save(model.state_dict(), tmp_path / "own.pt")
    (path,) = tmp_path.iterdir()
    digits = torch.rand(2, 1, 28, 28)
    torch.testing.assert_close(Classifier("lenet", weights=path, num_classes=4)(digits), model(digits))
    with pytest.raises(SpoofError, match="num_classes"):
        Classifier("lenet", weights=path)


def test_a_checkpoint_must_be_complete_and_hold_no_objects(tmp_path):
    state = build_lenet().state_dict()
    torch.save({"state_dict": state, "args": argparse.HelpFormatter}, tmp_path / "objects.pt")
    del state["head.bias"]
    torch.save(state, tmp_path / "partial.pt")
    for name, message in (
        ("objects.pt", "pickled objects"),
        ("partial.pt", "head.bias"),
        ("none.pt", "not exist"),
    ):
        with pytest.raises(SpoofError, match=message):
            Classifier("lenet", weights=tmp_path / name)


def test_a_factory_in_a_file(tmp_path):
    (tmp_path / "widths.py").write_text("CLASSES = 4")
    code = (
        "from torch.nn import *\nfrom widths import CLASSES\nmake = lambda: Sequential(Flatten(), Linear(4, CLASSES))"
    )
    (tmp_path / "net.py").write_text(code)
    assert Classifier(f"{tmp_path}/net.py:make", (1, 2, 2)).num_classes == 4


def test_saved_transformers_and_timm_folders_bring_their_preprocessing(tmp_path):
    import timm
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=32, id2label={0: "cat", 1: "dog", 2: "fox"}, **sizes)
    model = transformers.ViTForImageClassification(config).eval()
    with pytest.raises(SpoofError, match="no image processor"):
        Classifier(model)
    model.save_pretrained(tmp_path / "vit")
    processor = transformers.ViTImageProcessor(size=32, image_mean=[0.1, 0.2, 0.3], image_std=[0.4, 0.5, 0.6])
    processor.save_pretrained(tmp_path / "vit")
    classifier = Classifier(tmp_path / "vit")
    assert (classifier.labels, classifier.mean) == (["cat", "dog", "fox"], (0.1, 0.2, 0.3))
    assert_climbs_truly(
        classifier, lambda x: model(**processor(x, do_rescale=False, return_tensors="pt")).logits.softmax(1)
    )

    tiny = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models.save_for_hf(tiny, tmp_path, safe_serialization=True)
    classifier = Classifier(tmp_path)
    assert (classifier.input_shape, classifier.std) == (
        tiny.pretrained_cfg["input_size"],
        tiny.pretrained_cfg["std"],
    )
    assert classifier.describe()["weights_sha256"] == Classifier(tiny).describe()["weights_sha256"]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "microsoft/resnet-50"])
def test_hub_models_bring_their_preprocessing_and_names(pretrained, name):
    classifier = pretrained(name)
    assert (classifier.input_shape, classifier.mean, classifier.std) == (
        (3, 224, 224),
        IMAGENET_MEAN,
        IMAGENET_STD,
    )
    assert resolve_targets("peacock", classifier.labels) == 84


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(SpoofError, match=r"pip install \"\.\[hub\]\""):
        Classifier("timm/resnet18.a1_in1k")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Classifier(small_cnn()), "pass input_shape"),
        (lambda: Classifier(nn.Conv2d(3, 4, 1), SHAPE), "not class scores"),
        (lambda: Classifier(lambda x: x.flatten(1).argmax(1), SHAPE), "not class scores"),
        (lambda: Classifier(lambda x: torch.eye(3)[[0] * len(x)], SHAPE), "one-hot"),
        (
            lambda: Classifier(lambda x: x.flatten(1) + torch.randn(len(x), 1), SHAPE),
            "random even in eval mode",
        ),
        (lambda: Classifier(lambda x: (x - x.mean(0)).flatten(1), SHAPE), "others in its batch"),
        (lambda: Classifier(lambda x: 100 * x.flatten(1).softmax(1), SHAPE), "percentages"),
        (lambda: Classifier(small_cnn(), SHAPE, mean=0.5), "together"),
        (lambda: Classifier(small_cnn(), SHAPE, mean=[0, 0], std=[1, 1]), "3 input channels"),
        (lambda: Classifier(small_cnn(), SHAPE, mean=0, std=0), "std above 0"),
        (lambda: Classifier(small_cnn(), SHAPE, labels=["a"]), "1 labels"),
        (lambda: Classifier(small_cnn(), SHAPE)(torch.zeros(SHAPE)), "takes float images"),
        (lambda: Classifier("resnet5O"), "did you mean resnet50"),
        (lambda: Classifier("resnet50:V9"), "IMAGENET1K_V2"),
        (lambda: Classifier("absent.onnx"), "does not exist"),
        (lambda: Classifier("inception_v3", weights="own.pt"), "transform_input"),
        (lambda: Classifier("model.pth"), "holds weights"),
        (lambda: Classifier(nn.Linear), "must be a name"),
    ],
)
def test_bad_models_are_refused(make, message):
    with pytest.raises(SpoofError, match=message):
        make().refresh()


def test_a_refused_callable_stays_refused():
    classifier = Classifier(lambda x: x.flatten(1)[:, :4] - 0.5, SHAPE, labels=["a", "b"])
    for _ in range(2):
        with pytest.raises(SpoofError, match="2 labels"):
            classifier(IMAGES)
