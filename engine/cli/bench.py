"""Time each back end beside the paper's plain loop and the bare model."""

import argparse
import json
from pathlib import Path

from ..errors import SpoofError
from .options import add_model_arguments, add_run_flags, classifier_options, names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--targets", type=int, metavar="N", help="default: 128 on a CPU, 1,000 on a GPU")
    parser.add_argument("--seconds", type=float, default=5, help="timed for each row (default: 5)")
    parser.add_argument("--after", type=int, metavar="STEPS", help="also time from this step of a climb on")
    parser.add_argument(
        "--rows",
        type=names,
        metavar="A,B",
        help="of loop, bare-compile, bare-onnx, the back ends (default: all those), and groups",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    add_model_arguments(parser)
    add_run_flags(parser, without=("backend", "progress"))


def execute(given: argparse.Namespace) -> None:
    from ..store import check_writable
    from ..studies.bench import Setup, bench, format_report

    if given.json:
        if given.json.is_dir() or (given.json.exists() and not given.overwrite):
            raise SpoofError(f"{given.json} exists: choose another file, or ask to overwrite it")
        check_writable(given.json.parent)
    options = (given.device, given.precision, given.batch_size, given.targets, given.seconds, given.after)
    report = bench(Setup(classifier_options(given), *options), given.rows)
    print(format_report(report))
    if given.json:
        given.json.parent.mkdir(parents=True, exist_ok=True)
        given.json.write_text(json.dumps(report, indent=1) + "\n")
