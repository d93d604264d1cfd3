"""How attention's output moves when its queries, keys and values do, on fp16 tensor cores.

It keeps a running softmax of the base and, beside each sum, how the changed image's differs from it. Every product
for the result has a difference as one factor, so rounding is relative to the change.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from ...integers import ceil_div, power_of_two
from ..dispatch import jit, launch, tl
from .stage import Buffers

_KEYS = 32  # at a time


def attention_reference(base: Tensor, delta: Tensor, heads: int, scale: float) -> Tensor:
    """Both are (images, tokens, queries + keys + values)."""

    def attend(qkv: Tensor) -> Tensor:
        q, k, v = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(2)

    return attend(base + delta) - attend(base)


def attend(stage: Buffers, delta: Tensor, heads: int, scale: float, queries: int, out_unit: float, rows: int) -> Tensor:
    """For the first `queries` tokens. `delta` is (slots, tokens, 3 · channels), in the stage's unit."""
    slots, tokens, _ = delta.shape
    channels = delta.shape[2] // 3
    out = delta.new_empty((slots, queries, channels))
    width = channels // heads
    padded_width = max(power_of_two(width), 16)
    tile = min(max(power_of_two(queries), 16), 64)
    launch(
        _attend, (slots * heads * ceil_div(queries, tile),), out, delta, stage.gate, stage.unit, scale, 1 / out_unit,
        rows, queries, tokens, heads, width, padded_width, tile, _KEYS,
        num_warps=4 if padded_width <= 64 else 8, num_stages=2,
    )  # fmt: skip
    return out


@jit("rows", "queries")
def _attend(
    out: tl.tensor, deltas: tl.tensor, gate: tl.tensor, units: tl.tensor, scale: tl.tensor, out_scale: tl.tensor,
    rows: tl.tensor, queries: tl.tensor, TOKENS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = HEADS * WIDTH
    LIFT: tl.constexpr = 16384.0  # raises small changes of a weight out of fp16's subnormal range
    tiles = tl.cdiv(queries, BLOCK_Q)
    slot, head = (tl.program_id(0) // tiles // HEADS).to(tl.int64), tl.program_id(0) // tiles % HEADS
    query, column = tl.program_id(0) % tiles * BLOCK_Q + tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_W)[None, :]
    deltas += slot * TOKENS * 3 * CHANNELS + head * WIDTH
    gate += slot % rows * TOKENS * 3 * CHANNELS + head * WIDTH
    asked, place = (query < queries)[:, None] & (column < WIDTH), query[:, None] * 3 * CHANNELS + column
    q, q_change = tl.load(gate + place, asked, other=0.0), tl.load(deltas + place, asked, other=0.0)
    unit = tl.load(units)
    scale *= unit * unit
    peak = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    new_peak = peak
    total, total_change = tl.zeros((BLOCK_Q,), tl.float32), tl.zeros((BLOCK_Q,), tl.float32)
    sums, sums_change = tl.zeros((BLOCK_Q, BLOCK_W), tl.float32), tl.zeros((BLOCK_Q, BLOCK_W), tl.float32)
    for start in range(0, TOKENS, BLOCK_K):
        key = start + tl.arange(0, BLOCK_K)
        real, keys = (key < TOKENS)[:, None] & (column < WIDTH), (key[:, None] * 3 + 1) * CHANNELS + column
        k, k_change = tl.load(gate + keys, real, other=0.0), tl.load(deltas + keys, real, other=0.0)
        scores = tl.where((key < TOKENS)[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        moved = tl.dot(q_change, tl.trans(k + k_change), tl.dot(q, tl.trans(k_change)))
        new_scores = scores + moved * scale
        raised, new_raised = tl.maximum(peak, tl.max(scores, 1)), tl.maximum(new_peak, tl.max(new_scores, 1))
        fade, new_fade = tl.exp(peak - raised), tl.exp(new_peak - new_raised)
        peak, new_peak = raised, new_raised
        weights, new_weights = tl.exp(scores - peak[:, None]) * LIFT, tl.exp(new_scores - new_peak[:, None]) * LIFT
        total_change = total_change * new_fade + total * (new_fade - fade) + tl.sum(new_weights - weights, 1)
        total = total * fade + tl.sum(weights, 1)
        v, v_change = (
            tl.load(gate + keys + CHANNELS, real, other=0.0),
            tl.load(deltas + keys + CHANNELS, real, other=0.0),
        )
        sums_change = sums_change * new_fade[:, None] + sums * (new_fade - fade)[:, None]
        sums_change = tl.dot((new_weights - weights).to(tl.float16), v, sums_change)
        sums_change = tl.dot(new_weights.to(tl.float16), v_change, sums_change)
        sums = tl.dot(weights.to(tl.float16), v, sums * fade[:, None])
    change = (sums_change - sums * (total_change / total)[:, None]) * (unit * out_scale / (total + total_change))[
        :, None
    ]
    tl.store(out + (slot * queries + query[:, None]) * CHANNELS + head * WIDTH + column, change.to(tl.float16), asked)
