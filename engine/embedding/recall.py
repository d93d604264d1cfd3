"""The recent images of an attack, and which of them a new one is an edit of. A poor match costs only time."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..evaluate.delta.plan import Pair

_VARIANTS = 16  # that are remembered of an image
_RELATED = 0.9  # two images in which a larger share of the rows and columns differ have nothing in common


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def size(self) -> Pair:
        return self.height, self.width

    @property
    def slices(self) -> tuple[slice, ...]:
        return slice(None), slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


def box_between(image: Tensor, other: Tensor) -> Box | None:
    """The smallest that holds every difference. None if they are equal."""
    differs = (image != other).view(torch.uint8).amax(0)
    down, across = (differs.amax(axis).cpu().numpy().nonzero()[0] for axis in (1, 0))
    if not len(down):
        return None
    return Box(int(down[0]), int(across[0]), int(down[-1] - down[0]) + 1, int(across[-1] - across[0]) + 1)


def profiles_of(images: Tensor) -> np.ndarray:
    """For each image, a checksum of each row of pixels and then of each column."""
    bits = images.view(torch.int32).sum(1, dtype=torch.int32)
    return torch.cat([bits.sum(2, dtype=torch.int32), bits.sum(1, dtype=torch.int32)], 1).cpu().numpy()


class Variant(NamedTuple):
    """An image that was seen, as an edit of a `Remembered` one."""

    box: Box
    values: Tensor
    profile: np.ndarray
    scored_at: tuple[int, int] | None = None  # the pass of the delta path, and the place in it


@dataclasses.dataclass(eq=False)
class Remembered:
    image: Tensor
    profile: np.ndarray
    row: int | None = None  # of the delta path, once that holds its activations
    variants: collections.deque[Variant] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_VARIANTS)
    )

    def edited(self, variant: Variant) -> Tensor:
        image = self.image.clone()
        image[variant.box.slices] = variant.values
        return image

    def become(self, variant: Variant) -> None:
        """What it was until now is then its only variant, since the attack may yet go back."""
        undo = Variant(variant.box, self.image[variant.box.slices].clone(), self.profile)
        self.image[variant.box.slices], self.profile = variant.values, variant.profile
        self.variants.clear()
        self.variants.append(undo)


class Match(NamedTuple):
    remembered: Remembered
    variant: Variant | None  # if that is nearer than the image itself


class Recall:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.recent: dict[Remembered, None] = {}  # the least recently used first

    def nearest(self, profiles: np.ndarray, height: int) -> list[Match | None]:
        """By the area of the box around the rows and columns that differ. Ties go to what needs least work."""
        recent = sorted(self.recent, key=lambda remembered: remembered.row is not None)[::-1]
        matches = [Match(remembered, None) for remembered in recent]
        matches += [Match(remembered, variant) for remembered in recent for variant in reversed(remembered.variants)]
        if not matches:
            return [None] * len(profiles)
        known = np.stack([(variant or remembered).profile for remembered, variant in matches])
        nearest: list[Match | None] = []
        for profile in profiles:
            differs = known != profile
            areas = _extents(differs[:, :height]) * _extents(differs[:, height:])
            nearest.append(matches[int(areas.argmin())])
        return nearest

    def touch(self, remembered: Remembered) -> None:
        self.recent[remembered] = self.recent.pop(remembered)

    def add(self, image: Tensor, profile: np.ndarray, largest: Pair) -> None:
        """Remember an image that was near to none.

        It and two others may be edits, in three places, of an image that we never saw or have forgotten. That one is
        their median, and is remembered in its place.
        """
        remembered = Remembered(image.clone(), profile)
        if len(relatives := self._relatives(profile)) == 2:
            first, second = (relative.image for relative in relatives)
            common = image.clamp(first.minimum(second), first.maximum(second))
            box = box_between(image, common)
            if box and box.height <= largest[0] and box.width <= largest[1]:
                remembered = Remembered(common, profiles_of(common[None])[0])
                remembered.variants.append(Variant(box, image[box.slices].clone(), profile))
        self.recent[remembered] = None
        if len(self.recent) > self._capacity:
            del self.recent[next(iter(self.recent))]

    def _relatives(self, profile: np.ndarray) -> list[Remembered]:
        shares = {remembered: float((remembered.profile != profile).mean()) for remembered in reversed(self.recent)}
        return [found for found in sorted(shares, key=shares.__getitem__)[:2] if shares[found] < _RELATED]


def _extents(differs: np.ndarray) -> np.ndarray:
    """For each row, the length from its first true value to its last."""
    lengths = differs.shape[1] - differs[:, ::-1].argmax(1) - differs.argmax(1)
    return np.asarray(lengths * differs.any(1))
