"""A result as text and as CSV."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from ..models.labels import short_name

if TYPE_CHECKING:
    from .result import Result

_STOPS = {"signal": "an interruption", "callback": "the callback", "error": "an error"}
_COLUMNS = ("confidence", "predicted", "success", "first_success", "pcr", "accepted", "queries")


def records(result: Result) -> list[dict[str, Any]]:
    targets = result.targets.tolist()
    columns = {"target": targets, "name": [result.labels[target] for target in targets]}
    columns |= {name: getattr(result, name).tolist() for name in _COLUMNS}
    columns["screened"] = [bool(result.config.get("screened"))] * len(targets)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def attack_name(result: Result) -> str:
    return str(result.config["attack"]) + " (screened)" * bool(result.config.get("screened"))


def headline(result: Result) -> str:
    if result.confidence.isnan().all():
        return f"no class scores, median PCR {result.pcr.quantile(0.5):.2%}"
    return (
        f"median confidence {result.confidence.nanquantile(0.5):.2%}, "
        f"Fooling-ASR {result.success.float().mean():.1%} ({int(result.success.sum())} of {len(result)}), "
        f"median PCR {result.pcr.quantile(0.5):.2%}"
    )


def summary_lines(result: Result, rows: int) -> list[str]:
    def name(index: int) -> str:
        label = printable(short_name(result.labels[index])) if index >= 0 else "unscored"
        return label if label == str(index) or index < 0 else f"{index} {label}"

    table = [
        [
            name(record["target"]),
            f"{record['confidence']:.2%}",
            "yes" if record["success"] else f"no: {name(record['predicted'])}",
            f"{record['first_success']:,}" if record["first_success"] >= 0 else "never",
            f"{record['pcr']:.2%}",
            f"{record['accepted']:,}",
        ]
        for record in records(result)[:rows]
    ]
    config, seconds = result.config, result.config["timings"]
    headers = ("target", "confidence", "top-1", "first top-1", "PCR", "accepted")
    queries = int(result.queries.sum())
    unit = f"proposals and {config['model_calls']:,} model calls" if config.get("screened") else "queries"
    rate = queries / max(seconds["search"], 1e-9)
    return [
        f"{attack_name(result)}, seed {config['seed']}, on {config['device']}: "
        f"{config['backend']} {config['precision']} ({config['backend_reason']})",
        "",
        tabulate(table, headers, disable_numparse=True, colalign=("left", "right", "left", *["right"] * 3)),
        *([f"… and {len(result) - rows:,} more"] if len(result) > rows else []),
        "",
        headline(result),
        *([f"Stopped early, by {_STOPS[config['stopped']]}."] if config["stopped"] else []),
        f"{queries:,} {unit} in {seconds['search']:.1f} s ({rate:,.0f} a second), "
        f"after {seconds['setup']:.1f} s of set-up",
    ]


def printable(text: str) -> str:
    """Names come from model files, and must not steer a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def write_csv(path: Path, rows: Sequence[dict[str, Any]], columns: Iterable[str] | None = None) -> None:
    def inert(cell: Any) -> Any:  # a spreadsheet would run these as formulas
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(columns or rows[0]))
        writer.writeheader()
        writer.writerows({name: inert(cell) for name, cell in row.items()} for row in rows)
