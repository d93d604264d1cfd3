"""Queries per second and peak memory of each back end and its peers, each row in a process of its own."""

import contextlib
import dataclasses
import itertools
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch
from tabulate import tabulate

from ..attacks.spoof.attack import spoof
from ..errors import SpoofError, cause_of
from ..evaluate.job import Job
from ..evaluate.placed import PlacedModel
from ..evaluate.probe import clock
from ..evaluate.tables import EDITS
from ..integers import whole_number
from ..logs import logger
from ..models.classifier import Classifier
from ..models.description import summarise_model
from ..models.modes import arithmetic, isolated, resolve_device
from ..run.options import Metrics, with_defaults
from ..run.record import environment
from .peers import passes_of

PEERS = ("loop", "bare-compile", "bare-onnx")
USUAL_ROWS = (*PEERS, *(backend.name for backend in reversed(EDITS.backends)), "auto")
ROWS = (*USUAL_ROWS, "groups")  # which counts proposals, not queries
_WINDOWS = 5  # a row's time is cut into these, to show the spread
_LATE_CLIMBS = 4


@dataclasses.dataclass
class Setup:
    classifier: dict[str, Any]  # the arguments of `Classifier`
    device: str | None = None
    precision: str = "auto"
    batch_size: int | None = None
    targets: int | None = None
    seconds: float = 5
    after: int | None = None  # also time from this step of a climb on


def bench(setup: Setup, rows: Sequence[str] | None = None) -> dict[str, Any]:
    if unknown := set(rows or ()) - set(ROWS):
        raise SpoofError(f"the rows are {', '.join(ROWS)}, not {', '.join(sorted(unknown))}")
    with_defaults({"batch_size": setup.batch_size}, "bench")
    if not setup.seconds > 0:
        raise SpoofError(f"seconds must be above 0, not {setup.seconds}")
    device = resolve_device(setup.device)
    classifier = Classifier(**setup.classifier)
    classes = len(classifier.natural_labels)
    usual = min(classes, 1000 if device.type == "cuda" else 128)
    count = usual if setup.targets is None else whole_number("targets", setup.targets, 1, 100_000)
    setup = dataclasses.replace(setup, targets=count)
    spread = [row * classes // count for row in range(count)]
    starts: dict[str, dict[str, Any]] = {"early": {"targets": spread}}
    if setup.after is not None:
        few = spread[:: max(count // _LATE_CLIMBS, 1)][:_LATE_CLIMBS]
        logger.info("Climbing %d targets to step %d.", len(few), setup.after)
        late = spoof(classifier, setup.after, targets=few, seed=1, device=device)
        starts["late"] = {
            "targets": [few[row % len(few)] for row in range(count)],
            "init": late.images.numpy(),
        }
    report = {"model": classifier.describe(), **environment(device), "targets": count, "after": setup.after}
    del classifier
    measured = []
    for name in rows or USUAL_ROWS:
        logger.info("Timing %s.", name)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            try:
                measured.append(fresh.submit(_measure, name, setup, starts, torch.get_num_threads()).result())
            except BrokenProcessPool:
                measured.append({"row": name, "skipped": "its process died, perhaps for lack of memory"})
    return report | {"seconds": setup.seconds, "rows": measured}


def format_report(report: dict[str, Any]) -> str:
    rows = [row for row in report["rows"] if "skipped" not in row]
    bare = max((row["early"]["rate"] for row in rows if row["row"].startswith("bare")), default=None)
    phases = ["early", "late"] if report["after"] else ["early"]

    def speed(timing: dict[str, float] | None) -> list[str]:
        if timing is None:
            return ["", ""]
        ratio = f"{timing['rate'] / bare:.2f}×" if bare else ""
        return [f"{timing['rate']:,.1f} ({timing['low']:,.0f}–{timing['high']:,.0f})", ratio]

    table = [
        [row["row"], row["path"], *(cell for phase in phases for cell in speed(row.get(phase))),
         f"{row['warm_up_seconds']:.1f}", f"{row['peak_bytes'] / 1e9:.2f}"]
        for row in rows
    ]  # fmt: skip
    titles = {"early": "queries/s (range)", "late": f"after step {report['after']}"}
    speeds = [text for phase in phases for text in (titles[phase], "vs bare")]
    body = tabulate(table, ["", "path", *speeds, "warm-up s", "peak GB"], disable_numparse=True)
    notes = [f"{row['row']}: {row.get('skipped') or row['reason']}" for row in report["rows"]
             if "skipped" in row or row["row"] in ("auto", "delta")]  # fmt: skip
    machine = f"{report['hardware']}, {report['threads']} threads, {report['targets']:,} targets"
    return "\n".join([summarise_model(report["model"]), machine, "", body, *notes])


def time_passes(run: Callable[[], object], size: int, seconds: float, device: torch.device) -> dict[str, float]:
    for _ in range(2):
        run()
    marks = [(clock(device), 0.0)]
    while marks[-1][0] - marks[0][0] < seconds:
        passes = 8 if device.type == "cuda" else 1  # a GPU must not wait for the host between passes
        for _ in range(passes):
            run()
        marks.append((clock(device), marks[-1][1] + passes * size))
    return window_rates(marks) | {"batch": size}


def window_rates(marks: list[tuple[float, float]]) -> dict[str, float]:
    """From (seconds, queries) marks: the median and the range over a few windows."""
    edges = sorted({round(window * (len(marks) - 1) / _WINDOWS) for window in range(_WINDOWS + 1)})
    rates = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(marks[edge] for edge in edges)]
    return {"rate": statistics.median(rates), "low": min(rates), "high": max(rates)}


def _measure(name: str, setup: Setup, starts: dict[str, dict[str, Any]], threads: int) -> dict[str, Any]:
    torch.set_num_threads(threads)
    device = resolve_device(setup.device)
    classifier = Classifier(**setup.classifier)
    try:
        row = _peer(name, classifier, setup, device) if name in PEERS else _ours(name, classifier, setup, starts)
    except Exception as error:  # one row's failure must not cost the others
        return {"row": name, "skipped": cause_of(error)}
    return {"row": name, **row, "peak_bytes": _peak_bytes(device)}


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # Linux carries ru_maxrss over from the parent process; VmHWM is this program's own.
    with contextlib.suppress(OSError), open("/proc/self/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _peer(name: str, classifier: Classifier, setup: Setup, device: torch.device) -> dict[str, Any]:
    usual = "fp16" if device.type == "cuda" else "fp32"
    asked = setup.precision.removesuffix("+fp32")  # a bare model has no ties to score again
    precision = "fp32" if name == "loop" else usual if asked in ("auto", "fp8", "int16") else asked
    began = time.perf_counter()
    with isolated(), arithmetic(device, tf32=precision == "tf32"):
        job = Job(PlacedModel(classifier, device), setup.targets or 1, 1, setup.batch_size)
        passes = passes_of(name, job, precision)
        warm_up = time.perf_counter() - began
        trials = {size: time_passes(run, size, setup.seconds / 5, device)["rate"] for size, run in passes.items()}
        size = max(trials, key=trials.__getitem__)
        timing = time_passes(passes[size], size, setup.seconds, device)
    return {"path": f"{precision}, batch {size}", "early": timing, "warm_up_seconds": warm_up}


def _ours(backend: str, classifier: Classifier, setup: Setup, starts: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Through `spoof`, with the paper's T so that `auto` chooses as for a real run, stopped by a callback."""
    row: dict[str, Any] = {}
    for phase, start in starts.items():
        marks: list[tuple[float, float]] = []

        def mark(metrics: Metrics, marks: list[tuple[float, float]] = marks) -> bool:
            marks.append((metrics["seconds"], metrics["queries"]))
            return len(marks) > 3 and marks[-1][0] - marks[1][0] >= setup.seconds

        if "init" in start:
            start = start | {
                "init": torch.from_numpy(start["init"])[torch.arange(setup.targets or 1) % len(start["init"])]
            }
        config = spoof(
            classifier,
            backend="auto" if backend == "groups" else backend,
            screen=backend == "groups" and "groups",
            precision="auto" if backend == "reference" else setup.precision,
            device=setup.device,
            batch_size=setup.batch_size,
            callback=mark,
            callback_every=setup.seconds / 25,
            progress=False,
            **start,
        ).config
        # The first mark may fall within the warm-up, and the last is the closing call.
        row[phase] = window_rates(marks[1:-1] if len(marks) > 3 else [(0, 0), marks[-1]])
        row.setdefault("warm_up_seconds", config["timings"]["setup"])
        row |= {"path": f"{config['backend']} {config['precision']}", "reason": config["backend_reason"]}
    return row
