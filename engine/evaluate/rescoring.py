"""Decide the clear cases in a cheap precision, and score the near-ties again in fp32."""

import dataclasses
import functools
import math

import torch
from torch import Tensor

from ..kernels.climb.advance import Kept
from ..kernels.climb.odds import target_odds
from ..kernels.climb.swap import swap_
from ..models.modes import arithmetic
from .backend import Backend
from .job import UNUSUAL_CLIMBS, Job
from .protocol import EditEvaluator
from .replay import Replay

RESCORED = {"fp16+fp32": "fp16", "tf32+fp32": "tf32"}  # with the precision that decides the clear cases
_SAMPLE = 64  # proposals that are scored both ways, in each slice, before the cheap gain is trusted
_MARGIN = 4  # in root mean square errors of the cheap gain
_TIE_BREAK = 1e-9  # far above the rounding of the log-odds in fp64, so that no gain never passes for some


class RescoringEvaluator(EditEvaluator):
    """Its logits are the cheap path's or the plain model's, with the target's moved to show the gain as best known.

    Its steps are not captured, since the host must see which are near-ties.
    """

    _proposals: tuple[Tensor, Tensor]  # what the cheap path's graph reads

    def __init__(self, job: Job, cheap: EditEvaluator, tf32: bool) -> None:
        self._job, self._cheap, self._tf32 = job, cheap, tf32
        self.wave_size, self.batch_size = cheap.wave_size, cheap.batch_size
        self.note = ", ".join(filter(None, [cheap.note, "near-ties scored again in fp32"]))

    def begin(self, images: Tensor, targets: Tensor) -> Tensor:
        self._images, self._targets = images, targets
        self._squared_error, self._compared = 0.0, 0
        self._replay: Replay[Tensor] | None = None
        with arithmetic(images.device, self._tf32):
            self._cheap_odds = target_odds(self._cheap.begin(images, targets), targets)[0]
        logits = self._job.plain_logits(images)
        self._odds = target_odds(logits, targets)[0]
        return logits

    def depth(self, climbing: Tensor, acceptance: float) -> int:
        return self._cheap.depth(climbing, acceptance)

    def query(self, index: Tensor, value: Tensor) -> Tensor:
        logits = self._cheap_logits(index, value).to(torch.float64, copy=True)
        self._cheap_candidates = target_odds(logits, self._targets)[0].view_as(index)
        gain = (self._cheap_candidates - self._cheap_odds).flatten()
        changes = (index >= 0) & (value != self._images.flatten(1).T.gather(0, index.clamp(min=0)))
        unsure = changes.flatten().clone()

        def rescore(slots: Tensor) -> None:
            if len(slots):
                logits[slots], gain[slots] = self._exact(slots, index, value, gain[slots])
                unsure[slots] = False

        if self._compared < _SAMPLE:
            rescore(unsure.nonzero()[: _SAMPLE - self._compared, 0])
        margin = _MARGIN * math.sqrt(self._squared_error / max(self._compared, 1))
        rescore((unsure & ~(gain.isfinite() & (gain.abs() > margin))).nonzero()[:, 0])
        wanted = self._odds + gain.where(gain > 0, gain - _TIE_BREAK).view_as(index)
        shift = (wanted.flatten() - target_odds(logits, self._targets)[0]).nan_to_num(0, 0, 0)
        logits.scatter_add_(1, self._targets.repeat(len(index))[:, None], shift[:, None])
        self._candidates = target_odds(logits, self._targets)[0].view_as(index)
        return logits

    def commit(self, kept: Kept) -> None:
        self._cheap.commit(kept)
        self._odds = kept.chosen(self._candidates, self._odds)
        self._cheap_odds = kept.chosen(self._cheap_candidates, self._cheap_odds)

    def _cheap_logits(self, index: Tensor, value: Tensor) -> Tensor:
        if self._replay is None or self._proposals[0].shape != index.shape:
            self._proposals = index.clone(), value.clone()
            self._replay = Replay(functools.partial(self._cheap.query, *self._proposals), self._cheap)
        self._proposals[0].copy_(index)
        self._proposals[1].copy_(value)
        with arithmetic(index.device, self._tf32):
            return self._replay()

    def _exact(self, slots: Tensor, index: Tensor, value: Tensor, cheap_gain: Tensor) -> tuple[Tensor, Tensor]:
        """The plain model's logits for these proposals, and their gains. Each measures the cheap path's error."""
        rows = slots % len(self._images)
        pairs = self._images[rows.repeat(2)]
        swap_(pairs[: len(rows)], index.flatten()[slots], value.flatten()[slots])
        logits = self._job.plain_logits(pairs).double()
        changed, current = target_odds(logits, self._targets[rows])[0].view(2, -1)
        self._squared_error += float((changed - current - cheap_gain).nan_to_num(0, 0, 0).square().sum())
        self._compared += len(slots)
        return logits[: len(rows)], changed - current


def with_rescoring(backend: Backend[EditEvaluator]) -> Backend[EditEvaluator]:
    """The back end, with the `RESCORED` precisions too."""

    def build(job: Job, precision: str) -> EditEvaluator:
        if not (cheap := RESCORED.get(precision)):
            return backend.build(job, precision)
        with arithmetic(job.device, tf32=cheap == "tf32"):
            return RescoringEvaluator(job, backend.build(job, cheap), cheap == "tf32")

    def refusal(job: Job, precision: str) -> str | None:
        if precision in RESCORED and not job.climbs_softmax:
            return f"precision {precision} is for SPOOF on a softmax: not for {UNUSUAL_CLIMBS}"
        return backend.refusal(job, precision)

    def automatic(job: Job, precision: str) -> bool:
        return backend.automatic(job, RESCORED.get(precision, precision))

    def precisions(job: Job) -> list[str]:
        own = backend.precisions(job)
        return [*own, *RESCORED] if own == ["fp16"] and job.climbs_softmax else own

    return dataclasses.replace(backend, build=build, refusal=refusal, automatic=automatic, precisions=precisions)
