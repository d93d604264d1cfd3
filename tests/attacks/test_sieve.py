"""`screen=True`: whole climbs, and the audit on simulated ones."""

import csv
import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import sieving
import torch
from agreement import accepted_steps, assert_same_climbs
from launching import finish_under_torchrun
from networks import NETWORKS, SHAPE, Apply, small_classifier
from torch import nn

import engine
from benches import small_models
from benches.replay import missed_gain
from engine.attacks.spoof import attack
from engine.attacks.spoof.audit import Audit, findings, round_aside
from engine.cli import main
from engine.evaluate.protocol import Costs
from engine.evaluate.screen.estimators import WindowEstimator
from engine.kernels.pixel import log_odds

COSTS = Costs(gradient=10, estimate=0.1)
ON_CPU = {"device": "cpu", "backend": "delta", "screen": True}


@pytest.fixture(autouse=True)
def sieve(monkeypatch):
    sieving.screen_small_models(monkeypatch.setattr)


def gain_of(result, classifier):
    before, after = (log_odds(classifier(images), result.targets) for images in (result.images_at(0), result.images))
    return after - before


@pytest.mark.parametrize("backend", ["delta", "eager"])
def test_a_screened_climb_gains_as_much_with_fewer_evaluations(backend, lenet):
    options = {"targets": range(10), "device": "cpu", "backend": backend, "speculation": 1}
    exact, screened = (engine.spoof(lenet, 1500, screen=screen, **options) for screen in (False, True))
    assert gain_of(screened, lenet).sum() > 0.98 * gain_of(exact, lenet).sum()
    assert screened.queries.tolist() == [1500] * 10
    found = screened.config["screening"]
    assert screened.config["model_calls"] == round(15_000 * (found["passed"] + found["audited"])) < 11_000
    assert torch.equal(screened.images_at(1500), screened.images)
    odds = torch.stack([log_odds(lenet(screened.images_at(step)), screened.targets) for step in range(0, 1500, 7)])
    assert odds.diff(dim=0).min() > -1e-5


def test_until_a_good_proposal_is_missed_the_climb_is_algorithm_1(lenet, monkeypatch):
    def one_in_two_passes(self, images, score, index, value):
        changed = images.flatten(1).repeat(len(index), 1).scatter(1, index, value).view(-1, *images.shape[1:])
        gain = torch.cat([score(lenet(image[None])) for image in changed]) - score(lenet(images))
        return gain[:, None] + 1e3 * (index % 2)

    monkeypatch.setattr(WindowEstimator, "gains", lambda *given: torch.ones(given[3].shape))
    exact = engine.spoof(lenet, 300, targets=[2, 5], device="cpu", backend="reference")
    assert_same_climbs(engine.spoof(lenet, 300, targets=[2, 5], **ON_CPU), exact, lenet)
    monkeypatch.setattr(WindowEstimator, "gains", one_in_two_passes)
    screened = engine.spoof(lenet, 300, targets=[2, 5], **ON_CPU)
    for ours, theirs in zip(accepted_steps(screened), accepted_steps(exact), strict=True):
        assert min(set(ours) ^ set(theirs), default=min(theirs)) in theirs


def test_the_reported_missed_gain_agrees_with_a_full_replay(lenet, monkeypatch):
    true_estimates = WindowEstimator.gains
    monkeypatch.setattr(WindowEstimator, "gains", lambda *given: true_estimates(*given) - 0.02)
    result = engine.spoof(lenet, 500, targets=range(8), **ON_CPU)
    low, high = result.config["screening"]["missed_gain_interval"]
    assert 0 < low < missed_gain(result, lenet, range(8), range(500)) < high < 0.3


def test_a_useless_estimate_makes_the_screen_step_aside(lenet, monkeypatch):
    monkeypatch.setattr(WindowEstimator, "gains", lambda *given: -1 - given[4])
    exact, screened = (engine.spoof(lenet, 1500, **ON_CPU | {"screen": screen}) for screen in (False, True))
    assert screened.config["screening"]["passed"] > 0.7
    assert gain_of(screened, lenet).sum() > 0.93 * gain_of(exact, lenet).sum()


def test_on_a_light_model_it_stands_aside_and_says_so(lenet, monkeypatch):
    monkeypatch.undo()
    exact, screened = (engine.spoof(lenet, 1100, **ON_CPU | {"screen": screen}) for screen in (False, True))
    assert torch.equal(exact.images, screened.images)
    assert screened.config["screening"]["passed"] == 1
    assert "stood aside throughout" in screened.summary()


def test_a_run_repeats_through_stops_longer_budgets_and_other_waves(lenet, tmp_path):
    options = {"targets": [1, 4, 4], **ON_CPU}
    whole = engine.spoof(lenet, 700, **options)
    for budget in (50, 300):
        assert torch.equal(engine.spoof(lenet, budget, checkpoint=tmp_path, **options).images, whole.images_at(budget))
    stop = {"callback": lambda metrics: metrics["queries"] > 1700, "callback_every": 0}
    stopped = engine.spoof(lenet, 700, checkpoint=tmp_path, **stop, **options)
    assert stopped.config["stopped"]
    assert torch.equal(stopped.images_at(700), stopped.images)
    for other in (
        engine.spoof(lenet, 700, checkpoint=tmp_path, **options),
        engine.spoof(lenet, 700, batch_size=1, **options),
    ):
        assert torch.equal(other.images, whole.images)
        assert other.config["screening"] == whole.config["screening"]
    with pytest.raises(engine.SpoofError, match="screened was True, now False; sieve was True"):
        engine.spoof(lenet, 700, checkpoint=tmp_path, **options | {"screen": False})


def test_two_workers_give_the_one_worker_climbs(lenet, tmp_path):
    flags = ("--screen", "-T", "600", "--targets", "0-2", "--backend", "delta", "--device", "cpu", "--out", tmp_path)
    finish_under_torchrun(2, "run", "lenet", *flags, program=(sieving.__file__,))
    shared, alone = engine.Result.load(tmp_path), engine.spoof(lenet, 600, targets=range(3), **ON_CPU)
    assert torch.equal(shared.images, alone.images)
    assert shared.config["screening"] == alone.config["screening"]
    assert alone.config["screening"]["screened"] > 0.5
    assert "missed about" in shared.summary()
    with (tmp_path / "results.csv").open() as file:
        assert next(csv.DictReader(file))["screened"] == "True"


def test_it_runs_in_inference_mode_and_after_running_out_of_memory(lenet, monkeypatch):
    whole, true_estimates, calls = engine.spoof(lenet, 400, **ON_CPU), WindowEstimator.gains, iter(range(10**6))

    def fails_once(*given):
        if next(calls) == 35:
            raise torch.OutOfMemoryError
        return true_estimates(*given)

    monkeypatch.setattr(WindowEstimator, "gains", fails_once)
    with torch.inference_mode():
        result = engine.spoof(lenet, 400, **ON_CPU)
    assert result.config["batch_size"]
    assert torch.equal(result.images, whole.images)
    assert result.config["screening"] == whole.config["screening"]


def test_it_takes_an_objective_and_stop_at(lenet):
    def lower(logits, targets):
        return -logits[:, 1]

    exact, screened = (
        engine.spoof(lenet, 600, targets=[1], objective=lower, **ON_CPU | {"screen": s}) for s in (False, True)
    )
    assert float(screened.logits[0, 1]) == pytest.approx(float(exact.logits[0, 1]), rel=0.1)
    assert screened.config["screening"]["passed"] < 0.7
    stopped = engine.spoof(lenet, 10**6, stop_at=0.9999, **ON_CPU)
    assert stopped.config["screening"]["screened"] > 0
    assert stopped.queries.tolist() == [max(steps) for steps in accepted_steps(stopped)]
    assert stopped.confidence.min() >= 0.9999
    with pytest.raises(engine.SpoofError, match="gradient"):
        engine.spoof(lenet, 300, objective=log_odds, **ON_CPU)


@pytest.mark.parametrize("make", [small_classifier, small_models.vit])
def test_an_onnx_file_is_screened(make, tmp_path):
    pytest.importorskip("onnxruntime")
    from benches.files import exported

    module = make()
    classifier = exported(module, tmp_path)
    exact, screened = (engine.spoof(classifier, 600, targets=[1, 2], device="cpu", screen=s) for s in (False, True))
    assert screened.config["screening"]["passed"] < 0.8
    assert gain_of(screened, module).sum() > 0.9 * gain_of(exact, module).sum()


@pytest.mark.parametrize("make", [small_models.cnn, small_models.vit])
def test_whole_screened_climbs_on_a_gpu(make, gpu, monkeypatch):
    monkeypatch.setattr(attack, "first_screened_step", lambda *_: 0)
    monkeypatch.setattr(Audit, "stands_aside", lambda *_: False)
    classifier = make()
    options = {"targets": [1, 2], "screen": True, "batch_size": 64, "speculation": 4}
    there = engine.spoof(classifier, 40, device=gpu, backend="delta", precision="fp16", **options)
    here = engine.spoof(classifier, 40, device="cpu", **options)
    assert there.config["screening"]["screened"] == 1
    assert there.config["screening"]["passed"] < 0.8
    assert torch.equal(there.images_at(40), there.images)
    assert gain_of(there, classifier).tolist() == pytest.approx(gain_of(here, classifier).tolist(), rel=0.1)


def test_what_cannot_be_screened_is_refused(lenet, capsys, tmp_path):
    with pytest.raises(engine.SpoofError, match=r"reads the model's gradients.*is a plain callable"):
        engine.spoof(engine.Classifier(lambda x: lenet(x), (1, 28, 28)), 5, screen=True)
    with pytest.raises(engine.SpoofError, match="screen must be"):
        engine.spoof(lenet, 5, screen="yes")
    branching = nn.Sequential(NETWORKS["residual"](), Apply(lambda z: z if z.sum() > -1e9 else -z))
    with pytest.raises(engine.SpoofError, match="cannot be screened"):
        engine.spoof(engine.Classifier(branching, SHAPE), 99, screen=True, device="cpu")
    detached = nn.Sequential(NETWORKS["residual"](), Apply(lambda z: z.argsort(1).float()))
    with pytest.raises(engine.SpoofError, match="cannot be screened"):
        engine.spoof(engine.Classifier(detached, SHAPE, outputs="logits"), 99, screen=True, device="cpu")
    assert main(["run", "lenet", "--screen", "--backend", "reference", "--out", str(tmp_path)]) == 2
    assert "takes no screen" in capsys.readouterr().err


def test_a_grouped_run_of_0_2_0_opens_and_goes_on(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1-groups", tmp_path, dirs_exist_ok=True)
    stored = engine.Result.load(tmp_path)
    assert torch.equal(stored.images_at(int(stored.queries.max())), stored.images)
    options = {"targets": stored.targets, "device": "cpu", "checkpoint": tmp_path}
    with pytest.raises(engine.SpoofError, match="sieve was None"):
        engine.spoof(tmp_path / "model", 1200, screen=True, **options)
    longer = engine.spoof(tmp_path / "model", 1200, screen="groups", **options)
    assert torch.equal(longer.images_at(1024), stored.images)
    assert longer.confidence.min() >= stored.confidence.min()


def simulated_climb(generator, error, steps):
    """True gains are fixed, and an estimate is off by `error`. Returns the audit and the share that was missed."""
    audit, step, missed, offered = Audit(), 0, 0, 0
    while step < steps:
        aside = audit.stands_aside(COSTS)
        own = round_aside(step, steps).steps if aside else range(step, min(step + audit.round_length(), steps))
        gains = generator.normal(-1.2, 1, len(own))
        estimates = gains + generator.normal(0, error, len(own))
        done = round_aside(step, steps) if aside else audit.sift(own, estimates, generator.random(len(own)), COSTS)
        gains = gains.clip(0)
        audit.learn(done, len(own), gains[done.scored], COSTS)
        missed += gains.sum() - gains[done.scored].sum()
        offered += gains.sum()
        step = own.stop
    return audit, missed / offered


def test_the_interval_covers_the_missed_gain():
    generator, covered = np.random.default_rng(0), 0
    for _ in range(200):
        audit, missed = simulated_climb(generator, 0.5, 3000)
        low, high = findings(np.array([dataclasses.astuple(audit)]), 3000)["missed_gain_interval"]
        covered += low <= missed <= high
    assert covered >= 186


def test_caution_follows_the_error():
    generator = np.random.default_rng(0)
    audits, missed = zip(*(simulated_climb(generator, error, 100_000) for error in (0.05, 0.5, 5)), strict=True)
    assert max(missed) < 0.025
    assert audits[0].gradients < audits[1].gradients / 2
    assert audits[0].passed < 0.15 * audits[0].screened
    assert audits[2].screened < 0.5 * audits[2].proposals


@pytest.mark.parametrize("steps", [400, 1000, 4000, 20_000])
def test_a_screen_that_only_looks_worthwhile_from_aside_loses_little(steps):
    """Few proposals are accepted, which is all that it sees while aside, but the estimate lets nearly all pass."""
    costs, audit, random = Costs(gradient=25, estimate=0.1, rejection=0.7), Audit(), np.random.default_rng(0)
    work = 0
    while (first := int(audit.proposals)) < steps:
        if audit.stands_aside(costs):
            done = round_aside(first, steps)
        else:
            count = audit.round_length()
            done = audit.sift(range(first, first + count), random.random(count) - 0.02, random.random(count), costs)
            work += costs.gradient + count * costs.estimate
        work += len(done.scored) * costs.rejection
        audit.learn(done, len(done.steps), 1.0 * (done.scored % 20 == 0) * done.passes[done.scored], costs)
    assert audit.gradients or steps <= 1000
    assert work <= 1.1 * costs.rejection * audit.proposals
