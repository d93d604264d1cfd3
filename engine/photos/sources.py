"""Batches of labelled or unlabelled images, read as they are needed."""

import abc
import bisect
import collections
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import data

from ..errors import SpoofError, cause_of
from ..logs import logger
from ..models.labels import find_class
from ..models.same_classes import imagenet_offset
from .classes import match_classes, synset_in
from .decode import fit, read_file
from .mnist import holds_mnist, read_mnist

PhotoSource = str | os.PathLike[str] | data.Dataset[Any] | Sequence[Any] | Tensor
NO_LABEL = -1
MAX_PHOTOS = 20_000_000
# HEIC is listed so that such photographs are refused by name, and not passed over.
_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif",
    ".heic",
}  # fmt: skip
_CLUTTER = (".", "__MACOSX", "__pycache__", "@eaDir")


class Batch(NamedTuple):
    images: Tensor  # uint8, N×C×H×W
    labels: Tensor  # NO_LABEL where there is none


class Photos(abc.ABC):
    labelled: bool
    count: int | None  # None: it can only be streamed

    @abc.abstractmethod
    def name(self, index: int) -> str: ...

    @abc.abstractmethod
    def read(self, indices: Iterable[int]) -> Batch: ...

    def stream(self, size: int) -> Iterator[Batch]:
        return map(self.read, itertools.batched(range(self.count or 0), size))


def open_photos(
    source: PhotoSource, shape: tuple[int, ...], labels: Sequence[str] | None, training: bool = False
) -> Photos:
    """`labels` are the model's class names; with None, the images have none. `training` picks MNIST's split."""
    if isinstance(source, list | tuple) and source and all(isinstance(file, str | os.PathLike) for file in source):
        return _Files(Path(), [os.fspath(Path(file).expanduser()) for file in source], shape, labels)
    if isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser()
        if folder.is_file():
            return _Files(folder.parent, [folder.name], shape, labels)
        if not holds_mnist(folder):
            return _Folder(folder, _image_files(folder), shape, labels)
        source = read_mnist(folder, train=training)
    return _Dataset(source, shape, labels)


class _Files(Photos):
    """They have labels only if their names, or their folders', begin with synset ids."""

    def __init__(self, root: Path, files: list[str], shape: tuple[int, ...], labels: Sequence[str] | None) -> None:
        self._root, self._files, self._shape = root, files, shape
        self._labels = [NO_LABEL] * len(self._files)
        if labels is not None:
            try:
                self._label(labels)
            except SpoofError as error:
                raise SpoofError(f"in {root}: {error}") from error
        self.count = len(self._files)
        self.labelled = self._labels[0] != NO_LABEL

    def _label(self, labels: Sequence[str]) -> None:
        groups = [synset_in(Path(file).name) or synset_in(Path(file).parent.name) or "" for file in self._files]
        if imagenet_offset(labels) is None or not any(groups):
            return
        if not all(groups):
            raise SpoofError(f"some files begin with a synset id, but {self._files[groups.index('')]} does not")
        self._label_by(groups, labels)

    def _label_by(self, groups: list[str], labels: Sequence[str]) -> None:
        names = sorted(set(groups))
        indices = dict(zip(names, match_classes(names, labels), strict=True))
        self._labels = [indices[group] for group in groups]

    def name(self, index: int) -> str:
        return self._files[index]

    def read(self, indices: Iterable[int]) -> Batch:
        indices = list(indices)
        with ThreadPoolExecutor() as pool:
            images = list(pool.map(lambda index: read_file(self._root / self._files[index], self._shape), indices))
        return Batch(torch.stack(images), torch.tensor([self._labels[index] for index in indices], device="cpu"))


class _Folder(_Files):
    """Its folders, if it has any, name the classes."""

    def _label(self, labels: Sequence[str]) -> None:
        loose = [file for file in self._files if "/" not in file]
        if len(loose) == len(self._files):
            super()._label(labels)
            return
        if 2 * len(loose) > len(self._files):
            raise SpoofError(f"most images, such as {loose[0]}, are in no class's folder, but some are")
        if loose:
            logger.warning("Left out, as they are in no class's folder: %s.", _some(loose))
        self._files = [file for file in self._files if "/" in file]
        self._label_by([file.partition("/")[0] for file in self._files], labels)


def _image_files(root: Path) -> list[str]:
    """Sorted, and relative to the root."""

    def refuse(error: OSError) -> None:
        raise SpoofError(f"cannot list the folder {error.filename}: {error.strerror}") from error

    files: list[str] = []
    others: collections.Counter[str] = collections.Counter()
    for place, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(place)
        above = {path.resolve() for path in (here, *here.parents)}  # a link back up would never end
        folders[:] = [n for n in folders if not n.startswith(_CLUTTER) and (here / n).resolve() not in above]
        prefix = "".join(f"{part}/" for part in here.relative_to(root).parts)
        for name in names:
            if not name.startswith(_CLUTTER):
                suffix = os.path.splitext(name)[1].lower()  # noqa: PTH122
                if suffix in _SUFFIXES:
                    files.append(prefix + name)
                else:
                    others[suffix or "no extension"] += 1
        if len(files) > MAX_PHOTOS:
            raise SpoofError(f"{root} has more than the limit of {MAX_PHOTOS:,} images")
    if not files:
        raise SpoofError(f"there are no images in {root}" + (f", only {_some(list(others))}" if others else ""))
    if others:
        logger.info(
            "Passed over %s files in %s that are not images: %s.", f"{others.total():,}", root, _some(list(others))
        )
    return sorted(files)


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


class _Dataset(Photos):
    """Its items are images, (image, label) pairs, or mappings with those keys."""

    def __init__(self, dataset: Any, shape: tuple[int, ...], labels: Sequence[str] | None) -> None:
        if isinstance(dataset, tuple) and len(dataset) == 2 and getattr(dataset[0], "ndim", 0) == 4:
            images, given = dataset
            if not (isinstance(given, Sized) and getattr(given, "ndim", 1) > 0 and len(given) == len(images)):
                raise SpoofError(f"there must be one label for each of the {len(images):,} images")
            dataset = data.StackDataset(*dataset)
        self._dataset, self._shape, self._labels = dataset, shape, labels
        self._classes: dict[int, list[int] | None] = {}
        streamed = isinstance(dataset, data.IterableDataset)
        if not (streamed or (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"))):
            hint = ": give its dataset" if isinstance(dataset, data.DataLoader) else ""
            raise SpoofError(f"images must come from a folder or a Dataset, not a {type(dataset).__name__}{hint}")
        self.count = None if streamed else len(dataset)
        if self.count is not None and not 0 < self.count <= MAX_PHOTOS:
            raise SpoofError(f"the Dataset has {self.count:,} images, and must have 1 to {MAX_PHOTOS:,}")
        self._streamed = iter(dataset) if streamed else iter(())
        first = list(itertools.islice(self._streamed, 1)) if streamed else [self._get(0)]
        if not first:
            raise SpoofError("the Dataset is empty")
        self._streamed = itertools.chain(first, self._streamed)
        self.labelled = self._parse(0, first[0])[1] != NO_LABEL

    def name(self, index: int) -> str:
        return str(index)

    def read(self, indices: Iterable[int]) -> Batch:
        return self._batch((index, self._get(index)) for index in indices)

    def stream(self, size: int) -> Iterator[Batch]:
        if self.count is not None:
            return super().stream(size)
        return map(self._batch, itertools.batched(enumerate(self._streamed), size))

    def _batch(self, items: Iterable[tuple[int, Any]]) -> Batch:
        images, labels = zip(*itertools.starmap(self._parse, items), strict=True)
        if self.labelled and NO_LABEL in labels:
            raise SpoofError("some of the Dataset's images have a label, and some have none")
        return Batch(torch.stack(images), torch.tensor(labels, device="cpu"))

    def _get(self, index: int) -> Any:
        try:
            return self._dataset[index]
        except Exception as error:
            raise SpoofError(f"cannot read {self._describe(index)}: {cause_of(error)}") from error

    def _parse(self, index: int, item: Any) -> tuple[Tensor, int]:
        if isinstance(item, Mapping):
            item = item.get("image", item.get("img")), item.get("label")
        image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
        try:
            return fit(image, self._shape), self._class_of(index, label)
        except (SpoofError, OSError) as error:
            raise SpoofError(f"{self._describe(index)}: {error}") from error

    def _class_of(self, index: int, label: Any) -> int:
        if label is None or self._labels is None:
            return NO_LABEL
        if isinstance(label, str):
            return find_class(label, self._labels)
        number = label.tolist() if hasattr(label, "tolist") else label
        number = number[0] if isinstance(number, list) and len(number) == 1 else number
        owner = _owner(self._dataset, index)[0]
        if id(owner) not in self._classes:
            self._classes[id(owner)] = _classes_of(owner, self._labels)
        classes = self._classes[id(owner)] or range(len(self._labels))
        if not (isinstance(number, int) and 0 <= number < len(classes)):
            raise SpoofError(f"its label is {number!r:.40}, not a class from 0 to {len(classes) - 1}")
        return classes[number]

    def _describe(self, index: int) -> str:
        owner, place = _owner(self._dataset, index)
        files = getattr(owner, "samples", None) if hasattr(owner, "loader") else None  # as in an ImageFolder
        return f"the Dataset's image {index}" + (f" ({files[place][0]})" if files else "")


def _owner(dataset: Any, index: int) -> tuple[Any, int]:
    """The Dataset that an item really comes from, and its index there."""
    if isinstance(dataset, data.Subset):
        return _owner(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, data.ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return _owner(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return dataset, index


def _classes_of(dataset: Any, labels: Sequence[str]) -> list[int] | None:
    """An ImageFolder numbers its own folders from 0, which is not the model's order if any class is missing."""
    names = getattr(dataset, "wnids", None) or getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None):
        return None
    numbers = getattr(dataset, "class_to_idx", None) or {}
    if any(numbers.get(name, number) != number for number, name in enumerate(names)):
        return None  # they have been mapped already
    return match_classes([str(name) for name in names], labels, in_the_models_order=True)
