"""Tables of figures, as text and as CSV."""

import csv
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tabulate import tabulate

from ..models.labels import printable
from .share import Share

Row = dict[str, Any]


class Percent(float):
    """A number from 0 to 1."""


class Precise(float):
    """A number of any size, shown to four digits."""


class Seconds(float):
    pass


@dataclasses.dataclass
class Table:
    title: str
    rows: list[Row]
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    @property
    def cells(self) -> list[list[str]]:
        columns = self.columns
        return [[as_text(row.get(name)) for name in columns] for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        return [not any(isinstance(row.get(name), str) for row in self.rows) for name in self.columns]

    def __str__(self) -> str:
        sides = ["right" if numeric else "left" for numeric in self.numeric]
        headers = [printable(name) for name in self.columns]
        body = tabulate(self.cells, headers, disable_numparse=True, colalign=sides) if self.rows else "(none)"
        return "\n".join([printable(self.title), "", body, *map(printable, self.notes)])


def as_text(cell: Any) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, Percent):
        return f"{cell:.2%}"
    if isinstance(cell, Precise):
        return f"{cell:.4g}"
    if isinstance(cell, Seconds):
        if cell >= 7200:
            return f"{cell / 3600:,.1f} h"
        return f"{cell / 60:,.1f} min" if cell >= 120 else f"{cell:,.1f} s"
    if isinstance(cell, int | float):
        return f"{cell:,.0f}" if cell == round(cell) else f"{cell:,.1f}"
    return printable(str(cell))


def write_csv(path: Path, rows: Iterable[Row]) -> None:
    """The first row gives the columns. A `Share` takes five."""

    def inert(cell: Any) -> Any:  # a spreadsheet would run these as formulas
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    flat: Iterator[Row] = map(_flattened, rows)
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        if first := next(flat, None):
            writer = csv.writer(file)
            writer.writerow(map(inert, first))
            writer.writerows([inert(row[name]) for name in first] for row in itertools.chain([first], flat))


def _flattened(row: Row) -> Row:
    flat: Row = {}
    for name, cell in row.items():
        if isinstance(cell, Share):
            flat[name] = cell.value if cell.total else None
            flat |= {f"{name} {part}": value for part, value in cell._asdict().items()}
        else:
            flat[name] = cell
    return flat
