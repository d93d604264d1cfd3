"""The accepted steps of SPOOF climbs: with the seed, enough to rebuild any image of any moment."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.draw import Streams, draw


class ClimbLog(NamedTuple):
    """Row i's accepted steps are `steps[offsets[i]:offsets[i + 1]]`, rising. The first query is step 1."""

    steps: Tensor  # int32
    offsets: Tensor

    def replay_(self, images: Tensor, streams: Streams, until: int) -> Tensor:
        """Turn the start images into those that stood after step `until`."""
        for row, steps in enumerate(self.steps.tensor_split(self.offsets[1:-1])):
            steps = steps[steps <= until].long()
            index, value = draw(streams.of(torch.full_like(steps, row)), steps - 1, steps, depth=1)
            # NumPy, unlike torch, promises that the last of several writes to one place stays.
            images[row].view(-1).numpy()[index[0].numpy()] = value[0].numpy()
        return images
