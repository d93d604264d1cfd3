"""Which of a model's outputs is attacked, and which confidence is reported for it."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import Apply, small_cnn

import engine
from engine import Classifier, SpoofError
from engine.cli import main

SHAPE = (3, 12, 10)
IMAGES = torch.rand(4, *SHAPE, generator=torch.Generator().manual_seed(1))
ATTACKS = {
    "spoof": lambda model, targets: engine.spoof(model, 40, targets=targets),
    "direct": lambda model, targets: engine.direct_fool(model, population=8, generations=5, targets=targets),
    "cppn": lambda model, targets: engine.cppn_fool(model, population=8, generations=5, targets=targets),
}


@dataclasses.dataclass
class Answer:
    embedding: torch.Tensor
    classes: torch.Tensor


def ending_in(wrap, model):
    return Apply(lambda x, cnn: wrap(cnn(x)), model)


def top_three(z):
    probabilities = z.softmax(1)
    best = probabilities.topk(3)
    return torch.zeros_like(probabilities).scatter(1, best.indices, best.values)


@pytest.mark.parametrize(
    ("wrap", "output"),
    [
        (lambda z: (z, z[:, :4] + 1), 0),
        (lambda z: [z.repeat(1, 3), z], 1),
        (lambda z: (-z, z), -1),
        (lambda z: {"colour": -z, "shape": z}, "shape"),
        (lambda z: {"aux": {"logits": -z}, "main": {"logits": z}}, "main.logits"),
        (lambda z: Answer(z[:, :4], z), "classes"),
        (lambda z: {"scores": z[:, 0].sigmoid(), "kinds": z}, "kinds"),
        (lambda z: (*z.topk(2), z), 2),
    ],
)
def test_among_several_outputs_the_user_names_one(wrap, output):
    model = small_cnn()
    with pytest.raises(SpoofError, match=r"several outputs.*output="):
        Classifier(ending_in(wrap, model), SHAPE)
    result = engine.spoof(Classifier(ending_in(wrap, model), SHAPE, output=output), 10, targets=[5])
    torch.testing.assert_close(result.logits, model(result.images))


def test_the_number_of_labels_picks_an_output_and_a_wrong_name_lists_them():
    model = small_cnn()
    both = ending_in(lambda z: {"embedding": z.repeat(1, 2), "head": z}, model)
    torch.testing.assert_close(Classifier(both, SHAPE, labels=list("abcdef"))(IMAGES), model(IMAGES))
    with pytest.raises(SpoofError, match="it has embedding, head"):
        Classifier(both, SHAPE, output="logits")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: z.topk(3),
        lambda z: z.topk(3).values,
        lambda z: z.topk(3).values.softmax(1),
        lambda z: z.gather(1, z.argsort(1, descending=True)[:, :2]),
        lambda z: {"scores": z.softmax(1).sort(1).values},
        lambda z: {"scores": z.softmax(1).amax(1), "labels": z.argmax(1)},
    ],
)
def test_the_best_scores_in_order_are_not_classes(wrap):
    with pytest.raises(SpoofError, match=r"best scores in order|several outputs"):
        Classifier(ending_in(wrap, small_cnn()), SHAPE)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: np.sort(z)[:, -5:],
        lambda z: (-np.sort(-z)[:, :2], np.argsort(-z)[:, :2]),
        lambda z: {"scores": -np.sort(-z)[:, :2], "names": [["cat", "dog"]] * len(z)},
    ],
)
def test_a_services_best_scores_in_order_are_not_classes(wrap):
    model = small_cnn()
    with pytest.raises(SpoofError, match="best scores in order"):
        Classifier(lambda x: wrap(model(x).numpy()), SHAPE).refresh()


def test_a_backbones_embedding_is_not_taken_for_classes_unless_it_is_named():
    model = small_cnn()
    backbone = ending_in(lambda z: {"last_hidden_state": z[:, None].repeat(1, 5, 1), "pooler_output": z}, model)
    with pytest.raises(SpoofError, match=r"embedding.*output="):
        Classifier(backbone, SHAPE)
    torch.testing.assert_close(Classifier(backbone, SHAPE, output="pooler_output")(IMAGES), model(IMAGES))


def test_a_timm_model_without_a_head_is_refused():
    timm = pytest.importorskip("timm")
    with pytest.raises(SpoofError, match="embedding"):
        Classifier(timm.create_model("test_resnet", num_classes=0))


def test_a_factorys_classifier_keeps_its_output_and_name_and_the_flags_give_them(tmp_path):
    (tmp_path / "heads.py").write_text(
        "import engine, torch\n"
        "class Heads(torch.nn.Module):\n"
        "    def forward(self, x): return 9 * x.flatten(1) - 2, 9 * x.flatten(1)[:, :3] - 2\n"
        "def build(): return engine.Classifier(Heads(), (1, 2, 2), output=1, name='second')\n"
    )
    classifier = Classifier(f"{tmp_path}/heads.py:build")
    assert (classifier.name, classifier.num_classes) == ("second", 3)
    flags = ["--input-shape", "1,2,2", "--output", "1", "--name", "mine", "-T", "5", "--out", f"{tmp_path}/run"]
    main(["run", f"{tmp_path}/heads.py:Heads", *flags])
    model = engine.Result.load(tmp_path / "run").config["model"]
    assert (model["name"], model["classes"]) == ("mine", 3)


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("said", [top_three, torch.sigmoid, lambda z: z.softmax(1)[:, :4]])
def test_a_services_probabilities_are_reported_as_it_said_them(attack, said):
    model = small_cnn()
    service = Classifier(lambda x: said(model(x)).numpy(), SHAPE, outputs="probabilities")
    result = ATTACKS[attack](service, [0, 1, 2, 3])
    expected = said(model(result.images)).diagonal()
    torch.testing.assert_close(result.confidence, expected)
    torch.testing.assert_close(result.history.confidence[:, -1], expected)


@pytest.mark.parametrize("wrap", [torch.sigmoid, F.logsigmoid, lambda z: (z, z.sigmoid())])
@pytest.mark.parametrize("backend", ["reference", "eager", "delta"])
def test_a_modules_sigmoids_are_climbed_and_reported_one_by_one(wrap, backend):
    model = small_cnn()
    result = engine.spoof(Classifier(ending_in(wrap, model), SHAPE), 40, backend=backend)
    own = engine.spoof(Classifier(model, SHAPE), 40, objective=lambda z, targets: z.gather(1, targets[:, None])[:, 0])
    assert torch.equal(result.images, own.images)
    torch.testing.assert_close(result.confidence, model(result.images).sigmoid().diagonal())


def test_a_multi_label_transformers_model_states_its_sigmoids():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=16, num_labels=3, problem_type="multi_label_classification", **sizes)
    model = transformers.ViTForImageClassification(config).eval()
    result = engine.spoof(Classifier(model, normalize=False), 3)
    torch.testing.assert_close(result.confidence, model(result.images).logits.sigmoid().diagonal())


def test_sums_of_probabilities_are_not_logits():
    model, groups = small_cnn(), torch.eye(3).repeat(2, 1)
    result = engine.spoof(Classifier(ending_in(lambda z: z.softmax(1) @ groups, model), SHAPE), 10)
    torch.testing.assert_close(result.confidence, (model(result.images).softmax(1) @ groups).diagonal())


def test_the_logarithms_of_only_some_probabilities_must_be_declared():
    model = small_cnn()
    with pytest.raises(SpoofError, match='outputs="log_probabilities"'):
        Classifier(lambda x: top_three(model(x)).log(), SHAPE).refresh()
    result = engine.spoof(Classifier(lambda x: top_three(model(x)).log(), SHAPE, outputs="log_probabilities"), 10)
    torch.testing.assert_close(result.confidence, top_three(model(result.images)).diagonal())


def test_stop_at_and_ask_tell_go_by_what_the_model_said():
    model = small_cnn().requires_grad_(False)
    service = Classifier(lambda x: model(x).sigmoid(), SHAPE, outputs="probabilities")
    result = engine.spoof(service, 400, targets=[0, 1], stop_at=0.7)
    assert (result.queries < 400).all()
    assert (model(result.images).sigmoid().diagonal() >= 0.7).all()
    search = engine.SpoofSearch(SHAPE, [0, 1], 0, stop_at=0.7, outputs="probabilities", device="cpu")
    while not search.done:
        search.tell(model(search.ask()).sigmoid())
    assert torch.equal(search.result().images, result.images)
    torch.testing.assert_close(search.result().confidence, result.confidence)


def test_a_saved_model_keeps_its_sigmoids(tmp_path):
    model = small_cnn()
    Classifier(ending_in(torch.sigmoid, model), SHAPE).save(tmp_path / "saved")
    result = engine.spoof(tmp_path / "saved", 5)
    torch.testing.assert_close(result.confidence, model(result.images).sigmoid().diagonal())
