"""Add a stage's part to each proposal's estimate: its Δ, times a map of weights, summed over its window."""

from __future__ import annotations

from torch import Tensor

from ..dispatch import jit, launch, tl
from .stage import Buffers
from .windows import read_box


def weigh_reference_(gains: Tensor, stage: Buffers, stored: Tensor, weights: Tensor, sign: float) -> None:
    rows, _, _, channels = weights.shape
    for slot, (top, left, height, width, first) in enumerate(stage.boxes[: gains.numel()].tolist()):
        delta = stored.view(-1, stage.channels)[first : first + height * width, :channels].float() * stage.unit * sign
        gains.view(-1)[slot] += (
            delta * weights[slot % rows, top : top + height, left : left + width].flatten(0, 1)
        ).sum()


def weigh_(gains: Tensor, stage: Buffers, stored: Tensor, weights: Tensor, sign: float) -> None:
    """`stored` is the stage's Δ or journal, and `weights` is (rows, H, W, channels), without the padding."""
    sizes = (*weights.shape, stage.channels)
    launch(_weigh, (gains.numel(),), gains, stage.boxes, stage.unit, stored, weights, sign, *sizes, BLOCK=1024)


@jit("rows")
def _weigh(
    gains: tl.tensor, boxes: tl.tensor, unit: tl.tensor, stored: tl.tensor, weights: tl.tensor, sign: tl.tensor,
    rows: tl.tensor, map_height: tl.tensor, map_width: tl.tensor, channels: tl.tensor, padded: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0)  # one program for each, so that the order of its sum is fixed
    top, left, height, width, first = read_box(boxes, slot)
    corner = ((slot % rows).to(tl.int64) * map_height + top) * map_width + left
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, height * width * channels, BLOCK):
        element = start + tl.arange(0, BLOCK)
        position, channel = element // channels, element % channels
        inside = position < height * width
        delta = tl.load(stored + (first + position).to(tl.int64) * padded + channel, inside, other=0.0)
        place = corner + position // width * map_width + position % width
        total += delta.to(tl.float32) * tl.load(weights + place * channels + channel, inside, other=0.0)
    tl.store(gains + slot, tl.load(gains + slot) + tl.sum(total, 0) * tl.load(unit) * sign)
