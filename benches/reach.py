"""`auto` beside bare ONNX Runtime, on many models, as modules and as ONNX files.

python -m benches.reach MODEL...
python -m benches.reach --timm 20   architectures drawn at random
"""

import argparse
import random
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

import engine
from engine.errors import cause_of
from engine.evaluate.job import Job
from engine.evaluate.placed import PlacedModel
from engine.models.modes import CPU, isolated
from engine.run.options import Metrics
from engine.studies.bench import time_passes, window_rates
from engine.studies.peers import passes_of

from .files import exported
from .measured import Row, keep

_TARGETS = 16
_JOB_SECONDS = 150  # on the bare model: long enough for `auto` to look for fast paths, and too short to compile for
_MOST_PARAMETERS = 50e6


def drawn_architectures(seed: int) -> Iterator[engine.Classifier]:
    names = timm.list_models(exclude_filters="test_*")
    random.Random(seed).shuffle(names)
    for name in names:
        with torch.device("meta"):
            size = sum(weight.numel() for weight in timm.create_model(name, num_classes=1000).parameters())
        if size >= _MOST_PARAMETERS:
            continue
        try:
            yield engine.Classifier(enlivened(timm.create_model(name, num_classes=1000)), name=name)
        except engine.SpoofError as error:  # random weights can amplify rounding until the scores mean nothing
            print(f"Passed over: {error}", file=sys.stderr)


@torch.no_grad()
def enlivened(model: Any) -> nn.Module:
    """Fresh weights switch whole branches off, which would leave the delta path too little to do."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if not name.endswith("bias") and weight.abs().max() < 1e-3:
            weight.normal_(0.5 if weight.squeeze().ndim < 2 else 0, 0.02)
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1
    model.train()(torch.randn(2, *model.pretrained_cfg["input_size"]))
    calibrated: nn.Module = model.eval()
    return calibrated


def bare_rate(file: engine.Classifier, seconds: float) -> float:
    with isolated():
        passes = passes_of("bare-onnx", Job(PlacedModel(file, CPU), _TARGETS, 1), "fp32")
        best = max(passes, key=lambda size: time_passes(passes[size], size, seconds / 6, CPU)["rate"])
        return time_passes(passes[best], best, seconds, CPU)["rate"]


def through_python(classifier: engine.Classifier, steps: int, given: argparse.Namespace) -> tuple[float, str]:
    """Queries a second, and the back end."""
    marks: list[Metrics] = []

    def mark(metrics: Metrics) -> bool:
        if metrics["queries"]:  # after the first dense pass of a slice, which a thousand steps share
            marks.append(metrics)
        return len(marks) > 1 and metrics["seconds"] - marks[0]["seconds"] >= given.seconds

    config = engine.spoof(
        classifier, steps, targets=range(_TARGETS), init=given.init, device=CPU, callback=mark, callback_every=0
    ).config
    rate = window_rates([(metrics["seconds"], metrics["queries"]) for metrics in marks[:-1]])["rate"]
    return rate, config["backend"]


def measure(classifier: engine.Classifier, given: argparse.Namespace) -> Row:
    row: Row = {"Model": classifier.name}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            file = exported(classifier, Path(scratch))
        except torch.onnx.OnnxExporterError:  # as for a median
            return row | {"Module": through_python(classifier, round(_JOB_SECONDS * 25 / _TARGETS), given)[0]}
        before = bare_rate(file, given.seconds)
        steps = round(_JOB_SECONDS * before / _TARGETS)
        rate, backend = through_python(classifier, steps, given)
        of_file = through_python(file, steps, given)[0] if given.files else None
        bare = (before + bare_rate(file, given.seconds)) / 2  # the machine's pace drifts
    return row | {"Back end": backend, "Bare ONNX Runtime": bare, "Module": rate, "ONNX file": of_file}


def as_ratios(row: Row) -> Row:
    rates = {name: row.pop(name, None) for name in ("Module", "ONNX file")}
    bare = row.get("Bare ONNX Runtime")
    return row | {f"{name}, × that": rate / bare for name, rate in rates.items() if rate and bare}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--timm", type=int, default=0, metavar="N")
    parser.add_argument("--skip", type=int, default=0, metavar="N", help="leave out the first N of those drawn")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--init", default="black", help="in Python; on black, a median filter absorbs every change")
    parser.add_argument("--files", action=argparse.BooleanOptionalAction, default=True)
    given = parser.parse_args()
    for name in given.models:
        keep("models", [measure(engine.Classifier(name), given)])
    for classifier in islice(drawn_architectures(given.seed), given.skip, given.timm):
        try:
            keep("architectures", [as_ratios(measure(classifier, given))])
        except Exception as error:  # one model's failure must not cost the others
            print(f"{classifier.name} failed: {cause_of(error)}", file=sys.stderr)


if __name__ == "__main__":
    main()
