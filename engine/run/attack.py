"""A `Search` on one model: what identifies it, its back end, and the record and verdicts of its result."""

import contextlib
from abc import abstractmethod
from typing import Any, Protocol

import torch
from torch import Tensor

from ..display.summary import no_signal_notice
from ..errors import SpoofError
from ..evaluate.backend import Route, Table
from ..evaluate.job import Job
from ..evaluate.protocol import Evaluator
from ..logs import logger
from ..models.description import summarise_model
from .checkpoint import Saved
from .meter import CapReached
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
    rows = 0  # final images
    first_round = 0  # queries that it takes to begin every row, beyond those that are `rescored`

    def __init__(self, run: Run, table: Table[E], job: Job, config: dict[str, Any], identity: dict[str, Any]) -> None:
        """`config` goes into the result. A checkpoint must match it, and `identity` too."""
        self.run, self.classifier = run, job.model.classifier
        self.scoring: Scoring[E] = run.series.scoring or Scoring(table, job, run.options)
        if run.series.scoring:
            self.scoring.job.model.probe_queries = 0  # the first run has counted them
        run.series.scoring = self.scoring
        self._config = config
        self._model = self.classifier.describe()
        self.budget = config[self.budget_name] if self.budget_name else 0
        self.settings = {name: value for name, value in config.items() if name != self.budget_name} | identity
        self.settings |= model_settings(self.classifier, self._model)
        self.settings |= Route(run.options["backend"], run.options["precision"])._asdict()

    @abstractmethod
    def state(self) -> tuple[dict[str, Tensor], int]:
        """What a checkpoint holds, and the furthest step of the budget in it."""

    @abstractmethod
    def restore(self, saved: Saved) -> None: ...

    @abstractmethod
    def outcome(self, config: dict[str, Any], alone: bool) -> Outcome:
        """Its logits come from `final_logits`."""

    def rescored(self) -> int:
        """How many images the rest of the search scores beyond its queries, on a plain callable."""
        return 0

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
            if self.run.classifier.opaque:
                self._announce_cost(is_new=not saved.state)

    def _announce_cost(self, is_new: bool) -> None:
        meter, filled = self.run.meter, self.classifier.least_batch  # at worst, a call is filled up for one image
        final = filled * (self.rows + self.classifier.final_checks)
        cost = filled * (self.status().remaining * (self.scoring.job.speculation or 1) + self.rescored()) + final
        if not meter:
            logger.info("From here, this run shows the model at most %s images.", f"{cost:,}")
            return
        meter.reserve = final
        short = max(self.first_round, self.rescored() + self.rows) - meter.room
        if is_new and short > 0:
            least = (meter.cap or 0) + int(short) * self.run.series.size
            raise SpoofError(f"max_queries={meter.cap:,} is too small to begin every target: give {least:,} or more")
        left = meter.room + meter.reserve
        plan = f"{cost:,} more" if cost <= left else f"{max(left, 0):,} more, of the {cost:,} that it may need"
        logger.warning("The model has seen %s images, and this run will show it at most %s.", f"{meter.spent:,}", plan)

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
        if meter := self.run.meter:
            outcome.config |= {"max_queries": meter.cap, "queries_paid": meter.spent}
        if self.run.workers.leads and not alone and outcome.no_signal.any():
            logger.warning("%s", no_signal_notice(outcome.no_signal))
        return outcome

    def final_logits(self, images: Tensor, alone: bool) -> Tensor:
        """The plain model's verdict, which the workers share out. NaN if, after an error, it gives none."""
        job, workers = self.scoring.job, self.run.workers
        logits = torch.full((len(images), self.classifier.width), torch.nan, device="cpu")
        if alone:
            with contextlib.suppress(Exception, KeyboardInterrupt):
                logits[:] = score_alone(job, images)
            return logits
        if meter := self.run.meter:
            meter.reserve = 0
            with contextlib.suppress(CapReached), meter.asking_again("final"):
                return checked_verdicts(job, images).float()
            logger.warning("No queries are left to score the final images again: their scores are the search's own.")
            return score_alone(job, images).float()
        own = images.tensor_split(workers.count)[workers.rank]
        parts = workers.exchange({"logits": checked_verdicts(job, own) if len(own) else logits[:0]})
        return torch.cat([part["logits"].float().cpu() for part in parts])
