"""Make the docs' tables, and the README's chart, from data/: make figures"""

import io
import re
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from .measured import DATA, Row, as_cell, load

ROOT = Path(__file__).parent.parent
CHART = ROOT / "docs" / "speed.svg"
# A table stands between these two comments.
BLOCK = re.compile(r"(<!-- data/([\w-]+)\.json -->\n).*?(<!-- end -->)", re.DOTALL)
_LIBRARIES = {"torch": "torch", "onnxruntime": "ONNX Runtime"}
_WORST_FIRST = {"features": "Module"}
_BARS = {"Plain loop": "#b8b8b8", "Bare ONNX Runtime": "#6f6f6f", "Early": "#7fb2e5", "Late": "#1b64b0"}


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def with_tables(text: str, folder: Path = DATA) -> str:
    return BLOCK.sub(lambda found: f"{found[1]}\n{markdown(found[2], folder)}\n{found[3]}", text)


def markdown(table: str, folder: Path = DATA) -> str:
    runs = load(table, folder)
    machines = list(dict.fromkeys(map(_machine, runs)))
    several = len(machines) > 1
    rows: list[Row] = []
    for run in runs:
        mark = {"Machine": machines.index(_machine(run)) + 1} if several else {}
        rows += [row | mark for row in run["rows"]]
    if table in _WORST_FIRST:
        rows.sort(key=lambda row: row[_WORST_FIRST[table]])
    filled = {name for row in rows for name, value in row.items() if value is not None}
    names = dict.fromkeys(name for row in rows for name in row if name in filled)
    columns = sorted(names, key=lambda name: name == "Machine")
    lines = [columns, ["---"] * len(columns), *([as_cell(row.get(name)) for name in columns] for row in rows)]
    caption = " ".join(f"{number}: {name}." if several else f"{name}." for number, name in enumerate(machines, 1))
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in lines), "", f"*{caption}*"])


def chart() -> str:
    """Its labels stay text, so that a test can read them."""
    run = max(reversed(load("cnns")), key=lambda run: len(run["rows"]))  # one machine's
    rows = run["rows"]
    figure = Figure(figsize=(9, 2.3), layout="constrained")
    panels = figure.subplots(1, len(rows), sharey=True, squeeze=False)[0]
    names = [f"engine.spoof, {name.lower()}" if name in ("Early", "Late") else name for name in _BARS]
    for panel, row in zip(panels, rows, strict=True):
        rates = [row[name] for name in _BARS]
        panel.bar_label(panel.barh(names, rates, color=list(_BARS.values())), map(as_cell, rates), padding=3)
        panel.set(xticks=[], xlim=(0, 1.4 * max(rates)), ylim=(len(rates) - 0.5, -0.5))
        panel.set_title(row["Model"], fontsize=10, loc="left")
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Queries a second. {run['hardware']}", fontsize=9)
    drawn = io.StringIO()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(drawn, format="svg", metadata={"Date": None, "Creator": None})
    return drawn.getvalue()


def _machine(run: dict[str, Any]) -> str:
    versions = {key: version.partition("+")[0] for key, version in run["versions"].items()}
    return "; ".join(
        [run["hardware"], *(f"{name} {versions[key]}" for key, name in _LIBRARIES.items() if key in versions)]
    )


if __name__ == "__main__":
    for page in pages():
        page.write_text(with_tables(page.read_text()))
    CHART.write_text(chart())
