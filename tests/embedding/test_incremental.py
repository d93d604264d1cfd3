import copy
import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import NETWORKS, SHAPE, small_classifier
from onnx_models import write
from torch import nn

import engine
from engine import SpoofError

WIDE = (3, 24, 20)


@functools.cache
def wide_classifier():
    return small_classifier(WIDE)


def agrees(fast, model, images):
    truth = model(images)
    torch.testing.assert_close(fast(images), truth, atol=1e-4 * max(float(truth.abs().max()), 1), rtol=0)


def edited(image, random, most=3):
    down, across = random.integers(1, most + 1, 2)
    top, left = random.integers(image.shape[1] - down + 1), random.integers(image.shape[2] - across + 1)
    image = image.clone()
    image[:, top : top + down, left : left + across] = torch.from_numpy(random.random((len(image), down, across)))
    return image


def attack(fast, model, shape, rounds, seed):
    """It drops, shuffles and repeats rows, keeps some edits, undoes others, and now and then changes everything."""
    random = np.random.default_rng(seed)
    histories = [[image] for image in torch.from_numpy(random.random((3, *shape), np.float32))]
    for _ in range(rounds):
        rows = random.integers(3, size=random.integers(1, 7))
        batch = [edited(histories[row][-1], random, random.choice([1, 2, 4, shape[2]])) for row in rows]
        batch = [histories[row][-1] if random.random() < 0.15 else new for row, new in zip(rows, batch, strict=True)]
        agrees(fast, model, torch.stack(batch))
        for row, image in zip(rows, batch, strict=True):
            if (choice := random.random()) < 0.4:
                histories[row].append(image)
            elif choice < 0.5 and len(histories[row]) > 1:
                histories[row].pop()


@settings(max_examples=12)
@given(st.integers(0, 2**30), st.sampled_from([1, 2, 64]))
def test_no_order_of_calls_changes_an_answer(seed, remember):
    fast = engine.Incremental(wide_classifier(), backend="delta", remember=remember)
    attack(fast, wide_classifier(), WIDE, 25, seed)
    assert fast.incremental_share > 0.1


@pytest.mark.parametrize("name", ["mobile", "defended", "tail"])
def test_other_kinds_of_network(name):
    model = NETWORKS[name]()
    fast = engine.Incremental(model, backend="delta")
    with torch.no_grad():
        attack(fast, model, SHAPE, 30, 0)
    assert fast.incremental_share > 0.3


def test_on_a_gpu(gpu):
    plain = NETWORKS["residual"]().requires_grad_(False)
    fast = engine.Incremental(copy.deepcopy(plain), backend="delta", remember=2).to(gpu)
    attack(lambda images: fast(images.to(gpu)).cpu(), plain, SHAPE, 8, 1)
    assert fast.images_incremental > 8


@pytest.mark.parametrize("tries", [1, 2, 12])
def test_it_follows_an_attack_whose_clean_image_it_never_saw(tries):
    """Each step tries some edits, in a call each or in one, and keeps any one of them or none."""
    model, random = wide_classifier(), np.random.default_rng(0)
    fast, image = engine.Incremental(model, backend="delta"), torch.rand(WIDE)
    for step in range(60):
        if step == 20:
            fast.images_scored = fast.images_incremental = 0
        variants = [edited(image, random) for _ in range(tries)]
        for batch in torch.stack(variants).split(1 if tries == 2 else tries):
            agrees(fast, model, batch)
        image = [image, *variants][random.integers(tries + 1)]
    assert fast.incremental_share > 0.95


CHANGES = {
    "in place": lambda model: model[0][0].weight.mul_(1.5),
    "through data": lambda model: model[0][0].weight.data.mul_(1.5),
    "one filter through data": lambda model: model[0][0].weight.data[7].zero_(),
    "one tap through data": lambda model: model[0][0].weight.data[:, :, 0, 2].zero_(),
    "new storage": lambda model: setattr(model[1].weight, "data", 2 * model[1].weight.data),
    "a buffer": lambda model: model[0][1].running_var.add_(1),
    "a setting": lambda model: setattr(model[0][1], "eps", 1.0),
    "a layer": lambda model: model[0].__setitem__(2, nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_notices_a_changed_model(change):
    model, random = NETWORKS["residual"]().requires_grad_(False), np.random.default_rng(0)
    fast, image = engine.Incremental(model, backend="delta"), torch.rand(SHAPE)
    for step in range(6):
        if step == 3:
            CHANGES[change](model)
        agrees(fast, model, (image := edited(image, random))[None])
    assert fast.images_incremental == 4


def test_odd_values_and_edited_inputs_spoil_nothing():
    model = wide_classifier()
    fast, images = engine.Incremental(model, backend="delta"), torch.rand(1, *WIDE)
    for value in (0.5, 0.1, torch.nan, 0.2, 1e20, 0.3, 0.4):
        images[0, 0, 3, 3] = value
        with torch.inference_mode():
            logits = fast(images)
        torch.testing.assert_close(logits, model(images), equal_nan=True, atol=1e-4, rtol=1e-4)
        logits.zero_()
    agrees(copy.deepcopy(fast), model, images)
    with pytest.raises(SpoofError, match="takes float images shaped"):
        fast(images[..., :5])


def test_hooks_and_small_models_get_the_plain_model():
    model, calls = NETWORKS["residual"](), []
    model.register_forward_hook(lambda *_: calls.append(1))
    for given_model, words in ((model, "hooks"), (NETWORKS["residual"](), "too little")):
        fast = engine.Incremental(given_model)
        with torch.no_grad():
            attack(fast, given_model, SHAPE, 6, 0)
        assert fast.incremental_share == 0
        assert words in fast.obstacle


@pytest.mark.parametrize("wrap", [lambda classifier: classifier, engine.Incremental])
def test_it_is_a_module_with_gradients_that_leaves_the_models_mode_alone(wrap):
    model = NETWORKS["residual"]()
    module = wrap(engine.Classifier(model, SHAPE, 0.5, 0.25)).train()
    assert isinstance(module, nn.Module)
    assert not any(part.training for part in module.modules())
    assert next(module.parameters()) is next(model.parameters())
    images = torch.rand(2, *SHAPE, requires_grad=True)
    ours, truth = (torch.autograd.grad(z[:, 1].sum(), images) for z in (module(images), model((images - 0.5) / 0.25)))
    torch.testing.assert_close(ours, truth)


def test_a_classifier_of_an_onnx_file_has_gradients(tmp_path):
    weights = np.random.default_rng(0).normal(size=(5, 216)).astype(np.float32)
    model = engine.Classifier(write(tmp_path / "model.onnx", lambda w, x: w.Gemm(w.Flatten(x), weights, transB=1)))
    images = torch.rand(1, *SHAPE, requires_grad=True)
    model(images)[0, 3].backward()
    torch.testing.assert_close(images.grad.flatten(), torch.from_numpy(weights[3]))


def test_a_classifier_can_be_part_of_a_model():
    inner = small_classifier()
    outer = engine.Classifier(nn.Sequential(nn.Hardtanh(0, 0.5), inner), inner.input_shape)
    result = engine.spoof(outer, 30, targets=[1], backend="delta", device="cpu")
    torch.testing.assert_close(result.logits, inner(result.images.clamp(max=0.5)))


def test_a_hook_that_an_attack_would_miss_is_refused():
    classifier = small_classifier()
    classifier.register_forward_pre_hook(lambda _, images: images[0].round())
    with pytest.raises(SpoofError, match="hooks would be missed"):
        engine.spoof(classifier, 5)
