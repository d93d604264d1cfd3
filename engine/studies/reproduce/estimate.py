"""How long the unfinished cells will take, from a few seconds of each attack on this machine."""

import time
from typing import Any

from ...models.classifier import Classifier
from ...models.modes import resolve_device
from ...run.options import Metrics
from ..kept_runs import is_finished, run_whole
from .grid import Line

_SECONDS = 1.5
_CPU_TARGETS, _CPU_QUERIES = 10, 40_000  # enough for `auto` to find the fast paths, and too few to compile for
_SAVING_SECONDS = 0.02  # an image


def seconds_left(lines: list[Line], natural_images: int, placing: dict[str, Any]) -> float:
    """For the lines of one model."""
    costs: dict[str, tuple[float, float]] = {}
    total = 0.0
    for line in lines:
        for series in filter(None, (line.before, line.fooling, line.after)):
            if left := sum(not is_finished(folder) for folder in series.cells.values()):
                attack = series.recipe.attack
                setup, rate = costs[attack] = costs.get(attack) or _probe(
                    line.classifier, attack, series.options | placing
                )
                total += left * (setup + series.queries / rate + _SAVING_SECONDS * len(series.options["targets"]))
    if natural_images:  # their features cost what Direct-Fool's queries do
        options = {"targets": [0], "population": min(natural_images, 1000), "generations": natural_images // 1000 + 1}
        total += natural_images / (costs.get("direct") or _probe(lines[0].classifier, "direct", options | placing))[1]
    return total


def _probe(classifier: Classifier, attack: str, options: dict[str, Any]) -> tuple[float, float]:
    """Seconds of set-up, and queries a second."""
    options = options | {"progress": False}
    if resolve_device(options["device"]).type == "cpu":
        options["targets"] = options["targets"][:_CPU_TARGETS]
        name, per_step = ("T", len(options["targets"])) if "T" in options else ("generations", options["population"])
        options[name] = min(options[name], max(_CPU_QUERIES // per_step, 1))
    marks: list[Metrics] = []

    def mark(metrics: Metrics) -> bool:
        marks.append(metrics)
        return len(marks) > 2 and metrics["seconds"] - marks[0]["seconds"] > _SECONDS

    began = time.perf_counter()
    run_whole(attack, classifier, callback=mark, callback_every=_SECONDS / 10, **options)
    if not marks:  # only the first worker is told, and only it prints
        return 0, 1
    first, last = marks[0], marks[-1]
    queries = last["queries"] - first["queries"]
    seconds = last["seconds"] - first["seconds"]
    rate = queries / seconds if queries and len(marks) > 2 else last["queries_per_second"]
    return time.perf_counter() - began - last["queries"] / rate, rate
