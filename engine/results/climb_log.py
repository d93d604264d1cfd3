"""The accepted steps of SPOOF climbs: with the seed, enough to rebuild any image of any moment."""

from collections.abc import Iterable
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
