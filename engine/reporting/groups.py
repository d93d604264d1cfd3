"""Runs that differ only in their seeds, pooled, and the table that compares such groups."""

import collections
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..display.table import Percent, Precise, Row, Seconds, Table
from ..errors import SpoofError
from ..evaluate.delta.sifting import SIFTED
from ..models.identity import computes_the_same
from ..presets import TITLES
from ..results.files import RESULT_FILE, find_saved
from ..results.result import Result
from ..store import digest_of

Runs = Result | str | os.PathLike[str] | Iterable[Result | str | os.PathLike[str]]

POOLING_NOTE = "Each class is averaged over its seeds. Medians and means are then over classes."
_MARKS = {"untargeted": "untargeted", "mask": "masked", "screened": "screened", "stopped": "stopped early"}
_SETTINGS = (
    "attack", "T", "population", "generations", "init", "levels", "stop_at", "objective", "screened", "sieve",
    "mask", "max_pixels", "success", "features", "stop_at_objective",
)  # fmt: skip


def each_result(runs: Runs, untargeted: bool = False, load: Callable[[Any], Result] = Result.load) -> Iterator[Result]:
    """Folders are searched to any depth, and read one at a time. A run that is named twice comes once.

    Unless `untargeted` runs are taken, they are refused: their figures would be read upside down.
    """
    listed = [runs] if isinstance(runs, Result | str | os.PathLike) or not isinstance(runs, Iterable) else runs
    seen: set[tuple[Any, int]] = set()
    for entry in listed:
        if not isinstance(entry, Result | str | os.PathLike):
            raise SpoofError(f"a run must be a Result or its folder, not a {type(entry).__name__}")
        found: Sequence[Any] = [entry] if isinstance(entry, Result) else find_saved(entry, RESULT_FILE)
        if not found:
            raise SpoofError(f"there is no saved result in or under {entry}")
        for item in found:
            result = item if isinstance(item, Result) else load(item)
            if result.untargeted and not untargeted:
                raise SpoofError("this takes runs that climb to targets, and one of these is untargeted")
            identity = (result.config.get("id") or len(seen), int(result.queries.sum()))
            if identity not in seen:
                seen.add(identity)
                yield result
    if not seen:
        raise SpoofError("no run was given")


class RunScores(NamedTuple):
    """A result without its images."""

    config: dict[str, Any]
    targets: Tensor
    confidence: Tensor
    success: Tensor  # 1 or 0. This, the confidence, the PCR and the curve are NaN for a climb with no signal
    pcr: Tensor
    value_pcr: Tensor
    queries: Tensor
    curve_queries: Tensor  # (S,), for each class
    curve: Tensor  # (N, S)
    objective_curve: Tensor | None
    queries_to_success: Tensor  # of the climbs that had a signal. Infinite: never

    @classmethod
    def of(cls, result: Result) -> "RunScores":
        per_step = result.queries_a_step
        silent = result.no_signal
        columns = (result.confidence, result.success, result.pcr, result.value_pcr)
        confidence, success, pcr, value_pcr = (column.float().masked_fill(silent, torch.nan) for column in columns)
        curve = result.history.confidence.masked_fill(silent[:, None], torch.nan)
        steps = result.history.steps * per_step
        first = (result.first_success.double() * per_step).masked_fill(result.first_success < 0, torch.inf)[~silent]
        curves = (steps, curve, result.objective_history)
        return cls(result.config, result.targets, confidence, success, pcr, value_pcr, result.queries, *curves, first)


@dataclasses.dataclass
class Group:
    labels: list[str]
    runs: list[RunScores] = dataclasses.field(default_factory=list)
    variant: int = 0  # among the models that are described alike, but compute otherwise
    model: str = ""  # these two tell it from the others that it was pooled with
    attack: str = ""

    @property
    def title(self) -> str:
        return f"{self.attack} on {self.model}"

    @property
    def config(self) -> dict[str, Any]:
        return self.runs[0].config

    @functools.cached_property
    def classes(self) -> Tensor:
        classes: Tensor = torch.cat([run.targets for run in self.runs]).unique()
        return classes

    def by_class(self, values: Iterable[Tensor]) -> Tensor:
        """The mean over seeds, of one tensor for each run. A seed that was run twice counts once."""
        seeds = list({run.config["seed"] for run in self.runs})
        cells = [
            torch.searchsorted(self.classes, run.targets) * len(seeds) + seeds.index(run.config["seed"])
            for run in self.runs
        ]
        rows = torch.cat(list(values)).double()
        sums = rows.new_zeros((2, len(self.classes) * len(seeds), *rows.shape[1:]))
        sums[0].index_add_(0, torch.cat(cells), rows.nan_to_num())
        sums[1].index_add_(0, torch.cat(cells), (~rows.isnan()).double())
        return torch.nanmean((sums[0] / sums[1]).unflatten(0, (-1, len(seeds))), 1)

    @property
    def has_objective(self) -> bool:
        return all(run.objective_curve is not None for run in self.runs)

    def success_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Queries for each class, and the share of the climbs that had succeeded by then, as one row."""
        first = torch.cat([run.queries_to_success for run in self.runs]).sort().values.numpy()
        queries = np.linspace(0, max(float(run.curve_queries[-1]) for run in self.runs), 251)
        return queries, np.searchsorted(first, queries, "right")[None] / max(len(first), 1)

    def curves(self, field: str = "curve") -> tuple[Tensor, Tensor]:
        """Queries for each class, and every class's confidence at them. One that reached `stop_at` keeps its last."""
        queries = max((run.curve_queries for run in self.runs), key=lambda steps: float(steps[-1])).double()
        places = [torch.searchsorted(run.curve_queries.double(), queries, right=True) - 1 for run in self.runs]
        pairs = zip(self.runs, places, strict=True)
        return queries, self.by_class(getattr(run, field)[:, at.clamp(min=0)] for run, at in pairs)

    def metrics(self) -> Row:
        names = ("confidence", "success", "pcr", "queries")
        confidence, success, pcr, queries = (self.by_class(getattr(run, name) for run in self.runs) for name in names)
        return {
            "classes": len(self.classes),
            "seeds": len({run.config["seed"] for run in self.runs}),
            "runtime": Seconds(sum(sum(run.config["timings"].values()) for run in self.runs) / len(self.runs)),
            "median confidence": Percent(confidence.nanquantile(0.5)),
            "mean confidence": Percent(confidence.nanmean()),
            "Fooling-ASR": Percent(success.nanmean()),
            "median PCR": Percent(pcr.nanquantile(0.5)),
            "mean PCR": Percent(pcr.nanmean()),
            "median PCR of values": Percent(self.by_class(run.value_pcr for run in self.runs).nanquantile(0.5)),
            "queries": round(float(queries.mean())),
        } | ({"median objective": self._final_objective()} if self.has_objective else {})

    def _final_objective(self) -> Precise:
        return Precise(self.curves("objective_curve")[1][:, -1].nanquantile(0.5))

    def marks(self) -> list[str]:
        """What makes its figures unlike those of a whole black-box run in fp32."""
        precisions = sorted({str(run.config["precision"]).replace(SIFTED, "fp32") for run in self.runs})
        marks = [f"mixed precisions ({', '.join(precisions)})"] if len(precisions) > 1 else precisions
        marks = [mark for mark in marks if mark != "fp32"]
        if self.config.get("screened"):
            marks.append("screened" if self.config.get("sieve") else "screened in groups")
        if silent := sum(int(run.success.isnan().sum()) for run in self.runs):
            marks.append(f"no signal in {silent:,} of {sum(len(run.targets) for run in self.runs):,} climbs")
        return [*marks, "stopped early"] if any(run.config["stopped"] for run in self.runs) else marks


class Pool:
    def __init__(self, runs: Runs | None = None) -> None:
        self._groups: dict[str, Group] = {}
        self._variants: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)  # a config for each
        for result in () if runs is None else each_result(runs):
            self.add(result)

    def add(self, result: Result) -> int:
        """Returns the number of its group."""
        config = result.config
        cells = len(result) if "population" in config else None  # which sets each class's share of the queries
        start = digest_of({"": result.extras["start"]}) if config.get("init") == "given" else None
        cut_short = len(self._groups) if config["stopped"] else None  # such a run stays alone
        variant = self._variant_of(config)
        model = [config["model"], variant, result.activation]
        key = _text_of([*model, cut_short, cells, start, *map(config.get, _SETTINGS)])
        self._groups.setdefault(key, Group(result.labels, variant=variant)).runs.append(RunScores.of(result))
        return list(self._groups).index(key)

    def groups(self) -> list[Group]:
        groups = list(self._groups.values())
        models = [group.config["model"] for group in groups]
        for group, model in zip(groups, models, strict=True):
            group.model = _model_title(model, [other for other in models if other["name"] == model["name"]])
            group.attack = attack_title(group.config)
            if len(self._variants[_text_of(model)]) > 1:
                group.model += f", variant {group.variant + 1}"
        titles = collections.Counter(group.title for group in groups)
        for number, group in enumerate(groups, start=1):
            if titles[group.title] > 1:
                group.attack += f" #{number}"
        return groups

    def _variant_of(self, config: dict[str, Any]) -> int:
        known = self._variants[_text_of(config["model"])]
        for number, other in enumerate(known):
            if computes_the_same(other, config):
                if "signature" in config and "signature" not in other:
                    known[number] = config  # which tells later runs apart better
                return number
        known.append(config)
        return len(known) - 1


def _text_of(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def attack_title(config: dict[str, Any]) -> str:
    details = []
    if "population" in config:
        details.append(f"{config['population']:,} × {config['generations']:,}")
    elif config["attack"] == "spoof":
        details.append(f"T = {config['T']:,}")
        if config["init"] != "black":
            details.append(f"{config['init']} start")
        if config["levels"] != 256:
            details.append(f"{config['levels']} levels" if config["levels"] else "continuous")
    named = ("max_pixels", "stop_at", "objective", "stop_at_objective", "success")
    details += [f"{name} {config[name]}" for name in named if config.get(name) is not None]
    details += [mark for name, mark in _MARKS.items() if config.get(name)]
    if config.get("screened") and not config.get("sieve"):
        details.append("in groups")
    title: str = TITLES.get(config["attack"], config["attack"])
    return f"{title} ({', '.join(details)})" if details else title


def _model_title(model: dict[str, Any], namesakes: list[dict[str, Any]]) -> str:
    varying = {name for other in namesakes for name in model if other.get(name) != model[name]}
    details = [str(model["name"])]
    if "weights_sha256" in varying:
        details.append(f"weights {str(model['weights_sha256'])[:8]}")
    if varying & {"mean", "std"}:
        details.append("normalised" if model["mean"] else "not normalised")
    if "input_shape" in varying:
        details.append("×".join(map(str, model["input_shape"])))
    return ", ".join(details)


def comparison(groups: list[Group]) -> Table:
    rows = [{"model": g.model, "attack": g.attack, **g.metrics(), "marks": "; ".join(g.marks())} for g in groups]
    return Table("Comparison", rows, [f"{POOLING_NOTE} Runtime is for one run, and queries for one class."])
