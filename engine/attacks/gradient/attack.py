"""PGD or CW over any number of photographs, a batch at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...errors import SpoofError
from ...evaluate.gradient import SAMPLE_SIZE, gradient_backends
from ...evaluate.job import Job
from ...evaluate.placed import PlacedModel
from ...evaluate.protocol import GradientEvaluator
from ...models.classifier import Model, classifier_for
from ...models.labels import Targets
from ...photos.given import Given, as_batch, check_images, is_source, one_each, open_given, own_labels, read_all
from ...pixels import cast_values, unit_floats, unpack
from ...results.adversarial import Adversarial
from ...run.attack import Attack
from ...run.checkpoint import Saved
from ...run.memory import check_memory
from ...run.monitor import Status
from ...run.options import RunOptions, with_defaults
from ...run.rounds import Rounds
from ...run.runner import Run, open_run
from ...run.verdicts import score_alone
from ...run.workers import Message
from ...store import digest_of
from .descent import Descent, Method


def attack_images(
    method: Method, model: Model, images: Any, targets: Targets, labels: Targets | bool, options: RunOptions
) -> Adversarial:
    options = with_defaults(options, method.name)
    if (targets is None) == (labels is None):
        raise SpoofError("give targets, the classes to reach, or for an untargeted attack labels, the classes to leave")
    given = None if is_source(images) else Given(as_batch(images))
    with open_run(classifier_for(model, given.images.shape[1:]) if given else model, options) as run:
        classifier = run.classifier
        if not given:
            photos = open_given(images, classifier, labelled=labels is True)
            check_memory(2 * (photos.count or 0), classifier.input_shape, classifier.num_classes)
            given = read_all(photos)
        check_images(given.images, classifier)
        if labels is True:
            classes = own_labels(given, classifier)
        else:
            classes = one_each(labels if targets is None else targets, len(given.images), classifier)
        return run.perform(GradientAttack(run, method, given, classes, targeted=labels is None))


class GradientAttack(Attack[GradientEvaluator, Adversarial]):
    def __init__(self, run: Run, method: Method, given: Given, classes: Tensor, targeted: bool) -> None:
        clean, self._names = given.images, given.names
        model = PlacedModel(run.classifier.for_gradients(), run.device)
        job = Job(model, len(clean), method.iterations, run.options["batch_size"])
        identity: dict[str, Any] = {"classes to reach or leave": classes.tolist()}
        if run.checkpoint or run.workers.count > 1:
            identity["the images' hash"] = digest_of({"": clean.cpu()})
        config = {"attack": method.name, **method.settings(), "targeted": targeted}
        super().__init__(run, gradient_backends(unit_floats(clean[:SAMPLE_SIZE], run.device)), job, config, identity)
        self._method, self._clean, self._classes, self._targeted = method, clean, classes, targeted
        self._rounds = Rounds(run.workers)
        self._done = torch.zeros_like(classes, dtype=torch.bool)
        self._batch_size = 0
        self._under_way = 0  # iterations of the present batch
        self._rows = {name: torch.zeros_like(classes) for name in ("clean_predicted", "iterations")}
        self._rows |= {name: torch.zeros_like(classes, dtype=torch.float32) for name in ("l2", "linf")}
        self._rows["images"] = torch.empty(clean.shape, dtype=torch.uint8, device="cpu")

    def advance(self) -> Iterator[None]:
        rows = torch.arange(len(self._done), device="cpu")
        self._batch_size = self.scoring.evaluator().batch_size
        while not self.is_finished():
            yield from self._rounds.play(rows, ~self._done, self._batch_size, self._attack_batch, self._enter)

    def agree(self, stop: bool) -> bool:
        return self._rounds.agree(stop)

    def status(self) -> Status:
        most = self._method.iterations
        done = int(self._done.sum()) * most + self._under_way
        return Status(done, len(self._done) * most - done, unit="iterations")

    def is_finished(self) -> bool:
        return bool(self._done.all())

    def state(self) -> tuple[dict[str, Tensor], int]:
        rows = self._done.nonzero()[:, 0]
        return {"rows": rows} | {name: values[rows] for name, values in self._rows.items()}, 0

    def restore(self, saved: Saved) -> None:
        self._enter(saved.state)

    def outcome(self, config: dict[str, Any], alone: bool) -> Adversarial:
        """Of a run that was stopped, the images up to the first that is unfinished."""
        count = int(self._done.cumprod(0).sum())
        rows = {name: values[:count] for name, values in self._rows.items()}
        images = unpack(rows["images"])
        config |= {"iterations": int(rows["iterations"].sum()), "batch_size": self._batch_size}
        if self._names:
            config["photographs"] = self._names[:count]
        figures = (rows["clean_predicted"], self.final_logits(images, alone), rows["l2"], rows["linf"])
        return Adversarial(images, self._classes[:count], *figures, self.classifier.labels, config)

    def _attack_batch(self, rows: Tensor) -> Iterator[Message]:
        job, classes = self.scoring.job, self._classes[rows]
        clean = unit_floats(self._clean[rows], job.device)
        gradient = self.scoring.evaluator()
        descent = Descent(clean, classes.to(job.device), self._targeted, gradient, job.plain_logits, rows.tolist())
        iterations = torch.zeros_like(rows)
        for iterate in self._method.iterate(descent):
            iterations[iterate.rows] += 1
            self._under_way = int(iterations.sum())
            yield {}
        change = (descent.best - clean).flatten(1)
        yield {
            "rows": rows,
            "images": cast_values(descent.best, torch.uint8).cpu(),
            "clean_predicted": score_alone(job, clean).argmax(1),
            "iterations": iterations,
            "l2": change.norm(dim=1).cpu(),
            "linf": change.abs().amax(1).cpu(),
        }

    def _enter(self, news: Message) -> None:
        for name, values in self._rows.items():
            values[news["rows"]] = news[name]
        self._done[news["rows"]] = True
        self._under_way = 0
