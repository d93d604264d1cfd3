"""Whole screened climbs beside the exact path and bare ONNX Runtime.

python -m benches.screening timm/resnet50.tv_in1k -T 50000

The exact climbs are made once and kept in --traces. Windows of them are timed before and after the screened climbs.
"""

import argparse
import statistics
from pathlib import Path

import torch
from tabulate import tabulate

import engine
from engine.kernels.pixel import log_odds
from engine.run.options import Metrics
from engine.studies.bench import Setup, bench

from .figures import record
from .replay import missed_gain

TARGETS = [559, 97, 591, 346, 30, 519]  # drawn at random. The sieve was tuned on class 640, and on these for EfficientNet


def gains(result: engine.Result, classifier: engine.Classifier) -> torch.Tensor:
    """In log-odds, by the plain model."""
    before, after = (log_odds(classifier(images), result.targets) for images in (result.images_at(0), result.images))
    return torch.as_tensor(after - before)


def rate_between(first: Metrics, last: Metrics) -> float:
    return (last["queries"] - first["queries"]) / (last["seconds"] - first["seconds"])


def exact_rate(exact: engine.Result, classifier: engine.Classifier, share: float, seconds: float) -> float:
    """Queries a second, from that share of the way through the climbs."""
    marks: list[Metrics] = []

    def mark(metrics: Metrics) -> bool:
        if metrics["queries"] > 0:
            marks.append(metrics)
        return len(marks) > 3 and marks[-1]["seconds"] - marks[1]["seconds"] >= seconds

    options = {name: exact.config[name] for name in ("T", "backend", "precision")}
    start = exact.images_at(round(share * exact.config["T"]))
    engine.spoof(classifier, targets=exact.targets, init=start, seed=1, callback=mark, progress=False, **options)
    return rate_between(marks[1], marks[-2])  # the closing call comes after the search


def onnx_rate(model: str, seconds: float) -> float:
    (row,) = bench(Setup({"model": model}, seconds=seconds), ["bare-onnx"])["rows"]
    return float(row["early"]["rate"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-T", type=int, default=10_000)
    parser.add_argument("--targets", type=int, nargs="+", default=TARGETS)
    parser.add_argument("--seconds", type=float, default=6, help="of each timed window")
    parser.add_argument("--rates-only", action="store_true", help="make no exact climbs, and so compare no gains")
    parser.add_argument("--replay", action="store_true", help="also score every proposal again")
    parser.add_argument("--traces", type=Path, default=Path("runs/screening"))
    given = parser.parse_args()
    classifier, targets = engine.Classifier(given.model), given.targets
    folder = given.traces / f"{given.model.replace('/', '-')}-{given.T}-{targets[0]}"
    if not (given.rates_only or (folder / "exact").exists()):
        engine.spoof(classifier, given.T, targets=targets, checkpoint=folder / "checkpoint").save(folder / "exact")
    exact = None if given.rates_only else engine.Result.load(folder / "exact")

    bare = [onnx_rate(given.model, given.seconds)]
    windows = [exact_rate(exact, classifier, share, given.seconds) for share in (1 / 8, 5 / 8) if exact is not None]
    marks: list[Metrics] = []
    screened = engine.spoof(classifier, given.T, targets=targets, screen=True, callback=marks.append)
    screened.save(folder / "screened", overwrite=True)
    print(screened.summary(), flush=True)
    windows += [exact_rate(screened if exact is None else exact, classifier, share, given.seconds) for share in (3 / 8, 7 / 8)]
    bare.append(onnx_rate(given.model, given.seconds))

    rate = int(screened.queries.sum()) / screened.config["timings"]["search"]
    figures = {"screened": rate, "exact": statistics.harmonic_mean(windows), "onnx": statistics.harmonic_mean(bare)}
    print(tabulate([(name, own, rate / own) for name, own in figures.items()], ["", "a second", "screened is × this"]))
    late = [mark for mark in marks[:-1] if 2 * mark["queries"] >= marks[-1]["queries"]]
    print(f"second half: {rate_between(late[0], late[-1]):.1f}")
    print("exact windows:", *(f"{own:.1f}" for own in windows), "ONNX Runtime:", *(f"{own:.1f}" for own in bare))
    record(given.model, **figures, **screened.config["screening"])
    if exact is not None:
        ours, theirs = gains(screened, classifier), gains(exact, classifier)
        print(tabulate(zip(targets, theirs, ours, ours / theirs, strict=True), ["target", "exact", "screened", "ratio"]))
        print(f"gain: {ours.sum() / theirs.sum():.1%} of the exact climbs'")
    if given.replay:
        print(f"missed gain on replay: {missed_gain(screened, classifier, range(len(targets)), range(given.T)):.2%}")


if __name__ == "__main__":
    main()
