"""The work that a back end will serve."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..models.confidence import SOFTMAX
from .placed import PlacedModel

UNUSUAL_CLIMBS = "sigmoids or an objective, nor for labels or max_pixels"  # those that are not `climbs_softmax`


@dataclass(frozen=True)
class Job:
    model: PlacedModel
    rows: int
    steps: int  # for each row
    batch_size: int | None = None
    speculation: int | None = None
    whole_images: bool = False  # each query is a new image, not a change of one value
    shares_cores: bool = False  # PyTorch's threads work between the passes
    has_objective: bool = False  # a step is judged by something other than a rise in the target's log-odds

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def queries(self) -> int:
        return self.rows * self.steps

    @property
    def climbs_softmax(self) -> bool:
        return self.model.classifier.activation == SOFTMAX and not self.has_objective

    def dense_batch(self, dtype: torch.dtype = torch.float32) -> int:
        return self.batch_size or self.model.usual_batch(dtype)

    def plain_logits(self, images: Tensor) -> Tensor:
        """The truth that results report and that fast paths are checked against."""
        return self.model.logits(images, self.dense_batch())
