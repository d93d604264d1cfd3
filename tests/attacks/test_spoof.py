import functools
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from agreement import assert_same_climbs
from networks import Apply, small_classifier, small_cnn
from torch import nn

import engine
from engine.attacks.spoof import state as spoof_state
from engine.evaluate import runtimes
from engine.evaluate.delta.backend import DELTA
from engine.evaluate.dense import EAGER, ONNX, DenseEvaluator
from engine.evaluate.tables import EDITS
from engine.kernels.pixel import log_odds, mutate_, propose, select_

TARGETS = [4, 1, 1, 0, 5]


@pytest.fixture(scope="module")
def classifier():
    return small_classifier()


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(spoof_state, "SLICE", 64)


def run(classifier, T=150, **options):
    return engine.spoof(
        classifier, T, **{"targets": TARGETS, "seed": 3, "precision": "fp32", "device": "cpu"} | options
    )


@pytest.fixture
def reference(classifier):
    return run(classifier, backend="reference")


@pytest.mark.parametrize(
    ("backend", "batch_size", "speculation"),
    [
        *((backend, *sizes) for backend in ("eager", "delta") for sizes in [(None, None), (1, None), (3, 1), (14, 7)]),
        ("onnx", None, None), ("onnx", 6, 2), ("compile", 12, 4), ("auto", None, None),
    ],
)  # fmt: skip
def test_every_back_end_makes_the_references_decisions(classifier, reference, backend, batch_size, speculation):
    result = run(classifier, backend=backend, batch_size=batch_size, speculation=speculation)
    assert result.accepted.min() > 20
    assert backend in ("auto", result.config["backend"])
    assert_same_climbs(result, reference, classifier)
    torch.testing.assert_close(result.history.confidence, reference.history.confidence, atol=1e-4, rtol=0)
    assert torch.equal(result.first_success, reference.first_success)


@pytest.mark.parametrize("backend", ["eager", "onnx", "delta"])
def test_lenet_decides_as_the_reference_does(lenet, backend):
    assert_same_climbs(run(lenet, 200, backend=backend), run(lenet, 200, backend="reference"), lenet)


@pytest.mark.parametrize("speculation", [1, 3])
def test_the_triton_kernels_make_the_references_decisions(classifier, gpu, speculation):
    result = run(classifier, 70, backend="eager", speculation=speculation, device=gpu)
    assert_same_climbs(result, run(classifier, 70, backend="reference"), classifier)


@pytest.mark.parametrize("backend", ["eager", "compile", "delta"])
def test_steps_are_replayed_as_a_cuda_graph(classifier, backend, gpu, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    result = run(classifier, 20, backend=backend, device=gpu, speculation=2)
    assert_same_climbs(result, run(classifier, 20, backend="reference"), classifier)
    assert len(replays) >= 7


def test_a_model_that_reads_the_device_runs_without_a_graph(gpu):
    classifier = engine.Classifier(Apply(lambda x, model: model(x) + 0 * x.max().item(), small_cnn()), (3, 12, 10))
    result = run(classifier, 20, backend="eager", device=gpu)
    assert_same_climbs(result, run(classifier, 20, backend="reference"), classifier)
    assert torch.rand(1, device=gpu) < 1  # a failed capture would have broken the generator


def test_a_target_does_not_depend_on_the_others_or_their_order(classifier, reference):
    assert torch.equal(run(classifier, targets=[5, 1, 4]).images, reference.images[[4, 1, 0]])
    assert not torch.equal(reference.images[1], reference.images[2])


def test_a_loop_on_the_public_kernels_makes_the_same_images(classifier, reference):
    images, targets = torch.zeros(5, *classifier.input_shape), torch.tensor(TARGETS)
    best = log_odds(classifier(images), targets)
    for step in range(150):
        index, value = propose(classifier.input_shape, targets, 3, step)
        old = mutate_(images, index, value)
        select_(images, index, old, log_odds(classifier(images), targets), best)
    assert torch.equal(images, reference.images)


def test_lenet_reaches_the_papers_figures():
    result = engine.spoof("lenet", T=500)
    assert result.confidence.quantile(0.5) >= 0.99
    assert 0.15 <= result.pcr.quantile(0.5) <= 0.26
    assert result.success.all()


def test_history_and_first_success_are_those_of_the_replayed_images(classifier):
    result = run(classifier, 100, init="random")
    logits = torch.stack([classifier(result.images_at(step)) for step in range(101)], 1)
    success = logits.argmax(2) == result.targets[:, None]
    torch.testing.assert_close(result.history.confidence, logits.softmax(2)[range(5), :, TARGETS], atol=1e-5, rtol=0)
    assert torch.equal(result.history.success, success)
    assert torch.equal(result.first_success, success.byte().argmax(1).where(success.any(1), -1))
    assert torch.equal(result.pcr, (result.images != result.images_at(0)).any(1).float().mean((1, 2)))
    torch.testing.assert_close(result.value_pcr, (result.images != result.images_at(0)).float().mean((1, 2, 3)))
    assert torch.equal(result.images_at(100), result.images)


def test_history_stays_small_on_a_long_run(monkeypatch):
    monkeypatch.undo()
    result = engine.spoof(small_classifier((1, 2, 2)), 150_000, targets=[0])
    assert result.history.confidence.shape == (1, 251)
    assert result.history.steps[-1] == result.queries[0] == 150_000
    assert len(result.extras["log_steps"]) == result.accepted[0]


@pytest.mark.parametrize("levels", [2, 16, None])
def test_levels(classifier, levels):
    result = run(classifier, 40, levels=levels, init="random")
    assert len(result.images.unique()) == levels if levels else len(result.images.unique()) > 256
    assert torch.equal(result.images_at(40), result.images)


@pytest.mark.parametrize("backend", ["reference", "eager", "delta"])
def test_an_objective_is_climbed_in_place_of_the_confidence(classifier, backend):
    result = run(classifier, backend=backend, objective=lambda logits, targets: -logits[range(len(logits)), targets])
    start = classifier(result.images_at(0))
    assert (result.logits[range(5), TARGETS] < start[range(5), TARGETS] - 3).all()


@pytest.mark.parametrize("backend", ["reference", "eager"])
def test_a_nan_score_is_never_accepted(backend):
    def treacherous(x):
        total = x.sum((1, 2, 3))
        return torch.stack([total, 0 * total], 1).where((x[:, 0, 0] <= 0.5).all(1, keepdim=True), math.nan) - 5

    classifier = engine.Classifier(lambda x: treacherous(x * (x.mean((1, 2, 3), keepdim=True) < 0.3)), (1, 16, 4))
    result = engine.spoof(classifier, 40, targets=[0, 0, 0, 0], backend=backend, device="cpu")
    assert result.images[:, 0, 0].max() <= 0.5 < result.images.max()
    assert result.confidence.isfinite().all()


def test_an_opaque_callable_gets_only_the_queries_it_must(classifier):
    seen = []
    opaque = engine.Classifier(lambda x: (seen.append(len(x)), classifier(x))[1], classifier.input_shape)
    result = run(opaque, 60, targets=[2])
    assert sum(seen) == 60 + 2 + result.config["probe_queries"]  # the start image and the final one
    assert result.config["probe_queries"] == 23 + 16  # one final image makes no batch to check


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_has_no_side_effects(fails):
    model = small_cnn().train()
    model[1].eval()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def state():
        flags = (
            torch.get_float32_matmul_precision(),
            torch.backends.cudnn.allow_tf32,
            torch.is_grad_enabled(),
        )
        generators = (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())
        return [part.training for part in model.modules()], flags, generators, torch.get_num_threads()

    def objective(logits, targets):
        return log_odds(logits, targets) + (1 / 0 if fails else 0)

    torch.set_float32_matmul_precision("medium")
    try:
        before = state()
        with pytest.raises(ZeroDivisionError) if fails else torch.no_grad():
            engine.spoof(engine.Classifier(model, (3, 12, 10)), 20, objective=objective, backend="delta")
        assert state() == before
    finally:
        torch.set_float32_matmul_precision("highest")
    assert all(torch.equal(tensor, weights[name]) for name, tensor in model.state_dict().items())
    assert all(weight.requires_grad and weight.device.type == "cpu" for weight in model.parameters())


def test_the_library_prints_nothing_unasked(classifier, capfd):
    for backend in ("auto", "onnx", "delta"):
        run(classifier, 5, backend=backend)
    assert capfd.readouterr() == ("", "")


def test_low_precision_still_reports_the_fp32_models_confidence(classifier):
    result = run(classifier, 50, backend="eager", precision="bf16")
    torch.testing.assert_close(result.logits, classifier(result.images))


def offer_beside_eager(monkeypatch, rival):
    eager_and_rival = (EAGER, replace(rival, objection=lambda job, rates: None))
    monkeypatch.setattr("engine.attacks.spoof.attack.EDITS", replace(EDITS, backends=eager_and_rival))


def test_a_wrong_fast_path_is_refused_by_name_and_passed_over_by_auto(classifier, monkeypatch):
    class Wrong(runtimes.EagerRuntime):
        def __call__(self, count):
            return 1.01 * super().__call__(count)

    offer_beside_eager(monkeypatch, replace(ONNX, build=functools.partial(DenseEvaluator, Wrong)))
    with pytest.raises(engine.SpoofError, match="differ from the plain model's"):
        run(classifier, backend="onnx")
    config = run(classifier, 2000).config
    assert config["backend"] == "eager"
    assert "onnx fp32 cannot run" in config["backend_reason"]


def test_a_model_that_cannot_be_exported_takes_a_dense_back_end(monkeypatch):
    model = Apply(lambda x, cnn: cnn(x if x.max().item() < 9 else -x), small_cnn())
    classifier = engine.Classifier(model, (3, 12, 10))
    offer_beside_eager(monkeypatch, DELTA)
    config = run(classifier, 2000).config
    assert config["backend"] == "eager"
    assert "delta fp32 cannot run" in config["backend_reason"]
    with pytest.raises(engine.SpoofError, match="delta fp32 cannot run"):
        run(classifier, backend="delta")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"T": 0}, "T must be at least 1"),
        ({"T": 2.5}, "whole number"),
        ({"targets": [6]}, "out of range"),
        ({"targets": [-1]}, "at least 0"),
        ({"targets": []}, "empty"),
        ({"init": torch.zeros(3, 10, 12)}, "must be shaped"),
        ({"init": torch.full((3, 12, 10), 255)}, r"in \[0, 1\]"),
        ({"init": torch.full((3, 12, 10), math.nan)}, r"in \[0, 1\]"),
        ({"init": "grey"}, "black, white, random"),
        ({"levels": 1}, "levels"),
        ({"stop_at": 99}, "between 0 and 1"),
        ({"backend": "tensorrt"}, "backend must be one of"),
        ({"precision": "fp8"}, "CUDA"),
        ({"backend": "delta", "precision": "bf16"}, "runs in fp32"),
        ({"device": "cuda:99"}, "absent"),
        ({"device": "gpu"}, "not known"),
        ({"batch_size": 0}, "batch_size"),
        ({"objective": lambda logits, targets: logits}, "one score an image"),
        ({"objective": lambda logits: logits}, "function of"),
        ({"checkpoint": True}, "must be a folder"),
        ({"distributed": True}, "init_process_group"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(classifier, options, message):
    with pytest.raises(engine.SpoofError, match=message) as caught:
        run(classifier, **options)
    assert "\n" not in str(caught.value)


def test_a_job_whose_results_cannot_fit_is_refused_with_its_size():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    with pytest.raises(engine.SpoofError, match=r"need 3,9\d\d\.\d GB"):
        engine.spoof(engine.Classifier(model, (3, 512, 512)), targets=[0] * 1_000_000)


def test_a_refusal_names_the_back_ends_that_would_serve(classifier):
    with pytest.raises(engine.SpoofError, match=r"is a plain callable: it runs on reference or eager$"):
        run(engine.Classifier(lambda images: classifier(images), classifier.input_shape), backend="delta")
