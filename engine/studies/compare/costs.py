"""What it cost each climb of one run to get there: a few numbers a row, and no images."""

import hashlib
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...attacks.goal import Goal
from ...display.summary import class_title, never_moved
from ...errors import SpoofError
from ...results.result import Result

# A cost is infinite if the climb never got there, and NaN if the attack does not show it.
COSTS = ("queries to success", "pixels to success", "queries to threshold", "pixels to threshold")
FIELDS = (*COSTS, "confidence", "budget", "no signal", "needed no attack", "rested", "never moved")


class Target(NamedTuple):
    """What climbs of different runs must have in common to be paired."""

    number: int
    start: Hashable
    repeat: int


class Costs(NamedTuple):
    config: dict[str, Any]
    rows: NDArray[np.int64]  # places among the targets of all the runs
    values: NDArray[np.float64]  # a column for each of the FIELDS
    resolution: float  # of the queries to the threshold


def costs_of(result: Result, threshold: float, known: dict[Target, tuple[int, str]]) -> Costs:
    """`known` has each target's place and title, and gains this run's new ones."""
    config, scale = result.config, result.queries_a_step
    confidence = result.confidence
    if confidence.isnan().all():
        raise SpoofError(f"the run on {config['model']['name']} with seed {config['seed']} has no class scores")
    success = result.first_success.double().masked_fill(result.first_success < 0, math.inf)
    steps = torch.stack([success, _steps_to(result, threshold)], 1)
    pixels = torch.full_like(steps, math.nan)
    if "log_steps" in result.extras:
        pixels = result.pixels_at(steps.nan_to_num(posinf=0).long()).double().where(steps.isfinite(), math.inf)
    rested = _rested(result)
    going = result.queries[~rested]
    whole = config["T"] if "T" in config else config["generations"] * scale
    budget = float(going.min()) if config["stopped"] and len(going) else whole
    if not budget:
        raise SpoofError(f"the run on {config['model']['name']} stopped before every target had begun: resume it")
    given = result.needed_no_attack & ("photographs" in config)
    columns = [steps[:, 0] * scale, pixels[:, 0], steps[:, 1] * scale, pixels[:, 1], confidence]
    columns += [torch.full_like(success, budget), result.no_signal, given, rested]
    columns.append(never_moved(result.accepted, result.queries, config) & ~result.success)
    gaps = [] if "log_odds" in result.extras else result.history.steps.diff().tolist()
    values = torch.stack([column.double() for column in columns], 1).numpy()
    return Costs(config, _places_of(result, known), values, max(gaps, default=1) * (scale if gaps else 1))


def _steps_to(result: Result, threshold: float) -> Tensor:
    """An untargeted climb gets there when that much confidence has left the label."""
    history = result.history
    confidence = 1 - history.confidence.double() if result.untargeted else history.confidence
    steps = history.steps.double().where(confidence >= threshold, math.inf).amin(1)
    if "log_odds" not in result.extras:
        return steps
    log = result.climb_log
    reached = (result.extras["log_odds"] >= Goal(stop_at=threshold).stop_odds).nonzero()[:, 0]
    rows = torch.searchsorted(log.offsets, reached, right=True) - 1
    return steps.scatter_reduce(0, rows, log.effective_steps[reached].double(), "amin")


def _rested(result: Result) -> Tensor:
    """The climbs that their own stopping rule ended."""
    config = result.config
    rested = torch.zeros_like(result.success)
    if config["stop_at"] == "success":
        rested |= result.first_success >= 0
    elif config["stop_at"]:
        rested |= (1 - result.confidence if result.untargeted else result.confidence) >= config["stop_at"]
    if "stop_at_objective" in config:
        rested |= result.extras["objective"] >= config["stop_at_objective"]
    return rested


def _places_of(result: Result, known: dict[Target, tuple[int, str]]) -> NDArray[np.int64]:
    starts: list[Hashable] = [None]
    if result.config.get("init") == "given":
        starts = [hashlib.sha256(image.contiguous().numpy().data).digest() for image in result.extras["start"]]
    names = result.config.get("photographs")
    seen: dict[Target, int] = {}
    places = []
    for row, number in enumerate(result.targets.tolist()):
        first = Target(number, starts[row % len(starts)], 0)
        seen[first] = repeat = seen.get(first, -1) + 1
        if (target := first._replace(repeat=repeat)) not in known:
            title = class_title(result.labels, number)
            known[target] = len(known), f"{names[row]}: {title}" if names else title
        places.append(known[target][0])
    return np.array(places)
