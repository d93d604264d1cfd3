"""An activation on the differences of whole maps. `Activation.difference` is its reference."""

from __future__ import annotations

from torch import Tensor

from ...integers import ceil_div
from ..dispatch import jit, launch, tl
from .activation import Activation, difference
from .stage import Buffers

_BLOCK = 2048


def activate(stage: Buffers, delta: Tensor, activation: Activation, out_unit: float, rows: int) -> Tensor:
    """`delta` is (slots, tokens, channels), in the stage's unit."""
    out = delta.new_empty(delta.shape)
    values = delta[0].numel()
    grid = (len(delta) * ceil_div(values, _BLOCK),)
    launch(_activate_maps, grid, out, delta, stage.gate, stage.unit, 1 / out_unit, rows, values, *activation, _BLOCK)
    return out


@jit("rows")
def _activate_maps(
    out: tl.tensor, deltas: tl.tensor, gate: tl.tensor, units: tl.tensor, out_scale: tl.tensor, rows: tl.tensor,
    values: tl.tensor, NAME: tl.constexpr, A: tl.constexpr, B: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(values, BLOCK)
    slot, place = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    real, unit = place < values, tl.load(units)
    base = tl.load(gate + slot % rows * values + place, real).to(tl.float32) * unit
    delta = tl.load(deltas + slot * values + place, real).to(tl.float32) * unit
    tl.store(out + slot * values + place, (difference(base, delta, NAME, A, B) * out_scale).to(tl.float16), real)
