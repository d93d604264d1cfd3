"""Whether two models have the same classes in the same order, however they spell them."""

import difflib
import re
from collections.abc import Sequence

from .labels import imagenet_labels, imagenet_synsets, short_name

_CLOSE = 0.8  # "grey whale" and "gray whale" are 0.9 alike; "cat" and "car", 0.67


def is_unnamed(labels: Sequence[str]) -> bool:
    return all(label == str(index) for index, label in enumerate(labels))


def first_difference(first: Sequence[str], second: Sequence[str]) -> str | None:
    """In words, or None if there is none that the names can show."""
    if len(first) != len(second):
        return f"one has {len(first):,} classes and the other {len(second):,}"
    if is_unnamed(first) or is_unnamed(second):
        return None
    ours, theirs = [_spellings(label) for label in first], [_spellings(label) for label in second]
    unmatched = [index for index in range(len(ours)) if not ours[index] & theirs[index]]
    elsewhere = set().union(*(theirs[index] for index in unmatched))
    for index in unmatched:
        moved = ours[index] & elsewhere  # "tiger" and "tiger cat" are alike, but may have changed places
        if moved or not any(_alike(a, b) for a in ours[index] for b in theirs[index]):
            return (
                f"class {index} is {short_name(first[index])!r} in one and {short_name(second[index])!r} in the other"
            )
    return None


def imagenet_offset(labels: Sequence[str]) -> int | None:
    """Where ImageNet's 1,000 classes begin among these, which may have one more at either end."""
    if len(labels) not in (1000, 1001) or is_unnamed(labels):
        return None
    starts = range(len(labels) - 999)
    return next((at for at in starts if not first_difference(labels[at : at + 1000], imagenet_labels())), None)


def _spellings(label: str) -> set[str]:
    if (synset := label[:9]) in (synsets := imagenet_synsets()):
        label = imagenet_labels()[synsets[synset]]
    return {" ".join(re.findall(r"[^\W_]+", name.casefold())) or name for name in label.split(",") if name.strip()}


def _alike(first: str, second: str) -> bool:
    numbers = [re.findall(r"\d+", name) for name in (first, second)]
    if all(numbers) and numbers[0] != numbers[1]:
        return False
    shorter, longer = sorted((set(first.split()), set(second.split())), key=len)
    return shorter <= longer or difflib.SequenceMatcher(None, first, second).ratio() >= _CLOSE
