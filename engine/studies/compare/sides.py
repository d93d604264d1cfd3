"""Sort runs into the sides of a comparison, and find what those share."""

import collections
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...display.summary import NEVER_MOVED
from ...errors import SpoofError
from ...models.identity import computes_the_same
from ...models.same_classes import first_difference
from ...reporting.groups import Runs, attack_title, each_result
from ...results.result import Result
from .costs import FIELDS, Costs, Target, costs_of

MAX_SIDES = 32
# A difference in one of these would pass for a difference between the models.
_ATTACK = ("attack", "init", "levels", "mask", "max_pixels", "population", "cells")
# These are adapted to a defence on purpose.
_ADAPTED = ("objective", "success", "features", "screened", "sieve")
_STOPS = ("stop_at", "stop_at_objective")


@dataclasses.dataclass
class Side:
    """The seeds of one attack on one model."""

    name: str | None
    folder: str | None
    labels: list[str]  # without a retrained model's fooling class
    runs: list[Costs]

    @property
    def config(self) -> dict[str, Any]:
        return self.runs[0].config

    @property
    def seeds(self) -> list[int]:
        return sorted({run.config["seed"] for run in self.runs})

    def table(self, targets: int) -> NDArray[np.float64]:
        """Targets by seeds by FIELDS. Where a climb was run twice, the longer counts."""
        seeds = {seed: place for place, seed in enumerate(self.seeds)}
        table = np.full((targets, len(seeds), len(FIELDS)), np.nan)
        for run in sorted(self.runs, key=lambda run: run.values[0, FIELDS.index("budget")]):
            place = (run.rows, seeds[run.config["seed"]])
            if (self.config["objective"] or self.config.get("success")) and not np.isnan(table[place]).all():
                raise SpoofError(
                    f"seed {run.config['seed']} of {self.config['model']['name']} was run twice, with functions whose "
                    "names do not show whether they are the same: give only one of the runs"
                )
            table[place] = run.values
        return table


class Shared(NamedTuple):
    sides: dict[str, Side]
    cells: dict[str, dict[str, NDArray[np.float64]]]  # by side and field: targets by seeds
    titles: list[str]  # of the targets
    budget: float
    notes: list[str]


def shared_by(given: Mapping[str, Runs] | Runs, threshold: float) -> Shared:
    known: dict[Target, tuple[int, str]] = {}
    sides = _named(_read(given, threshold, known))
    notes = _differences(sides)
    tables = {name: side.table(len(known)) for name, side in sides.items()}

    def anywhere(flags: Iterable[NDArray[np.bool_]]) -> NDArray[np.bool_]:
        return np.asarray(np.any([own.any(1) for own in flags], 0))

    kept = np.ones(len(known), bool)
    for reason, left_out in (
        ("are not in every run", anywhere(np.isnan(table[..., FIELDS.index("budget")]) for table in tables.values())),
        *(
            (f"{words} in some run", anywhere(table[..., FIELDS.index(field)] == 1 for table in tables.values()))
            for field, words in (("needed no attack", "needed no attack"), ("no signal", "had no signal"))
        ),
    ):
        if count := int((kept & left_out).sum()):
            kept &= ~left_out
            notes.append(f"{count:,} of {len(known):,} targets {reason}, and are left out.")
        if not kept.any():
            raise SpoofError(f"these runs share no target to compare, as a class and its start image: {notes[-1]}")
    cells = {name: dict(zip(FIELDS, table[kept].transpose(2, 0, 1), strict=True)) for name, table in tables.items()}
    budgets = np.concatenate([own["budget"].ravel() for own in cells.values()])
    if budgets.min() < budgets.max():
        notes.append(f"The budgets differ, so all runs are read up to the least, {budgets.min():,.0f} queries.")
    notes += _early_rests(sides, cells)
    stuck = {name: int(own["never moved"].sum()) for name, own in cells.items()}
    notes += [f"{count:,} climbs on {name} {NEVER_MOVED}" for name, count in stuck.items() if count]
    titles = [title for place, title in known.values() if kept[place]]
    return Shared(sides, cells, titles, float(budgets.min()), notes)


def _read(given: Mapping[str, Runs] | Runs, threshold: float, known: dict[Target, tuple[int, str]]) -> list[Side]:
    """Loose results are sorted by model and attack. A folder or a list has sides of its own, and a name has one."""
    entries: list[tuple[str | None, Any]]
    if isinstance(given, Mapping):
        entries = [(str(name), runs) for name, runs in given.items()]
    else:
        listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
        loose = [entry for entry in listed if isinstance(entry, Result)]
        entries = [(None, entry) for entry in listed if not isinstance(entry, Result)] + [(None, loose)] * bool(loose)
    sides: list[Side] = []
    for name, runs in entries:
        own: list[Side] = []
        for result in each_result(runs, untargeted=True, load=Result.load_figures):
            costs = costs_of(result, threshold, known)
            if "population" in result.config:
                costs = costs._replace(config=result.config | {"cells": len(result)})
            if side := next((side for side in own if not _what_parts(side.config, costs.config)), None):
                side.runs.append(costs)
                continue
            if name is not None and own:
                difference = _what_parts(own[0].config, costs.config)
                raise SpoofError(f"the runs of {name} differ in more than their seeds: {difference}")
            folder = Path(runs).resolve().name if isinstance(runs, str | os.PathLike) else None
            own.append(Side(name, folder, result.natural_labels, [costs]))
            if len(sides) + len(own) > MAX_SIDES:
                raise SpoofError(f"a comparison takes at most {MAX_SIDES} models or attacks")
        sides += own
    if len(sides) < 2:
        raise SpoofError("a comparison needs the runs of at least two models, attacks or folders")
    return sides


def _named(sides: list[Side]) -> dict[str, Side]:
    """By the first of their descriptions that tells them all apart."""
    models = [side.name or str(side.config["model"]["name"]) for side in sides]
    counts = collections.Counter(models)
    for details in ([attack_title(side.config) for side in sides], [side.folder for side in sides]):
        pairs = zip(models, details, strict=True)
        names = [f"{model}, {detail}" if counts[model] > 1 and detail else model for model, detail in pairs]
        if len(set(names)) == len(sides):
            return dict(zip(names, sides, strict=True))
    return {f"{model} #{number}": side for number, (model, side) in enumerate(zip(models, sides, strict=True), 1)}


def _is_one_model(first: dict[str, Any], second: dict[str, Any]) -> bool:
    can_tell = "fingerprint" in first and "fingerprint" in second
    return first["model"] == second["model"] and (not can_tell or computes_the_same(first, second))


def _difference(first: dict[str, Any], second: dict[str, Any], settings: Iterable[str]) -> str | None:
    name = next((name for name in settings if (first.get(name) or None) != (second.get(name) or None)), None)
    return name and f"{name} is {first.get(name)!s:.40} in one and {second.get(name)!s:.40} in the other"


def _what_parts(first: dict[str, Any], second: dict[str, Any]) -> str | None:
    if not _is_one_model(first, second):
        return f"they are of two models, {first['model']['name']} and {second['model']['name']}"
    return _difference(first, second, ("untargeted", *_ATTACK, *_ADAPTED))


def _differences(sides: dict[str, Side]) -> list[str]:
    """Notes on how the sides were attacked differently, unless that leaves nothing to learn."""
    (first_name, first), *others = sides.items()
    is_one_model = all(_is_one_model(first.config, side.config) for side in sides.values())
    notes = []
    for name, side in others:
        both = f"{first_name} and {name}"
        if difference := first_difference(first.labels, side.labels):
            raise SpoofError(f"{both} have different classes: {difference}")
        if _difference(first.config, side.config, ["untargeted"]):
            raise SpoofError(f"of {both}, one climbs to targets and the other away from labels")
        if (difference := _difference(first.config, side.config, _ATTACK)) and not is_one_model:
            raise SpoofError(f"{both} were attacked differently, so a gap would not be the models' own: {difference}")
        if difference := difference or _difference(first.config, side.config, _ADAPTED):
            notes.append(f"{both} were attacked differently: {difference}.")
        if first.config["model"]["input_shape"] != side.config["model"]["input_shape"]:
            notes.append(f"{both} take images of different sizes, so their pixels are not the same share.")
    if any(side.config.get("screened") for side in sides.values()):
        notes.append("A screened run reads gradients: its queries are proposals, and not a black box's.")
    return notes


def _early_rests(sides: dict[str, Side], cells: dict[str, dict[str, NDArray[np.float64]]]) -> Iterator[str]:
    rules = {tuple(map(run.config.get, _STOPS)) for side in sides.values() for run in side.runs}
    for name, own in cells.items():
        count = int((np.isinf(own["queries to success"]) & (own["rested"] == 1)).sum())
        if count and len(rules) > 1:
            raise SpoofError(f"some climbs on {name} rested before they succeeded, by a rule that other runs lack")
        if count:
            yield f"{count:,} climbs on {name} rested before they succeeded: each counts as never, at the whole budget."
