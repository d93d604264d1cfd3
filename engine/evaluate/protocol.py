"""The seam between the climb and whatever scores its proposals."""

from typing import Protocol

from torch import Tensor

from ..integers import ceil_div
from ..kernels.climb.advance import Kept

MAX_DEPTH = 64
USUAL_ACCEPTANCE = 0.1  # for a depth that has to be fixed before the climb


class Evaluator(Protocol):
    note: str  # says more about the path, or nothing
    wave_size: int  # the most images that `begin` takes
    burst: int  # steps between two looks at the climb from the host
    capturable: bool  # whether a step may be recorded as a CUDA graph

    def begin(self, images: Tensor, targets: Tensor) -> Tensor:
        """Take up a wave of images in [0, 1], each with the class that it climbs, and return their logits.

        The images are lent: the climb writes each accepted change into them before `commit`.
        """

    def depth(self, climbing: Tensor, acceptance: float) -> int:
        """How many proposals to score at once for each row. Rows not marked as `climbing` stay idle."""

    def query(self, index: Tensor, value: Tensor) -> Tensor:
        """Logits (depth·rows, classes) for proposals (depth, rows), each made alone. Index −1 is idle."""

    def commit(self, kept: Kept) -> None:
        """Keep these proposals of the last query, and forget the others."""


class Screen(Protocol):
    """Guesses which proposals will gain, from the model's gradients. Unlike an evaluator, it may be wrong."""

    wave_size: int

    def begin(self, rows: int) -> None: ...

    def score(self, images: Tensor) -> Tensor:
        """The real model's logits, which can be differentiated."""

    def adopt(self, score: Tensor, chosen: Tensor, rows: Tensor) -> None:
        """Make the `chosen` of the images just scored, with this score, the current ones of these rows."""

    def estimate(self, index: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        """For proposals (rows, count): each one's likely gain, and a region in which changes disturb each other."""


def steps_gained(depth: int, acceptance: float) -> float:
    """The expected progress of a row that scores `depth` proposals and stops at the first accepted."""
    return (1 - (1 - acceptance) ** depth) / acceptance


def best_depth(rows: int, acceptance: float, overhead: float, limit: int) -> int:
    """The depth with most progress per cost, where a pass costs `overhead` images beyond its own."""
    depths = range(1, max(limit, 1) + 1)
    return max(depths, key=lambda depth: steps_gained(depth, acceptance) / (overhead + rows * depth))


def even_wave_size(rows: int, limit: int) -> int:
    return ceil_div(rows, ceil_div(rows, max(limit, 1)))
