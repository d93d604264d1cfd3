import csv

import pytest
import torch
from agreement import assert_same_climbs
from networks import Apply
from test_delta import assert_follows_the_model
from torchvision.models.vision_transformer import VisionTransformer

import engine
from engine.cli import main
from engine.evaluate import choose
from engine.evaluate.job import Job
from engine.evaluate.placed import PlacedModel
from engine.evaluate.screen.groups import TokenScreen
from engine.evaluate.tables import EDITS
from engine.evaluate.vit.exact import DeltaTokenEvaluator, DenseTokenEvaluator
from engine.evaluate.vit.gpu import HalfTokenEvaluator
from engine.evaluate.vit.plan import make_token_plan
from engine.kernels.pixel import log_odds, mutate_, propose
from engine.models.modes import arithmetic, isolated

CPU = torch.device("cpu")


def timm_vit(kind="VisionTransformer", size=32, **options):
    timm = pytest.importorskip("timm")
    make = getattr(timm.models.deit if "Distilled" in kind else timm.models, kind)
    return make(img_size=size, patch_size=8, num_classes=7, embed_dim=32, depth=3, num_heads=2, **options)


def transformers_vit():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, patch_size=8, num_labels=7, **sizes)
    )


# Each with the number of tokens that its head reads.
MODELS = {
    "torchvision": (lambda: VisionTransformer(32, 8, 3, 2, 32, 48, num_classes=7), 1),
    "transformers": (transformers_vit, 1),
    "timm": (lambda: timm_vit(init_values=0.5, qkv_bias=False, reg_tokens=2), 1),
    "timm, distilled": (lambda: timm_vit("VisionTransformerDistilled"), 2),
    "timm, averaged, with an uncovered border": (lambda: timm_vit(size=(35, 17), global_pool="avg"), 9),
}


def randomised(model):
    for weight in model.parameters():  # the libraries start with a head of zeros, or attention that is nearly flat
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5 if len(weight) > 1 else 0.5)
    return model.eval()


def classifier_of(name):
    torch.manual_seed(0)
    return engine.Classifier(randomised(MODELS[name][0]()), (3, 35, 17) if "border" in name else (3, 32, 32), 0.5, 0.3)


@pytest.fixture(scope="module")
def vit():
    return classifier_of("torchvision")


@pytest.mark.parametrize("name", MODELS)
def test_each_librarys_transformer_is_planned_and_climbs_as_the_reference(name):
    classifier = classifier_of(name)
    with isolated():
        job = Job(PlacedModel(classifier, CPU), 3, 1, speculation=3)
        assert (len(job.model.plan(make_token_plan).blocks), job.model.plan(make_token_plan).read) == (
            3,
            MODELS[name][1],
        )
        assert_follows_the_model(job, DenseTokenEvaluator(job, job.model.plan(make_token_plan), "fp32"))
    options = {"targets": [1, 5], "device": "cpu"}
    reference = engine.spoof(classifier, 80, backend="reference", **options)
    for precision, speculation in (("fp32", None), ("bf16", 1), ("bf16", 3)):
        result = engine.spoof(classifier, 80, backend="delta", precision=precision, speculation=speculation, **options)
        assert "transformer" in result.config["backend_reason"]
        assert_same_climbs(result, reference, classifier, tie=5e-4 if precision == "bf16" else None)


def test_bf16_rounds_relative_to_the_difference(vit):
    with isolated():
        job = Job(PlacedModel(vit, CPU), 1, 1)
        evaluator, image = DeltaTokenEvaluator(job, job.model.plan(make_token_plan)), torch.rand(1, 3, 32, 32)
        base, changed = evaluator.begin(image, torch.tensor([0])), image.clone()
        changed.view(-1)[77] += 0.05
        error = evaluator.query(torch.tensor([[77]]), changed.view(1, -1)[:, [77]]) - base - (vit(changed) - vit(image))
    assert error.norm() < 0.02 * (vit(changed) - vit(image)).norm()


@pytest.mark.parametrize("options", [{"qk_norm": True}, {"act_layer": "relu"}])
def test_another_kind_of_block_gets_no_token_plan(options):
    with isolated():
        assert (
            Job(PlacedModel(engine.Classifier(timm_vit(**options).eval(), (3, 32, 32)), CPU), 1, 1).model.plan(
                make_token_plan
            )
            is None
        )


def test_a_lookalike_is_caught_by_the_start_up_check(vit):
    classifier = engine.Classifier(Apply(lambda x, model: model(x.flip(3)), vit.model), (3, 32, 32))
    for options in ({"backend": "delta"}, {"screen": "groups"}):
        with pytest.raises(engine.SpoofError, match="differ from the plain model's"):
            engine.spoof(classifier, 5, device="cpu", **options)


@pytest.mark.parametrize(("name", "precision"), [("torchvision", "fp32"), *((name, "fp16") for name in MODELS)])
@torch.no_grad()
def test_the_gpu_paths_follow_the_model(name, precision, gpu):
    job = Job(PlacedModel(classifier_of(name), gpu), 3, 1, speculation=3)
    with arithmetic(gpu):
        evaluator = choose.choose(EDITS, job, "delta", precision).evaluator
    assert isinstance(evaluator, HalfTokenEvaluator) == (precision == "fp16")
    assert_follows_the_model(job, evaluator, rounds=3, share=5e-3 if precision == "fp16" else 1e-4)


@torch.no_grad()
def test_values_that_fp16_cannot_hold_are_refused(vit, gpu):
    job = Job(PlacedModel(vit, gpu), 1, 1)
    evaluator, image = HalfTokenEvaluator(job, job.model.plan(make_token_plan)), torch.rand(1, 3, 32, 32, device=gpu)
    evaluator.begin(image, torch.tensor([0], device=gpu))
    with pytest.raises(engine.SpoofError, match="overflow fp16"):
        evaluator.begin(1000 * image, torch.tensor([0], device=gpu))


@pytest.mark.parametrize("name", MODELS)
def test_the_estimate_follows_the_true_gain(name):
    assert_estimates_follow_the_gain(PlacedModel(classifier_of(name), CPU))


def assert_estimates_follow_the_gain(model):
    classifier, target = model.classifier, torch.tensor([2])
    image = torch.rand(1, *classifier.input_shape)
    index, value = propose(classifier.input_shape, target.repeat(200), 0, 0)
    changed = image.repeat(200, 1, 1, 1)
    change = value - mutate_(changed, index, value)
    truth = log_odds(classifier(changed), target.repeat(200)) - log_odds(classifier(image), target)
    with isolated():
        job = Job(model, 1, 1)
        screen = TokenScreen(job, job.model.plan(make_token_plan), "fp32")
        screen.begin(1)
        with torch.enable_grad():
            logits = screen.score(image)
            score = logits[:, 2] - logits[:, [0, 1, 3, 4, 5, 6]].logsumexp(1)
        screen.adopt(score, torch.tensor([True]), torch.tensor([0]))
        estimate = screen.estimate(index[None], change[None])[0][0]
    assert torch.corrcoef(torch.stack([estimate.double(), truth]))[0, 1] > 0.9


@pytest.mark.parametrize("batch_size", [None, 3])
def test_under_screening_the_true_confidence_never_falls(vit, batch_size, device, monkeypatch):
    monkeypatch.setattr("engine.attacks.spoof.state.SLICE", 256)
    result = engine.spoof(vit, 600, targets=[0, 3, 3, 6], screen="groups", batch_size=batch_size, device=device)
    replayed = torch.stack([vit(result.images_at(step)).softmax(1) for step in result.history.steps.tolist()], 1)
    confidence = replayed[range(4), :, result.targets]
    assert confidence.diff().min() >= -1e-6
    assert (confidence[:, -1] > confidence[:, 0] + 0.1).all()
    torch.testing.assert_close(result.history.confidence, confidence, atol=1e-4, rtol=0)
    assert torch.equal(result.images_at(600), result.images)


def test_a_screened_result_says_so_everywhere_and_resumes(vit, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.attacks.spoof.state.SLICE", 256)
    options = {"targets": [1], "screen": "groups", "device": "cpu"}
    engine.spoof(vit, 300, checkpoint=tmp_path, **options)
    result = engine.spoof(vit, 700, checkpoint=tmp_path, **options)
    assert torch.equal(result.images, engine.spoof(vit, 700, **options).images)
    assert result.queries == 700 > 10 * result.config["model_calls"]
    result.save(tmp_path)
    loaded = engine.Result.load(tmp_path)
    assert all("(screened)" in text for text in (loaded.summary(), repr(loaded)))
    assert "exact evaluations" in loaded.summary()
    with (tmp_path / "results.csv").open() as file:
        assert next(csv.DictReader(file))["screened"] == "True"
    with pytest.raises(engine.SpoofError, match="screened was True"):
        engine.spoof(vit, 700, targets=[1], checkpoint=tmp_path)


def test_screening_takes_an_objective_and_stop_at(vit):
    lowered = engine.spoof(vit, 300, targets=[1], screen="groups", objective=lambda logits, targets: -logits[:, 1])
    assert lowered.logits[0, 1] < vit(lowered.images_at(0))[0, 1] - 0.5
    stopped = engine.spoof(vit, 10**6, targets=[1, 2], screen="groups", stop_at=0.3)
    assert stopped.confidence.min() >= 0.3
    with pytest.raises(engine.SpoofError, match="gradient"):
        engine.spoof(vit, 9, screen="groups", objective=log_odds)


def test_what_cannot_be_screened_is_refused(vit, capsys, tmp_path):
    with pytest.raises(engine.SpoofError, match="torch module"):
        engine.spoof(engine.Classifier(lambda x: vit(x), (3, 32, 32)), screen="groups")
    assert main(["run", "lenet", "--screen-groups", "--out", str(tmp_path)]) == 2
    assert "cannot be screened" in capsys.readouterr().err
