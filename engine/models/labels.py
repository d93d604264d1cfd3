"""Class names, and targets given by index or by name."""

import difflib
import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import SpoofError
from ..integers import whole_number
from .label_files import read_label_file
from .label_tables import ordered_names, rows_of_value

IMAGENET_CLASSES = Path(__file__).parent / "data" / "imagenet.tsv"
MAX_TARGETS = 1_000_000

Labels = Sequence[str] | Mapping[Any, Any] | str | os.PathLike[str]
Targets = Iterable[int | str] | int | str | Tensor | None


@functools.cache
def imagenet_labels() -> tuple[str, ...]:
    return tuple(line.split("\t")[1] for line in IMAGENET_CLASSES.read_text().splitlines())


@functools.cache
def imagenet_synsets() -> dict[str, int]:
    """The index of each synset id, such as n01440764."""
    return {line.split("\t")[0]: index for index, line in enumerate(IMAGENET_CLASSES.read_text().splitlines())}


def default_labels(classes: int, channels: int) -> list[str]:
    """ImageNet's names for a colour model with 1,000 classes (1,001: after a background), else numbers."""
    if channels == 3 and classes in (1000, 1001):
        return ["background"] * (classes - 1000) + list(imagenet_labels())
    return [str(index) for index in range(classes)]


def read_labels(given: Labels) -> list[str]:
    """Class names from a list, a mapping between indices and names (either way round), or a file."""
    if isinstance(given, str | os.PathLike):
        return read_label_file(Path(given))
    return ordered_names(rows_of_value(given))


def short_name(label: str) -> str:
    """A label lists its synonyms between commas; the first stands for it."""
    return label.split(",")[0]


def printable(text: str) -> str:
    """Names come from model files, and must not steer a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def as_list(targets: Any) -> list[Any]:
    listed = targets.tolist() if hasattr(targets, "tolist") else targets
    if isinstance(listed, str) or not isinstance(listed, Iterable):
        return [listed]
    return list(itertools.islice(listed, MAX_TARGETS + 1))


def resolve_targets(targets: Targets, labels: Sequence[str]) -> Tensor:
    """Class indices, in the order given. None means every class."""
    if targets is None:
        return torch.arange(len(labels), device="cpu")
    indices = []
    for target in as_list(targets):
        index = find_class(target, labels) if isinstance(target, str) else whole_number("a target", target, 0)
        if index >= len(labels):
            raise SpoofError(f"target {index} is out of range: the classes are 0 to {len(labels) - 1}")
        indices.append(index)
        if len(indices) > MAX_TARGETS:
            raise SpoofError(f"a run takes at most {MAX_TARGETS:,} targets")
    if not indices:
        raise SpoofError("targets is empty: name a class, or leave it out for all of them")
    return torch.tensor(indices, device="cpu")


def plain_name(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


@functools.lru_cache(maxsize=4)
def _names_of(labels: tuple[str, ...]) -> list[set[str]]:
    return [{plain_name(label), *map(plain_name, label.split(","))} for label in labels]


def find_class(name: str, labels: Sequence[str]) -> int:
    wanted = plain_name(name)
    names = _names_of(tuple(labels))
    matches = [index for index, known in enumerate(names) if wanted in known]
    if len(matches) == 1:
        return matches[0]

    def describe(indices: list[int]) -> str:
        return "; ".join(f"{index} ({labels[index]})" for index in indices[:8])

    if matches:
        raise SpoofError(f"{name!r} names several classes; give one's index: {describe(matches)}")
    close = set(difflib.get_close_matches(wanted, set().union(*names), n=5, cutoff=0.75))
    similar = [i for i, known in enumerate(names) if known & close or any(wanted in n.split() for n in known)]
    hint = f"; did you mean {describe(similar)}?" if similar else f"; the classes begin {list(labels[:3])}"
    raise SpoofError(f"no class is named {name!r}{hint}")
