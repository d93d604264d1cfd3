import csv
import shutil

import numpy as np
import pytest
from digits import write_digits
from launching import finish_under_torchrun

import engine
from engine.cli import main
from engine.studies.reproduce.grid import Narrowing, lay_out
from engine.studies.reproduce.paper import EXPERIMENTS, architecture_of, published

SMALL = ["--seeds", "2", "--budget", "0.05", "--targets", "0-4", "--device", "cpu"]


def rows_of(file):
    with file.open() as opened:
        return list(csv.DictReader(opened))


def test_mnist_runs_whole_and_then_only_what_is_missing(tmp_path, capsys):
    out, natural = tmp_path / "out", write_digits(tmp_path / "digits", 4)
    command = ["reproduce", "mnist", *SMALL, "--fooling-images", "10", "--natural", str(natural), "--out", str(out)]
    assert main([*command, "--estimate"]) == 0
    assert not out.exists()
    assert main(command) == 0
    assert capsys.readouterr().out.count("0 of 18 runs are finished. The other 18 will take about") == 2
    rows = rows_of(out / "mnist.csv")
    assert [(row["model"], row["queries"]) for row in rows[4:]] == [("lenet", "25"), ("lenet, retrained", "75")]
    assert all("5 of 10 classes; 2 of 5 seeds; 5% of the budget" in row["marks"] for row in rows)
    assert len(rows_of(out / "mnist-retraining.csv")) == 3
    assert "5% of the budget" in (out / "mnist.html").read_text()

    cells = sorted(out.glob("*/spoof-*/seed?"))
    by_class = np.mean([engine.Result.load(cell).confidence.numpy() for cell in cells], 0)
    assert float(rows[4]["median confidence"]) == pytest.approx(np.median(by_class))
    assert float(rows[4]["mean confidence"]) == pytest.approx(np.mean(by_class))
    assert float(rows[4]["paper confidence"]) == pytest.approx(0.9968)

    shutil.rmtree(cells[0])
    kept = {file: file.stat().st_mtime_ns for file in out.rglob("*.safetensors")}
    assert main(command) == 0
    assert "17 of 18 runs are finished" in capsys.readouterr().out
    assert all(file.stat().st_mtime_ns == time for file, time in kept.items())
    assert [row["median confidence"] for row in rows_of(out / "mnist.csv")] == [r["median confidence"] for r in rows]
    assert main(["report", str(out), "--out", str(tmp_path)]) == 0
    assert (tmp_path / "report.html").read_text().count('"synonyms"') == 6 * 2 * 5  # none of those for retraining
    assert main([*command, "--mean", "0.1", "--std", "0.9", "--estimate", "--attacks", "spoof"]) == 0
    assert "0 of 6 runs are finished" in capsys.readouterr().out


def test_init_takes_any_model_and_marks_its_precision(tmp_path):
    options = ["--models", "lenet", "--seeds", "1", "--budget", "0.0004", "--classes", "3", "--out", str(tmp_path)]
    assert main(["reproduce", "init", *options, "--precision", "bf16", "--backend", "eager"]) == 0
    rows = rows_of(tmp_path / "init.csv")
    assert [row["attack"] for row in rows] == ["SPOOF", "SPOOF (white start)", "SPOOF (random start)"]
    assert all(row["marks"].endswith("bf16") and not row["paper confidence"] for row in rows)


def test_two_workers_retrain_and_finish_every_cell(tmp_path):
    natural, out = write_digits(tmp_path / "digits", 4), tmp_path / "out"
    options = ["--attacks", "spoof", "--fooling-images", "10", "--natural", natural, "--out", out]
    output = finish_under_torchrun(2, "reproduce", "mnist", *SMALL, *options)
    assert output.count("MNIST, medians") == 1
    assert [engine.Result.load(file).config["workers"] for file in out.rglob("result.safetensors")] == [2] * 6


@pytest.mark.parametrize(("classes", "budget"), [(None, 1), (8, 1), (8, 0.1), (100, 0.01)])
def test_each_class_gets_the_papers_queries_times_the_budget(classes, budget, tmp_path):
    model = engine.Classifier(lambda x: x.flatten(1).repeat(1, 250), (1, 2, 2), outputs="logits")
    path = {"backend": "auto", "precision": "auto"}
    lines = lay_out(EXPERIMENTS["table2"], model, Narrowing(classes=classes, budget=budget), path, None, tmp_path)
    per_class = [line.before.queries / (classes or 1000) / budget for line in lines]
    assert per_class == pytest.approx([2_000, 50_000, 8_000, 50_000, 50_000], rel=0.01)
    if classes is None:
        *_, spoof = lay_out(EXPERIMENTS["table3"], model, Narrowing(), path, None, tmp_path)
        assert (spoof.before, len(spoof.fooling.seeds), spoof.after.options["T"]) == (lines[-1].before, 12, 150_000)
        assert (lines[0].before.options["population"], lines[0].before.options["generations"]) == (400, 5_000)


@pytest.mark.parametrize(
    ("name", "confidence"),
    [
        ("timm/resnet50.tv_in1k", 98.02),
        ("microsoft/resnet-50", 98.02),
        ("alexnet:IMAGENET1K_V1", 96.85),
        ("google/vit-base-patch16-224", 99.61),
        ("wide_resnet50_2:IMAGENET1K_V1", None),
        ("timm/resnet50d.ra2_in1k", None),
    ],
)
def test_only_the_papers_architectures_stand_beside_its_figures(name, confidence):
    spoof = EXPERIMENTS["table2"].recipes[-1]
    assert published(architecture_of(name, 1000), spoof, False).median_confidence == confidence


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["table3"], "give --natural"),
        (["init", "--attacks", "cppn"], "no attack cppn"),
        (["table2", "--budget", "0"], "budget"),
        (["table2", "--classes", "11"], "at most 10"),
        (["table2", "--natural", "x"], "retrains nothing"),
    ],
)
def test_bad_requests_are_refused(options, message, tmp_path, capsys):
    assert main(["reproduce", *options, "--models", "lenet", "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
