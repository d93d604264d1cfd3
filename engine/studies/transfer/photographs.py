"""The transfer study on photographs: choose them, and attack each model."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...attacks.gradient.descent import Descent, Method
from ...display.landings import NEVER, picture_name
from ...display.pictures import file_name, write_images
from ...errors import SpoofError
from ...evaluate.choose import candidates, choose
from ...evaluate.gradient import SAMPLE_SIZE, gradient_backends
from ...evaluate.job import Job
from ...evaluate.placed import PlacedModel
from ...evaluate.protocol import GradientEvaluator
from ...logs import logger
from ...models.confidence import EXP, is_zero
from ...photos import check_agreement
from ...pixels import unpack
from ...results.files import writing_to
from ...results.transfer import Transfer
from ...run.checkpoint import Saved
from ...run.monitor import Status
from ...run.record import model_settings
from ...run.rounds import Rounds
from ...run.runner import Run, device_for
from ...run.scoring import Scoring
from ...run.search import Search
from ...run.workers import Message
from .first_transfers import FirstTransfers
from .model_set import ModelSet, Scorers
from .records import PENDING, PhotoRecords

_JUDGED_AT_ONCE = {"cpu": 16, "cuda": 256}


class Plan(NamedTuple):
    methods: list[Method]
    sources: list[int]
    limit: int | None
    seed: int
    image_folder: Path | None


class PhotoStudy(Search[Transfer]):
    has_partial_result = False

    def __init__(self, run: Run, models: ModelSet, scorers: Scorers, records: PhotoRecords, plan: Plan) -> None:
        self._run, self._models, self._scorers, self._records, self._plan = run, models, scorers, records, plan
        self._rounds = Rounds(run.workers)
        self._status = Status(0, 0, unit="photographs")
        self._notes: dict[str, Any] = {"seconds": 0, "routes": {}}
        self._count = 0  # of the photographs that it took to keep enough
        self._scoring: dict[tuple[int, int], Scoring[GradientEvaluator]] = {}  # of the attack and source under way
        self._finished = False
        self._config = {"images": "photographs", "labelled": records.photos.labelled, "seed": plan.seed}
        self._config |= {"attacks": {method.name: method.settings() for method in plan.methods}}
        # The limit and the sources may change from one run to the next.
        self.settings = self._config | {"attacks": [method.name for method in plan.methods]}
        self.settings |= {f"{m.name}'s {name}": value for m in plan.methods for name, value in m.settings().items()}
        self.settings["saving images"] = True if plan.image_folder else None
        self.settings["the number of models"] = len(models.names)
        for number, (classifier, model) in enumerate(zip(models.classifiers, models.config["models"], strict=True), 1):
            self.settings |= model_settings(classifier, model, number)
        self.settings |= {"backend": run.options["backend"], "precision": run.options["precision"]}
        run.workers.require_same_job({"photographs": len(records.kept), "limit": plan.limit, "sources": plan.sources})

    def resume(self, saved: Saved) -> None:
        run = self._run
        if saved.state:
            self._records.restore(
                saved.state, run.workers.share({}, bool(run.checkpoint and run.checkpoint.replace))[1]
            )
            self._notes = {name: saved.notes[name] for name in self._notes}
        sample = self._images(torch.arange(len(self._records.kept), device="cpu")[:2])
        for job in (self._job(source, 2, 1) for source in self._plan.sources):  # refuse before any long work
            table = gradient_backends(sample.to(job.device))
            try:
                choose(table, job, "reference", "fp32")
            except SpoofError as error:
                advice = "To keep it as a victim only, name the other models as the sources"
                raise SpoofError(f"{error}. {advice}") from error
            candidates(table, job, run.options["backend"], run.options["precision"])

    def advance(self) -> Iterator[None]:
        if not self._count:
            yield from self._choose()
        records, plan = self._records, self._plan
        kept = records.kept[: self._count].nonzero()[:, 0]
        most = self._iterations_left(kept)
        if self._status.unit != "iterations":
            self._status = Status(0, most, unit="iterations")
            if self._run.workers.leads and most:
                logger.info("Attacking %s photographs, for at most %s iterations.", f"{len(kept):,}", f"{most:,}")
        for cell in ((attack, source) for attack in range(len(plan.methods)) for source in plan.sources):
            while (pending := records.fooled_at[kept, *cell] == PENDING).any():
                size = self._scoring_of(cell, kept).evaluator().batch_size
                work = functools.partial(self._attack_batch, cell)
                yield from self._rounds.play(kept, pending, size, work, records.enter)
                self._progress(self._status.remaining - self._iterations_left(kept))  # the others', and the unneeded
        self._finished = True

    def recover(self) -> bool:
        for scoring in self._scoring.values():
            scoring.shrink()
        return bool(self._scoring)

    def agree(self, stop: bool) -> bool:
        return self._rounds.agree(stop)

    def status(self) -> Status:
        return self._status

    def is_finished(self) -> bool:
        return self._finished

    def save(self) -> Saved:
        return Saved(self._records.state(), self._notes)

    def result(self, record: dict[str, Any], alone: bool) -> Transfer:
        del record["stopped"]
        seconds = self._notes["seconds"] + sum(record.pop("timings").values())  # 0.2.0's checkpoints hold the first
        config = self._config | self._models.config | {"sources": self._plan.sources}
        config["saves_images"] = bool(self._plan.image_folder)
        config |= {"routes": self._notes["routes"], "seconds": seconds} | record
        names = [self._records.name(row) for row in range(self._count)]
        return Transfer(self._records.first(self._count), names, self._models.labels, config)

    def _choose(self) -> Iterator[None]:
        """Judge the clean photographs until enough are kept."""
        records = self._records
        limit = self._plan.limit or len(records.kept)
        said = torch.full((len(self._models.names), len(records.kept)), -1, dtype=torch.int32, device="cpu")

        def enter(news: Message) -> None:
            records.enter(news)
            said[:, news["rows"]] = news["said"].int()
            self._progress(len(news["rows"]))

        rows = (~records.judged).nonzero()[:, 0]
        size = _JUDGED_AT_ONCE[self._run.device.type]
        self._status = Status(0, len(rows), unit="photographs")
        while (pending := ~records.judged[rows]).any() and records.kept[: rows[pending][0]].sum() < limit:
            yield from self._rounds.play(rows, pending, size, self._judge_batch, enter)
        if records.photos.labelled and (fresh := said[0] >= 0).any():
            records.judged[fresh] = False  # if they are refused, the checkpoint must not let a second try through
            for name, answers in zip(self._models.names, said, strict=True):
                check_agreement(records.label[fresh], answers[fresh].long(), name)
            records.judged[fresh] = True
        kept = records.kept.nonzero()[:, 0]
        if not len(kept):
            test = "gets right; are the labels the models' own?" if records.photos.labelled else "agrees on"
            raise SpoofError(f"among {len(records.kept):,} photographs, there is none that every model {test}")
        self._count = int(kept[limit - 1]) + 1 if len(kept) >= limit else len(records.kept)

    def _judge_batch(self, rows: Tensor) -> Iterator[Message]:
        (levels, labels), checksum = self._records.read(rows)
        images = unpack(levels)
        said = torch.stack([self._scorers.logits(model, images).argmax(1) for model in range(len(self._models.names))])
        labels = labels if self._records.photos.labelled else said[0]
        kept = (said == labels).all(0) & (labels != self._scorers.fooling_class)
        yield {"rows": rows, "label": labels, "kept": kept, "checksum": checksum, "said": said}

    def _scoring_of(self, cell: tuple[int, int], kept: Tensor) -> Scoring[GradientEvaluator]:
        if cell not in self._scoring:
            method, source = self._plan.methods[cell[0]], cell[1]
            job = self._job(source, len(kept), method.iterations)
            table = gradient_backends(self._images(kept[:SAMPLE_SIZE]).to(job.device))
            self._scoring = {cell: Scoring(table, job, self._run.options)}
            self._scoring[cell].evaluator()
            routes = self._notes["routes"]
            name = f"{method.name} on {self._models.names[source]}"
            earlier = routes[name].split(", ") if name in routes else []  # a resumed study may take another
            routes[name] = ", ".join(dict.fromkeys([*earlier, str(self._scoring[cell].route)]))
        return self._scoring[cell]

    def _attack_batch(self, cell: tuple[int, int], rows: Tensor) -> Iterator[Message]:
        records, scoring = self._records, self._scoring[cell]
        job, (attack, source) = scoring.job, cell
        clean, targets = self._images(rows).to(job.device), records.targets(rows).to(job.device)
        descent = Descent(clean, targets, True, scoring.evaluator(), job.plain_logits, records.seeds(rows))
        transfers = FirstTransfers(descent, records.label[rows], source, self._scorers)
        for iterate in self._plan.methods[attack].iterate(descent):
            self._progress(len(iterate.rows))
            yield {}
            transfers.observe(iterate)
        _require_signal(job, descent, transfers.fooled_at == NEVER)
        found = transfers.events
        place = torch.tensor(cell, device="cpu")
        events = torch.cat([rows[found[:, :1]], place.expand(len(found), 2), found[:, 1:]], 1).int()
        last = transfers.last if self._plan.methods[attack].ends_at_last_iterate else descent.best
        said = torch.stack([self._scorers.logits(model, last).argmax(1) for model in range(len(self._models.names))], 1)
        self._save_images(cell, rows, last)
        yield {"rows": rows, "cell": place, "fooled_at": transfers.fooled_at, "events": events, "last_said": said.int()}

    def _save_images(self, cell: tuple[int, int], rows: Tensor, images: Tensor) -> None:
        if self._plan.image_folder:
            attack, source = self._plan.methods[cell[0]].name, cell[1]
            folder = self._plan.image_folder / f"{attack}-on-{source}-{file_name(self._models.names[source])}"
            with writing_to(folder):
                write_images(images.cpu(), [picture_name(self._records.name(row)) for row in rows.tolist()], folder)

    def _images(self, rows: Tensor) -> Tensor:
        return unpack(self._records.read(rows)[0].images)

    def _job(self, source: int, rows: int, steps: int) -> Job:
        classifier = self._models.classifiers[source].for_gradients()
        options = self._run.options
        return Job(
            PlacedModel(classifier, device_for(classifier, options["device"])), rows, steps, options["batch_size"]
        )

    def _iterations_left(self, kept: Tensor) -> int:
        pending = (self._records.fooled_at[kept][..., self._plan.sources] == PENDING).sum((0, 2))
        return sum(int(count) * method.iterations for count, method in zip(pending, self._plan.methods, strict=True))

    def _progress(self, count: int) -> None:
        done, remaining = self._status.done, self._status.remaining
        self._status = self._status._replace(done=done + count, remaining=remaining - count)


def _require_signal(job: Job, descent: Descent, failed: Tensor) -> None:
    """The tables would count an attack that had nothing to follow as the source's robustness."""
    classifier = job.model.classifier
    if classifier.activation != EXP or not failed.any():
        return
    rows = failed.to(job.device)
    own = job.plain_logits(descent.best[rows]).gather(1, descent.classes[rows, None])
    if is_zero(own, EXP).any():
        raise SpoofError(
            f"an attack on {classifier.name} had no signal, since its target's probability stayed at zero: "
            "give that model's logits, or name the other models as the sources"
        )
