"""The images that a caller hands to an attack, all in memory: an array, files, a folder or a Dataset."""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import data

from ..arrays import adopt
from ..errors import SpoofError
from ..models.classifier import Classifier
from ..models.labels import Targets, as_list
from ..pixels import in_unit_range, unpack
from .classes import check_agreement
from .sources import Photos, open_photos

_AT_ONCE = 64
MOST_HELD = 100_000


class Given(NamedTuple):
    images: Tensor  # N×C×H×W: uint8, or floats in [0, 1]
    names: list[str] | None = None  # of photographs that were read
    labels: Tensor | None = None  # that came with them, if they were asked for


def is_source(images: Any) -> bool:
    """Whether they are to be read as photographs, and so scaled to the model's size. An array never is."""
    if isinstance(images, list | tuple) and images:
        return isinstance(images[0], str | os.PathLike | tuple | dict) or hasattr(images[0], "getbands")
    return isinstance(images, str | os.PathLike | data.Dataset | data.DataLoader) or hasattr(images, "features")


def open_given(source: Any, classifier: Classifier, labelled: bool) -> Photos:
    photos = open_photos(source, classifier.input_shape, classifier.labels if labelled else None)
    if photos.count is None or photos.count > MOST_HELD:
        raise SpoofError(f"an attack holds its photographs in memory: give at most {MOST_HELD:,}, and not a stream")
    return photos


def read_all(photos: Photos) -> Given:
    images, labels = (torch.cat(parts) for parts in zip(*photos.stream(_AT_ONCE), strict=True))
    return Given(images, [photos.name(index) for index in range(len(images))], labels if photos.labelled else None)


def own_labels(given: Given, classifier: Classifier) -> Tensor:
    """Those that came with the images, or else the model's own answers."""
    if given.labels is not None and classifier.opaque:
        return given.labels
    predicted = torch.cat([classifier(unpack(part)).argmax(1).cpu() for part in given.images.split(_AT_ONCE // 4)])
    classifier.probe_queries += len(predicted)
    if given.labels is None:
        return predicted
    check_agreement(given.labels, predicted, classifier.name)
    return given.labels


def one_each(given: Targets, count: int, classifier: Classifier) -> Tensor:
    alone = isinstance(given, str) or getattr(given, "ndim", None) == 0 or not hasattr(given, "__iter__")
    classes = classifier.targets(as_list(given))
    if len(classes) != count and not alone:
        raise SpoofError(f"there are {len(classes):,} classes for {count:,} images: give one each, or one for all")
    return classes.expand(count).clone()


def as_batch(images: Any) -> Tensor:
    try:
        given = torch.as_tensor(adopt(images)).detach()
    except (TypeError, RuntimeError, ValueError) as error:
        raise SpoofError(f"images must be one N×C×H×W tensor or array, not this {type(images).__name__}") from error
    if given.ndim not in (3, 4):
        raise SpoofError(f"images must be shaped N×C×H×W, not {tuple(given.shape)}")
    return given[None] if given.ndim == 3 else given


def check_images(given: Tensor, classifier: Classifier) -> None:
    if given.shape[1:] != classifier.input_shape or not len(given):
        raise SpoofError(
            f"{classifier.name} takes images shaped {('N', *classifier.input_shape)}, not {tuple(given.shape)}"
        )
    check_range(given, "images")


def check_range(given: Tensor, name: str) -> None:
    if given.dtype is not torch.uint8 and not (given.is_floating_point() and in_unit_range(given)):
        low, high = map(float, given.aminmax())
        raise SpoofError(
            f"{name} must be uint8, or floats in [0, 1] and not normalised; these span {low:.5g} to {high:.5g}"
        )
