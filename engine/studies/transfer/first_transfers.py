"""Attack one batch on one model, and ask the others after every iteration."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from ...attacks.gradient.descent import Descent, Method
from ...display.landings import NEVER
from .model_set import rank_of

_DOUBT = 0.05  # of the logits' size: far more than a low-precision pass is wrong by


class Judges(Protocol):
    names: list[str]

    def logits(self, model: int, images: Tensor) -> Tensor: ...


def watch(
    method: Method, descent: Descent, labels: Tensor, source: int, judges: Judges, tick: Callable[[int], None]
) -> tuple[Tensor, Tensor]:
    """The step at which each image first fooled the source, and (row, victim, step, landed, rank) for each transfer.

    An iterate counts only if the source says the target. A victim is asked until its first transfer.
    """
    targets, count = descent.classes.cpu(), len(labels)
    fooled_at = torch.full((count,), NEVER, dtype=torch.int32, device="cpu")
    steps = torch.zeros_like(labels)
    waiting = torch.ones((count, len(judges.names)), dtype=torch.bool, device="cpu")
    waiting[:, source] = False
    events = [labels.new_empty((0, 5))]
    for rows, images, logits in method.iterate(descent):
        tick(len(rows))
        steps[rows] += 1
        margin = descent.margin(logits, rows.to(logits.device))[0]
        near = (margin > -_DOUBT * (1 + logits.nan_to_num(neginf=0).abs().amax(1))).cpu()
        said = labels[rows, None].repeat(1, waiting.shape[1])
        for victim, asked in enumerate((waiting[rows] & near[:, None]).T):
            if asked.any():
                said[asked, victim] = judges.logits(victim, images[asked]).argmax(1)
        wrong = said != labels[rows, None]
        # The source's exact verdict is needed only where something hangs on it.
        counts = near & (wrong.any(1) | (fooled_at[rows] == NEVER))
        if not counts.any():
            continue
        counts[counts.clone()] = judges.logits(source, images[counts]).argmax(1) == targets[rows[counts]]
        first = rows[counts & (fooled_at[rows] == NEVER)]
        fooled_at[first] = steps[first].int()
        for victim, moved in enumerate((wrong & counts[:, None]).T):
            if moved.any():
                own, landed = rows[moved], said[moved, victim]
                rank = rank_of(landed, judges.logits(victim, descent.clean[own]))
                events.append(torch.stack([own, torch.full_like(own, victim), steps[own], landed, rank], 1))
                waiting[own, victim] = False
        descent.wanted &= waiting.any(1)
    return fooled_at, torch.cat(events)
