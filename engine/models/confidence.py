"""From logits to the confidence that the model itself states, which is not always their softmax.

The `activation` is what gives it: "softmax"; "sigmoid", for classes that are scored one by one; or "exp", where only
probabilities can be seen, so that the logits are their logarithms. Those need not sum to 1, and are never made to.
"""

import math

import torch
from torch import Tensor

SOFTMAX, SIGMOID, EXP = "softmax", "sigmoid", "exp"
LEAST_PROBABILITY = torch.finfo(torch.float32).tiny  # stands for 0, whose logarithm is not finite

_ZERO = math.log(LEAST_PROBABILITY) + 1e-3
_ROUNDING = 2e-6  # in the sum of a softmax in fp32


def probabilities_of(logits: Tensor, activation: str) -> Tensor:
    """Of every class, in fp64."""
    logits = logits.double()
    if activation == SOFTMAX:
        return logits.softmax(1)
    return logits.sigmoid() if activation == SIGMOID else logits.exp()


def confidence_in(logits: Tensor, targets: Tensor, activation: str) -> Tensor:
    return probabilities_of(logits, activation).gather(1, targets[:, None])[:, 0].float()


def is_zero(logits: Tensor, activation: str) -> Tensor:
    """Where a score has underflowed or was cut off, so that it does not follow the image."""
    return logits <= _ZERO if activation == EXP else logits.isneginf()


def stated_odds(logits: Tensor, targets: Tensor, odds: Tensor, top: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The log-odds of the stated confidence, and whether the target is top-1, from the softmax's `odds` and `top`.

    Row i is scored for target i modulo the number of targets.
    """
    if activation == SOFTMAX:
        return odds, top
    own = logits.gather(1, targets.repeat(len(logits) // len(targets))[:, None])[:, 0].double()
    if activation == SIGMOID:
        return own, top
    rest = own.expm1().neg().clamp(min=LEAST_PROBABILITY)
    # Near 100%, 1 − p is all rounding. If the classes sum to 1, the others' sum is the same and is precise.
    whole = (logits.double().logsumexp(1).abs() < _ROUNDING) & (rest < 0.5)
    return odds.where(whole, own - rest.log()), top & ~is_zero(own, activation)
