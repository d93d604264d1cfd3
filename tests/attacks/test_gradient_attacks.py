import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from digits import digits
from hypothesis import given
from hypothesis import strategies as st
from networks import NETWORKS, SHAPE, Apply, small_classifier
from PIL import Image
from torch import nn

import engine
from engine import SpoofError
from engine.evaluate.choose import choose
from engine.evaluate.gradient import gradient_backends
from engine.evaluate.job import Job
from engine.evaluate.placed import PlacedModel
from engine.graph.simplify import prepared
from engine.graph.stored import GraphModel
from engine.models.modes import CPU, isolated

IMAGES, LABELS = digits(1)[0] / 255, digits(1)[1]
TARGETS = (LABELS + 3) % 10


def margins(logits, classes):
    return logits.gather(1, classes[:, None])[:, 0] - logits.scatter(1, classes[:, None], -math.inf).amax(1)


def linear_model():
    """Its nearest point with margin κ is (κ − margin) / ‖w₁ − w₀‖ away."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    nn.init.normal_(model[1].weight)
    return engine.Classifier(model, (1, 8, 8)), float(model[1].weight.detach().diff(dim=0).norm())


@pytest.mark.parametrize("targeted", [True, False])
def test_pgd_takes_the_textbook_steps_on_the_cross_entropy(targeted, lenet):
    classes, sign = (TARGETS, -1) if targeted else (LABELS, 1)
    exact, x, iterates = copy.deepcopy(lenet.model).double(), IMAGES.double(), []
    for _ in range(5):
        (gradient,) = torch.autograd.grad(F.cross_entropy(exact(x.requires_grad_()), classes), x)
        x = (x.detach() + sign * 9 / 255 * gradient.sign()).clamp(IMAGES - 30 / 255, IMAGES + 30 / 255).clamp(0, 1)
        iterates.append(x.float())
    aim = {"targets" if targeted else "labels": classes}
    found = engine.pgd(lenet, IMAGES, **aim, epsilon=30 / 255, steps=5, step_size=9 / 255, device="cpu")
    # A tie in a max pool, on the flat background, may go either way.
    assert ((found.images - iterates[-1]).abs() < 1e-6).float().mean() > 0.9
    assert margins(found.logits, classes) == pytest.approx(margins(lenet(iterates[-1]), classes), abs=0.2)


@given(
    epsilon=st.floats(1 / 255, 1),
    step_size=st.none() | st.floats(1e-4, 1),
    eight_bit=st.booleans(),
    random_start=st.booleans(),
)
def test_pgd_stays_in_its_ball_and_on_the_levels(epsilon, step_size, eight_bit, random_start):
    model, images = small_classifier(), (1.4 * torch.rand(3, 3, 12, 10) - 0.2).clamp(0, 1)
    images = (255 * images).round() / 255 if eight_bit else images
    options = {"epsilon": epsilon, "step_size": step_size, "random_start": random_start}
    found = engine.pgd(model, images, targets=1, steps=4, **options)
    assert (found.images - images).abs().max() == found.linf.max() <= epsilon + 1e-6
    assert found.images.equal((255 * found.images).round().clamp(0, 255) / 255)


def test_pgd_goes_on_where_the_softmax_saturates():
    model, _ = linear_model()
    with torch.no_grad():
        model.model[1].weight *= 1000
    images = torch.full((1, 1, 8, 8), 128, dtype=torch.uint8)
    label = model(images / 255).argmax(1)
    assert engine.pgd(model, images, labels=label, epsilon=0.4).success.all()


@pytest.mark.parametrize("kappa", [0, 5])
def test_cw_finds_the_nearest_image_of_a_linear_model(kappa):
    (model, slope), images = linear_model(), torch.randint(100, 156, (6, 1, 8, 8)) / 255
    labels = model(images).argmax(1)
    shortest = (kappa + margins(model(images), labels)) / slope
    for aim in ({"targets": 1 - labels}, {"labels": labels}):
        found = engine.cw(model, images, **aim, kappa=kappa, steps=150, searches=5, constant=0.01)
        assert (margins(found.logits, 1 - labels) >= kappa).all()
        assert ((shortest - 1e-5 <= found.l2) & (found.l2 <= 1.03 * shortest + 0.012)).all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_cws_margin_holds_on_the_saved_files(precision, lenet, tmp_path):
    found = engine.cw(
        lenet,
        IMAGES,
        targets=TARGETS,
        kappa=2,
        steps=60,
        searches=1,
        constant=10,
        learning_rate=0.3,
        precision=precision,
    )
    found.save(tmp_path)
    saved = torch.tensor(np.stack([Image.open(file) for file in sorted(tmp_path.glob("images/*.png"))]))[:, None] / 255
    assert saved.equal(found.images)
    assert lenet(saved).argmax(1).equal(found.predicted)
    assert found.success.all()
    assert (margins(lenet(saved), TARGETS) >= 2 - 1e-4).all()
    assert found.l2 == pytest.approx((saved - IMAGES).flatten(1).norm(dim=1))


def viewing():
    return Apply(lambda x, conv, head: head(conv(x).view(x.size(0), -1)), nn.Conv2d(3, 2, 3), nn.Linear(84, 5))


@pytest.mark.parametrize("build", [NETWORKS["residual"], NETWORKS["dense"], NETWORKS["mobile"], viewing])
def test_a_folded_graph_has_the_plain_models_gradient(build):
    model, images, weights = (
        engine.Classifier(build(), SHAPE, 0.5, 0.3),
        torch.rand(4, *SHAPE),
        torch.randn(4, 5),
    )
    (truth,) = torch.autograd.grad(model(images.requires_grad_()), images, weights)
    with isolated():
        choice = choose(gradient_backends(images.detach()), Job(PlacedModel(model, CPU), 4, 1), "eager", "fp32")
        logits, pull = choice.evaluator(images.detach())
        torch.testing.assert_close((logits, pull(weights)), (model(images.detach()), truth), rtol=1e-3, atol=1e-4)


def test_folding_removes_the_batch_norms_that_follow_a_convolution():
    model = engine.Classifier(NETWORKS["residual"](), SHAPE)
    with isolated():
        graph = PlacedModel(model, CPU).graph
    assert not any("batch_norm" in node.name for node in graph.nodes)
    assert not prepared(graph, torch.float32)(torch.rand(2, *SHAPE)).requires_grad
    assert not any(weight.requires_grad for weight in GraphModel(model.graph()).parameters())


def test_the_compiled_path_pads_a_short_last_batch(lenet):
    options = {"targets": TARGETS, "epsilon": 0.3, "steps": 10, "batch_size": 4, "precision": "fp32"}
    fast, plain = (engine.pgd(lenet, IMAGES, **options, backend=backend) for backend in ("compile", "reference"))
    assert fast.config["backend"] == "compile"
    assert margins(fast.logits, TARGETS) == pytest.approx(margins(plain.logits, TARGETS), abs=0.5)


def test_a_custom_backward_pass_is_not_traced_away(monkeypatch):
    class Through(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.relu()

        @staticmethod
        def backward(_, gradient):
            return gradient

    monkeypatch.setattr("engine.evaluate.gradient._WORTH_FOLDING", {"cpu": 0, "cuda": 0})
    model = Apply(lambda x, a, b: b(Through.apply(a(x.flatten(1)))), nn.Linear(216, 20), nn.Linear(20, 5))
    model, images = engine.Classifier(model, SHAPE), torch.rand(2, *SHAPE)
    assert engine.pgd(model, images, targets=1, steps=1).config["backend"] == "reference"
    with pytest.raises(SpoofError, match="cosine"):
        engine.pgd(model, images, targets=1, steps=1, backend="eager")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize(("attack", "options"), [(engine.pgd, {"backend": "eager"}), (engine.cw, {"searches": 1})])
def test_they_work_in_any_mode_and_leave_no_trace(mode, attack, options):
    model, images = small_classifier(), torch.rand(3, 3, 12, 10)
    model.model.train()
    usual, before = attack(model, images, targets=2, steps=5, **options), copy.deepcopy(model.model.state_dict())
    with mode():
        given = images.clone()
        assert attack(model, given, targets=2, steps=5, **options).images.equal(usual.images)
    assert given.equal(images)
    assert model.model.training
    assert all(weight.grad is None and weight.requires_grad for weight in model.model.parameters())
    torch.testing.assert_close(model.model.state_dict(), before, rtol=0, atol=0)


def test_images_that_needed_no_attack_are_counted_apart(lenet):
    said = lenet(IMAGES[:4]).argmax(1).tolist()
    found = engine.pgd(lenet.model, IMAGES[:4], targets=[*said[:2], 4, 4], steps=1, epsilon=1 / 255)
    assert found.clean_predicted.tolist() == said
    assert "2 of 4 (2 needed no attack)" in found.summary()


def test_a_function_around_a_module_can_be_attacked(lenet):
    wrapped = engine.Classifier(lambda x: lenet.model(x.cpu()).softmax(1), (1, 28, 28))
    assert engine.pgd(wrapped, IMAGES, labels=LABELS, epsilon=0.3).success.all()


@pytest.mark.parametrize(
    "blind",
    [
        lambda x, model: model(x).detach(),
        lambda x, model: model(x.detach()),
        lambda x, model: model(torch.from_numpy(x.cpu().numpy()).to(x.device)),
        lambda x, model: model((255 * x).round() / 255),
    ],
)
def test_a_model_with_no_gradients_is_refused(blind, lenet):
    with pytest.raises(SpoofError, match="need gradients"):
        engine.cw(engine.Classifier(Apply(blind, lenet.model), (1, 28, 28)), IMAGES, targets=1)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (IMAGES, {}, "give targets"),
        (IMAGES, {"targets": 1, "labels": 2}, "give targets"),
        (IMAGES, {"targets": [1, 2]}, "2 classes for 10 images"),
        (IMAGES, {"targets": 1, "epsilon": 8}, "write 8 / 255"),
        (IMAGES, {"targets": 1, "epsilon": 0.001}, "cannot change by less"),
        (IMAGES, {"targets": 1, "backend": "delta"}, "backend must be"),
        (IMAGES - 0.5, {"targets": 1}, "not normalised"),
        (IMAGES * math.nan, {"targets": 1}, "floats in"),
        (IMAGES[..., 1:], {"targets": 1}, "takes images shaped"),
    ],
)
def test_bad_requests_are_refused(images, options, message, lenet):
    with pytest.raises(SpoofError, match=message):
        engine.pgd(lenet, images, **options)


@pytest.mark.hub
def test_a_real_model_is_attacked_on_the_tuned_path(pretrained):
    model = pretrained("timm/resnet18.a1_in1k")
    images = F.interpolate(torch.rand(2, 3, 20, 20), 224, mode="bilinear")
    found = engine.pgd(model, images, targets=["peacock", 640], steps=10, epsilon=8 / 255, backend="eager")
    assert model(found.images).argmax(1).tolist() == found.predicted.tolist() == [84, 640]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_images_a_rounding_error_outside_the_range_are_clamped(lenet, dtype):
    inside = (torch.rand(2, 1, 28, 28) > 0.5).to(dtype)
    outside = inside * (1 + 4e-7) - 2e-7
    found, expected = (engine.pgd(lenet, images, targets=1, steps=2) for images in (outside, inside))
    assert torch.equal(found.images, expected.images)
    assert torch.equal(engine.spoof(lenet, 1, targets=[0, 1], init=outside).images_at(0), inside.float())
    assert outside.min() < 0
    with pytest.raises(engine.SpoofError, match="not normalised"):
        engine.pgd(lenet, inside - 0.002, targets=1)
