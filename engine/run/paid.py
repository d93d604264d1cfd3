"""A model under `max_queries`: a black box behind a `Meter`, from its first probe on."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import SpoofError
from ..models.classifier import Classifier, Model
from ..models.loading import Loaded
from ..models.modes import converted, evaluating
from ..models.probe import PROBE_IMAGES, probe_images
from ..models.randomness import REPEATS
from ..models.repeatable import Checks
from .checkpoint import Checkpoint
from .meter import LEDGER_FILE, CapReached, Meter
from .options import FoolingOptions
from .series import Series

_FIRST_PROBES = 2 * PROBE_IMAGES + 1 + REPEATS + 1  # together, one, each alone, the repeats, and the witness
_SAME_MODEL = 1e-3  # of the scores' size


def is_paid(options: FoolingOptions, series: Series, checkpoint: Checkpoint | None) -> bool:
    """A run that was begun under a cap goes on counting without one."""
    folder = _folder(series, checkpoint)
    return options["max_queries"] is not None or bool(folder and (folder / LEDGER_FILE).exists())


@contextlib.contextmanager
def metered(
    model: Model, options: FoolingOptions, device: torch.device, series: Series, checkpoint: Checkpoint | None
) -> Iterator[Classifier]:
    """The model as a probed classifier of a `Meter`."""
    if options["distributed"]:
        raise SpoofError("max_queries is counted by one process, so it takes no workers")
    cap = options["max_queries"]
    if cap is not None and cap // series.size <= _FIRST_PROBES:
        raise SpoofError(f"max_queries={cap:,} is too small: probing the model alone takes {_FIRST_PROBES}")
    given = series.classifier or (model if isinstance(model, Classifier) else Classifier(model, probe_now=False))
    meter = given.model if isinstance(given.model, Meter) else Meter(_as_function(given.model, device))
    with meter.opened(_folder(series, checkpoint), cap, series.account, series.size):
        if series.classifier:
            yield series.classifier
            return
        resumes = meter.spent > 0
        classifier = _probed(given, meter, options["batch_size"])
        if not _is_as_before(classifier, meter, resumes):
            if not (checkpoint and checkpoint.replace):
                raise SpoofError(
                    f"{classifier.name} now gives other scores than those that were paid for in this folder: "
                    "choose another folder, or ask to overwrite it"
                )
            meter.forget_answers()
            classifier = _probed(given, meter, options["batch_size"])
            _is_as_before(classifier, meter, resumes=False)
        yield classifier


def _folder(series: Series, checkpoint: Checkpoint | None) -> Path | None:
    return series.folder or (checkpoint.folder if checkpoint else None)


def _as_function(model: Any, device: torch.device) -> Callable[[Tensor], Any]:
    if not isinstance(model, nn.Module):
        function: Callable[[Tensor], Any] = model
        return function
    module = converted(model, device, torch.float32)

    def call(images: Tensor) -> Any:
        with evaluating(module):
            return module(images.to(device))

    return call


def _probed(given: Classifier, meter: Meter, batch_size: int | None) -> Classifier:
    facts = given.facts()
    least, most = facts.batch_sizes
    if batch_size and batch_size < least:
        raise SpoofError(f"{given.name} takes no batch as small as batch_size={batch_size}")
    sizes = (least, min(filter(None, (most, batch_size)), default=None))
    classifier = Classifier(Loaded(meter, given.name, dataclasses.replace(facts, batch_sizes=sizes)))
    with meter.asking_again("probe"):
        classifier.refresh()
    meter.least_batch = classifier.least_batch
    return classifier


def _is_as_before(classifier: Classifier, meter: Meter, resumes: bool) -> bool:
    """Asks again for one image whose scores were kept. No cheaper way shows that a service has changed."""
    witness = probe_images(classifier.input_shape)[1:2]
    with meter.asking_again("witness"):
        before = classifier(witness)
    if resumes:
        with contextlib.suppress(CapReached), meter.asking_again(None):  # if nothing is left, nothing can be mixed up
            return Checks(classifier, classifier.activation, "").same(before, classifier(witness), _SAME_MODEL)
    return True
