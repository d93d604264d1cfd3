"""Compare what it costs to fool each model, with confidence intervals."""

import argparse
from pathlib import Path

from ..errors import SpoofError
from .options import fraction, names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUNS", help="a folder of runs for each model")
    parser.add_argument("--names", type=names, metavar="A,B", help="one for each folder (default: the models' own)")
    parser.add_argument("--threshold", type=fraction, default=0.9, help="a confidence to reach (default: 0.9)")
    budgets = "queries at which to count the targets fooled (default: 5, 10, 25, 50 and 100%% of the budget)"
    parser.add_argument("--budgets", type=int, nargs="+", metavar="N", help=budgets)
    parser.add_argument("--out", type=Path, default="comparison", metavar="DIR", help="default: comparison")
    parser.add_argument("--overwrite", action="store_true", help="replace files there even if they are not ours")


def execute(given: argparse.Namespace) -> None:
    if given.names and not len(given.runs) == len(given.names) == len(set(given.names)):
        raise SpoofError(f"--names needs a different name for each of the {len(given.runs)} folders")

    from ..studies.compare.comparison import checked_folder, compare

    folder = checked_folder(given.out, given.overwrite)
    runs = dict(zip(given.names, given.runs, strict=True)) if given.names else given.runs
    comparison = compare(runs, given.threshold, budgets=given.budgets)
    print(comparison.summary(), flush=True)
    comparison.save(folder, given.overwrite)
    print(f"Saved in {folder}: see comparison.html, and its tables as CSV, Markdown and LaTeX")
