"""Time `engine.spoof` on a GPU, and check that same climb's decisions against the fp64 model.

python -m benches.gpu_headline resnet50:random
"""

import argparse
import sys
from typing import Any

import torch

import engine
from engine.evaluate.probe import lost_gain
from engine.kernels.climb.draw import draw_reference, make_streams
from engine.kernels.climb.odds import odds_reference
from engine.models.modes import resolve_device
from engine.run.options import Metrics

from .figures import record

_CHECKED_TARGETS = 32
_CHECKED_STEPS = 64
# The paper's T makes `auto` choose and tune as for a real run. The shorter job repays no tuning, so it answers sooner.
_OPTIONS: dict[str, dict[str, Any]] = {
    "untuned": {"T": 500, "backend": "delta", "precision": "fp16"},
    "default": {"T": 50_000},
    "screened": {"T": 50_000, "screen": True},
}


def timed_climb(
    classifier: engine.Classifier, seconds: float, warm_up: int, **options: Any
) -> tuple[engine.Result, float]:
    """The first seconds of a run, and its queries a second once the step is compiled and captured."""
    marks: list[Metrics] = []

    def mark(metrics: Metrics) -> bool:
        if metrics["queries"] > warm_up * metrics["targets_begun"]:
            marks.append(metrics)
        return len(marks) > 1 and marks[-1]["seconds"] - marks[0]["seconds"] >= seconds

    result = engine.spoof(classifier, callback=mark, callback_every=0.1, progress=False, **options)
    first, last = marks[0], marks[-2]  # the closing call comes after the search
    return result, (last["queries"] - first["queries"]) / (last["seconds"] - first["seconds"])


@torch.no_grad()
def lost_gain_of_climbs(
    result: engine.Result, classifier: engine.Classifier, device: torch.device
) -> tuple[float, int]:
    """Over the last steps of some targets, and how many proposals those are."""
    exact = classifier.network(device, torch.float64)
    streams = make_streams(classifier.input_shape, result.targets, result.config["seed"], result.config["levels"])
    first = (result.queries - _CHECKED_STEPS).clamp(min=0)
    indices, values = draw_reference(streams, first, result.queries, _CHECKED_STEPS)
    logs = result.extras["log_steps"].tensor_split(result.extras["log_offsets"][1:-1])
    begun = result.queries.nonzero()[:, 0].tolist()
    decisions, true_gains = [], []
    for row in begun[:: max(len(begun) // _CHECKED_TARGETS, 1)]:
        images, current, accepted = [result.images_at(int(first[row]), [row])[0]], 0, set(logs[row].tolist())
        compared_with = []
        for number, step in enumerate(range(int(first[row]) + 1, int(result.queries[row]) + 1)):
            images.append(images[current].clone())
            images[-1].view(-1)[indices[number, row]] = values[number, row]
            compared_with.append(current)
            decisions.append(step in accepted)
            if step in accepted:
                current = len(images) - 1
        if not torch.equal(images[current], result.images[row]):
            raise RuntimeError(f"the accepted steps of target {row} do not make its image")
        logits = exact(classifier.normalise(torch.stack(images).to(device, torch.float64)))
        odds = odds_reference(logits.cpu(), result.targets[[row]])[0]
        true_gains.append(odds[1:] - odds[compared_with])
    return lost_gain(torch.tensor(decisions), torch.cat(true_gains)), len(decisions)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--options", nargs="+", choices=_OPTIONS, default=["default"])
    parser.add_argument("--targets", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=15, help="enough for a whole slice, with its fresh start")
    parser.add_argument("--warm-up", type=int, default=16, help="steps before the timing. A screen begins late")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--most-lost", type=float, default=0.001, help="the share of the gain above which it fails")
    given = parser.parse_args()
    classifier, device, worst = engine.Classifier(given.model), resolve_device("cuda"), 0.0
    job = {"targets": range(given.targets), "device": device, "batch_size": given.batch_size}
    for name in given.options:
        result, rate = timed_climb(classifier, given.seconds, given.warm_up, **job, **_OPTIONS[name])
        config, title = result.config, f"{given.model}, {name}"
        path = f"{config['backend']} {config['precision']}"
        record(title, queries_per_second=rate, path=path, reason=config["backend_reason"], seconds=config["timings"])
        lost, proposals = lost_gain_of_climbs(result, classifier, device)
        record(title, lost_gain=lost, proposals_checked=proposals, wave_size=config["wave_size"])
        record(title, **config.get("screening", {}))
        print(config["backend_reason"])
        print(f"{name}: {rate:,.0f} queries/s on {path}, lost gain {lost:.4%} of {proposals:,} proposals", flush=True)
        worst = max(worst, lost)
    return int(worst > given.most_lost)


if __name__ == "__main__":
    sys.exit(main())
