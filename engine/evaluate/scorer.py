"""Logits for any number of whole images, in fp32, on the fastest dense back end."""

import torch
from torch import Tensor

from ..integers import ceil_div
from ..models.classifier import Classifier
from ..pixels import cast_values
from .choose import choose
from .job import Job


class Scorer:
    """Use it inside `isolated()`, `arithmetic(device)` and `evaluating(classifier.model)`."""

    def __init__(self, classifier: Classifier, device: torch.device, expected: int, batch_size: int | None) -> None:
        """`expected` is about how many images are to come, which decides what set-up is worth its time."""
        self.job = Job(classifier, device, max(expected, 1), 1, batch_size, speculation=1, whole_images=True)
        self.job.rows = min(self.job.rows, self.job.batch_size or self.job.dense_batch(torch.float32))
        self.job.steps = ceil_div(expected, self.job.rows)
        choice = choose(self.job, "auto", "fp32")
        self._runtime, self._pads = choice.evaluator.runtime, choice.route.backend == "compile"

    def __call__(self, images: Tensor) -> Tensor:
        """For images in [0, 1]. The logits are on the job's device."""
        batch, scores = self._runtime.batch, []
        for part in images.split(len(batch)):
            if self._pads and 2 * len(part) < len(batch):  # a compiled model would run its whole batch
                scores.append(self.job.plain_logits(part).float())
                continue
            normalised = self.job.classifier.normalise(part.to(self.job.device))
            batch[: len(part)] = cast_values(normalised, batch.dtype)
            scores.append(self._runtime(len(part)).to(self.job.device, torch.float32, copy=True))
        return torch.cat(scores)
