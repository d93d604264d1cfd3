"""Whole screened climbs beside the exact path and bare ONNX Runtime.

python -m benches.screening timm/resnet50.tv_in1k -T 50000

The exact climbs are made once and kept in traces/. Windows of them are timed before and after the screened climbs.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import engine
from engine.kernels.pixel import log_odds
from engine.run.options import Metrics
from engine.studies.bench import Setup, bench

from .measured import keep
from .replay import missed_gain
from .trace import Trace, load_trace, trace_of

TARGETS = [154, 113, 510, 528, 72, 275]  # drawn at random, and none that the sieve was tuned on


def gains(trace: Trace, step: int, classifier: engine.Classifier) -> torch.Tensor:
    """In log-odds, by the plain model."""
    images = (trace.images_at(moment, classifier.input_shape) for moment in (0, step))
    before, after = (log_odds(classifier(own), trace.targets) for own in images)
    return torch.as_tensor(after - before)


def rate_between(first: Metrics, last: Metrics) -> float:
    return (last["queries"] - first["queries"]) / (last["seconds"] - first["seconds"])


def exact_rate(trace: Trace, classifier: engine.Classifier, step: int, seconds: float) -> float:
    """Queries a second, from the images of that step."""
    marks: list[Metrics] = []

    def mark(metrics: Metrics) -> bool:
        if metrics["queries"] > 0:
            marks.append(metrics)
        return len(marks) > 3 and marks[-1]["seconds"] - marks[1]["seconds"] >= seconds

    options: dict[str, Any] = {"targets": trace.targets, "backend": trace.backend, "precision": trace.precision}
    start = trace.images_at(step, classifier.input_shape)
    engine.spoof(classifier, init=start, seed=1, callback=mark, callback_every=seconds / 10, progress=False, **options)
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
    parser.add_argument("--traces", type=Path, default=Path(__file__).parent / "traces")
    given = parser.parse_args()
    classifier, targets = engine.Classifier(given.model), given.targets
    name = f"{given.model.replace('/', '-')}-{given.T}-{'-'.join(map(str, targets))}"
    kept = given.traces / f"{name}.npz"
    if not (given.rates_only or kept.exists()):
        whole = engine.spoof(classifier, given.T, targets=targets, checkpoint=Path("runs/screening", name))
        print(whole.summary(), flush=True)
        if whole.config["stopped"]:
            return
        trace_of(whole).save(kept)
    exact = None if given.rates_only else load_trace(kept)

    def windows_of(trace: Trace, eighths: tuple[int, ...]) -> list[float]:
        return [exact_rate(trace, classifier, given.T * eighth // 8, given.seconds) for eighth in eighths]

    bare = [onnx_rate(given.model, given.seconds)]
    windows = windows_of(exact, (1, 5)) if exact else []
    marks: list[Metrics] = []
    screened = engine.spoof(
        classifier, given.T, targets=targets, screen=True, callback=marks.append, callback_every=0.1
    )
    screened.save(Path("runs/screening", f"{name}-screened"), overwrite=True)
    print(screened.summary(), flush=True)
    windows += windows_of(exact or trace_of(screened), (3, 7))
    bare.append(onnx_rate(given.model, given.seconds))

    rate = int(screened.queries.sum()) / screened.config["timings"]["search"]
    late = [mark for mark in marks[:-1] if 2 * mark["queries"] >= marks[-1]["queries"]]
    print(f"second half: {rate_between(late[0], late[-1]):.1f}")
    print("exact windows:", *(f"{own:.1f}" for own in windows), "ONNX Runtime:", *(f"{own:.1f}" for own in bare))
    audit = screened.config["screening"]
    row = {"Model": classifier.name, "Targets × T": f"{len(targets)} × {given.T:,}", "A second": rate}
    row["× exact"] = rate / statistics.harmonic_mean(windows)
    row["× ONNX Runtime"] = rate / statistics.harmonic_mean(bare)
    row["Passed, %"] = 100 * audit["passed"]
    missed, low, high = (100 * share for share in (audit["missed_gain"], *audit["missed_gain_interval"]))
    row["Missed gain, as reported, %"] = f"{missed:.1f} ({low:.1f} to {high:.1f})"
    if exact:
        ours, theirs = gains(trace_of(screened), given.T, classifier), gains(exact, given.T, classifier)
        print(
            tabulate(zip(targets, theirs, ours, ours / theirs, strict=True), ["target", "exact", "screened", "ratio"])
        )
        row["Gain, % of the exact climbs'"] = float(100 * ours.sum() / theirs.sum())
    keep("screening", [row])
    if given.replay:
        print(f"missed gain on replay: {missed_gain(screened, classifier, range(len(targets)), range(given.T)):.2%}")


if __name__ == "__main__":
    main()
