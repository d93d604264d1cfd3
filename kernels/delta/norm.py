"""A transformer's residual sum and the layer norm after it, on differences."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from ...integers import power_of_two
from ..dispatch import jit, launch, tl
from .stage import Buffers


def norm_reference(base: Tensor, delta: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return F.layer_norm(base + delta, weight.shape, weight, eps=epsilon) - F.layer_norm(
        base, weight.shape, weight, eps=epsilon
    )


def add_and_norm(
    stage: Buffers, terms: tuple[Tensor, Tensor], units: tuple[float, float], weight: Tensor, epsilon: float, rows: int
) -> Tensor:
    """Journal the sum of two Δs, each (slots, tokens, channels) in its unit, and return its effect on the norm.

    The stage may have fewer tokens than the first term. `weight` also turns the result into its own unit.
    """
    stream, branch = terms
    out = branch.new_empty(branch.shape)
    slots, tokens, channels = branch.shape
    sizes = (rows, tokens, stream.shape[1], channels, power_of_two(channels))
    arguments = (out, stage, stream, branch, *units, weight, epsilon, *sizes)
    # A fused multiply-add would round the two norms differently, and a zero Δ would not stay zero.
    launch(_add_and_norm, (slots * tokens,), *arguments, enable_fp_fusion=False)
    return out


@jit()
def _standardise(x: tl.tensor, real: tl.tensor, epsilon: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    centred = tl.where(real, x - tl.sum(x, 0) * (1 / CHANNELS), 0.0)
    return centred * tl.rsqrt(tl.sum(centred * centred, 0) * (1 / CHANNELS) + epsilon)


@jit("rows", "tokens", "stream_tokens")
def _add_and_norm(
    out: tl.tensor, stage: tl.tensor, stream: tl.tensor, branch: tl.tensor, stream_unit: tl.tensor,
    branch_unit: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, rows: tl.tensor, tokens: tl.tensor,
    stream_tokens: tl.tensor, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    position, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slot, token, real = position // tokens, position % tokens, channel < CHANNELS
    own, unit = position * CHANNELS + channel, tl.load(stage.unit)
    earlier = tl.load(stream + (slot * stream_tokens + token) * CHANNELS + channel, real, other=0.0)
    delta = earlier.to(tl.float32) * stream_unit + tl.load(branch + own, real, other=0.0).to(tl.float32) * branch_unit
    tl.store(stage.journal + own, (delta * (1 / unit)).to(tl.float16), real)
    base = tl.load(stage.gate + position % (rows * tokens) * CHANNELS + channel, real, other=0.0).to(tl.float32) * unit
    change = _standardise(base + delta, real, epsilon, CHANNELS) - _standardise(base, real, epsilon, CHANNELS)
    tl.store(out + own, (change * tl.load(weight + channel, real)).to(tl.float16), real)
