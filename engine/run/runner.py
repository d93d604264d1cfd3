"""The one runner: it gives a `Search` its checkpoints, signals, callbacks, progress and recovery."""

import contextlib
import os
import signal
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import SpoofError, cause_of, check_function
from ..evaluate.probe import clock
from ..logs import logger
from ..models.classifier import Classifier, Model, as_classifier, unprobed
from ..models.modes import CPU, arithmetic, evaluating, isolated, resolve_device
from ..models.onnx import OnnxModel, has_cuda_provider
from ..models.state import preserved
from .checkpoint import Checkpoint, Saved
from .meter import CapReached, Meter
from .monitor import Monitor
from .options import FoolingOptions
from .paid import is_paid, metered
from .record import environment
from .search import Search
from .series import Series
from .signals import HeldSignals
from .workers import Workers


@dataclass(frozen=True)
class Run:
    classifier: Classifier
    device: torch.device
    options: FoolingOptions
    workers: Workers
    checkpoint: Checkpoint | None  # only the first worker has it
    began: float
    series: Series

    @property
    def meter(self) -> Meter | None:
        return self.classifier.model if isinstance(self.classifier.model, Meter) else None

    def perform[Outcome](self, search: Search[Outcome]) -> Outcome:
        """Run the search to its end, or until it is stopped, losing no work on the way."""
        self.workers.require_same_job(search.settings | {"the budget": search.budget})
        own = self.checkpoint and self.checkpoint.load(search.settings, search.budget)
        saved = Saved(*self.workers.share(*(own or ({}, {}))))
        if saved.state:
            reached = f" at step {saved.notes['reached']:,}" if search.budget else ""
            logger.info("Resuming from the checkpoint%s.", reached)
        search.resume(saved)
        return _Supervisor(self, search, saved.notes).supervise()


@contextlib.contextmanager
def open_run(model: Model, options: FoolingOptions) -> Iterator[Run]:
    began = time.perf_counter()
    device = resolve_device(options["device"])
    folder = options["checkpoint"]
    every = options["callback_every"]
    check_function("callback", options["callback"], "metrics")
    if not (isinstance(every, int | float) and every >= 0):
        raise SpoofError(f"callback_every must be 0 seconds or more, not {every!r}")
    if not isinstance(folder, Checkpoint | str | os.PathLike | None):
        raise SpoofError(f"checkpoint must be a folder, not {folder!r}")
    with contextlib.ExitStack() as scope:
        scope.enter_context(isolated())
        if device.type == "cuda":
            scope.enter_context(torch.cuda.device(device))
        series = options["series"] or Series()
        checkpoint = folder if folder is None or isinstance(folder, Checkpoint) else Checkpoint(folder)
        classifier = series.classifier or unprobed(model)
        if is_paid(classifier, options, series, checkpoint):
            if checkpoint:
                scope.enter_context(checkpoint)  # its lock keeps a second run from spending too
            classifier = scope.enter_context(metered(classifier, options, device, series, checkpoint))
        elif not series.classifier:
            classifier = as_classifier(classifier, options["batch_size"])
        if series.classifier:
            classifier.probe_queries = 0  # the first run has counted them
        series.classifier = classifier
        device = device_for(classifier, options["device"])
        workers = Workers(options["distributed"], device)
        checkpoint = scope.enter_context(checkpoint) if checkpoint and workers.leads else None
        scope.enter_context(preserved(classifier.model))
        scope.enter_context(evaluating(classifier.model))
        scope.enter_context(arithmetic(device, tf32=options["precision"] == "tf32"))
        try:
            yield Run(classifier, device, options, workers, checkpoint, began, series)
        except torch.OutOfMemoryError as error:
            if hasattr(error, "result"):
                raise
            raise SpoofError(f"this job does not fit in the memory of {device}: {cause_of(error)}") from error


def device_for(classifier: Classifier, asked: str | torch.device | None) -> torch.device:
    if asked is None and classifier.pinned:
        return classifier.probed_on
    if asked is None and isinstance(classifier.model, OnnxModel) and not has_cuda_provider():
        return CPU
    return resolve_device(asked)


class _Supervisor[Outcome]:
    def __init__(self, run: Run, search: Search[Outcome], earlier: dict[str, Any]) -> None:
        self._run, self._search = run, search
        self._id = earlier.get("id") or uuid.uuid4().hex  # ties a result to its checkpoint
        self._earlier_timings = earlier.get("timings", {})
        self._ready = clock(run.device)
        self._searched: float | None = None
        self._is_spent = False

    def supervise(self) -> Outcome:
        search = self._search
        saves = self._run.options["checkpoint"] is not None
        held = HeldSignals([signal.SIGINT, signal.SIGTERM] if saves else [signal.SIGINT])
        with self._rescuing(), held:
            stopped = self._drive(held)
        if held.caught and (saves or not search.has_partial_result):
            signal.raise_signal(held.caught)  # all that can be kept is on disk: let the signal do what it would have
        if stopped and not search.has_partial_result:
            raise SystemExit(128 + (held.caught or signal.SIGTERM))
        cause = None
        if stopped and held.caught:
            logger.warning("Interrupted: the result holds only the work done so far.")
            cause = "signal"
        elif stopped:
            cause = "max_queries" if self._is_spent else "callback"
        with self._rescuing():
            return search.result(self._record(cause), alone=False)

    def _drive(self, held: HeldSignals) -> bool:
        """Whether it stopped early."""
        run, search = self._run, self._search
        stop = stopped = False
        with contextlib.closing(Monitor(search.status, run.options, run.workers.leads)) as monitor:
            for _ in self._steps():
                newly = not stop and (monitor.look() or held.caught is not None)
                stop = stop or newly
                # On a signal, write before waiting for the other workers, who may be gone.
                if run.checkpoint and (run.checkpoint.due or (newly and run.workers.count > 1)):
                    self._save()
                if stop if run.workers.count == 1 else search.agree(stop):
                    stopped = not search.is_finished()
                    break
            stopped |= self._is_spent
            self._searched = clock(run.device)
            self._save(finished=not stopped)
            monitor.look(last=True)
        return stopped

    def _steps(self) -> Iterator[None]:
        while True:
            try:
                yield from self._search.advance()
                return
            except CapReached:
                self._is_spent = True
                return
            except torch.OutOfMemoryError:
                if not self._search.recover():
                    raise

    def _save(self, finished: bool = False) -> None:
        if self._run.checkpoint:
            state, own = self._search.save()
            notes = {"settings": self._search.settings, "budget": self._search.budget, "reached": 0, **own}
            notes |= {"finished": finished, "id": self._id, "timings": self._timings()}
            self._run.checkpoint.save(Saved(state, notes))

    @contextlib.contextmanager
    def _rescuing(self) -> Iterator[None]:
        """Keep what can be kept, without hiding the error that ended the run."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            with contextlib.suppress(Exception):
                self._save()
            if self._search.has_partial_result:
                with contextlib.suppress(Exception):
                    vars(error)["result"] = self._search.result(self._record("error"), alone=True)
                    error.add_note("The work so far is this exception's `result` attribute.")
            raise

    def _timings(self) -> dict[str, float]:
        own = {"setup": self._ready - self._run.began, "search": (self._searched or time.perf_counter()) - self._ready}
        return {name: seconds + self._earlier_timings.get(name, 0) for name, seconds in own.items()}

    def _record(self, stopped: str | None) -> dict[str, Any]:
        record = {"id": self._id, "stopped": stopped, "workers": self._run.workers.count, "timings": self._timings()}
        return record | environment(self._run.device)
