"""The accepted steps of SPOOF climbs: with the seed, enough to rebuild any image of any moment."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.draw import Streams, draw


class ClimbLog(NamedTuple):
    """Row i's accepted steps are `steps[offsets[i]:offsets[i + 1]]`, rising. The first query is step 1."""

    steps: Tensor  # int32
    offsets: Tensor
    effective_steps: Tensor  # the same, but under screening, the steps at which their groups were kept

    def replay_(self, images: Tensor, streams: Streams, until: int) -> Tensor:
        """Turn the start images into those that stood after step `until`."""
        for row, (low, high) in enumerate(itertools.pairwise(self.offsets.tolist())):
            steps = self.steps[low:high][self.effective_steps[low:high] <= until].long()
            index, value = draw(streams.of(torch.full_like(steps, row)), steps - 1, steps, depth=1)
            # NumPy, unlike torch, promises that the last of several writes to one place stays.
            images[row].view(-1).numpy()[index[0].numpy()] = value[0].numpy()
        return images
