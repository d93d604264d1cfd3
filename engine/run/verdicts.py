"""The figures that a run reports: what the plain model gives each final image, alone."""

import torch
from torch import Tensor

from ..evaluate.job import Job
from ..models.randomness import Draws, is_stock, repeats_for
from ..models.repeatable import TOGETHER, Checks

_GPU_SAMPLE = 32


def score_alone(job: Job, images: Tensor) -> Tensor:
    """Logits on the CPU. One image leaves a GPU idle, so there, a stock model takes batches if a sample agrees."""
    checks = _checks_of(job)
    if job.device.type == "cuda" and len(images) > _GPU_SAMPLE and is_stock(job.model.classifier.model):
        logits = job.plain_logits(images).cpu()
        rows = _spread(len(images), _GPU_SAMPLE)
        if checks.same(checks.alone(images[rows]), logits[rows]):
            return logits
    return checks.alone(images).cpu()


def checked_verdicts(job: Job, images: Tensor) -> Tensor:
    """`score_alone`, for a model that passes its checks on these images too: a defence may act only on such."""
    draws = Draws(job.model.classifier.model)
    logits = score_alone(job, images)
    repeats = repeats_for(job.model.classifier.model, draws.seen())
    if not repeats:
        return logits
    checks = _checks_of(job)
    rows = _spread(len(images), repeats)
    checks.require_repeatable(images[rows], logits[rows], repeats)
    if len(images) > 1:
        rows = _spread(len(images), TOGETHER)
        checks.require_independent(images[rows], logits[rows], checks.score(images[rows]))
    job.model.probe_queries += checks.queries
    return logits


def _checks_of(job: Job) -> Checks:
    return Checks(job.plain_logits, job.model.classifier.activation, job.model.classifier.name)


def _spread(count: int, most: int) -> Tensor:
    taken = min(count, most)
    return torch.arange(taken, device="cpu") * count // taken
