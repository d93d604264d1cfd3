import csv
import dataclasses
import math

import numpy as np
import pytest
import torch
from digits import digits, sibling_of_lenet
from networks import small_classifier
from scipy import stats

import engine
from benches.comparing import coverage, simulated
from engine import SpoofError
from engine.cli import main
from engine.studies.compare import intervals

MEAN = "mean queries, up to the budget"
T = 150


@pytest.fixture(scope="module")
def sibling():
    return engine.Classifier(sibling_of_lenet(1), (1, 28, 28), name="sibling")


@pytest.fixture(scope="module")
def runs(lenet, sibling):
    return {"a": engine.run_seeds(lenet, 3, T=T), "b": engine.run_seeds(sibling, 3, T=T)}


@pytest.mark.parametrize("by_seed", [0.1, 0])
def test_intervals_cover_the_truth_95_times_in_100(by_seed):
    found = coverage(100, 5, (0.5, by_seed, 0.4), trials=1000, seed=0)
    assert found.pop("itself differs") == pytest.approx(0.05, abs=0.025)
    assert found == pytest.approx(dict.fromkeys(found, 0.95), abs=0.025)


@pytest.mark.parametrize("shape", [(12, 1), (1, 12)])
def test_one_seed_or_one_target_gives_the_paired_t_interval(shape):
    first, second = np.random.default_rng(0).normal(size=(2, *shape))
    expected = stats.ttest_rel(first.ravel(), second.ravel()).confidence_interval()
    assert intervals.mean_difference(first, second, True)[1:] == pytest.approx(tuple(expected))


def test_a_median_is_kaplan_and_meiers():
    cells = simulated(np.random.default_rng(0), 31, 3, (0.5, 0.1, 0.4))[0]
    known = np.isfinite(cells)
    curve = stats.ecdf(stats.CensoredData(cells[known], right=np.full((~known).sum(), 2.0))).cdf
    assert intervals.median(cells, math.inf).value == curve.quantiles[curve.probabilities >= 0.5][0]
    assert intervals.median(np.where(cells < 1, cells, math.inf), math.inf).value == math.inf


def test_no_spread_is_not_certainty():
    ones = np.ones((10, 5))
    assert intervals.share(ones).low == pytest.approx(stats.binomtest(10, 10).proportion_ci(method="wilson").low)
    assert intervals.share_difference(ones, ones, True).low < -0.2
    assert not intervals.mean_difference(ones, 2 * ones, True).excludes_zero


def first_step(run, row, model, reached):
    """By scoring every image of the climb."""
    images = torch.cat([run.images_at(step, [row]) for step in range(T + 1)])
    hits = reached(model(images).softmax(1), int(run.targets[row])).nonzero()
    return (int(hits[0]), int(images[int(hits[0])].any(0).sum())) if len(hits) else (math.inf, math.inf)


def test_the_figures_are_those_of_the_images_themselves(runs, lenet):
    found = engine.compare({"a": runs["a"][0], "b": runs["b"][0]}, 0.3, budgets=[40]).estimates["a"]
    goals = {"30%": lambda p, target: p[:, target] >= 0.3, "top-1": lambda p, target: p.argmax(1) == target}
    for goal, reached in goals.items():
        queries, pixels = np.array([first_step(runs["a"][0], row, lenet, reached) for row in range(10)]).T
        assert found[f"median queries to {goal}"].value == np.sort(queries)[4] < math.inf
        assert found[f"median pixels to {goal}"].value == np.sort(pixels)[4]
    assert found["fooled within 40 queries"].value == (queries <= 40).mean()
    assert found[MEAN].value == pytest.approx(queries.clip(max=T).mean())
    assert found["mean final confidence"].value == pytest.approx(float(runs["a"][0].confidence.mean()))


@pytest.mark.parametrize("options", [{}, {"init": "random", "levels": 2}, {"max_pixels": 4}, {"init": "white"}])
def test_pixels_at_a_step_are_those_of_the_replayed_image(options):
    run = engine.spoof(small_classifier(), 900, **options)
    steps = torch.randint(901, (len(run), 2))
    for row, (own, counts) in enumerate(zip(steps.tolist(), run.pixels_at(steps).tolist(), strict=True)):
        assert counts == [int((run.images_at(s, [row]) != run.images_at(0, [row])).any(1).sum()) for s in own]


def test_a_model_that_is_harder_to_fool_is_named(runs):
    def delayed(run):
        return dataclasses.replace(run, first_success=(run.first_success + 30).where(run.first_success > 0, -1))

    found = engine.compare({"plain": runs["a"], "slow": [delayed(run) for run in runs["a"]]})
    assert found.harder("plain", "slow") == found.harder("slow", "plain") == "slow"
    assert found.differences["slow", "plain"][MEAN].low > 0
    assert found.verdicts()[0].startswith("slow is harder to fool than plain: it takes ")
    assert engine.compare({"slow": list(map(delayed, runs["a"])), "plain": runs["a"]}).verdicts() == found.verdicts()
    assert engine.compare({"x": runs["a"], "y": runs["a"]}).harder("x", "y") is None


def test_runs_are_compared_on_what_they_share(runs, sibling):
    short = engine.run_seeds(sibling, [1, 2, 7], T=60, targets=[1, 2, 3, 4])
    found = engine.compare({"a": runs["a"], "b": short})
    assert found.budget == 60
    for words in ("6 of 10 targets are not in every run", "up to the least, 60", "seeds that both have (2)"):
        assert words in found.summary()
    assert "mean final confidence" not in found.estimates["a"]
    first = torch.stack([run.first_success[1:5] for run in runs["a"]])
    assert found.estimates["a"][MEAN].value == pytest.approx(first.where(first >= 0, 60).clamp(max=60).double().mean())


def test_parts_of_a_seed_are_joined_and_loose_results_are_sorted_by_model(runs, sibling):
    parts = [engine.spoof(sibling, T, targets=own) for own in (range(4), range(4, 10))]
    joined, whole = (engine.compare([runs["a"][0], *own]) for own in (parts, runs["b"][:1]))
    assert list(joined.estimates) == ["lenet", "sibling"]
    assert joined.estimates["sibling"][MEAN] == whole.estimates["sibling"][MEAN]


def test_a_threshold_past_the_stop_is_left_out(lenet, runs):
    found = engine.compare({"a": runs["a"], "b": engine.spoof(lenet, T, stop_at=0.6)})
    assert not any("90%" in name or "confidence" in name for name in found.estimates["a"])
    assert "median queries to 60%" in engine.compare([runs["b"], engine.spoof(lenet, T, stop_at=0.6)], 0.6).summary()


def test_attacks_on_one_model_are_compared_in_queries_for_each_class(runs, lenet):
    evolved = engine.cppn_fool(lenet, 30, 50)
    found = engine.compare({"spoof": runs["a"], "cppn": evolved})
    queries = (3 * evolved.first_success).where(evolved.first_success >= 0, T).double().mean()
    assert found.estimates["cppn"][MEAN].value == pytest.approx(queries)
    assert not any("pixels" in name for name in found.estimates["cppn"])
    assert "attacked differently" in found.notes[0]


def test_photographs_are_paired_by_their_pixels_and_the_misclassified_left_out(lenet):
    images = digits(1)[0]
    labels = lenet(images / 255).argmax(1)
    labels[3] += 1
    first, second = (engine.spoof(lenet, 50, init=images[own], labels=labels[own]) for own in (range(10), [5, 3, 1]))
    found = engine.compare({"a": first, "b": second})
    assert "2 targets" in found.summary()
    assert found.differences["b", "a"]["mean final confidence"].value == pytest.approx(0, abs=1e-5)


def test_what_cannot_be_compared_is_refused(runs, lenet, sibling):
    refused = {
        "different classes": engine.spoof(small_classifier(), 5),
        "attacked differently.*init": engine.spoof(sibling, 5, init="white"),
        "away from labels": engine.spoof(lenet, 5, init=torch.rand(1, 1, 28, 28), labels=1),
        "two models": [runs["a"][0], runs["b"][0]],
        "rested before": engine.spoof(lenet, T, stop_at=0.01),
    }
    for words, other in refused.items():
        with pytest.raises(SpoofError, match=words):
            engine.compare({"a": runs["a"], "b": other})
    with pytest.raises(SpoofError, match="share no target"):
        engine.compare([engine.spoof(model, 5, targets=own) for own, model in enumerate((lenet, sibling))])
    with pytest.raises(SpoofError, match="at least two"):
        engine.compare(runs["a"])
    with pytest.raises(SpoofError, match="threshold"):
        engine.compare(runs, 90)


def test_early_rests_are_noted_and_namesake_objectives_are_not_merged(lenet, sibling):
    early = engine.compare([engine.spoof(model, T, stop_at=0.01) for model in (lenet, sibling)])
    assert any("rested before they succeeded" in note for note in early.notes)
    namesakes = [engine.spoof(lenet, 5, objective=lambda logits, _, k=k: logits[:, k]) for k in (0, 1)]
    with pytest.raises(SpoofError, match="run twice"):
        engine.compare({"x": namesakes, "y": namesakes[0]})


def test_runs_of_0_2_0_are_compared(request):
    stored = request.path.parents[1] / "stored" / "format-1-spoof"
    found = engine.compare({"a": stored, "b": stored})
    assert found.estimates["a"]["mean final confidence"].value == pytest.approx(
        float(engine.Result.load(stored).confidence.mean())
    )


def test_three_commands_make_the_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for model in ("lenet", "lenet:random"):
        assert main(["run", model, "-T", "40", "--seeds", "2", "--out", model.replace(":", "-")]) == 0
    assert main(["compare", "lenet", "lenet-random"]) == 0
    expected = engine.compare(["lenet", "lenet-random"])
    assert expected.summary() in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "comparison" / "comparison.csv").open()))
    (row,) = (row for row in rows if row["against"] and row["measure"] == MEAN)
    assert float(row["low"]) == expected.differences[row["model"], row["against"]][MEAN].low
    assert main(["compare", "lenet", "lenet-random", "--names", "x,y"]) == 0  # in place of the first

    (tmp_path / "comparison.tex").write_text("mine")
    assert main(["compare", "lenet", "lenet-random", "--out", "."]) == 2
    assert (tmp_path / "comparison.tex").read_text() == "mine"

    file = tmp_path / "lenet" / "seed0" / "result.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x07")
    assert main(["compare", "lenet", "lenet-random"]) == 2
    assert "damaged" in capsys.readouterr().err


def test_names_stay_text(runs, tmp_path):
    labels = [r"[3cm]\input{x}", *(f"=a|*{number}*" for number in range(9))]
    names = {"=cmd()": "a", "<b>50%_&|$": "b"}
    named = {name: [dataclasses.replace(run, labels=labels) for run in runs[own]] for name, own in names.items()}
    engine.compare(named).save(tmp_path)
    assert "'=cmd()" in (tmp_path / "comparison.csv").read_text()
    assert "\n=" not in (tmp_path / "comparison-targets.csv").read_text()
    latex, markdown = ((tmp_path / f"comparison.{kind}").read_text() for kind in ("tex", "md"))
    assert r"\textless{}b\textgreater{}50\%\_\&\textbar{}\$" in latex
    assert r"=a\textbar{}{*}" in latex
    assert r"\<b\>50%\_\&\|\$" in markdown
    assert r"=a\|\*" in markdown
