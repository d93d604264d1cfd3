"""From the names of folders to a model's class indices, and a check that they fit."""

import contextlib
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import SpoofError
from ..logs import logger
from ..models.labels import find_class, imagenet_synsets
from ..models.same_classes import imagenet_offset, is_unnamed

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_SYNSET = re.compile(r"n\d{8}(?!\d)")


def synset_in(name: str) -> str | None:
    """The id that a name begins with, as in n01440764 or n01440764_tench."""
    return found[0] if (found := _SYNSET.match(name)) else None


def match_classes(names: Sequence[str], labels: Sequence[str], in_the_models_order: bool = False) -> list[int]:
    """Each name's class. Order is used only where every class is there, and the names cannot say."""
    offset = imagenet_offset(labels)
    indices = []
    failure = None
    in_place = True  # no name that does match speaks against the order
    for place, name in enumerate(names):
        try:
            indices.append(_match(name, labels, offset))
            in_place &= indices[-1] == place
        except SpoofError as error:
            failure = failure or error
    if failure:
        if {name.casefold() for name in names} <= _SPLITS:
            raise SpoofError(f"its folders are the splits {', '.join(names)}, not classes: give one of them")
        if len(names) != len(labels) or not in_place or not (in_the_models_order or is_unnamed(labels)):
            raise failure
        if not in_the_models_order:
            logger.warning("The model names no classes, so folders count in sorted order: %r is class 0.", names[0])
        return list(range(len(names)))
    first: dict[int, str] = {}
    for name, index in zip(names, indices, strict=True):
        if first.setdefault(index, name) != name:
            raise SpoofError(f"{first[index]!r} and {name!r} both name class {index}")
    return indices


def _match(name: str, labels: Sequence[str], offset: int | None) -> int:
    if (synset := synset_in(name)) and offset is not None:
        if synset not in imagenet_synsets():
            raise SpoofError(f"{name!r} is not among ImageNet's 1,000 classes")
        return imagenet_synsets()[synset] + offset
    try:
        return find_class(name, labels)
    except SpoofError as error:
        number, rest = re.fullmatch(r"(\d*)[\W_]*(.*)", name, re.DOTALL).groups()  # type: ignore[union-attr]
        if not number:
            raise SpoofError(f"{error} (a folder may be named by class name, index or synset id)") from error
    index = int(number)
    if index >= len(labels):
        raise SpoofError(f"{name!r} is no class: the model's count from 0 to {len(labels) - 1}")
    if rest and not is_unnamed(labels):  # such as 001_goldfish
        with contextlib.suppress(SpoofError):
            return index + find_class(rest, [labels[index]])
        raise SpoofError(f"{name!r} does not fit the model, whose class {index} is {labels[index]!r}")
    return index


def check_agreement(labels: Tensor, predicted: Tensor, model: str) -> None:
    """Refuse labels that the model's answers fit far better in another order: shifted, or folder by folder."""
    right = labels == predicted
    for shift in (1, -1):
        if (count := int((labels + shift == predicted).sum())) >= max(5, 0.3 * len(labels), 3 * int(right.sum())):
            raise SpoofError(
                f"the labels look shifted by one: {model} gives {count:,} of {len(labels):,} images the class "
                f"{'after' if shift > 0 else 'before'} theirs. Its classes count from 0"
            )
    pairs, counts = torch.stack([labels, predicted]).unique(dim=1, return_counts=True)
    usual = (counts >= 3) & (2 * counts > labels.bincount()[pairs[0]]) & (pairs[0] != pairs[1])
    many_to_one = len(pairs[1, usual].unique()) * 2 <= usual.sum()  # a poor model, not wrong labels
    if counts[usual].sum() >= max(0.3 * len(labels), int(right.sum())) and not many_to_one:
        label, said = pairs[:, usual][:, counts[usual].argmax()].tolist()
        raise SpoofError(
            f"the labels are not in the order of {model}, which calls most images of class {label} class {said}. "
            "Name the folders by class, give the model's class names, or map the Dataset's labels"
        )
