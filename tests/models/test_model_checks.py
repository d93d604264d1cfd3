"""Random and batch-dependent models are refused, and different models are never taken for one."""

import os
import random

import numpy as np
import pytest
import torch
from networks import Apply, small_cnn
from torch import nn

import engine
from engine import Classifier, SpoofError
from engine.reporting.groups import Pool

SHAPE = (3, 12, 10)
COINS = {
    "torch": lambda: torch.rand(()) < 0.5,
    "a rare one": lambda: np.random.random() < 0.05,
    "python": lambda: random.random() < 0.5,
    "unseen": lambda: os.urandom(1)[0] < 128,
}


def is_sparse(x):
    """True of a climb's images, and of none of the probe images."""
    share = (x != 0).flatten(1).float().mean(1, keepdim=True)
    return (share > 0) & (share < 0.5)


@pytest.mark.parametrize("coin", COINS)
@pytest.mark.parametrize("as_module", [True, False])
def test_a_coin_flip_never_passes(coin, as_module):
    model = Apply(lambda x, cnn: cnn(x.flip(3) if COINS[coin]() else x), small_cnn())
    for seed in range(10):
        torch.manual_seed(seed)
        with pytest.raises(SpoofError, match="random"):
            engine.spoof(Classifier(model if as_module else model.forward, SHAPE), 5)


def test_a_librarys_layer_that_is_random_in_eval_mode_is_refused():
    pooling = nn.Sequential(nn.FractionalMaxPool2d(2, (7, 7)), nn.Flatten(), nn.Linear(147, 4))
    with pytest.raises(SpoofError, match="random"):
        Classifier(pooling, SHAPE)


def test_a_model_that_draws_but_does_not_use_it_is_taken():
    model = small_cnn()
    result = engine.spoof(Classifier(Apply(lambda x, cnn: cnn(x + 0 * torch.rand(())), model), SHAPE), 5)
    torch.testing.assert_close(result.logits, model(result.images))


@pytest.mark.parametrize(
    ("defence", "message"),
    [
        (lambda x, z: z + is_sparse(x) * torch.rand_like(z), "random"),
        (lambda x, z: z - is_sparse(x) * z.mean(0) * (len(z) > 1), "others in its batch"),
    ],
)
def test_a_defence_that_acts_only_on_the_final_images_is_caught_there(defence, message):
    classifier = Classifier(Apply(lambda x, cnn: defence(x, cnn(x)), small_cnn()), SHAPE)
    with pytest.raises(SpoofError, match=message):
        engine.spoof(classifier, 20)
    with pytest.raises(SpoofError, match=message):
        engine.pgd(
            classifier, torch.rand(4, *SHAPE) * (torch.rand(4, *SHAPE) < 0.1), targets=1, steps=1, epsilon=1 / 255
        )


def test_a_batch_dependent_model_can_be_run_one_image_at_a_time():
    model = Apply(lambda x, cnn: cnn(x / (x.amax() + 0.1)), small_cnn())
    with pytest.raises(SpoofError, match="max_batch=1"):
        Classifier(model, SHAPE)
    result = engine.spoof(Classifier(model, SHAPE, max_batch=1), 20)
    torch.testing.assert_close(result.logits, torch.cat([model(image[None]) for image in result.images]))


def test_a_reported_figure_is_what_the_image_gets_alone():
    model = small_cnn()
    result = engine.spoof(Classifier(Apply(lambda x, cnn: cnn(x) * (1 + (len(x) > 4)), model), SHAPE), 20)
    torch.testing.assert_close(result.logits, model(result.images))


@pytest.mark.parametrize(("draws", "checks"), [(False, 23 + 3 + 16 + 4), (True, 263 + 3 + 256 + 4)])
def test_the_checks_cost_a_paid_callable_what_the_docs_say(draws, checks):
    model, sizes = small_cnn(), []

    def service(images):
        sizes.append(len(images))
        if draws:
            random.random()
        return model(images)

    classifier = Classifier(service, SHAPE)
    assert not sizes
    assert classifier.num_classes == 6
    assert sum(sizes) == (263 if draws else 23)
    result = engine.spoof(classifier, 10)
    assert result.config["probe_queries"] == checks
    assert sum(sizes) == checks + 6 * (1 + 10 + 1)  # each target's start image, steps and final image


def shifted(model, place):
    """The model with one class's logit raised."""
    return lambda x: model(x) + (torch.arange(40) == place)


def test_a_checkpoint_is_refused_once_any_class_has_changed(tmp_path):
    model, chosen = small_cnn(classes=40), [-1]
    classifier = Classifier(lambda x: shifted(model, chosen[0])(x), SHAPE)
    first = engine.spoof(classifier, 10, targets=[0], checkpoint=tmp_path)
    assert torch.equal(engine.spoof(classifier, 10, targets=[0], checkpoint=tmp_path).images, first.images)
    chosen[0] = 39
    with pytest.raises(SpoofError, match="scores on the probe images differ"):
        engine.spoof(classifier, 20, targets=[0], checkpoint=tmp_path)


def test_a_model_is_read_as_it_is_at_the_call():
    model = small_cnn()
    classifier = Classifier(model, SHAPE)
    model.append(nn.Softmax(1))
    result = engine.spoof(classifier, 10)
    torch.testing.assert_close(result.confidence, model(result.images).diagonal())


def test_runs_are_pooled_only_on_one_model_of_one_name():
    model = small_cnn(classes=40)
    runs = [
        engine.spoof(Classifier(shifted(model, place), SHAPE, name=name), 3, targets=[0], seed=seed)
        for seed, (place, name) in enumerate([(-1, "net"), (-1, "net"), (39, "net"), (-1, "defended")])
    ]
    groups = [(group.model, len(group.runs)) for group in Pool(runs).groups()]
    assert groups == [("net, variant 1", 2), ("net, variant 2", 1), ("defended", 1)]
