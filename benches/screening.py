"""Screened SPOOF beside the exact climb: python -m benches.screening google/vit-base-patch16-224"""

import argparse

import torch
from tabulate import tabulate

import engine
from engine.kernels.pixel import log_odds

TUNED_ON = (84, 640)


def gains(result: engine.Result, step: int, classifier: engine.Classifier) -> torch.Tensor:
    """In log-odds, by the plain model."""
    before, after = (log_odds(classifier(result.images_at(moment)), result.targets) for moment in (0, step))
    return torch.as_tensor(after - before)


def rate(result: engine.Result) -> str:
    proposals, seconds = int(result.queries.sum()), result.config["timings"]["search"]
    return f"{proposals / seconds:,.1f} proposals/s, {result.config['model_calls']:,} model calls for {proposals:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--targets", type=int, default=8, help="drawn at random")
    parser.add_argument("--stop-at", type=float, default=0.95)
    given = parser.parse_args()
    classifier = engine.Classifier(given.model)
    order = torch.randperm(classifier.num_classes, generator=torch.Generator().manual_seed(0)).tolist()
    targets = [target for target in order if target not in TUNED_ON][: given.targets]
    screened = engine.spoof(classifier, 25_000, targets=targets, screen=True, stop_at=given.stop_at)
    print(f"screened: {rate(screened)}", flush=True)
    exact = engine.spoof(classifier, 2_000, targets=targets)
    print(f"exact ({exact.config['backend']} {exact.config['precision']}): {rate(exact)}")
    columns = {"exact, 2,000": gains(exact, 2_000, classifier)}
    columns |= {f"screened, {step:,}": gains(screened, step, classifier) for step in (2_000, 4_000)}
    columns |= {"proposals made": screened.queries.double(), "confidence": screened.confidence}
    rows = [[target, *(float(column[row]) for column in columns.values())] for row, target in enumerate(targets)]
    print(tabulate([*rows, ["mean", *(float(c.mean()) for c in columns.values())]], ["gain", *columns], floatfmt=".3f"))


if __name__ == "__main__":
    main()
