"""Time the forms that a GPU executor can take, as far as the job repays it, and remember the fastest for this card.

The forms are each convolution's tiling, and whether cheap stages write a journal. All make the same sums.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import torch

from ...integers import power_of_two
from ...kernels.dispatch import compile_together, triton
from ..probe import clock
from ..waves import USUAL_ACCEPTANCE
from .gpu import GpuExecutor
from .gpu_memory import largest_window

_SHARE = 0.05  # of the job's likely time, that tuning may take
_LEAST_SECONDS = 2  # about one compilation
_REPEATS = 5


class Knob(NamedTuple):
    name: str  # with all that its best setting depends on
    settings: Sequence[object]  # the default first
    apply: Callable[..., None]
    work: Callable[[], object]  # what to time


def seconds_to_spend(executor: GpuExecutor, queries: int) -> float:
    """From counts, so that a short job times nothing."""
    likely = queries * (executor.plan.multiply_adds(windowed=True) / 1e14 + 5e-4 / executor.slots)
    return _SHARE * likely if _SHARE * likely >= _LEAST_SECONDS else 0


def tune(executor: GpuExecutor, seconds: float) -> None:
    """Take what is remembered, and time the rest, the heaviest first, for that long. It spoils the bases."""
    path = _cache_of(executor.device)
    deadline = monotonic() + seconds
    known = _read(path)
    run_step = _stepper(executor)
    has_stepped = False
    for knob in _knobs(executor, run_step):
        names = list(map(str, knob.settings))
        best = known.get(knob.name)
        if best not in names and monotonic() < deadline:
            if not has_stepped:
                compile_together(run_step)
                run_step()  # lays out the windows
                has_stepped = True
            best = known[knob.name] = str(_fastest(knob, executor.device))
            _write(path, _read(path) | {knob.name: best})
        if best in names:
            knob.apply(knob.settings[names.index(best)])
    compile_together(run_step)


def seconds_of(work: Callable[[], object], device: torch.device, repeats: int = _REPEATS) -> float:
    work()
    began = clock(device)
    for _ in range(repeats):
        work()
    return (clock(device) - began) / repeats


def _fastest(knob: Knob, device: torch.device) -> object:
    def work_in_each_setting() -> None:
        for setting in knob.settings:
            knob.apply(setting)
            knob.work()

    compile_together(work_in_each_setting)
    times = []
    for setting in knob.settings:
        knob.apply(setting)
        try:
            times.append(seconds_of(knob.work, device))
        except triton.OutOfResources:  # more shared memory than this card has
            times.append(math.inf)
    times[0] *= 0.98  # so that noise seldom displaces the default
    return knob.settings[times.index(min(times))]


def _knobs(executor: GpuExecutor, run_step: Callable[[], None]) -> list[Knob]:
    plan, knobs = executor.plan, []
    context = f"Triton {triton.__version__}, {executor.precision}, {power_of_two(executor.slots)} slots"
    for number in sorted(executor.tilings, key=lambda number: -plan.stage_multiply_adds(number, windowed=True)):
        stage = plan.stages[number]
        assert stage.weight is not None
        activation = stage.activation and stage.activation.name
        layer = [*stage.weight.shape, largest_window(plan, number), stage.addend is not None, activation]
        apply = functools.partial(executor.tilings.__setitem__, number)
        work = functools.partial(executor.run_stage, number)
        knobs.append(Knob(f"{context}, tiling of {layer}", executor.tilings_for(number), apply, work))
    if executor.recomputable:
        network = hashlib.sha256("".join(knob.name for knob in knobs).encode()).hexdigest()[:12]
        knobs.insert(0, Knob(f"{context}, journals of {network}", (False, True), executor.keep_journals, run_step))
    return knobs


def _stepper(executor: GpuExecutor) -> Callable[[], None]:
    """A pass over random proposals, of which the usual share is accepted."""
    shape = (executor.slots // executor.rows, executor.rows)
    generator = torch.Generator().manual_seed(0)
    index = torch.randint(executor.plan.canvas_values, shape, generator=generator, device="cpu").to(executor.device)
    change = torch.full((*shape, *executor.plan.box), 0.01, dtype=torch.float32, device=executor.device)
    accepts = torch.rand(executor.rows, generator=generator, device="cpu") < 1 - (1 - USUAL_ACCEPTANCE) ** shape[0]
    depth = accepts.long().sub(1).to(executor.device)

    def run_step() -> None:
        executor.propagate(index, change)
        executor.commit(depth)

    return run_step


def _cache_of(device: torch.device) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "spoof-engine")
    card = re.sub(r"\W+", "-", torch.cuda.get_device_name(device))
    return Path(os.environ.get("SPOOF_CACHE") or usual, f"{card}.json")


def _read(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):  # it is only a cache
        return {}


def _write(path: Path, choices: dict[str, str]) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        own = path.with_suffix(f".{os.getpid()}")  # several workers may tune at once
        own.write_text(json.dumps(choices, indent=1))
        own.replace(path)
