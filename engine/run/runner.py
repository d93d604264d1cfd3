"""What all attacks share around their search: set-up, progress, checkpoints, signals and the record."""

import contextlib
import os
import signal
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..attacks.spoof.wave import Objective
from ..display.summary import no_signal_notice
from ..errors import SpoofError, cause_of, check_function
from ..evaluate.choose import Choice, Route, check_request, choose
from ..evaluate.job import Job
from ..evaluate.probe import clock
from ..logs import logger
from ..models.classifier import Classifier, Model, as_classifier, summarise_model
from ..models.confidence import SOFTMAX
from ..models.modes import CPU, arithmetic, evaluating, isolated, resolve_device
from ..models.onnx import OnnxModel, has_cuda_provider
from ..models.state import preserved
from ..results.result import Result
from .checkpoint import Checkpoint, Saved
from .monitor import Callback, Monitor, Status
from .record import environment, scores_record
from .signals import HeldSignals
from .verdicts import checked_verdicts, score_alone
from .workers import Workers

CheckpointLike = Checkpoint | str | os.PathLike[str] | None


@dataclass
class Options:
    backend: str = "auto"
    precision: str = "auto"
    device: str | torch.device | None = None
    checkpoint: CheckpointLike = None
    callback: Callback | None = None
    callback_every: float = 1.0
    progress: bool | None = None
    distributed: bool = False


class Search(Protocol):
    def advance(self) -> Iterator[None]:
        """Do the work, yielding often, at points where the other methods may be called."""

    def agree(self, stop: bool) -> bool:
        """Whether all workers stop now, given whether this one wants to."""

    def status(self) -> Status: ...

    def state(self) -> tuple[dict[str, Tensor], int]:
        """What a checkpoint holds, and the furthest step in it."""

    def result(self, config: dict[str, Any], alone: bool) -> Result:
        """The work so far. After an error it is made `alone`: the model or other workers may be gone."""


class Run:
    def __init__(self, classifier: Classifier, device: torch.device, options: Options, began: float) -> None:
        self.classifier, self.device, self.options, self._began = classifier, device, options, began
        self.workers = Workers(options.distributed, device)
        self.checkpoint: Checkpoint | None = None
        self.route, self.reason = Route("reference", "fp32"), "asked for"
        self._earlier: dict[str, Any] = {}

    def resume(self, job: Job, config: dict[str, Any], identity: dict[str, Any], budget: int) -> dict[str, Tensor]:
        """The checkpoint's state, or none. `config` and `identity` are what must match it."""
        check_request(job, self.options.backend, self.options.precision)
        self.job, self._config, self._budget = job, config, budget
        self._model = self.classifier.describe()
        self._settings = {name: value for name, value in config.items() if name not in ("T", "generations")}
        self._settings |= identity | {name: value for name, value in self._model.items() if name != "name"}
        self._settings |= {"backend": self.options.backend, "precision": self.options.precision}
        self._settings["the model's output"] = {"sample": self.classifier.sample_scores}  # all that 0.2.0 kept
        self._settings["the model's scores"] = {"signature": self.classifier.signature}  # code is in no hash
        self.workers.require_same_job(self._settings | {"the budget": budget})
        saved = self.checkpoint and self.checkpoint.load(self._settings, budget)
        state, self._earlier = self.workers.share(*(saved or ({}, {})))
        self._id = self._earlier.get("id") or uuid.uuid4().hex  # ties a result to its checkpoint
        if state:
            logger.info("Resuming from the checkpoint at step %s.", f"{self._earlier['reached']:,}")
        return state

    @property
    def resumes_other_scores(self) -> bool:
        """Whether the checkpoint is one of 0.2.0, which divided any model's probabilities by their sum."""
        is_old = bool(self._earlier) and "the model's scores" not in self._earlier["settings"]
        return is_old and self.classifier.activation != SOFTMAX

    def identify(self, targets: Tensor, objective: Objective | None) -> dict[str, Any]:
        """The objective's value on fixed logits tells it from others, where its name may not."""
        identity: dict[str, Any] = {"targets": targets.tolist()}
        if objective and (self.checkpoint or self.workers.count > 1):
            rows = torch.arange(64, device=self.device)
            logits = (rows[:, None] + torch.arange(self.classifier.num_classes, device=self.device) ** 2).float().sin()
            logits = logits * 2.0 ** (rows[:, None] % 8 - 3) + (rows[:, None] % 5 - 2)  # from flat to very sure
            value = torch.as_tensor(objective(logits, targets.to(self.device)[rows % len(targets)])).nan_to_num(0, 0, 0)
            identity["the objective's value"] = {"sample": value.flatten().tolist()}
        return identity

    def choose(self) -> Choice:
        """`auto` decides once: for all workers, and for a resumed run unless that grows or moves."""
        earlier, asked = self._earlier, (self.options.backend, self.options.precision)
        kept = (earlier.get("budget"), earlier.get("device")) == (self._budget, self.device.type)
        choice = self.build(*(earlier["route"] if kept else asked))
        route, reason = self.workers.share({}, [choice.route, earlier["reason"] if kept else choice.explain()])[1]
        self.route, self.reason = Route(*route), reason
        return choice if choice.route == self.route else self.build(*route)

    def build(self, backend: str, precision: str) -> Choice:
        while True:
            try:
                return choose(self.job, backend, precision)
            except torch.OutOfMemoryError:
                self.job.shrink()

    def supervise(self, search: Search) -> Result:
        """Run the search to its end, or until it is stopped, losing no work on the way."""
        self._ready = time.perf_counter()
        self._searched: float | None = None
        options, leads = self.options, self.workers.rank == 0
        if leads:
            logger.info("%s\nRunning on %s: %s.", summarise_model(self._model), self.device, self.route)
        monitor = Monitor(
            search.status,
            leads and options.progress,
            options.callback if leads else None,
            options.callback_every,
        )
        held = HeldSignals(signal.SIGINT, *([signal.SIGTERM] if options.checkpoint is not None else []))
        try:
            with held, contextlib.closing(monitor):
                stopped = self._drive(search, monitor, held)
        except (Exception, KeyboardInterrupt) as error:
            self._rescue(search, error)
            raise
        if held.caught and (options.checkpoint is not None):
            signal.raise_signal(held.caught)  # the work is on disk: let the signal do what it would have
        if held.caught and stopped:
            logger.warning("Interrupted: the result holds only the work done so far.")
        cause = None if not stopped else "signal" if held.caught else "callback"
        try:
            result = search.result(self._record(cause), alone=False)
        except (Exception, KeyboardInterrupt) as error:
            self._rescue(search, error)
            raise
        result.config["probe_queries"] = self._probe_queries()  # now with the checks of the final images
        if leads and result.no_signal.any():
            logger.warning("%s", no_signal_notice(result.no_signal))
        return result

    def final_logits(self, images: Tensor, alone: bool) -> Tensor:
        """The plain model's verdict, which the workers share out. NaN if, after an error, it gives none."""
        logits = torch.full((len(images), self.classifier.num_classes), torch.nan, device="cpu")
        if alone:
            with contextlib.suppress(Exception, KeyboardInterrupt):
                logits[:] = score_alone(self.job, images)
            return logits
        own = images.tensor_split(self.workers.count)[self.workers.rank]
        parts = self.workers.exchange({"logits": checked_verdicts(self.job, own) if len(own) else logits[:0]})
        return torch.cat([part["logits"].float().cpu() for part in parts])

    def _drive(self, search: Search, monitor: Monitor, held: HeldSignals) -> bool:
        stop = stopped = False
        for _ in search.advance():
            asked = stop
            stop = monitor.look() or stop or held.caught is not None
            # On a signal, write before waiting for the other workers, who may be gone.
            if self.checkpoint and (self.checkpoint.due or (stop and not asked and self.workers.count > 1)):
                self._save(search)
            if stopped := search.agree(stop):
                break
        self._searched = clock(self.device)
        stopped = stopped and search.status().remaining > 0
        self._save(search, finished=not stopped)
        monitor.look(last=True)
        return stopped

    def _save(self, search: Search, finished: bool = False) -> None:
        if self.checkpoint:
            state, reached = search.state()
            notes = {
                "settings": self._settings,
                "budget": self._budget,
                "reached": reached,
                "finished": finished,
            }
            notes |= {"id": self._id, "route": self.route, "reason": self.reason, "device": self.device.type}
            self.checkpoint.save(Saved(state, notes | {"timings": self._timings()}))

    def _rescue(self, search: Search, error: BaseException) -> None:
        """Keep what can be kept, without hiding the error that ended the run."""
        with contextlib.suppress(Exception):
            self._save(search)
        with contextlib.suppress(Exception):
            error.result = search.result(self._record("error"), alone=True)  # type: ignore[attr-defined]
            error.add_note("The work so far is this exception's `result` attribute.")

    def _timings(self) -> dict[str, float]:
        own = {
            "setup": self._ready - self._began,
            "search": (self._searched or time.perf_counter()) - self._ready,
        }
        return {name: seconds + self._earlier.get("timings", {}).get(name, 0) for name, seconds in own.items()}

    def _probe_queries(self) -> int:
        return self.classifier.probe_queries + self.job.probe_queries

    def _record(self, stopped: str | None) -> dict[str, Any]:
        return self._config | {
            "id": self._id,
            "stopped": stopped,
            "model": self._model,
            **scores_record(self.classifier),
            "backend": self.route.backend,
            "precision": self.route.precision,
            "backend_reason": self.reason,
            "batch_size": self.job.batch_size,
            "workers": self.workers.count,
            "probe_queries": self._probe_queries(),
            "timings": self._timings(),
            **environment(self.device),
        }


def device_for(classifier: Classifier, asked: str | torch.device | None) -> torch.device:
    if asked is None and classifier.pinned:
        return classifier.probed_on
    if asked is None and isinstance(classifier.model, OnnxModel) and not has_cuda_provider():
        return CPU
    return resolve_device(asked)


@contextlib.contextmanager
def open_run(model: Model, options: Options) -> Iterator[Run]:
    began, device = time.perf_counter(), resolve_device(options.device)
    check_function("callback", options.callback, "metrics")
    if not (isinstance(options.callback_every, int | float) and options.callback_every >= 0):
        raise SpoofError(f"callback_every must be 0 seconds or more, not {options.callback_every!r}")
    if not isinstance(options.checkpoint, Checkpoint | str | os.PathLike | None):
        raise SpoofError(f"checkpoint must be a folder, not {options.checkpoint!r}")
    with contextlib.ExitStack() as scope:
        scope.enter_context(isolated())
        if device.type == "cuda":
            scope.enter_context(torch.cuda.device(device))
        classifier = as_classifier(model)
        device = device_for(classifier, options.device)
        run = Run(classifier, device, options, began)
        if (given := options.checkpoint) is not None and run.workers.rank == 0:
            run.checkpoint = scope.enter_context(given if isinstance(given, Checkpoint) else Checkpoint(given))
        scope.enter_context(preserved(classifier.model))
        scope.enter_context(evaluating(run.classifier.model))
        scope.enter_context(arithmetic(device, tf32=options.precision == "tf32"))
        try:
            yield run
        except torch.OutOfMemoryError as error:
            if hasattr(error, "result"):
                raise
            raise SpoofError(f"this job does not fit in the memory of {device}: {cause_of(error)}") from error
