"""The WordNet 3.0 collections above ImageNet's 1,000 classes.

A class is an index, a name or a synset id; a collection is a name or a synset id. A synset can have several parents.
"""

import difflib
import functools
from typing import NamedTuple

from ..errors import SpoofError
from ..integers import whole_number
from .labels import IMAGENET_CLASSES, imagenet_synsets, plain_name, short_name

HYPERNYMS = IMAGENET_CLASSES.with_name("hypernyms.tsv")


class Collection(NamedTuple):
    synset: str
    name: str
    classes: tuple[int, ...]

    def __repr__(self) -> str:
        return f"<{self.name} ({self.synset}): {len(self.classes):,} classes>"


class _Node(NamedTuple):
    names: str
    parents: list[str]


def classes(name: str) -> list[int]:
    """The indices of the classes under a collection."""
    return list(collection(name).classes)


def collection(name: str) -> Collection:
    return _collections()[_synset(name, among_classes=False)]


def collections(of: int | str | None = None) -> list[Collection]:
    """Those above a class, or all that are above any, from the smallest to the largest."""
    own = imagenet_synsets() if of is None else [_synset(of, among_classes=True)]
    above = {synset: links for start in own for synset, links in _ancestors(start).items() if links}
    return [_collections()[synset] for synset in sorted(above, key=lambda s: (_size(s), -len(_ancestors(s)), s))]


def lowest_common_ancestor(first: int | str, second: int | str) -> Collection:
    """The smallest collection that holds both classes; of several that are as small, the nearest."""
    links = _links_through(first, second)
    return _collections()[min(links, key=lambda synset: (_size(synset), links[synset], synset))]


def distance(first: int | str, second: int | str) -> int:
    """The fewest links from one class up to a common ancestor and down to the other. Siblings are 2 apart."""
    return min(_links_through(first, second).values())


def _links_through(first: int | str, second: int | str) -> dict[str, int]:
    ours, theirs = (_ancestors(_synset(given, among_classes=True)) for given in (first, second))
    return {synset: ours[synset] + theirs[synset] for synset in ours.keys() & theirs.keys()}


def _size(synset: str) -> int:
    return len(_collections()[synset].classes)


@functools.cache
def _nodes() -> dict[str, _Node]:
    rows = (line.split("\t") for line in HYPERNYMS.read_text().splitlines())
    return {synset: _Node(names, parents.split()) for synset, names, parents in rows}


@functools.cache
def _ancestors(synset: str) -> dict[str, int]:
    """With the fewest links to each. A synset is 0 from itself."""
    found = {synset: 0}
    for parent in _nodes()[synset].parents:
        for ancestor, links in _ancestors(parent).items():
            found[ancestor] = min(links + 1, found.get(ancestor, links + 1))
    return found


@functools.cache
def _collections() -> dict[str, Collection]:
    members: dict[str, list[int]] = {synset: [] for synset in _nodes()}
    for synset, index in imagenet_synsets().items():
        for ancestor in _ancestors(synset):
            members[ancestor].append(index)
    return {
        synset: Collection(synset, short_name(node.names), tuple(members[synset])) for synset, node in _nodes().items()
    }


@functools.cache
def _by_name() -> dict[str, list[str]]:
    named: dict[str, list[str]] = {}
    for synset, node in _nodes().items():
        for name in {plain_name(name) for name in (synset, node.names, *node.names.split(","))}:
            named.setdefault(name, []).append(synset)
    return named


def _synset(given: int | str, among_classes: bool) -> str:
    leaves = imagenet_synsets()
    kind = "class" if among_classes else "collection"
    if not isinstance(given, str):
        return list(leaves)[whole_number("an ImageNet class", given, 0, len(leaves) - 1)]
    matches = [synset for synset in _by_name().get(plain_name(given), ()) if synset in leaves or not among_classes]
    if not matches:
        close = difflib.get_close_matches(plain_name(given), _by_name().keys() - {plain_name(given)})
        hint = f"; did you mean {' or '.join(close)}?" if close else ""
        raise SpoofError(f"no ImageNet {kind} is named {given!r}{hint}")
    if len({_collections()[synset].classes for synset in matches}) > 1:
        choices = "; ".join(f"{synset} ({_nodes()[synset].names}: {_size(synset)})" for synset in matches)
        raise SpoofError(f"{given!r} names more than one {kind}; give one's synset id: {choices}")
    return matches[0]
