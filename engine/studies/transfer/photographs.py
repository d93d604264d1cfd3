"""The transfer study on photographs: choose them, attack each model, and lose no work on the way."""

import contextlib
import dataclasses
import signal
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...attacks.gradient.descent import Descent, Method
from ...display.landings import NEVER
from ...errors import SpoofError
from ...evaluate.gradient import SAMPLE_SIZE, Gradient, check_request
from ...evaluate.job import Job
from ...integers import ceil_div
from ...logs import logger
from ...models.confidence import EXP, is_zero
from ...photos import Photos, check_agreement
from ...pixels import unpack
from ...results.transfer import Transfer
from ...run.checkpoint import Saved
from ...run.monitor import progress_bar
from ...run.record import environment
from ...run.runner import Run, device_for
from ...run.signals import HeldSignals
from .first_transfers import watch
from .model_set import ModelSet
from .records import PENDING, PhotoRecords

_JUDGED_AT_ONCE = {"cpu": 16, "cuda": 256}
_CHECKS_A_SOURCE = 10  # about how often a victim sees a photograph


class _Signalled(Exception):
    pass


@dataclasses.dataclass
class Plan:
    methods: list[Method]
    sources: list[int]
    limit: int | None
    seed: int
    backend: str
    precision: str
    batch_size: int | None


class PhotoStudy:
    def __init__(self, run: Run, panel: ModelSet, photos: Photos, plan: Plan) -> None:
        self._run, self._panel, self._plan, self._began = run, panel, plan, time.perf_counter()
        classes = len(panel.classifiers[0].natural_labels)
        self._book = PhotoRecords(photos, plan.seed, classes, len(plan.methods), len(panel.names))
        self._config = {"images": "photographs", "labelled": photos.labelled, "seed": plan.seed}
        self._config |= {"attacks": {method.name: method.settings() for method in plan.methods}}
        # All that a checkpoint must match. The limit and the sources may change.
        self._settings = self._config | {"attacks": [method.name for method in plan.methods]}
        self._settings |= {f"{m.name}'s {name}": value for m in plan.methods for name, value in m.settings().items()}
        self._settings["the number of models"] = len(panel.names)
        for number, (model, classifier) in enumerate(zip(panel.config["models"], panel.classifiers, strict=True), 1):
            self._settings |= {f"model {number}'s {name}": value for name, value in model.items() if name != "name"}
            self._settings[f"model {number}'s output"] = {"sample": classifier.sample_scores}
            self._settings[f"model {number}'s scores"] = {"signature": classifier.signature}
        self._settings |= {"backend": plan.backend, "precision": plan.precision}
        run.workers.require_same_job(
            self._settings | {"photographs": photos.count, "limit": plan.limit, "sources": plan.sources}
        )
        saved = run.checkpoint and run.checkpoint.load(self._settings, 0)
        state, earlier = run.workers.share(*(saved or ({}, {})))
        self._notes = earlier or {"id": uuid.uuid4().hex, "seconds": 0, "routes": {}}
        if state:
            self._book.restore(state, run.workers.share({}, bool(run.checkpoint and run.checkpoint.replace))[1])
            logger.info("Resuming from the checkpoint.")

    def perform(self, scope: contextlib.ExitStack) -> Transfer:
        plan, book, run = self._plan, self._book, self._run
        sample = unpack(book.read(torch.arange(min(2, len(book.kept)), device="cpu"))[0].images)
        expected = min(len(book.kept), plan.limit or len(book.kept)) // run.workers.count + 1
        expected *= 1 + _CHECKS_A_SOURCE * len(plan.sources) * len(plan.methods)
        self._panel.open(scope, run.options.device, expected, plan.batch_size)
        for job in (self._job(source, 2, 1) for source in plan.sources):  # refuse before any long work
            try:
                Gradient(job, sample, "reference")
            except SpoofError as error:
                raise SpoofError(
                    f"{error}. To keep it as a victim only, name the other models as the sources"
                ) from error
            check_request(job.classifier, job.device, plan.backend, plan.precision)
        self._held, finished = (
            HeldSignals(*[signal.SIGINT, signal.SIGTERM] * (run.options.checkpoint is not None)),
            False,
        )
        with self._held:
            try:
                with contextlib.suppress(_Signalled):
                    count = self._choose()
                    self._attack(book.kept[:count].nonzero()[:, 0])
                    finished = True
            finally:
                self._save(finished)
        if self._held.caught:
            signal.raise_signal(self._held.caught)  # the work is on disk: let the signal do what it would have
        if not finished:
            raise SystemExit(128 + (self._held.caught or signal.SIGTERM))
        config = self._config | self._panel.config | {"sources": plan.sources, "id": self._notes["id"]}
        config |= {"routes": self._notes["routes"], "seconds": self._seconds(), "workers": run.workers.count}
        names = [book.name(row) for row in range(count)]
        return Transfer(book.records(count), names, self._panel.labels, config | environment(run.device))

    def _choose(self) -> int:
        """Judge the clean photographs until enough are kept, and return how many that took."""
        book, limit = self._book, self._plan.limit or len(self._book.kept)
        said = torch.full((len(self._panel.names), len(book.kept)), -1, dtype=torch.int32, device="cpu")

        def judge(rows: Tensor) -> dict[str, Tensor]:
            (levels, labels), checksum = book.read(rows)
            images = unpack(levels)
            answers = torch.stack([self._panel.logits(model, images).argmax(1) for model in range(len(said))])
            labels = labels if book.photos.labelled else answers[0]
            return {
                "rows": rows,
                "label": labels,
                "kept": (answers == labels).all(0),
                "checksum": checksum,
                "said": answers,
            }

        def enter(news: dict[str, Tensor]) -> None:
            book.enter(news)
            said[:, news["rows"]] = news["said"].int()
            self._progress.update(len(news["rows"]))

        unjudged = (~book.judged).nonzero()[:, 0]
        batches = unjudged.split(_JUDGED_AT_ONCE[self._run.device.type]) if len(unjudged) else ()
        with self._bar(len(unjudged), "photographs"):
            self._share_out(batches, judge, enter, lambda rows: int(book.kept[: rows[0]].sum()) >= limit)
        if book.photos.labelled and (fresh := said[0] >= 0).any():
            book.judged[fresh] = False  # if they are refused, the checkpoint must not let a second try through
            for name, answers in zip(self._panel.names, said, strict=True):
                check_agreement(book.label[fresh], answers[fresh].long(), name)
            book.judged[fresh] = True
        kept = book.kept.nonzero()[:, 0]
        if not len(kept):
            test = "gets right; are the labels the models' own?" if book.photos.labelled else "agrees on"
            raise SpoofError(f"among {len(book.kept):,} photographs, there is none that every model {test}")
        return int(kept[limit - 1]) + 1 if len(kept) >= limit else len(book.kept)

    def _attack(self, kept: Tensor) -> None:
        plan, book = self._plan, self._book
        cells = [(attack, source) for attack in range(len(plan.methods)) for source in plan.sources]
        pending = {cell: kept[book.fooled_at[kept, *cell] == PENDING] for cell in cells}
        most = sum(len(rows) * plan.methods[attack].iterations for (attack, _), rows in pending.items())
        if self._run.workers.rank == 0 and most:
            logger.info("Attacking %s photographs, for at most %s iterations.", f"{len(kept):,}", f"{most:,}")
        with self._bar(most // self._run.workers.count, "iterations"):
            for cell, rows in pending.items():
                if len(rows):
                    self._attack_cell(*cell, rows, kept)

    def _attack_cell(self, attack: int, source: int, pending: Tensor, kept: Tensor) -> None:
        book, method, workers = self._book, self._plan.methods[attack], self._run.workers
        job = self._job(source, len(kept), method.iterations)
        gradient = Gradient(
            job, unpack(book.read(kept[:SAMPLE_SIZE])[0].images), self._plan.backend, self._plan.precision
        )
        routes, cell_name = self._notes["routes"], f"{method.name} on {self._panel.names[source]}"
        earlier = routes.get(cell_name, str(gradient.route)).split(", ")  # a resumed study may take another
        routes[cell_name] = ", ".join(dict.fromkeys([*earlier, str(gradient.route)]))

        def attack_batch(rows: Tensor) -> dict[str, Tensor]:
            clean, before = unpack(book.read(rows)[0].images.to(job.device)), self._progress.n
            descent = Descent(
                clean, book.targets(rows).to(job.device), True, gradient, job.plain_logits, book.seeds(rows)
            )
            try:
                fooled_at, found = watch(method, descent, book.label[rows], source, self._panel, self._tick)
            except torch.OutOfMemoryError:
                gradient.shrink()
            else:
                _require_signal(job, descent, fooled_at == NEVER)
                self._progress.update(before + len(rows) * method.iterations - self._progress.n)  # what was not needed
                cell = torch.tensor([attack, source], device="cpu")
                events = torch.cat([rows[found[:, :1]], cell.expand(len(found), 2), found[:, 1:]], 1).int()
                return {"rows": rows, "cell": cell, "fooled_at": fooled_at, "events": events}
            return attack_share(rows)

        def attack_share(rows: Tensor) -> dict[str, Tensor]:
            parts = [attack_batch(part) for part in rows.split(gradient.batch_size)]
            return parts[0] | {
                name: torch.cat([part[name] for part in parts]) for name in ("rows", "fooled_at", "events")
            }

        size = min(workers.share({}, gradient.batch_size)[1], ceil_div(len(pending), workers.count))
        self._share_out(pending.split(size), attack_share, book.enter)

    def _share_out(
        self, batches: Sequence[Tensor], work: Callable[[Tensor], dict[str, Tensor]],
        enter: Callable[[dict[str, Tensor]], None], enough: Callable[[Tensor], bool] = lambda _: False,
    ) -> None:  # fmt: skip
        """In rounds of one batch a worker, after each of which all know the same."""
        workers, checkpoint = self._run.workers, self._run.checkpoint
        for first in range(0, len(batches), workers.count):
            if enough(batches[first]):
                return
            own, news = first + workers.rank, {}
            with contextlib.suppress(_Signalled):
                news = work(batches[own]) if own < len(batches) else {}
            if self._held.caught:
                self._save()  # before waiting for the other workers, who may be gone
            for heard in filter(None, workers.exchange(news)):
                enter(heard)
            if workers.any(bool(self._held.caught)):
                raise _Signalled
            if checkpoint and checkpoint.due:
                self._save()

    def _job(self, source: int, rows: int, steps: int) -> Job:
        classifier = self._panel.classifiers[source].for_gradients()
        return Job(classifier, device_for(classifier, self._run.options.device), rows, steps, self._plan.batch_size)

    def _bar(self, total: int, unit: str) -> Any:
        self._progress = progress_bar(self._run.workers.rank == 0 and self._run.options.progress, total, unit=unit)
        return contextlib.closing(self._progress)

    def _tick(self, count: int) -> None:
        self._progress.update(count)
        if self._held.caught:
            raise _Signalled

    def _seconds(self) -> float:
        return float(self._notes["seconds"] + time.perf_counter() - self._began)

    def _save(self, finished: bool = False) -> None:
        if self._run.checkpoint:
            notes = {"settings": self._settings, "budget": 0, "reached": 0, "finished": finished}
            self._run.checkpoint.save(Saved(self._book.state(), self._notes | notes | {"seconds": self._seconds()}))


def _require_signal(job: Job, descent: Descent, failed: Tensor) -> None:
    """The tables would count an attack that had nothing to follow as the source's robustness."""
    if job.classifier.activation != EXP or not failed.any():
        return
    rows = failed.to(job.device)
    own = job.plain_logits(descent.best[rows]).gather(1, descent.classes[rows, None])
    if is_zero(own, EXP).any():
        raise SpoofError(
            f"an attack on {job.classifier.name} had no signal, since its target's probability stayed at zero: "
            "give that model's logits, or name the other models as the sources"
        )
