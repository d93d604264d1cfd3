"""Write one self-contained HTML page for saved runs and transfer studies."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder, or any folder above runs")
    parser.add_argument("--out", type=Path, default="report.html", metavar="FILE", help="default: report.html")
    parser.add_argument("--title", default="Fooling report")
    parser.add_argument("--overwrite", action="store_true", help="replace that file even if it is not a report")


def execute(given: argparse.Namespace) -> None:
    from ..reporting.page import report

    print(f"Wrote {report(given.runs, given.out, title=given.title, overwrite=given.overwrite)}")
