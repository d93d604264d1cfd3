"""The sieve's estimates, against the true gains and against the same sum taken another way."""

import pytest
import torch
import torchvision
from networks import NETWORKS, SHAPE, Apply, random_network
from test_delta import planned
from test_encoders import ENCODERS
from test_transformers import MODELS, classifier_of, randomised, timm_vit
from torch import nn

import engine
from engine.evaluate.delta.plan import Kind
from engine.evaluate.delta.preprocessing import paste
from engine.evaluate.delta.reference import finish, operate
from engine.evaluate.dense import EAGER
from engine.evaluate.job import Job
from engine.evaluate.placed import PlacedModel
from engine.evaluate.screen import estimators
from engine.evaluate.screen.estimators import TokenEstimator, WindowEstimator, make_estimator
from engine.evaluate.screen.narrowing import narrowed
from engine.kernels.delta.stage import whole_maps
from engine.kernels.delta.weigh import weigh_, weigh_reference_
from engine.models.modes import arithmetic, isolated

CPU = torch.device("cpu")


def score(logits):
    return logits[:, 1] - logits[:, 2]


def proposals(shape, count, rows):
    """The first two are corners, and the third is idle."""
    images = torch.rand(rows, *shape) * (torch.rand(rows, 1, *shape[1:]) < 0.6)
    index = torch.randint(images[0].numel(), (count, rows))
    index[:3] = torch.tensor([0, images[0].numel() - 1, -1])[:, None]
    return images, index, torch.rand(count, rows)


def true_gains(classifier, images, index, value):
    changed = (
        images.repeat(len(index), 1, 1, 1).flatten(1).scatter(1, index.clamp(min=0).view(-1, 1), value.view(-1, 1))
    )
    network = classifier.network(CPU, torch.float64)
    before, after = (
        score(network(classifier.normalise(x.view(-1, *images.shape[1:]).double()))) for x in (images, changed)
    )
    return (after.view_as(index) - before) * (index >= 0)


def by_leaks(plan, narrow, image, index, change):
    """In fp64: cut each stage's Δ to its window, and book what is cut against the gradient there."""

    def run(x, edit):
        values = {}
        for number, stage in enumerate(plan.stages):
            y = edit(
                number, finish(stage, operate(stage, [values[s] for s in stage.sources] or [x]), values, stage.bias)
            )
            values[number] = stage.activation(y) if stage.activation else y
        outputs = [values[number] for number in plan.outputs]
        return score(plan.tail(*(output.float() for output in outputs)) if plan.tail else outputs[0].flatten(1))

    bases, leaks = [], []
    with torch.enable_grad():
        first = plan.first_inputs(image[None], 1).double().requires_grad_()
        start = run(first, lambda _, y: bases.append(y) or y.clone())
        gradients = torch.autograd.grad(start, bases, materialize_grads=True)
    height, width = plan.canvas_size

    def cut(number, y):
        inside = torch.zeros(y.shape[2:], dtype=torch.bool)
        if number < len(narrow.stages):
            down, across = narrow.windows[number]
            inside[slice(*down[index // width % height]), slice(*across[index % width])] = True
        leaks.append((gradients[number] * (y - bases[number]) * ~inside).sum())
        return y.where(inside, bases[number])

    changed = first + paste(change[None].double(), index[None], plan.windows[0], plan.stages[0].shape)
    return float(run(changed, cut) - start + sum(leaks))


def assert_sums_the_leaks(model, shape, device, count, tolerance):
    job, plan = planned(model, shape, device)
    rows = 2 if device.type == "cuda" else 1
    images, index, value = proposals(shape, count, rows)
    with isolated(), arithmetic(device):
        estimator = WindowEstimator(Job(job.model, rows, 1, batch_size=64), plan, exact_work=1e12)
        found = estimator.gains(images.to(device), score, index.to(device), value.to(device)).cpu()
        plan = planned(model, shape)[1]
        narrow = narrowed(plan, estimators._BREADTHS[0])
        places, changes = plan.changes(images, index, value)
        expected = [
            [by_leaks(plan, narrow, *own) if own[1] >= 0 else 0 for own in zip(images, *level, strict=True)]
            for level in zip(places, changes, strict=True)
        ]
    expected = torch.tensor(expected)
    assert (found - expected).abs().max() <= tolerance * expected.abs().max() + 1e-6
    return expected


@pytest.mark.parametrize("name", NETWORKS)
def test_windows_sum_what_leaks_from_them(name, device):
    tolerance = 0.1 if name == "tail" else 0.02  # the estimate takes a tail for linear
    expected = assert_sums_the_leaks(NETWORKS[name](), SHAPE, device, 8 if device.type == "cuda" else 40, tolerance)
    assert expected.any()


@pytest.mark.parametrize("seed", range(12))
def test_windows_on_random_networks(seed):
    assert_sums_the_leaks(*random_network(seed), CPU, 12, 0.02)


@pytest.mark.parametrize("name", ["residual", "dense", "activations", "layouts", "defended"])
def test_with_whole_windows_the_estimate_is_the_gain(name, monkeypatch):
    monkeypatch.setattr(estimators, "_BREADTHS", [100])
    job, plan = planned(NETWORKS[name](), SHAPE)
    images, index, value = proposals(SHAPE, 60, 1)
    with isolated():
        found = WindowEstimator(job, plan, 1e12).gains(images, score, index, value)
        truth = true_gains(job.model.classifier, images, index, value)
    assert (found - truth).abs().max() <= 0.01 * truth.abs().max()


def test_windows_stay_small_and_near_the_pixel_through_gates():
    _, plan = planned(torchvision.models.efficientnet_b0().eval(), (3, 224, 224))
    narrow = narrowed(plan, 0.7)
    assert narrow.multiply_adds(windowed=True) < 0.06 * plan.multiply_adds(windowed=True)
    for stage, (down, _) in zip(narrow.stages, narrow.windows, strict=True):
        if stage.kind is Kind.DEPTHWISE:
            stride, pixel = 224 // stage.shape[1], torch.arange(224).numpy()
            assert ((down[:, 0] <= (pixel + stride // 2) // stride) & (pixel // stride < down[:, 1])).all()


def test_the_triton_sum_is_its_reference(gpu):
    stage = whole_maps(rows=2, slots=6, tokens=37, channels=64, unit=0.25, device=gpu)
    stage.journal.copy_(torch.randn(len(stage.journal)))
    weights = torch.randn(2, 1, 37, 50).to(gpu)
    found, expected = torch.ones(2, 3, 2, device=gpu)
    weigh_(found, stage, stage.journal, weights, -1.0)
    weigh_reference_(expected, stage, stage.journal, weights, -1.0)
    torch.testing.assert_close(found.cpu(), expected.cpu(), rtol=1e-4, atol=1e-4)


def timm_swin():
    timm = pytest.importorskip("timm")
    sizes = {"embed_dim": 16, "depths": (2, 2), "num_heads": (2, 4), "window_size": 4}
    return timm.models.SwinTransformer(32, 2, num_classes=7, **sizes)


TRANSFORMERS = {
    **{name: make for name, (make, _) in MODELS.items() if "border" not in name},
    **{name: make for name, (make, *_) in ENCODERS.items() if "CLIP" in name and "timm" in name},
    "timm, with norms on queries and keys": lambda: timm_vit(qk_norm=True),
    "timm's Swin": timm_swin,
    "torchvision's Swin": lambda: torchvision.models.SwinTransformer([2, 2], 16, [2, 2], [2, 4], [3, 3], num_classes=7),
}


def estimates_and_gains(classifier, device=CPU, rows=1, count=40):
    images, index, value = proposals(classifier.input_shape, count, rows)
    with isolated(), arithmetic(device):
        job = Job(PlacedModel(classifier, device), rows + 1, 1, batch_size=128)
        estimator = make_estimator(job, EAGER.build(job, "fp32"))
        assert isinstance(estimator, TokenEstimator)
        found = estimator.gains(images.to(device), score, index.to(device), value.to(device)).cpu()
        return found, true_gains(classifier, images, index, value)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_with_every_token_followed_the_estimate_is_the_gain(name, monkeypatch):
    monkeypatch.setattr(estimators, "_TOKENS", 1000)
    classifier = engine.Classifier(randomised(TRANSFORMERS[name]()), (3, 32, 32), 0.5, 0.1)
    found, truth = estimates_and_gains(classifier, count=12)
    assert (found - truth).abs().max() <= 0.02 * truth.abs().max()


def test_a_few_tokens_beat_the_gradient_alone():
    classifier = engine.Classifier(randomised(timm_swin()), (3, 32, 32), 0.5, 0.1)
    found, truth = estimates_and_gains(classifier, count=100)
    torch.manual_seed(0)
    randomised(timm_swin())
    images, index, value = proposals(classifier.input_shape, 100, 1)
    gradient = torch.autograd.grad(score(classifier.model(classifier.normalise(images.requires_grad_()))), images)[0]
    linear = gradient.flatten()[index] * (value - images.detach().flatten()[index]) * (index >= 0)
    assert (found - truth).norm() < 0.4 * (linear - truth).norm()


def test_tokens_are_followed_for_several_images_at_once_on_a_gpu(gpu, monkeypatch):
    monkeypatch.setattr(estimators, "_TOKENS", 1000)
    found, truth = estimates_and_gains(classifier_of("torchvision"), gpu, rows=2, count=6)
    assert (found - truth).abs().max() <= 0.02 * truth.abs().max()


def test_an_operation_with_no_rule_counts_as_linear():
    model = nn.Sequential(Apply(lambda x: x.flatten(1).cumsum(1)), nn.Linear(3 * 9 * 8, 5))
    found, truth = estimates_and_gains(engine.Classifier(model, SHAPE, 0.5, 0.2))
    torch.testing.assert_close(found.double(), truth, atol=1e-4, rtol=1e-4)
