"""The accepted steps of SPOOF climbs: with the seed, enough to rebuild any image of any moment."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.climb.draw import Streams, draw
from ..pixel_budget import PixelBudget, offered_rank
from ..pixels import unpack


class ClimbLog(NamedTuple):
    """Row i's accepted steps are `steps[offsets[i]:offsets[i + 1]]`, rising. The first query is step 1."""

    steps: Tensor  # int32
    offsets: Tensor
    effective_steps: Tensor  # the same, but in the grouped search, the steps at which their groups were kept

    def replay_(
        self, images: Tensor, streams: Streams, until: int, rows: Iterable[int] | None = None,
        budget: PixelBudget | None = None,
    ) -> Tensor:  # fmt: skip
        """Turn earlier images, of all rows or of these, into those that stood after step `until`."""
        offsets = self.offsets.tolist()
        for image, row in zip(images, range(len(images)) if rows is None else rows, strict=True):
            low, high = offsets[row : row + 2]
            steps = self.steps[low:high][self.effective_steps[low:high] <= until].long()
            index, value = draw(streams.of(torch.full_like(steps, row)), steps - 1, steps, depth=1)
            if budget:
                changes = zip((steps - 1).tolist(), index[0].tolist(), value[0].tolist(), strict=True)
                _trade_(image.flatten(1).numpy(), unpack(budget.start[row]).flatten(1).numpy(), budget.most, changes)
            else:
                # NumPy, unlike torch, promises that the last of several writes to one place stays.
                image.view(-1).numpy()[index[0].numpy()] = value[0].numpy()
        return images

    def pixels_at(self, until: Tensor, start: Tensor, streams: Streams, max_pixels: int | None) -> Tensor:
        """For each row, how many locations differed from `start`, one image or one each, after each step of `until`."""
        counts = np.zeros(until.shape, np.int64)
        for row, (steps, holds_from, index, value) in enumerate(self._changes(streams, until.amax(1))):
            if row < len(start):
                clean = unpack(start[row]).flatten(1).numpy()
                image, differs = clean.copy(), np.zeros(clean.shape[1], bool)
            for column, last in enumerate(until[row].tolist()):
                own = holds_from <= last
                written = index[own]
                if max_pixels:
                    traded = clean.copy()
                    _trade_(traded, clean, max_pixels, zip(steps[own] - 1, written, value[own], strict=True))
                    counts[row, column] = (traded != clean).any(0).sum()
                    continue
                before = clean.take(written)
                image.put(written, value[own])
                differs[written[image.take(written) != before] % len(differs)] = True
                counts[row, column] = np.count_nonzero(differs)
                image.put(written, before)
                differs.fill(False)
        return torch.from_numpy(counts)

    def _changes(self, streams: Streams, until: Tensor) -> Iterator[list[np.ndarray]]:
        """Each row's steps, effective steps, indices and values, up to its step in `until`."""
        rows = torch.repeat_interleave(self.offsets.diff())
        wanted = (self.effective_steps <= until[rows]).nonzero()[:, 0]
        rows, steps = rows[wanted], self.steps[wanted].long()
        index, value = draw(streams.of(rows), steps - 1, steps, depth=1)
        columns = [column.numpy() for column in (steps, self.effective_steps[wanted], index[0], value[0])]
        bounds = np.searchsorted(rows.numpy(), np.arange(len(until) + 1)).tolist()
        for low, high in itertools.pairwise(bounds):
            yield [column[low:high] for column in columns]


def _trade_(image: np.ndarray, clean: np.ndarray, most: int, changes: Iterable[tuple[int, int, float]]) -> None:
    """Both are channels by locations. Each change is a step, an index and a value."""
    differs = (image != clean).any(0)
    for step, index, value in changes:
        if len(changed := differs.nonzero()[0]) >= most:
            restored = changed[offered_rank(step, most)]
            image[:, restored], differs[restored] = clean[:, restored], False
        channel, place = divmod(index, len(differs))
        image[channel, place] = value
        differs[place] = (image[:, place] != clean[:, place]).any()
