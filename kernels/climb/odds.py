"""The target's log-odds, z[c] − logsumexp(z[others]), and whether it is the top class.

Log-odds order images as the confidence does, but do not saturate near 100%. They are summed in fp64.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ... import _native
from ...integers import power_of_two
from ..dispatch import buffers, jit, launch, tl, uses_triton


def odds_reference(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    targets = targets.repeat(len(logits) // len(targets))[:, None]
    logits = logits.double()
    odds = logits.gather(1, targets)[:, 0] - logits.scatter(1, targets, -torch.inf).logsumexp(1)
    return odds, (logits.argmax(1) == targets[:, 0]) & ~odds.isnan()


def target_odds(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Row i of the logits is scored for target i modulo the number of targets."""
    count, classes = logits.shape
    odds = torch.empty(count, dtype=torch.float64, device=logits.device)
    top = torch.empty(count, dtype=torch.bool, device=logits.device)
    logits = (logits if logits.dtype is torch.float64 else logits.float()).contiguous()
    if uses_triton(logits.device):
        block = min(power_of_two(classes), 1024)
        launch(_odds, (count,), logits, targets, odds, top, len(targets), CLASSES=classes, BLOCK=block)
    else:
        _native.log_odds(*buffers(logits, targets, odds, top))
    return odds, top


@jit("rows")
def _odds(
    logits: tl.tensor, targets: tl.tensor, odds: tl.tensor, top: tl.tensor, rows: tl.tensor,
    CLASSES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0)
    logits += slot.to(tl.int64) * CLASSES
    target = tl.load(targets + slot % rows)
    own = tl.load(logits + target, (target >= 0) & (target < CLASSES), other=float("nan")).to(tl.float64)
    highest = tl.full((BLOCK,), float("-inf"), tl.float64)
    beaten = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, CLASSES, BLOCK):
        k = start + tl.arange(0, BLOCK)
        z = tl.load(logits + k, (k < CLASSES) & (k != target), other=float("-inf")).to(tl.float64)
        highest = tl.maximum(highest, z)
        beaten += ((z > own) | ((z == own) & (k < target))).to(tl.int32)
    rival = tl.max(highest, 0)
    shift = tl.where(tl.abs(rival) == float("inf"), 0.0, rival)
    total = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, CLASSES, BLOCK):
        k = start + tl.arange(0, BLOCK)
        z = tl.load(logits + k, (k < CLASSES) & (k != target), other=float("-inf")).to(tl.float64)
        total += tl.exp(z - shift)
    result = own - shift - tl.log(tl.sum(total, 0))
    tl.store(odds + slot, result)
    tl.store(top + slot, (tl.sum(beaten, 0) == 0) & (result == result))
