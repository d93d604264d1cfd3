import itertools

import pytest
import torch
from digits import digits
from networks import small_classifier

import engine
from engine import SpoofError
from engine.cli import main
from engine.run import scoring


@pytest.mark.parametrize(
    ("attack", "options"),
    [("spoof", {"T": 60, "backend": "delta"}), ("cppn", {"population": 10, "generations": 4, "backend": "eager"})],
)
def test_each_seed_is_its_lone_run_and_the_model_is_checked_and_tuned_once(attack, options, monkeypatch):
    choices, choose = [], scoring.choose
    monkeypatch.setattr(scoring, "choose", lambda *job: choices.append(job) or choose(*job))
    runs = engine.run_seeds("lenet", [4, 0, 9], attack, **options)
    assert len(choices) == 1
    assert runs[0].config["probe_queries"] > runs[1].config["probe_queries"] == runs[2].config["probe_queries"]
    alone = {"spoof": engine.spoof, "cppn": engine.cppn_fool}[attack]
    for run, seed in zip(runs, [4, 0, 9], strict=True):
        assert run.images.equal(alone("lenet", seed=seed, **options).images)


def test_seeds_share_an_evaluator_on_a_gpu(gpu):
    options = {"T": 6, "targets": [0, 1], "backend": "delta", "precision": "fp32", "device": gpu}
    model = small_classifier()
    assert engine.run_seeds(model, 2, **options)[1].images.equal(engine.spoof(model, seed=1, **options).images)


def test_a_set_resumes_and_grows(lenet, tmp_path):
    options = {"T": 60, "backend": "delta", "speculation": 1, "out": tmp_path}
    looks = itertools.count()

    def fail_in_the_second(_):
        if (tmp_path / "seed0" / "config.json").exists() and next(looks):
            raise ConnectionError

    with pytest.raises(ConnectionError):
        engine.run_seeds(lenet, 2, callback=fail_in_the_second, callback_every=0, **options)
    written = (tmp_path / "seed0" / "result.safetensors").stat().st_mtime_ns
    resumed = engine.run_seeds(lenet, 3, **options)
    assert (tmp_path / "seed0" / "result.safetensors").stat().st_mtime_ns == written
    for seed, run in enumerate(resumed):
        assert run.images.equal(engine.spoof(lenet, 60, seed=seed, backend="delta").images)
        assert engine.Result.load(tmp_path / f"seed{seed}").images.equal(run.images)
    with pytest.raises(SpoofError, match="another run"):
        engine.run_seeds(lenet, 3, init="white", **options)


def test_a_callback_stops_the_whole_set(lenet):
    (run,) = engine.run_seeds(lenet, 3, T=60, callback=lambda _: True, callback_every=0)
    assert run.config["stopped"] == "callback"


@pytest.mark.parametrize("seeds", [0, [], [1, 1], [-1], 2.5, "12"])
def test_bad_seeds_are_refused(lenet, seeds):
    with pytest.raises(SpoofError, match="seed"):
        engine.run_seeds(lenet, seeds, T=1)


def test_every_study_takes_the_folder_and_transfer_takes_the_retrained_form(lenet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["run", "lenet", "-T", "200", "--seeds", "3", "--seed", "5"]) == 0
    folder = tmp_path / "runs" / "lenet-spoof-seeds"
    assert sorted(path.name for path in folder.glob("seed*")) == ["seed5", "seed6", "seed7"]
    assert main(["report", str(folder)]) == 0
    retrained = engine.retrain(lenet, folder, digits(30), validation=digits(2, first=200), epochs=3)

    rows = engine.transfer(folder, [lenet, retrained]).tables()[0].rows
    runs = [engine.Result.load(path) for path in folder.glob("seed*")]
    said = torch.cat([retrained(run.images[run.success]).argmax(1) for run in runs])
    assert (rows[0]["same class"].value, rows[0]["caught"].total) == (1, 0)
    assert rows[1]["caught"].hits == int((said == 10).sum()) > 0
    again = engine.spoof(retrained, 200)
    assert engine.transfer(again, [lenet]).records["landed"][:, 0].equal(lenet(again.images).argmax(1))
    assert "median queries to top-1" in engine.compare({"before": folder, "after": again}).estimates["after"]


def test_a_photograph_caught_in_the_fooling_class_is_no_transfer(lenet, tmp_path):
    images, labels = digits(1)

    def wary(x):
        is_clean = (x[:, None] - images / 255).abs().flatten(2).amax(2).amin(1) < 1e-3
        return torch.cat([lenet(x), torch.where(is_clean, -1e3, 1e3)[:, None]], 1)

    victim = engine.Classifier(wary, (1, 28, 28), labels=[*lenet.labels, "fooling"])
    victim.retraining = {"trained": "by hand"}
    study = engine.transfer((images, labels), [lenet, victim], attacks="pgd", pgd={"epsilon": 0.4}, sources=[0])
    assert not len(study.records["events"])
    study.save(tmp_path)
    tables = {table.title.rpartition("iterate is ")[2]: table.rows[0] for table in study.tables() if table.rows}
    assert tables["misclassified"]["lenet"].hits > 0 == tables["misclassified"]["wary"].hits
    assert tables["caught in the fooling class"]["wary"].value == 1
