"""What PGD and CW share: one batch of photographs under attack."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from ...errors import SpoofError
from ...evaluate.protocol import GradientEvaluator
from ...pixels import cast_values, unpack


class Iterate(NamedTuple):
    rows: Tensor  # of the batch, on the CPU
    images: Tensor  # 8-bit values in [0, 1]
    logits: Tensor  # in the gradient's precision


@dataclasses.dataclass
class Descent:
    """`classes` are to be reached if `targeted`, and otherwise to be left."""

    clean: Tensor
    classes: Tensor
    targeted: bool
    gradient: GradientEvaluator
    plain_logits: Callable[[Tensor], Tensor]
    numbers: Sequence[int]  # one for each image, which seeds it

    def __post_init__(self) -> None:
        self.best = to_levels(self.clean)
        self._best_margin = self.clean.new_full((len(self.clean),), -torch.inf)

    def margin(self, logits: Tensor, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """How far past the boundary each image is, in logits, and the gradient of that by the logits."""
        own = torch.zeros_like(logits).scatter_(1, self.classes[rows, None], 1)
        rival, place = logits.masked_fill(own.bool(), -torch.inf).max(1, keepdim=True)
        sign = 1 if self.targeted else -1
        return sign * (logits.gather(1, self.classes[rows, None]) - rival)[:, 0], sign * own.scatter(1, place, -1)

    def keep_furthest(self, images: Tensor, margin: Tensor, rows: Tensor | slice) -> None:
        better = margin >= self._best_margin[rows]
        self.best[rows] = images.where(better.view(-1, 1, 1, 1), self.best[rows])
        self._best_margin[rows] = margin.where(better, self._best_margin[rows])

    def places(self, active: Tensor) -> Tensor | slice:
        """An index for these rows. While all are active, it neither copies nor waits for the device."""
        return slice(None) if active.all() else active.nonzero()[:, 0].to(self.clean.device)


class Method(Protocol):
    name: ClassVar[str]
    ends_at_last_iterate: ClassVar[bool]  # as it is usually published; if not, at its best

    @property
    def iterations(self) -> int:
        """The most that an image gets."""

    def settings(self) -> dict[str, Any]: ...

    def iterate(self, descent: Descent) -> Iterator[Iterate]:
        """Yield after each iteration, and leave the answer in `descent.best`."""


def to_levels(images: Tensor) -> Tensor:
    return unpack(cast_values(images, torch.uint8))


def positive(name: str, number: Any, most: float = torch.inf, or_zero: bool = False) -> float:
    """`number` as a float, if it is in range."""
    try:
        value = float(number)
    except (TypeError, ValueError) as error:
        raise SpoofError(f"{name} must be a number, not {number!r}") from error
    if not ((0 < value < torch.inf and value <= most) or (or_zero and value == 0)):
        limit = " and at most 1: pixels are in [0, 1], so write 8 / 255 for 8 levels" if most == 1 else ""
        raise SpoofError(f"{name} is {number}, but must be {'0 or more' if or_zero else 'above 0'}{limit}")
    return value
