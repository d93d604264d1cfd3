import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from networks import NETWORKS, SHAPE, random_network, small_classifier
from onnx_models import write

import engine
from engine import SpoofError
from engine.evaluate.delta import boxes


def classifier_of(name):
    return engine.Classifier(NETWORKS[name](), SHAPE, [0.4, 0.5, 0.6], [0.2, 0.25, 0.3])


def drive(scorer, model, images, rounds, seed=0, sides=(1, 2, 4, 7), tolerance=1e-4):
    """Random edits, each checked against the plain model on a copy that is kept apart from the scorer's."""
    random = np.random.default_rng(seed)
    count, channels, height, width = images.shape
    for _ in range(rounds):
        down, across = (min(int(random.choice(sides)), size) for size in (height, width))
        top, left = random.integers(height - down + 1, size=count), random.integers(width - across + 1, size=count)
        values = torch.from_numpy(random.random((count, channels, down, across), np.float32))
        changed = images.clone()
        for image, y, x, box in zip(changed, top, left, values, strict=True):
            image[:, y : y + down, x : x + across] = box
        truth = model(changed)
        slack = tolerance * max(float(truth.abs().max()), 1)
        torch.testing.assert_close(scorer.query(top, left, values), truth, atol=slack, rtol=0)
        if random.random() < 0.85:
            keep = random.random(count) < 0.6
            scorer.commit(keep)
            images = changed.where(torch.from_numpy(keep).view(-1, 1, 1, 1), images)
    assert scorer.images.equal(images)
    torch.testing.assert_close(scorer.logits, model(images), atol=slack, rtol=0)


@pytest.mark.parametrize("name", NETWORKS)
def test_boxes_through_every_rule(name):
    model, images = classifier_of(name), torch.rand(3, *SHAPE)
    scorer = engine.Scorer(model, images, device="cpu", backend="delta")
    drive(scorer, model, images, 40)
    assert 0.3 < scorer.incremental_share < 1  # the largest boxes are scored whole


@pytest.mark.parametrize(("name", "precision"), [("residual", "fp32"), ("residual", "fp16"), ("defended", "fp32")])
def test_boxes_on_a_gpu(name, precision, gpu):
    model, images = classifier_of(name), torch.rand(2, *SHAPE)
    scorer = engine.Scorer(model, images, device=gpu, backend="delta", precision=precision)
    for seed, side in enumerate([1, 4, 7, 2, 3]):
        drive(scorer, model, scorer.images, 1, seed, [side], tolerance=1e-4 if precision == "fp32" else 1e-2)
    assert scorer.incremental_share == 0.8


@given(st.integers(0, 2**30))
def test_random_edits(seed):
    model, images = small_classifier(), torch.rand(2, 3, 12, 10, generator=torch.Generator().manual_seed(seed))
    drive(engine.Scorer(model, images, device="cpu", backend="delta"), model, images, 10, seed)


@pytest.mark.parametrize("seed", range(6))
def test_random_networks(seed):
    network, shape = random_network(seed)
    model, images = engine.Classifier(network, shape), torch.rand(2, *shape)
    scorer = engine.Scorer(model, images, device="cpu", backend="delta")
    drive(scorer, model, images, 25, seed, sides=(1, 2, 3))
    assert scorer.incremental_share > 0


def test_images_beyond_its_memory_get_plain_passes():
    model, images = small_classifier(), torch.rand(40, 3, 12, 10)
    scorer = engine.Scorer(model, images, device="cpu", backend="delta", memory=1e5)
    drive(scorer, model, images, 6, sides=(1, 2))
    assert 0 < scorer.incremental_share < 0.5


def test_rounding_does_not_build_up(monkeypatch):
    monkeypatch.setattr(boxes, "MOST_COMMITS", 20)
    model, images = classifier_of("residual"), torch.rand(1, *SHAPE)
    scorer = engine.Scorer(model, images, device="cpu", backend="delta")
    for _ in range(20):
        scorer.query(2, 1, torch.rand(1, 3, 4, 4))
        scorer.commit(True)
    fresh, values = engine.Scorer(model, scorer.images, device="cpu", backend="delta"), torch.rand(1, 3, 1, 1)
    assert scorer.query(3, 3, values).equal(fresh.query(3, 3, values))


def test_an_onnx_file_and_a_callable(tmp_path):
    def body(w, x):
        return w.Gemm(w.Flatten(w.Relu(w.Conv(x, w.weights(4, 3, 3, 3)))), w.weights(5, 4 * 7 * 6), transB=1)

    model, images = engine.Classifier(write(tmp_path / "model.onnx", body)), torch.rand(2, *SHAPE)
    drive(engine.Scorer(model, images, backend="delta"), model, images, 8)
    scorer = engine.Scorer(lambda x: model(x), images)
    drive(scorer, model, images, 3)
    assert scorer.incremental_share == 0
    assert "plain callable" in scorer.obstacle


def test_it_follows_changed_weights():
    model, images = classifier_of("residual"), torch.rand(2, *SHAPE)
    scorer = engine.Scorer(model, images, device="cpu", backend="delta")
    model.model[1].weight.data[2] = 0
    drive(scorer, model, images, 3)


@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_it_answers_in_the_callers_arrays(library, request):
    xp = request.getfixturevalue("cupy") if library == "cupy" else np
    model, images = small_classifier(), torch.rand(2, 3, 12, 10)
    scorer = engine.Scorer(model, xp.asarray(images.numpy()))
    logits = scorer.query(xp.asarray([0, 5]), 4, xp.zeros((2, 3, 2, 1), "float32"))
    scorer.commit(xp.asarray([False, True]))
    images[1, :, 5:7, 4] = 0
    assert all(isinstance(array, xp.ndarray) for array in (logits, scorer.images, scorer.logits))
    assert scorer.images.tolist() == images.tolist()
    torch.testing.assert_close(torch.tensor(scorer.logits.tolist()), model(images))


@pytest.mark.parametrize(
    ("top", "left", "values", "words"),
    [
        (11, 0, torch.zeros(2, 3, 2, 2), "does not lie inside"),
        (0, [0, -1], torch.zeros(2, 3, 1, 1), "image 1's box"),
        (0, 0, torch.zeros(2, 1, 1, 1), r"shaped \(2, 3, h, w\)"),
        (0, 0, torch.zeros(2, 3, 0, 1), "shaped"),
        (0, 0, torch.full((2, 3, 1, 1), torch.nan), "span nan"),
        (0, 0, torch.full((2, 3, 1, 1), 2.0), r"in \[0, 1\]"),
        (0.5, 0, torch.zeros(2, 3, 1, 1), "integers"),
        ([0, 1, 2], 0, torch.zeros(2, 3, 1, 1), "one value or 2"),
        (0, 0, "red", "one N×C×h×w array"),
    ],
)
def test_a_bad_query_changes_nothing(top, left, values, words):
    model, images = small_classifier(), torch.rand(2, 3, 12, 10)
    scorer = engine.Scorer(model, images, device="cpu")
    with pytest.raises(SpoofError, match="must follow a query"):
        scorer.commit(True)
    scorer.query(1, 2, torch.ones(2, 3, 1, 1))
    with pytest.raises(SpoofError, match=words):
        scorer.query(top, left, values)
    for keep in ([True], [0, 1]):
        with pytest.raises(SpoofError, match="keep must be"):
            scorer.commit(keep)
    scorer.commit(True)
    with pytest.raises(SpoofError, match="must follow a query"):
        scorer.commit(True)
    images[:, :, 1, 2] = 1
    assert scorer.images.equal(images)
