"""A model is known by what it computes: its scores for every class on the probe images, in a few numbers."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .confidence import is_zero

Signature = list[list[float]]  # for each probe image: the size of its logits, and then their projections

_PROJECTIONS = 8
_TOLERANCE = 1e-3  # of that size. Machines round apart by far less
_MASKED = 1e4  # a logit this large stands for an infinite one


def comparable(logits: Tensor, activation: str) -> Tensor:
    """On the CPU, with a small marker for each score that is zero, masked or NaN, lest its size hide the others."""
    logits = logits.detach().to("cpu", torch.float64)
    return logits.where((logits > -_MASKED) & logits.isfinite() & ~is_zero(logits, activation), 1)


def signature_of(logits: Tensor, activation: str) -> Signature:
    values = comparable(logits, activation)
    # These weights are part of the stored format, so they come from a hash and not from a library's generator.
    stream = hashlib.shake_128(b"signature").digest(_PROJECTIONS * values.shape[1])
    weights = np.frombuffer(stream, np.uint8).reshape(-1, _PROJECTIONS) / 127.5 - 1
    rows = torch.cat([values.abs().amax(1, keepdim=True), values @ torch.from_numpy(weights)], 1)
    return [[float(f"{value:.7g}") for value in row] for row in rows.tolist()]


def same_signature(first: Signature, second: Signature) -> bool:
    return all(
        abs(ours - theirs) <= _TOLERANCE * row[0]
        for row, other in zip(first, second, strict=True)
        for ours, theirs in zip(row, other, strict=True)
    )


def computes_the_same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two runs' configs show one model. Those of 0.2.0 have only a fingerprint, and older ones nothing."""
    if "signature" in first and "signature" in second:
        return same_signature(first["signature"], second["signature"])
    if "fingerprint" in first and "fingerprint" in second:
        size, *ours = first["fingerprint"]
        other_size, *theirs = second["fingerprint"]
        # Either may have been rounded the other way.
        alike = all(abs(a - b) <= 1 for a, b in zip(ours, theirs, strict=False))
        return alike and math.isclose(float(size), float(other_size), rel_tol=0.1)
    return bool(first["model"]["weights_sha256"])


def fingerprint_of(sample: list[float]) -> list[str | int]:
    """Some scores, rounded so far that machines agree. Folders of kept runs are named by it."""
    size = max(map(abs, sample)) or 1
    return [f"{size:.2g}", *(round(50 * score / size) for score in sample)]
