"""How `auto` settles on a precision on a GPU, and the scoring again of near-ties."""

from dataclasses import replace

import pytest
import torch
from agreement import accepted_steps
from networks import NETWORKS, SHAPE, lively
from test_delta import planned
from torch import nn

import engine
from engine.evaluate import choose
from engine.evaluate.rescoring import RescoringEvaluator
from engine.evaluate.tables import EDITS
from engine.kernels.pixel import log_odds


def named(evaluator):
    return type(evaluator).__name__


@torch.no_grad()
def test_auto_checks_and_times_the_delta_path_before_relying_on_it(gpu, monkeypatch):
    checked, rates = [], {"DenseEvaluator": 100.0, "DeltaEvaluator": 900.0}
    monkeypatch.setattr(choose, "check", lambda job, evaluator, *_, **__: checked.append(named(evaluator)) or 0.0)
    monkeypatch.setattr(choose, "measure_rate", lambda job, evaluator: rates[named(evaluator)])
    monkeypatch.setattr("engine.evaluate.delta.backend._PROMISING", 0)
    job, _ = planned(NETWORKS["residual"](), SHAPE, gpu)
    assert choose.choose(EDITS, replace(job, steps=10_000), "auto", "auto").route == ("delta", "fp16")
    assert "DeltaEvaluator" in checked


@pytest.mark.parametrize(
    ("failing", "has_objective", "expected"),
    [
        ([], False, "fp16"),
        (["fp16"], False, "fp16+fp32"),
        (["fp16", "fp16+fp32"], False, "tf32+fp32"),
        (["fp16", "fp16+fp32", "tf32+fp32"], False, "fp32"),
        (["fp16"], True, "fp32"),
    ],
)
@torch.no_grad()
def test_a_precision_that_loses_gain_gives_way_to_the_next(failing, has_objective, expected, gpu, monkeypatch):
    monkeypatch.setattr(choose, "check", lambda job, evaluator, precision, proposals: 0.05 * (precision in failing))
    job, _ = planned(NETWORKS["residual"](), SHAPE, gpu)
    choice = choose.choose(EDITS, replace(job, has_objective=has_objective), "eager", "auto")
    assert choice.route == ("eager", expected)
    assert choice.reason.count("loses 5.0% of the gain") == len(failing)


def dim_classifier(gain=1.0):
    """A pixel moves its hidden layer by about fp16's spacing there."""
    model = lively(nn.Sequential(nn.Flatten(), nn.Linear(216, 32), nn.ReLU(), nn.Linear(32, 5)))
    with torch.no_grad():
        model[1].weight *= 0.02 * gain
        model[1].bias.fill_(gain)
        model[3].weight /= gain
    return engine.Classifier(model, SHAPE)


def test_scoring_near_ties_again_restores_the_fp32_decisions(gpu, monkeypatch):
    classifier, options = dim_classifier(), {"targets": [0, 1, 2, 3], "speculation": 2}
    expected = accepted_steps(engine.spoof(classifier, 50, backend="reference", device="cpu", **options))
    in_half = engine.spoof(classifier, 50, backend="eager", precision="fp16", device=gpu, **options)
    assert accepted_steps(in_half) != expected
    rescored = engine.spoof(classifier, 50, backend="eager", precision="fp16+fp32", device=gpu, **options)
    assert accepted_steps(rescored) == expected
    torch.testing.assert_close(rescored.history.confidence[:, -1], rescored.confidence, atol=1e-3, rtol=0)
    monkeypatch.setattr(choose, "TRIAL_PROPOSALS", 64)
    assert engine.spoof(classifier, 1, backend="eager", device=gpu, **options).config["precision"] == "fp16+fp32"


def test_clear_cases_are_not_scored_again(gpu, monkeypatch):
    classifier, rescored = engine.Classifier(NETWORKS["dense"](), SHAPE), []
    exact = RescoringEvaluator._exact
    monkeypatch.setattr(RescoringEvaluator, "_exact", lambda *given: rescored.extend(given[1]) or exact(*given))
    engine.spoof(classifier, 80, backend="eager", precision="tf32+fp32", speculation=4, device=gpu)
    assert 64 <= len(rescored) < 200


def test_a_model_that_overflows_fp16_is_decided_in_tf32(gpu):
    result = engine.spoof(dim_classifier(1e6), 2, targets=[1], backend="eager", device=gpu)
    assert result.config["precision"] == "tf32+fp32"


def test_what_cannot_be_scored_again_is_refused(gpu):
    classifier = dim_classifier()
    with pytest.raises(engine.SpoofError, match="needs a CUDA device"):
        engine.spoof(classifier, 2, precision="fp16+fp32", device="cpu")
    with pytest.raises(engine.SpoofError, match="an objective"):
        engine.spoof(classifier, 2, precision="fp16+fp32", objective=log_odds, device=gpu)
    sigmoids = engine.Classifier(nn.Sequential(classifier.model, nn.Sigmoid()), classifier.input_shape)
    with pytest.raises(engine.SpoofError, match="sigmoids"):
        engine.spoof(sigmoids, 2, precision="fp16+fp32", device=gpu)
    with pytest.raises(engine.SpoofError, match="MAP-Elites"):
        engine.direct_fool(classifier, 4, 2, precision="fp16+fp32", device=gpu)
