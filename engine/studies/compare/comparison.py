"""Is this model harder to fool than that one, and how sure is that?"""

import itertools
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...display.markup import as_latex, as_markdown
from ...display.table import Row, Table, write_csv
from ...errors import SpoofError
from ...integers import whole_number
from ...models.labels import as_list, printable
from ...reporting.groups import Runs
from ...results.files import is_report, writing_to
from ...store import check_writable
from . import intervals
from .intervals import Cells, Estimate
from .measures import MEAN_QUERIES, censored, measures_of
from .sides import Shared, shared_by

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FILES = ("comparison.html", "comparison.csv", "comparison.md", "comparison.tex", "comparison-targets.csv")
_SHOWN_TARGETS = 5
_CURVE_POINTS = 101
_METHOD = "Brackets hold 95% intervals over targets and seeds. A climb that never got there counts as past the budget."


def compare(
    runs: Mapping[str, Runs] | Runs, threshold: float = 0.9, *, budgets: Iterable[int] | None = None
) -> "Comparison":
    """What it costs to fool each model, and their differences, with 95% intervals. See docs/comparing.md.

    Args:
        runs: For each name, its results or folders. In a list, they are named after their models.
        threshold: A confidence to reach.
        budgets: Queries at which to count the targets fooled. By default, five shares of the runs' budget.
    """
    if not (isinstance(threshold, numbers.Real) and 0 < threshold < 1):
        raise SpoofError(f"threshold is a confidence between 0 and 1, such as 0.9, not {threshold!r}")
    listed = None if budgets is None else [whole_number("a budget", budget, 1) for budget in as_list(budgets)]
    return Comparison(shared_by(runs, float(threshold)), float(threshold), listed)


class Comparison:
    """`estimates[model][measure]` and `differences[model, other][measure]` have a `value`, a `low` and a `high`.

    A difference is the later model's figure minus the earlier one's.
    """

    def __init__(self, shared: Shared, threshold: float, budgets: list[int] | None) -> None:
        self._shared, self.budget, self.notes = shared, shared.budget, list(shared.notes)
        self.seeds = {name: side.seeds for name, side in shared.sides.items()}
        self._measures = {measure.name: measure for measure in measures_of(shared, threshold, budgets, self.notes)}
        self.estimates = {
            model: {name: measure.estimate(measure.cells[model]) for name, measure in self._measures.items()}
            for model in self.seeds
        }
        self.differences = {
            (model, other): {
                name: measure.difference(*self._matched(measure.cells, model, other))
                for name, measure in self._measures.items()
            }
            for other, model in itertools.combinations(self.seeds, 2)
        }
        if lone := [name for name, seeds in self.seeds.items() if len(seeds) == 1]:
            self.notes.append(f"With one seed ({', '.join(lone)}), an interval cannot show how whole runs vary.")
        if len(self.differences) > 1:
            self.notes.append("Each interval stands alone: among many pairs, one in twenty differs by chance.")

    def harder(self, model: str, other: str) -> str | None:
        """The one that takes more queries on average, if the interval of the difference excludes zero."""
        if (model, other) not in self.differences and (other, model) not in self.differences:
            raise SpoofError(f"name two of {', '.join(self.seeds)}, not {model!r} and {other!r}")
        pair = (model, other) if (model, other) in self.differences else (other, model)
        gap = self.differences[pair][MEAN_QUERIES]
        return pair[gap.value < 0] if gap.excludes_zero else None

    def tables(self) -> list[Table]:
        targets = len(self._shared.titles)
        count = f"{targets:,} target{'s' * (targets > 1)}, with a budget of {self.budget:,.0f} queries each"
        rows = [{"": "seeds"} | {model: str(len(seeds)) for model, seeds in self.seeds.items()}]
        for name in self._measures:
            rows.append({"": name} | {model: self._text(name, own[name]) for model, own in self.estimates.items()})
        tables = [Table(f"The cost of fooling: {count}", rows, [_METHOD, *self.notes])]
        for (model, other), gaps in self.differences.items():
            rows = [{"": name, "difference": self._text(name, gap, signed=True)} for name, gap in gaps.items()]
            tables.append(Table(f"{model} minus {other}", rows, [self._pairing(model, other)]))
            tables.append(self._widest_gaps(model, other))
        return tables

    def verdicts(self) -> list[str]:
        verdicts = []
        for (model, other), gaps in self.differences.items():
            gap = gaps[MEAN_QUERIES]
            if gap.value < 0:
                model, other, gap = other, model, Estimate(-gap.value, -gap.high, -gap.low)
            found = f"{model} is" if gap.excludes_zero else f"These runs do not show that {model} is"
            more = f"it takes {self._text(MEAN_QUERIES, gap)} more queries for a target, on average"
            verdicts.append(printable(f"{found} harder to fool than {other}: {more}."))
        return verdicts

    def summary(self) -> str:
        return "\n\n".join([*map(str, self.tables()), "\n".join(self.verdicts())])

    def rows(self) -> list[Row]:
        """As in comparison.csv. A row with a model to set it `against` is a difference."""
        figures = {(model, ""): own for model, own in self.estimates.items()} | self.differences
        return [
            {"model": model, "against": other, "measure": name}
            | {part: None if math.isnan(value) else value for part, value in estimate._asdict().items()}
            for (model, other), own in figures.items()
            for name, estimate in own.items()
        ]

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """The share of targets fooled against queries, in its 95% interval."""
        from ...reporting.plot import draw_success

        queries = np.linspace(0, self.budget, _CURVE_POINTS)
        lines = [
            (name, queries, np.array([intervals.share((cells <= spent).astype(np.float64)) for spent in queries]).T)
            for name, cells in censored(self._shared, "queries", "success").items()
        ]
        return draw_success(lines, ax)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """As CSV, Markdown, LaTeX and a web page. An earlier comparison is replaced."""
        path = checked_folder(folder, overwrite)
        page, figures, markdown, latex, targets = (path / name for name in _FILES)
        tables = self.tables()
        texts = {page: self._page(), markdown: as_markdown(tables, self.verdicts()), latex: as_latex(tables)}
        with writing_to(path):
            for file, text in texts.items():
                file.write_text(text, encoding="utf-8", errors="backslashreplace")
            write_csv(figures, self.rows())
            write_csv(targets, self._target_rows())

    def __repr__(self) -> str:
        return f"<Comparison: {' '.join(self.verdicts())}>"

    def _repr_html_(self) -> str:
        from ...display.html import render

        return render("comparison-tables.html", verdicts=self.verdicts(), tables=self.tables())

    def _page(self) -> str:
        from ...display.html import render
        from ...reporting.page import chart

        return render("comparison.html", verdicts=self.verdicts(), tables=self.tables(), curves=chart(self.plot))

    def _common_seeds(self, model: str, other: str) -> list[int]:
        return sorted({*self.seeds[model]} & {*self.seeds[other]})

    def _matched(self, cells: dict[str, Cells], model: str, other: str) -> tuple[Cells, Cells, bool]:
        """On the seeds that both have, if there are any."""
        if not (common := self._common_seeds(model, other)):
            return cells[model], cells[other], False
        first, second = (cells[name][:, np.searchsorted(self.seeds[name], common)] for name in (model, other))
        return first, second, True

    def _pairing(self, model: str, other: str) -> str:
        if self.seeds[model] == self.seeds[other]:
            return "Paired by target and seed."
        if common := self._common_seeds(model, other):
            return f"Paired by target and seed, on only the seeds that both have ({len(common)})."
        return "Paired by target, since they have no seed in common."

    def _widest_gaps(self, model: str, other: str) -> Table:
        first, second, _ = self._matched(self._measures[MEAN_QUERIES].cells, model, other)
        ours, theirs = first.mean(1), second.mean(1)
        widest = np.argsort(-np.abs(ours - theirs), kind="stable")[:_SHOWN_TARGETS]
        rows = [
            {"": self._shared.titles[row], other: theirs[row], model: ours[row], "gap ": ours[row] - theirs[row]}
            for row in widest
            if ours[row] != theirs[row]
        ]
        note = "These are the extremes, so new seeds would show smaller gaps."
        return Table(f"The targets that differ most, in {MEAN_QUERIES}", rows, [note] if rows else [])

    def _target_rows(self) -> Iterator[Row]:
        queries = censored(self._shared, "queries", "success")
        for model, cells in queries.items():
            columns = (self._shared.titles, np.isfinite(cells).mean(1), cells.clip(max=self.budget).mean(1))
            for title, fooled, mean in zip(*columns, strict=True):
                yield {"model": model, "target": title, "fooled": float(fooled), MEAN_QUERIES: float(mean)}

    def _text(self, measure: str, estimate: Estimate, signed: bool = False) -> str:
        is_share = self._measures[measure].is_share

        def number(value: float) -> str:
            if math.isinf(value):
                return "not reached"
            digits = 2 if "confidence" in measure else 1 if is_share or abs(value) < 10 else 0
            text = f"{100 * value if is_share else value:{'+z' if signed else 'z'},.{digits}f}"
            return text if is_share else text.removesuffix(".0")

        if math.isnan(estimate.value):
            return "unknown"
        unit = (" points" if signed else "%") if is_share else ""
        has_interval = math.isfinite(estimate.low)
        return number(estimate.value) + unit + f" ({number(estimate.low)} to {number(estimate.high)})" * has_interval


def checked_folder(folder: str | os.PathLike[str], overwrite: bool) -> Path:
    """An earlier comparison can be made again, so only other files are protected."""
    path = Path(folder).expanduser()
    check_writable(path)
    taken = [path / name for name in _FILES if (path / name).exists()]
    if taken and not (overwrite or is_report(path / _FILES[0])):
        raise SpoofError(f"{taken[0]} exists, and is not ours: choose another folder, or ask to overwrite it")
    return path
