"""Which figures the shared runs can give, and how each is estimated and written."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...display.summary import success_name
from . import intervals
from .intervals import Cells, Estimate
from .sides import Shared

Difference = Callable[[Cells, Cells, bool], Estimate]

MEAN_QUERIES = "mean queries, up to the budget"
_BUDGET_SHARES = (0.05, 0.1, 0.25, 0.5, 1)


class Measure(NamedTuple):
    name: str
    cells: dict[str, Cells]  # by side
    estimate: Callable[[Cells], Estimate]
    difference: Difference
    is_share: bool = False


def measures_of(shared: Shared, threshold: float, budgets: list[int] | None, notes: list[str]) -> Iterator[Measure]:
    """Why any is missing is added to `notes`."""
    configs = [run.config for side in shared.sides.values() for run in side.runs]
    untargeted = bool(configs[0].get("untargeted"))
    to_success = censored(shared, "queries", "success")
    budgets = budgets or [max(math.floor(share * shared.budget), 1) for share in _BUDGET_SHARES]
    if max(budgets) > shared.budget:
        notes.append(f"Budgets above {shared.budget:,.0f} queries are left out, since not every run had them.")
    for budget in sorted({budget for budget in budgets if budget <= shared.budget}):
        hits = {name: (cells <= budget).astype(np.float64) for name, cells in to_success.items()}
        yield Measure(f"fooled within {budget:,} queries", hits, intervals.share, intervals.share_difference, True)
    yield _mean(
        MEAN_QUERIES, {name: cells.clip(max=shared.budget) for name, cells in to_success.items()}, shared.budget
    )
    has_own_test = untargeted or any(success_name(config) != "top-1" for config in configs)
    goals = {"success": "success" if has_own_test else "top-1"}
    stops = [config["stop_at"] for config in configs if config["stop_at"]]
    if any("stop_at_objective" in config for config in configs) or any(s == "success" or s < threshold for s in stops):
        notes.append(f"Some climbs may rest below {_percent(threshold)} confidence, so that threshold is left out.")
    else:
        goals["threshold"] = f"{_percent(1 - threshold)} in the label" if untargeted else _percent(threshold)
        if (step := max(run.resolution for side in shared.sides.values() for run in side.runs)) > 1:
            notes.append(f"Some runs show the threshold's crossing only to the next {step:,.0f} queries.")
    for goal, title in goals.items():
        for unit in ("queries", "pixels"):
            if not any(np.isnan(own[f"{unit} to {goal}"]).any() for own in shared.cells.values()):
                yield _median(f"median {unit} to {title}", censored(shared, unit, goal), math.inf)
    has_one_budget = all((own["budget"] == shared.budget).all() for own in shared.cells.values())
    if stops or not has_one_budget or any(config["stopped"] or "stop_at_objective" in config for config in configs):
        notes.append("Final confidence is left out, since the climbs did not all run equally long.")
        return
    confidence = {name: own["confidence"] for name, own in shared.cells.items()}
    yield _median("median final confidence", confidence, 1)._replace(is_share=True)
    yield _mean("mean final confidence", confidence, 1)._replace(is_share=True)


def censored(shared: Shared, unit: str, goal: str) -> dict[str, Cells]:
    return {
        name: np.where(own[f"queries to {goal}"] <= shared.budget, own[f"{unit} to {goal}"], math.inf)
        for name, own in shared.cells.items()
    }


def _mean(name: str, cells: dict[str, Cells], most: float) -> Measure:
    return Measure(name, cells, functools.partial(intervals.mean, most=most), _within(most, intervals.mean_difference))


def _median(name: str, cells: dict[str, Cells], most: float) -> Measure:
    return Measure(
        name, cells, functools.partial(intervals.median, most=most), _within(most, intervals.median_difference)
    )


def _within(most: float, difference: Difference) -> Difference:
    """Two figures from 0 to `most` cannot differ by more."""
    return lambda *cells: Estimate(*np.clip(difference(*cells), -most, most).tolist())


def _percent(share: float) -> str:
    return f"{100 * share:.6g}%"
