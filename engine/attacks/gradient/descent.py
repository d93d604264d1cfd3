"""What PGD and CW share: one batch of photographs under attack, and the run around it."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from ...arrays import adopt
from ...display.summary import no_signal_notice
from ...errors import SpoofError
from ...evaluate.gradient import SAMPLE_SIZE, Gradient
from ...evaluate.job import Job
from ...evaluate.probe import clock
from ...logs import logger
from ...models.classifier import Classifier, Model
from ...models.labels import Targets, as_list
from ...pixels import cast_values, in_unit_range, unpack
from ...results.adversarial import Adversarial
from ...run.monitor import progress_bar
from ...run.record import environment, scores_record
from ...run.runner import Options, open_run
from ...run.verdicts import checked_verdicts, score_alone


class Iterate(NamedTuple):
    rows: Tensor  # of the batch, on the CPU
    images: Tensor  # 8-bit values in [0, 1]
    logits: Tensor  # in the gradient's precision


@dataclasses.dataclass
class Descent:
    """`classes` are to be reached if `targeted`, and otherwise to be left."""

    clean: Tensor
    classes: Tensor
    targeted: bool
    gradient: Gradient
    plain_logits: Callable[[Tensor], Tensor]
    numbers: Sequence[int]  # one for each image, which seeds it

    def __post_init__(self) -> None:
        self.wanted = torch.ones(len(self.clean), dtype=torch.bool, device="cpu")  # a watcher may clear these
        self.best = to_levels(self.clean)
        self._best_margin = self.clean.new_full((len(self.clean),), -torch.inf)

    def margin(self, logits: Tensor, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """How far past the boundary each image is, in logits, and the gradient of that by the logits."""
        own = torch.zeros_like(logits).scatter_(1, self.classes[rows, None], 1)
        rival, place = logits.masked_fill(own.bool(), -torch.inf).max(1, keepdim=True)
        sign = 1 if self.targeted else -1
        return sign * (logits.gather(1, self.classes[rows, None]) - rival)[:, 0], sign * own.scatter(1, place, -1)

    def keep_furthest(self, images: Tensor, margin: Tensor, rows: Tensor | slice) -> None:
        better = margin >= self._best_margin[rows]
        self.best[rows] = images.where(better.view(-1, 1, 1, 1), self.best[rows])
        self._best_margin[rows] = margin.where(better, self._best_margin[rows])

    def places(self, active: Tensor) -> Tensor | slice:
        """An index for these rows. While all are active, it neither copies nor waits for the device."""
        return slice(None) if active.all() else active.nonzero()[:, 0].to(self.clean.device)


class Method(Protocol):
    name: ClassVar[str]

    @property
    def iterations(self) -> int:
        """The most that an image gets."""

    def settings(self) -> dict[str, Any]: ...

    def iterate(self, descent: Descent) -> Iterator[Iterate]:
        """Yield after each iteration, and leave the answer in `descent.best`."""


def to_levels(images: Tensor) -> Tensor:
    return unpack(cast_values(images, torch.uint8))


def positive(name: str, number: Any, most: float = torch.inf, or_zero: bool = False) -> float:
    """`number` as a float, if it is in range."""
    try:
        value = float(number)
    except (TypeError, ValueError) as error:
        raise SpoofError(f"{name} must be a number, not {number!r}") from error
    if not ((0 < value < torch.inf and value <= most) or (or_zero and value == 0)):
        limit = f" and at most {most:g}: pixels are in [0, 1], so write 8 / 255 for 8 levels" * (most == 1)
        raise SpoofError(f"{name} is {number}, but must be {'0 or more' if or_zero else 'above 0'}{limit}")
    return value


def attack_images(
    method: Method, model: Model, images: Any, targets: Targets, labels: Targets, *, backend: str, precision: str,
    device: str | torch.device | None, batch_size: int | None, progress: bool | None,
) -> Adversarial:  # fmt: skip
    if (targets is None) == (labels is None):
        raise SpoofError("give targets, the classes to reach, or for an untargeted attack labels, the classes to leave")
    began = time.perf_counter()
    images = _as_batch(images)
    if not isinstance(model, Classifier | str | os.PathLike):
        model = Classifier(model, images.shape[1:])
    with open_run(model, Options(device=device)) as run:
        classifier, targeted = run.classifier.for_gradients(), labels is None
        clean = _checked_images(images, classifier)
        classes = _one_each(targets if targeted else labels, len(clean), classifier)
        job = Job(classifier, run.device, len(clean), method.iterations, batch_size)
        gradient = Gradient(job, _floats(clean[:SAMPLE_SIZE], run.device), backend, precision)
        made = torch.empty(clean.shape, dtype=torch.float32, device="cpu")
        before = torch.empty_like(classes)
        l2, linf = torch.empty((2, len(clean)), dtype=torch.float32, device="cpu")
        ready, first, iterations = clock(run.device), 0, 0
        with contextlib.closing(progress_bar(progress, len(clean) * method.iterations, unit="iterations")) as bar:
            while first < len(clean):
                rows = slice(first, first + gradient.batch_size)
                batch = _floats(clean[rows], run.device)
                numbers = range(len(clean))[rows]
                descent = Descent(batch, classes[rows].to(run.device), targeted, gradient, job.plain_logits, numbers)
                try:
                    for iterate in method.iterate(descent):
                        iterations += len(iterate.rows)
                        bar.update(len(iterate.rows))
                except torch.OutOfMemoryError:
                    gradient.shrink()
                    continue
                made[rows] = descent.best
                before[rows] = score_alone(job, batch).argmax(1)
                change = (descent.best - batch).flatten(1)
                l2[rows], linf[rows] = change.norm(dim=1), change.abs().amax(1)
                first += len(batch)
                bar.update(max(first * method.iterations - bar.n, 0))
        searched = clock(run.device)
        logits = checked_verdicts(job, made).float()
        config = {"attack": method.name, **method.settings(), "targeted": targeted, "iterations": iterations}
        config |= {"model": classifier.describe(), **gradient.route._asdict(), "batch_size": gradient.batch_size}
        config |= scores_record(classifier)
        config |= {"timings": {"setup": ready - began, "search": searched - ready}, **environment(run.device)}
    found = Adversarial(made, classes, before, logits, l2, linf, classifier.labels, config)
    if found.no_signal.any():
        logger.warning("%s", no_signal_notice(found.no_signal))
    return found


def _floats(images: Tensor, device: torch.device) -> Tensor:
    """A private copy, which is an ordinary tensor even if the caller's was made in inference mode."""
    return unpack(images.to(device)).to(torch.float32, copy=True, memory_format=torch.contiguous_format).clamp_(0, 1)


def _as_batch(images: Any) -> Tensor:
    try:
        given = torch.as_tensor(adopt(images)).detach()
    except (TypeError, RuntimeError, ValueError) as error:
        raise SpoofError(f"images must be one N×C×H×W tensor or array, not this {type(images).__name__}") from error
    if given.ndim not in (3, 4):
        raise SpoofError(f"images must be shaped N×C×H×W, not {tuple(given.shape)}")
    return given[None] if given.ndim == 3 else given


def _checked_images(given: Tensor, classifier: Classifier) -> Tensor:
    if given.shape[1:] != classifier.input_shape or not len(given):
        raise SpoofError(
            f"{classifier.name} takes images shaped {('N', *classifier.input_shape)}, not {tuple(given.shape)}"
        )
    if given.dtype is not torch.uint8 and not (given.is_floating_point() and in_unit_range(given)):
        low, high = map(float, given.aminmax())
        raise SpoofError(
            f"images must be uint8, or floats in [0, 1] and not normalised; these span {low:.5g} to {high:.5g}"
        )
    return given


def _one_each(given: Targets, count: int, classifier: Classifier) -> Tensor:
    alone = isinstance(given, str) or getattr(given, "ndim", None) == 0 or not hasattr(given, "__iter__")
    classes = classifier.targets(as_list(given))
    if len(classes) != count and not alone:
        raise SpoofError(f"there are {len(classes):,} classes for {count:,} images: give one each, or one for all")
    return classes.expand(count).clone()
