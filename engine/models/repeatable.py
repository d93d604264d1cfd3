"""A model can be attacked only if an image's scores depend on nothing but that image."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import SpoofError
from .confidence import EXP
from .identity import comparable
from .randomness import REPEATS

TOGETHER = 4  # final images that are also scored as one batch
# As shares of the scores' size. Atomic sums differ in the last bits; dropout and noise differ by far more.
_SAME_BATCH = 1e-5
_OTHER_BATCH = 5e-2  # another batch size takes other kernels, and half precision or quantisation magnifies that


class Checks:
    """`score` gives the logits of a batch. Each check raises if the model fails it."""

    def __init__(self, score: Callable[[Tensor], Tensor], activation: str, name: str) -> None:
        self._score, self._activation, self._name = score, activation, name
        self.queries = 0

    def score(self, images: Tensor) -> Tensor:
        self.queries += len(images)
        return self._score(images.clone()).detach().clone()

    def alone(self, images: Tensor) -> Tensor:
        return torch.cat([self.score(image) for image in images.split(1)])

    def same(self, first: Tensor, second: Tensor, tolerance: float = _SAME_BATCH) -> bool:
        if first.shape != second.shape:
            return False
        ours = comparable(first, self._activation)
        theirs = comparable(second, self._activation)
        return bool(((ours - theirs).abs() <= tolerance * ours.abs().amax(1, keepdim=True)).all())

    def require_repeatable(self, images: Tensor, alone: Tensor, repeats: int) -> None:
        """Score the images in turn, `repeats` times in all. `alone` is what each got before."""
        for turn in range(repeats):
            row = turn % len(images)
            if not self.same(alone[row, None], self.score(images[row, None])):
                raise SpoofError(
                    f"{self._name} is random even in eval mode, or changes as it runs: the same image got different "
                    "scores. Switch its randomness off, or give it a fixed seed for each image"
                )

    def require_independent(self, images: Tensor, alone: Tensor, together: Tensor) -> None:
        """`alone` and `together` are the images' scores one by one, and as a batch."""
        if self.same(alone, together):
            return
        # Rounding depends on the size of a batch and on the place in it, but never on the other images.
        row = int((comparable(alone, self._activation) - comparable(together, self._activation)).abs().amax(1).argmax())
        among_copies = self.score(images[row].expand_as(images).contiguous())
        if self.same(together[row, None], among_copies[row, None]) and self._close(alone, together):
            return
        self.require_repeatable(images[row, None], alone[row, None], 2 * REPEATS)
        raise SpoofError(
            f"{self._name} scores an image differently when others in its batch change: "
            "to score each alone, pass max_batch=1 (--max-batch 1) with the model"
        )

    def _close(self, alone: Tensor, together: Tensor) -> bool:
        if self._activation == EXP:  # a rounded probability may be 0 in one, and not in the other
            return torch.allclose(alone.exp(), together.to(alone).exp(), rtol=0, atol=_OTHER_BATCH, equal_nan=True)
        return self.same(alone, together, _OTHER_BATCH)
