"""Test an energy-based out-of-distribution detector against SPOOF, then adapt the search to it."""

import torch

import engine
from engine.kernels.pixel import log_odds

lenet = engine.Classifier("lenet")
THRESHOLD = -9.47  # 95% of MNIST's test digits have a lower energy than this, on this LeNet


def energy(logits):
    return -logits.logsumexp(1)


def fools_unflagged(logits, targets):
    return (logits.argmax(1) == targets) & (energy(logits) <= THRESHOLD)


def caught(result):
    return int((energy(result.logits) > THRESHOLD).sum())


def confident_and_unsuspicious(logits, targets):
    """Climb whichever is further from its goal: 99% confidence, or the detector's threshold."""
    return torch.minimum(log_odds(logits, targets) - 4.6, THRESHOLD - energy(logits))


plain = engine.spoof(lenet, T=2000, stop_at=0.99)
adapted = engine.spoof(lenet, T=2000, objective=confident_and_unsuspicious, success=fools_unflagged)
for name, result in (("plain", plain), ("adapted", adapted)):
    print(f"{name}: median confidence {result.confidence.median():.2%}, {caught(result)} of {len(result)} caught")
