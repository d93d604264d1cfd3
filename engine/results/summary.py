"""A result as rows and as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tabulate import tabulate
from torch import Tensor

from ..models.labels import printable, short_name

if TYPE_CHECKING:
    from .result import Result

_STOPS = {"signal": "an interruption", "callback": "the callback", "error": "an error"}
_COLUMNS = ("confidence", "predicted", "success", "first_success", "pcr", "accepted", "queries")


def records(result: Result) -> list[dict[str, Any]]:
    targets = result.targets.tolist()
    columns = {"target": targets, "name": [result.labels[target] for target in targets]}
    columns |= {name: getattr(result, name).tolist() for name in _COLUMNS}
    columns["screened"] = [bool(result.config.get("screened"))] * len(targets)
    columns["no_signal"] = result.no_signal.tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def class_title(labels: Sequence[str], index: int) -> str:
    name = printable(short_name(labels[index]))[:26]
    return f"class {index}" if name == str(index) else f"{index} {name}"


def tiles_of(result: Result, count: int) -> list[dict[str, Any]]:
    """The first images, with their captions."""
    tiles = []
    for image, row in zip(result.images[:count], records(result), strict=False):
        outcome = "no signal" if row["no_signal"] else "top-1" if row["success"] else "not top-1"
        verdict = f"{row['confidence']:.2%}, {outcome}" + ", screened" * row["screened"]
        caption = f"{class_title(result.labels, row['target'])}\n{verdict}"
        tiles.append({"image": image, "success": row["success"], "caption": caption})
    return tiles


def attack_name(result: Result) -> str:
    return str(result.config["attack"]) + " (screened)" * bool(result.config.get("screened"))


def headline(result: Result) -> str:
    if result.confidence.isnan().all():
        return f"no class scores, median PCR {result.pcr.quantile(0.5):.2%}"
    heard = ~result.no_signal
    if not heard.any():
        return f"no signal for any of the {len(result):,} targets"
    confidence, success, pcr = result.confidence[heard], result.success[heard], result.pcr[heard]
    unheard = "" if heard.all() else f"; no signal for {len(result) - len(success):,} more"
    return (
        f"median confidence {confidence.nanquantile(0.5):.2%}, "
        f"Fooling-ASR {success.float().mean():.1%} ({int(success.sum())} of {len(success)}), "
        f"median PCR {pcr.quantile(0.5):.2%}{unheard}"
    )


def no_signal_notice(no_signal: Tensor) -> str:
    return (
        f"{int(no_signal.sum()):,} of {len(no_signal):,} searches had no signal: the score to raise stayed at zero, "
        "so they are not counted as failures. Give the model's logits, or start from another image."
    )


def summary_lines(result: Result, rows: int) -> list[str]:
    def name(index: int) -> str:
        label = printable(short_name(result.labels[index])) if index >= 0 else "unscored"
        return label if label == str(index) or index < 0 else f"{index} {label}"

    def outcome(record: dict[str, Any]) -> str:
        if record["no_signal"]:
            return "no signal"
        return "yes" if record["success"] else f"no: {name(record['predicted'])}"

    table = [
        [
            name(record["target"]),
            f"{record['confidence']:.2%}",
            outcome(record),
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
        *([no_signal_notice(result.no_signal)] if result.no_signal.any() else []),
        *([f"Stopped early, by {_STOPS[config['stopped']]}."] if config["stopped"] else []),
        f"{queries:,} {unit} in {seconds['search']:.1f} s ({rate:,.0f} a second), "
        f"after {seconds['setup']:.1f} s of set-up",
    ]
