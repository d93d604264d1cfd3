"""Follow an attack on one model, and ask the others after every iteration."""

import torch
from torch import Tensor

from ...attacks.gradient.descent import Descent, Iterate
from ...display.landings import NEVER
from .model_set import Scorers, rank_of

_DOUBT = 0.05  # of the logits' size: far more than a low-precision pass is wrong by


class FirstTransfers:
    """An iterate counts only if the source says the target. A victim is asked until its first transfer."""

    def __init__(self, descent: Descent, labels: Tensor, source: int, scorers: Scorers) -> None:
        self._descent, self._labels, self._source, self._scorers = descent, labels, source, scorers
        self.fooled_at = torch.full_like(labels, NEVER, dtype=torch.int32)  # the step that first fooled the source
        self.events = labels.new_empty((0, 5))  # row, victim, step, the class where it landed, and that's clean rank
        self.last = descent.best.clone()  # each row's latest iterate
        self._steps = torch.zeros_like(labels)
        self._waiting = torch.ones((len(labels), len(scorers.names)), dtype=torch.bool, device="cpu")
        self._waiting[:, source] = False

    def observe(self, iterate: Iterate) -> None:
        rows, images, logits = iterate
        descent, scorers, waiting = self._descent, self._scorers, self._waiting
        self._steps[rows] += 1
        self.last[rows] = images
        margin = descent.margin(logits, rows.to(logits.device))[0]
        near = (margin > -_DOUBT * (1 + logits.nan_to_num(neginf=0).abs().amax(1))).cpu()
        said = self._labels[rows, None].repeat(1, waiting.shape[1])
        for victim, asked in enumerate((waiting[rows] & near[:, None]).T):
            if asked.any():
                said[asked, victim] = scorers.logits(victim, images[asked]).argmax(1)
        wrong = (said != self._labels[rows, None]) & (said != scorers.fooling_class)
        # The source's exact verdict is needed only where something hangs on it.
        counts = near & (wrong.any(1) | (self.fooled_at[rows] == NEVER))
        if not counts.any():
            return
        targets = descent.classes.cpu()[rows[counts]]
        counts[counts.clone()] = scorers.logits(self._source, images[counts]).argmax(1) == targets
        first = rows[counts & (self.fooled_at[rows] == NEVER)]
        self.fooled_at[first] = self._steps[first].int()
        for victim, moved in enumerate((wrong & counts[:, None]).T):
            if moved.any():
                own, landed = rows[moved], said[moved, victim]
                rank = rank_of(landed, scorers.logits(victim, descent.clean[own]))
                events = torch.stack([own, torch.full_like(own, victim), self._steps[own], landed, rank], 1)
                self.events = torch.cat([self.events, events])
                waiting[own, victim] = False
