"""`max_pixels`: once that many locations differ, each proposal also restores one of them, and is judged as a trade."""

from typing import NamedTuple

import torch
from torch import Tensor

from .pixels import unpack

TURN = 16  # steps for which one changed location is on offer. Saved climbs are replayed by this rule


def offered_rank[Steps: (int, Tensor)](step: Steps, most: int) -> Steps:
    """Which of the changed locations, in reading order, the proposal of this step restores."""
    return step // TURN % most


class PixelBudget(NamedTuple):
    most: int
    start: Tensor  # the clean images, packed

    def offered(self, images: Tensor, rows: Tensor | slice, steps: Tensor) -> tuple[Tensor, Tensor]:
        """For the images of these rows: the indices, N×C, of the values that are restored, or −1, and clean values."""
        clean = unpack(self.start[rows]).flatten(2)
        differs = images.flatten(2) != clean
        ranks = differs.any(1).cumsum(1)
        place = (ranks <= offered_rank(steps, self.most)[:, None]).sum(1).clamp(max=clean.shape[2] - 1)
        index = place[:, None] + clean.shape[2] * torch.arange(clean.shape[1], device=clean.device)
        restored = differs.flatten(1).gather(1, index) & (ranks[:, -1:] >= self.most)
        return index.where(restored, -1), clean.flatten(1).gather(1, index)
