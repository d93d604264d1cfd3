"""A model under `max_queries`: a black box behind a `Meter`, from its first probe on."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import SpoofError, reported_as
from ..models.classifier import Classifier, as_classifier
from ..models.loading import Loaded
from ..models.modes import converted, evaluating
from ..models.probe import PROBE_IMAGES
from ..models.randomness import REPEATS
from .checkpoint import Checkpoint
from .meter import LEDGER_FILE, CapReached, Meter
from .options import FoolingOptions
from .series import Series

_FIRST_PROBES = 2 * PROBE_IMAGES + 1 + REPEATS  # together, one, each alone, and the repeats


def is_paid(given: Classifier, options: FoolingOptions, series: Series, checkpoint: Checkpoint | None) -> bool:
    """A callable that has had a cap goes on being counted without one."""
    folder = _folder(series, checkpoint)
    return options["max_queries"] is not None or bool(given.opaque and folder and (folder / LEDGER_FILE).exists())


@contextlib.contextmanager
def metered(
    given: Classifier, options: FoolingOptions, device: torch.device, series: Series, checkpoint: Checkpoint | None
) -> Iterator[Classifier]:
    """The model as a probed classifier of a `Meter`."""
    if options["distributed"]:
        raise SpoofError("max_queries is counted by one process, so it takes no workers")
    cap = options["max_queries"]
    if cap is not None and cap // series.size <= _FIRST_PROBES:
        raise SpoofError(f"max_queries={cap:,} is too small: probing the model alone takes {_FIRST_PROBES}")
    meter = given.model if isinstance(given.model, Meter) else Meter(_as_function(given.model, device))
    with meter.opened(_folder(series, checkpoint), cap, series.account, series.size):
        if series.classifier:
            yield series.classifier
            return
        resumes = meter.spent > 0
        classifier = _probed(given, meter, options["batch_size"])
        if resumes and not _is_as_before(classifier, meter):
            if not (checkpoint and checkpoint.replace):
                raise SpoofError(
                    f"{classifier.name} now gives other scores than those that were paid for in this folder: "
                    "choose another folder, or ask to overwrite it"
                )
            meter.forget_answers()
            classifier = _probed(given, meter, options["batch_size"])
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
    meter.least_batch, meter.check = 1, None
    with meter.asking_again("probe"):
        classifier = as_classifier(Classifier(Loaded(meter, given.name, given.facts())), batch_size)

    def check(output: Any, count: int) -> None:
        with reported_as(f"{classifier.name} gave an answer of another form than before"):
            if (width := classifier.reading.logits(output, count).shape[1]) != classifier.num_classes:
                raise SpoofError(f"it has {width:,} scores an image, and not {classifier.num_classes:,}")

    meter.least_batch, meter.check = classifier.least_batch, check
    return classifier


def _is_as_before(classifier: Classifier, meter: Meter) -> bool:
    """Asks again for one image whose scores were kept. No cheaper way shows that a service has changed."""
    with contextlib.suppress(CapReached), meter.asking_again(None):
        return classifier.repeats_a_probe()
    return True  # with no query left, nothing can be mixed up
