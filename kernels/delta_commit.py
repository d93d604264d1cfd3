"""Add the accepted proposals' Δ to their rows' bases. A row that accepted nothing costs one load."""

from __future__ import annotations

from torch import Tensor

from .delta_stage import Buffers, saturate
from .dispatch import ceil_div, jit, launch, tl
from .windows import read_box

_BLOCK = 2048


def commit_(stage: Buffers, depth: Tensor, largest_window: int) -> None:
    parts = min(ceil_div(largest_window * stage.channels, _BLOCK), 16)
    launch(_commit, (len(depth), parts), depth, stage, BLOCK=_BLOCK)


@jit()
def _commit(depths: tl.tensor, stage: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0)
    depth = tl.load(depths + row)
    if depth < 0:
        return
    top, left, height, width, first = read_box(stage.boxes, depth * tl.num_programs(0) + row)
    line, unit = width * stage.channels, tl.load(stage.unit)
    corner = ((row.to(tl.int64) * stage.height + top) * stage.width + left) * stage.channels
    journal = stage.journal + first.to(tl.int64) * stage.channels
    for start in range(tl.program_id(1) * BLOCK, height * line, tl.num_programs(1) * BLOCK):
        # Runs of 16 values lie together in both buffers, which lets the accesses be wide.
        run = start + tl.arange(0, BLOCK // 16)[:, None] * 16
        real, within = run < height * line, tl.arange(0, 16)[None, :]
        place = corner + tl.multiple_of(run // line * stage.width * stage.channels + run % line, (16, 16)) + within
        base = tl.load(stage.base + place, real) + tl.load(journal + run + within, real).to(tl.float32) * unit
        tl.store(stage.base + place, base, real)
        if stage.gate is not None:
            tl.store(stage.gate + place, saturate(base * (1 / unit), stage.gate), real)
