"""Whether two models have the same classes in the same order, however they spell them."""

import difflib
import re
from collections.abc import Sequence

from .labels import imagenet_labels, imagenet_synsets, short_name

_MOSTLY = 0.9  # if this share of the names is the same, the rest may differ by a word, as "crane" and "crane bird"


def is_unnamed(labels: Sequence[str]) -> bool:
    return all(label == str(index) for index, label in enumerate(labels))


def first_difference(first: Sequence[str], second: Sequence[str]) -> str | None:
    """In words, or None if there is none that the names can show."""
    if len(first) != len(second):
        return f"one has {len(first):,} classes and the other {len(second):,}"
    if is_unnamed(first) or is_unnamed(second):
        return None
    ours = [_spellings(label) for label in first]
    theirs = [_spellings(label) for label in second]
    unmatched = [index for index in range(len(ours)) if not ours[index] & theirs[index]]
    elsewhere = set().union(*(theirs[index] for index in unmatched))
    alike = _overlap if len(unmatched) <= (1 - _MOSTLY) * len(ours) else _respelt
    for index in unmatched:
        moved = ours[index] & elsewhere  # "tiger" and "tiger cat" are alike, but may have changed places
        if moved or not any(alike(a, b) for a in ours[index] for b in theirs[index]):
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
    for synset in (label[:9], label[-9:]):
        if synset in imagenet_synsets():
            label = imagenet_labels()[imagenet_synsets()[synset]]
    return {
        " ".join(re.findall(r"[^\W_]+", name.casefold())) or name
        for name in label.split(",")
        if name.strip() or not label
    }


def _respelt(first: str, second: str) -> bool:
    """As "grey whale" and "gray whales", or "tshirt" and "t shirt"; not "normal" and "abnormal"."""

    def close(a: str, b: str) -> bool:
        similar = a[0] == b[0] and abs(len(a) - len(b)) <= 1 and difflib.SequenceMatcher(None, a, b).ratio() >= 0.75
        return a == b or (a.isalpha() and b.isalpha() and similar)

    ours = first.split()
    theirs = second.split()
    return "".join(ours) == "".join(theirs) or (len(ours) == len(theirs) and all(map(close, ours, theirs)))


def _overlap(first: str, second: str) -> bool:
    shorter, longer = sorted((set(re.findall(r"[^\W\d]+|\d+", name)) for name in (first, second)), key=len)
    return shorter <= longer or _respelt(first, second)
