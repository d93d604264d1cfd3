"""What a SPOOF run is asked to do: from which images, to or from which classes, and where it may write."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...arrays import adopt
from ...errors import SpoofError, reported_as
from ...models.classifier import Classifier
from ...models.labels import Targets
from ...photos.decode import read_file
from ...photos.given import Given, as_batch, check_range, is_source, one_each, open_given, own_labels, read_all
from ...pixels import unpack
from ...run.memory import check_memory
from .start import INITS


class Task(NamedTuple):
    init: Any  # as `start_images` takes it
    classes: Tensor
    names: list[str] | None  # of each row's photograph, if it is known to be one


def make_task(classifier: Classifier, init: Any, targets: Targets, labels: Targets | bool, is_limited: bool) -> Task:
    """An array is taken for photographs if the run has labels or `is_limited` in what it may change or spend."""
    if targets is not None and labels is not None:
        raise SpoofError("give targets, the classes to reach, or labels, the classes to leave, and not both")
    if isinstance(init, str) and init in INITS:
        if labels is not None:
            raise SpoofError("labels are the classes of photographs to attack: give those as init")
        return Task(init, classifier.targets(targets), None)
    if isinstance(init, str) and not Path(init).expanduser().exists():
        raise SpoofError(f"init must be {', '.join(INITS)}, images, or a file or folder that exists, not {init!r}")
    if is_source(init):
        photos = open_given(init, classifier, labelled=labels is True)
        check_memory(photos.count or 0, classifier.input_shape, classifier.num_classes)
        init = given = read_all(photos)
    elif labels is None and not is_limited:
        return Task(init, classifier.targets(targets), None)
    else:
        given = Given(as_batch(init))
        check_range(given.images, "start images")
        init = unpack(given.images)
    count = len(given.images)
    names = given.names or [str(row) for row in range(count)]
    if labels is not None:
        return Task(
            init, own_labels(given, classifier) if labels is True else one_each(labels, count, classifier), names
        )
    if count == 1:
        classes = classifier.targets(targets)
        return Task(init, classes, names * len(classes))
    if targets is None:
        raise SpoofError(
            f"for {count:,} photographs, give targets, or labels=True (--untargeted) to make each leave its own class"
        )
    return Task(init, one_each(targets, count, classifier), names)


def read_mask(mask: Any, shape: tuple[int, ...], rows: int) -> Tensor | None:
    """Booleans, 1×C×H×W or `rows`×C×H×W. A file is scaled and cut as a photograph is, and is true where it is light."""
    if mask is None:
        return None
    if isinstance(mask, str | os.PathLike):
        mask = read_file(Path(mask).expanduser(), (1, *shape[1:])) >= 128
    with reported_as("mask must be an array of booleans, or an image file", TypeError, ValueError, RuntimeError):
        given = torch.as_tensor(adopt(mask)).cpu()
    forms = [shape[1:], *((*count, own, *shape[1:]) for count in ((), (1,), (rows,)) for own in (1, shape[0]))]
    if given.shape not in forms:
        raise SpoofError(
            f"mask must be shaped {shape[1:]}, {shape} or, for each image, {(rows, 1, *shape[1:])}, "
            f"not {tuple(given.shape)}"
        )
    if given.shape == shape and rows == shape[0] > 1:
        raise SpoofError(f"a mask shaped {shape} might be for each channel or for each image: give it four axes")
    if not ((given == 0) | (given == 1) | (given.long() == 255)).all():
        raise SpoofError("mask must hold only true and false, or 0 and 1")
    allowed = given.bool().expand(len(given) if given.ndim == 4 else 1, *shape)
    if len(empty := (~allowed.flatten(1).any(1)).nonzero()):
        raise SpoofError(f"the mask{f' of image {int(empty[0])}' if len(allowed) > 1 else ''} is empty")
    return allowed.contiguous()
