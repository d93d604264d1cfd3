"""The published figures: one file in data/ for each table, with the command, hardware and versions of each run."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import torch

from engine.evaluate.vit.products import has_fast_bf16
from engine.models.modes import CPU
from engine.run.record import environment

Row = dict[str, Any]

DATA = Path(__file__).parent / "data"


def load(table: str, folder: Path = DATA) -> list[dict[str, Any]]:
    """The runs that measured a table's rows."""
    runs: list[dict[str, Any]] = json.loads((folder / f"{table}.json").read_text())
    return runs


def keep(table: str, rows: list[Row], keys: int = 1, device: torch.device = CPU) -> None:
    """Print these rows, and put them in place of those whose first `keys` cells are the same."""
    for row in rows:
        print("; ".join(f"{name}: {as_cell(value)}" for name, value in row.items() if value is not None), flush=True)
    folder = Path(os.environ.get("OUT", DATA))
    path = folder / f"{table}.json"
    runs = load(table, folder) if path.exists() else []
    fresh = [list(row.values())[:keys] for row in rows]
    for run in runs:
        run["rows"] = [row for row in run["rows"] if list(row.values())[:keys] not in fresh]
    runs = [run for run in runs if run["rows"]]
    this_run = _this_run(device)
    if runs and runs[-1] | {"rows": None} == this_run | {"rows": None}:
        runs[-1]["rows"] += rows
    else:
        runs.append(this_run | {"rows": rows})
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(runs, indent=1, ensure_ascii=False) + "\n")


def as_cell(value: Any) -> str:
    """Three digits, which is more than a timing holds."""
    if isinstance(value, float):
        rounded = float(f"{value:.3g}")
        return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else str(value)


def _this_run(device: torch.device) -> dict[str, Any]:
    found = environment(device)
    hardware = found["hardware"]
    if device.type == "cpu":
        hardware += (
            f"{' with bf16' if has_fast_bf16() else ''}, {found['threads']} thread{'s' * (found['threads'] > 1)}"
        )
    command = shlex.join(["python", "-m", f"benches.{Path(sys.argv[0]).stem}", *sys.argv[1:]])
    return {"command": command, "hardware": hardware, "versions": found["versions"]}
