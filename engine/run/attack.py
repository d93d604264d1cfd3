"""A `Search` on one model: what identifies it, its back end, and the record and verdicts of its result."""

import contextlib
from abc import abstractmethod
from typing import Any, Protocol

import torch
from torch import Tensor

from ..display.summary import no_signal_notice
from ..evaluate.backend import Route, Table
from ..evaluate.job import Job
from ..evaluate.protocol import Evaluator
from ..logs import logger
from ..models.classifier import summarise_model
from .checkpoint import Saved
from .record import model_settings, scores_record
from .runner import Run
from .scoring import Scoring
from .search import Search
from .verdicts import checked_verdicts, score_alone


class Scored(Protocol):
    config: dict[str, Any]

    @property
    def no_signal(self) -> Tensor: ...


class Attack[E: Evaluator, Outcome: Scored](Search[Outcome]):
    """Supply `advance`, `agree`, `status` and the three abstract methods here."""

    budget_name: str | None = None  # the key in `config` that may grow from one run to the next

    def __init__(self, run: Run, table: Table[E], job: Job, config: dict[str, Any], identity: dict[str, Any]) -> None:
        """`config` goes into the result. A checkpoint must match it, and `identity` too."""
        self.run, self.classifier = run, job.model.classifier
        self.scoring = Scoring(table, job, run.options)
        self._config = config
        self._model = self.classifier.describe()
        self.budget = config[self.budget_name] if self.budget_name else 0
        self.settings = {name: value for name, value in config.items() if name != self.budget_name} | identity
        self.settings |= model_settings(self.classifier, self._model) | self.scoring.route._asdict()

    @abstractmethod
    def state(self) -> tuple[dict[str, Tensor], int]:
        """What a checkpoint holds, and the furthest step of the budget in it."""

    @abstractmethod
    def restore(self, saved: Saved) -> None: ...

    @abstractmethod
    def outcome(self, config: dict[str, Any], alone: bool) -> Outcome:
        """Its logits come from `final_logits`."""

    def resume(self, saved: Saved) -> None:
        """`auto` decides once: for all workers, and for a resumed run unless that grows or moves."""
        scoring, notes = self.scoring, saved.notes
        if saved.state:
            self.restore(saved)
            if (notes["budget"], notes["device"]) == (self.budget, self.run.device.type):
                scoring.take(Route(*notes["route"]), notes["reason"])
        scoring.evaluator()
        route, reason = self.run.workers.share({}, [scoring.route, scoring.reason])[1]
        scoring.take(Route(*route), reason)
        scoring.evaluator()
        if self.run.workers.leads:
            logger.info("%s\nRunning on %s: %s.", summarise_model(self._model), self.run.device, scoring.route)

    def recover(self) -> bool:
        self.scoring.shrink()
        return True

    def save(self) -> Saved:
        state, reached = self.state()
        notes = {"route": self.scoring.route, "reason": self.scoring.reason, "device": self.run.device.type}
        return Saved(state, notes | {"reached": reached})

    def result(self, record: dict[str, Any], alone: bool) -> Outcome:
        scoring = self.scoring
        config = self._config | {"model": self._model} | scores_record(self.classifier) | scoring.route._asdict()
        config |= {"backend_reason": scoring.reason, "batch_size": scoring.job.batch_size} | record
        outcome = self.outcome(config, alone)
        outcome.config["probe_queries"] = self.classifier.probe_queries + scoring.job.model.probe_queries
        if self.run.workers.leads and not alone and outcome.no_signal.any():
            logger.warning("%s", no_signal_notice(outcome.no_signal))
        return outcome

    def final_logits(self, images: Tensor, alone: bool) -> Tensor:
        """The plain model's verdict, which the workers share out. NaN if, after an error, it gives none."""
        job, workers = self.scoring.job, self.run.workers
        logits = torch.full((len(images), self.classifier.num_classes), torch.nan, device="cpu")
        if alone:
            with contextlib.suppress(Exception, KeyboardInterrupt):
                logits[:] = score_alone(job, images)
            return logits
        own = images.tensor_split(workers.count)[workers.rank]
        parts = workers.exchange({"logits": checked_verdicts(job, own) if len(own) else logits[:0]})
        return torch.cat([part["logits"].float().cpu() for part in parts])
