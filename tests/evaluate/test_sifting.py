"""The rough pass in 16 bits, and the climbs that it sifts. The fp32 delta path is the reference."""

import hypothesis
import pytest
import torch
import torchvision
from hypothesis import strategies
from networks import NETWORKS, SHAPE, lively, random_network, small_classifier
from torch import nn

import engine
from engine import _native
from engine.evaluate.delta.cpu import CpuExecutor, borrow_bases
from engine.evaluate.delta.planner import make_plan
from engine.evaluate.delta.sifting import SiftingEvaluator
from engine.evaluate.placed import PlacedModel
from engine.models.modes import isolated

SIFTED = {"backend": "delta", "precision": "int16+fp32", "device": "cpu"}


@pytest.fixture(params=_native.instruction_sets(), scope="module")
def build(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPOOF_SIMD", request.param)
        yield


def executor_on(model, images):
    classifier = engine.Classifier(model, images.shape[1:], normalize=False, outputs="logits")
    with isolated():
        plan = PlacedModel(classifier, torch.device("cpu")).plan(make_plan)
    borrow_bases(plan)
    executor = CpuExecutor(plan, len(images), has_rough_form=True)
    executor.rebuild(plan.preprocessing.whole(images).contiguous() if plan.preprocessing else images)
    return executor, plan


def rough_error(model, shape, size=1.0):
    """As a share of the fp32 Δ."""
    executor, plan = executor_on(model, torch.rand(3, *shape))
    index, change = torch.randint(plan.canvas_values, (4, 3)), size * torch.rand(4, 3, *plan.box)
    rough, exact = (executor.propagate(index, change, rough)[0].double() for rough in (True, False))
    return float((rough - exact).norm() / exact.norm().clamp(min=1e-300))


@pytest.mark.parametrize("name", sorted(NETWORKS.keys() - {"tail"}))
def test_a_rough_pass_is_near_the_exact_one(name, build):
    assert rough_error(NETWORKS[name](), SHAPE) < 0.02


@hypothesis.settings(max_examples=10)
@hypothesis.given(strategies.integers(0, 10**6))
def test_rough_passes_of_random_networks(build, seed):
    assert rough_error(*random_network(seed)) < 0.02


@pytest.mark.parametrize("channels", [16, 48, 128, 200])
@pytest.mark.parametrize("size", [1e-20, 1, -1, 1e20])
def test_sums_do_not_overflow_when_every_product_has_one_sign(channels, size, build):
    layers = nn.Conv2d(1, channels, 1), nn.ReLU(), nn.Conv2d(channels, channels, 1), nn.Flatten()
    model = nn.Sequential(*layers)
    for weight in model.parameters():
        nn.init.constant_(weight, 0.7)
    assert rough_error(model, (1, 2, 2), size) < 0.005


def test_a_rough_pass_differs_and_cannot_be_committed():
    assert rough_error(NETWORKS["residual"](), SHAPE) > 1e-6
    executor, plan = executor_on(NETWORKS["residual"](), torch.rand(1, *SHAPE))
    executor.propagate(torch.tensor([[5]]), torch.ones(1, 1, *plan.box), rough=True)
    with pytest.raises(RuntimeError, match="keeps no journal"):
        executor.commit(torch.tensor([0]))


@pytest.fixture
def exact_scores(monkeypatch):
    """Sifts whatever the clock says, and counts the proposals that get an fp32 pass."""
    counts, score = [], SiftingEvaluator._score

    def counting(self, index, change):
        counts.append(int((index >= 0).sum()))
        return score(self, index, change)

    monkeypatch.setattr(SiftingEvaluator, "_saves_time", lambda self: True)
    monkeypatch.setattr(SiftingEvaluator, "_score", counting)
    return counts


def assert_climbs_as_in_fp32(classifier, steps, **options):
    sifted = engine.spoof(classifier, steps, **SIFTED, **options)
    plain = engine.spoof(classifier, steps, **SIFTED | {"precision": "fp32"}, **options)
    assert (sifted.config["precision"], plain.config["precision"]) == ("int16+fp32", "fp32")
    assert torch.equal(sifted.images, plain.images)
    assert torch.equal(sifted.history.confidence, plain.history.confidence)
    return sifted, plain


def test_a_sifted_climb_is_the_fp32_climb_with_fewer_fp32_passes(exact_scores, build):
    classifier = engine.Classifier(lively(torchvision.models.resnet18(num_classes=9)), (3, 24, 24), normalize=False)
    assert_climbs_as_in_fp32(classifier, 300, targets=[0, 4], speculation=1)
    assert sum(exact_scores) < 0.75 * 600


@pytest.mark.parametrize("options", [{"speculation": 5}, {"stop_at": 0.3}, {"levels": 2}, {"batch_size": 2}])
def test_options_keep_the_climb(options, exact_scores):
    assert_climbs_as_in_fp32(small_classifier(), 1100, targets=[0, 3, 5], **options)


def test_a_noisy_rough_pass_widens_the_margin_and_changes_no_decision(exact_scores, monkeypatch):
    propagate, noise = CpuExecutor.propagate, torch.Generator().manual_seed(0)

    def noisy(self, index, change, rough=False):
        (delta,) = propagate(self, index, change, rough)
        return [delta + rough * delta.norm(dim=1, keepdim=True) * torch.randn(delta.shape, generator=noise) / 5]

    monkeypatch.setattr(CpuExecutor, "propagate", noisy)
    assert_climbs_as_in_fp32(small_classifier(), 300, targets=[1, 2])


def test_reports_pool_it_with_fp32_unmarked(tmp_path):
    runs = [engine.spoof(small_classifier(), 20, **SIFTED | {"precision": name}, seed=seed) for seed, name in
            enumerate(["fp32", "int16+fp32"])]  # fmt: skip
    engine.report(runs, tmp_path / "report.html")
    assert "mixed precisions" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("model", "options", "told"),
    [
        ("residual", {"objective": lambda logits, targets: logits[:, 0]}, "not for sigmoids or an objective"),
        ("residual", {"backend": "eager"}, r"only the delta back end has int16\+fp32"),
        ("tail", {}, "covers to their end"),
    ],
)
def test_what_cannot_be_sifted_is_refused(model, options, told):
    classifier = engine.Classifier(NETWORKS[model](), SHAPE, normalize=False, outputs="logits")
    with pytest.raises(engine.SpoofError, match=told):
        engine.spoof(classifier, 5, **SIFTED | options)


def test_auto_does_not_sift_under_an_objective():
    options = {"targets": [1, 2], "device": "cpu", "backend": "delta", "callback": lambda _: True, "callback_every": 0}
    result = engine.spoof("resnet18:random", objective=lambda logits, targets: -logits[:, 0], **options)
    assert result.config["precision"] == "fp32"
