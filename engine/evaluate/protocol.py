"""The seam between the attacks and the model: each kind of evaluator that a back end can give."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..kernels.climb.advance import Kept
from ..kernels.climb.swap import swap_


class Evaluator:
    batch_size: int  # the most images in flight, which is halved if memory runs out
    note = ""  # says more about the path


class WaveEvaluator(Evaluator):
    wave_size: int  # the most climbs that it serves at once


class PlainModel(WaveEvaluator):
    batch_size = wave_size = 1

    def __init__(self, classify: Callable[[Tensor], Tensor]) -> None:
        self.classify = classify


class EditEvaluator(WaveEvaluator, ABC):
    """Scores changes of one value. The chooser checks it against the plain model, and times it."""

    burst = 1  # steps between two looks at the climb from the host
    capturable = False  # whether a step may be recorded as a CUDA graph
    is_plain = False  # it calls the user's model as it is, so there is nothing to check
    tolerance: float | None = None  # of that check, if tighter than its precision's
    rejection_cost = 1.0  # of a clear loser in `sifted_query`, against `query`
    rows_to_time: int | None = None  # if fewer than a wave show its rate

    @abstractmethod
    def begin(self, images: Tensor, targets: Tensor) -> Tensor:
        """Take up a wave of images in [0, 1], each with the class that it climbs, and return their logits.

        The images are lent: the climb writes each accepted change into them before `commit`.
        """

    @abstractmethod
    def depth(self, climbing: Tensor, acceptance: float) -> int:
        """How many proposals to score at once for each row. Rows not marked as `climbing` stay idle."""

    @abstractmethod
    def query(self, index: Tensor, value: Tensor) -> Tensor:
        """Logits (depth·rows, classes) for proposals (depth, rows), each made alone. Index −1 is idle."""

    def sifted_query(self, index: Tensor, value: Tensor) -> Tensor:
        """As `query`, but one that surely lowers its target's log-odds may get its row's current logits."""
        return self.query(index, value)

    @abstractmethod
    def commit(self, kept: Kept) -> None:
        """Keep these proposals of the last query, and forget the others."""

    def edit(self, images: Tensor, index: Tensor, value: Tensor) -> int:
        """Make one change to each of the lent images, with no verdict. Returns how many images that took to score."""
        self.query(index[None], value[None])
        swap_(images, index, value)
        self.commit(Kept(index.clamp(max=0), index, value))
        return int((index >= 0).sum())


class ImageEvaluator(EditEvaluator):
    """Also scores whole images."""

    inputs: Tensor  # `batch_size` normalised images, in the model's own layout and type, for the caller to fill

    @abstractmethod
    def score_inputs(self, count: int) -> Tensor:
        """The logits of the first `count` inputs, valid until the next call."""

    @abstractmethod
    def logits(self, images: Tensor) -> Tensor:
        """In fp32 and on the job's device, for any number of images in [0, 1]."""


class Costs(NamedTuple):
    """In exact evaluations. They are counted and not timed, so that a run repeats."""

    gradient: float
    estimate: float
    rejection: float = 1  # what the exact evaluator spends on a clear loser, which is all that a sieve can save


class Estimator(ABC):
    """Guesses gains from the model's gradients, for a sieve in front of any `EditEvaluator`. It may be wrong."""

    rows: int  # the most images at once
    costs: Costs

    @abstractmethod
    def gains(self, images: Tensor, score: Callable[[Tensor], Tensor], index: Tensor, value: Tensor) -> Tensor:
        """For proposals (count, rows), each made alone: the likely rise in `score`, a function of the logits."""


class GroupScreen(WaveEvaluator, ABC):
    """For the grouped search: it both guesses gains and scores whole images, in one pass."""

    @abstractmethod
    def begin(self, rows: int) -> None: ...

    @abstractmethod
    def score(self, images: Tensor) -> Tensor:
        """The real model's logits, which can be differentiated."""

    @abstractmethod
    def adopt(self, score: Tensor, chosen: Tensor, rows: Tensor) -> None:
        """Make the `chosen` of the images just scored, with this score, the current ones of these rows."""

    @abstractmethod
    def estimate(self, index: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        """For proposals (rows, count): each one's likely gain, and a region in which changes disturb each other."""


class GradientEvaluator(Evaluator, ABC):
    @abstractmethod
    def __call__(self, images: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The logits, and a function, for one call, from a gradient by them to the gradient by the images."""
