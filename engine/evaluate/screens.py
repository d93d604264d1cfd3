"""Build and check the screen for a model."""

import torch

from ..errors import SpoofError, cause_of
from .job import Job
from .probe import probe_images, require_close
from .protocol import Screen
from .screen.tokens import TokenScreen


def start_screen(job: Job, precision: str) -> Screen:
    try:
        if job.token_plan is None:
            raise SpoofError("screening is for vision transformers; on a CNN the exact delta path gains faster")
        screen, images = TokenScreen(job, job.token_plan, precision), probe_images(job, 1)
        require_close(screen.score(images).detach(), job.plain_logits(images), precision)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise SpoofError(f"{job.classifier.name} cannot be screened: {cause_of(error)}") from error
    job.probe_queries += 2
    return screen
