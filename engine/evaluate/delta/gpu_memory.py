"""Where a plan's bases and differences lie on a GPU, and in what units."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from ...integers import ceil_div
from ...kernels.delta.commit import TILE
from ...kernels.delta.convolve import channel_block
from ...kernels.delta.stage import CHANNEL_STEP, Buffers
from ...kernels.delta.windows import BOX_FIELDS, Layout
from .plan import Kind, Plan, Stage
from .reference import ReferenceExecutor

STORAGE = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "fp8": torch.float16}
_TYPICAL_PEAK = 128  # in units: 500 times below fp16's largest value, and two million above its smallest normal one
_CHEAP_INPUTS = 512  # up to here, multiplying one proposal in ten again costs less than a journal for all ten


def padded(stage: Stage) -> int:
    return ceil_div(stage.shape[0], CHANNEL_STEP) * CHANNEL_STEP


def largest_window(plan: Plan, number: int) -> int:
    return max(math.prod(int(np.diff(window).max()) for window in plan.windows[number]), 1)


def recomputable(plan: Plan, precision: str) -> set[int]:
    """The stages whose Δ a commit can cheaply compute again, so that they need no journal."""

    def is_cheap(stage: Stage) -> bool:
        if stage.kind is not Kind.CONVOLUTION or not stage.activation:
            return False
        inputs = padded(plan.stages[stage.sources[0]])
        pointwise = (stage.kernel, stage.padding, stage.groups) == ((1, 1), (0, 0), 1)
        return pointwise and inputs <= _CHEAP_INPUTS and inputs % TILE == 0

    return {number for number, stage in enumerate(plan.stages) if precision == "fp16" and is_cheap(stage)}


def _kept_until_commit(plan: Plan, precision: str) -> set[int]:
    """The stages whose Δ has a buffer of its own, beside any journal."""
    read = {source for number in recomputable(plan, precision) for source in plan.stages[number].inputs}
    return {number for number in read if not plan.stages[number].exposed}


def window_values(plan: Plan, number: int) -> int:
    return largest_window(plan, number) * padded(plan.stages[number])


def bytes_needed(plan: Plan, precision: str) -> tuple[int, int]:
    """For each row of the wave, and for each slot if every journal is kept."""
    size = STORAGE[precision].itemsize
    kept = _kept_until_commit(plan, precision)
    row = sum(4 * padded(stage) * math.prod(stage.shape[1:]) for stage in plan.stages if stage.keeps_base)
    windows = [window_values(plan, number) for number in range(len(plan.stages))]
    journal = sum(values for values, stage in zip(windows, plan.stages, strict=True) if stage.keeps_base)
    shared = sum(_buffer_sizes(plan.share_buffers(lambda number: number not in kept), windows).values())
    tail = sum(16 * math.prod(plan.stages[number].shape) for number in plan.outputs)
    return row, size * (journal + sum(windows[number] for number in kept) + 2 * shared) + tail


def measure_units(plan: Plan, images: Tensor) -> list[float]:
    """From the largest Δ that full-size changes to these images make in each stage."""
    generator = torch.Generator().manual_seed(0)
    reference = ReferenceExecutor(plan)
    reference.rebuild(images)
    peaks = torch.zeros(len(plan.stages), device=images.device)
    for _ in range(8):
        index = torch.randint(plan.canvas_values, (1, len(images)), generator=generator, device="cpu").to(images.device)
        reference.propagate(index, images.new_ones(*index.shape, *plan.box))
        peaks = peaks.maximum(torch.stack([delta.abs().max() for delta in reference.journal.values()]))
    units: list[float] = []
    for stage, peak in zip(plan.stages, peaks.tolist(), strict=True):
        reached = 0 < peak < math.inf
        inherited = max((units[source] for source in stage.inputs), default=1.0)
        units.append(2.0 ** round(math.log2(peak / _TYPICAL_PEAK)) if reached else inherited)
    return units


def allocate(
    plan: Plan, precision: str, units: list[float], rows: int, slots: int, device: torch.device
) -> tuple[Layout, list[Buffers]]:
    stages, dtype = plan.stages, STORAGE[precision]
    layout, geometries = _make_layout(plan, slots, device)
    sizes = [slots * window_values(plan, number) for number in range(len(stages))]

    def shared(needed: set[int], kind: torch.dtype, divisor: int = 1) -> list[Tensor | None]:
        numbers = plan.share_buffers(needed.__contains__)
        largest = _buffer_sizes(numbers, sizes)
        pool = {n: torch.zeros(size // divisor, dtype=kind, device=device) for n, size in largest.items()}
        return [pool.get(number) for number in numbers]

    # fp8 pays only in wide blocks, which a concatenation's pieces do not fill.
    convolved = {stage.sources[0] for stage in stages if stage.kind is Kind.CONVOLUTION}
    concatenated = {n for n in convolved if stages[n].kind is Kind.COPY and len(stages[n].sources) > 1}
    wide = {n for n in convolved - concatenated if channel_block(padded(stages[n])) >= 64}
    coarse = wide if precision == "fp8" else set()
    fine = {s for stage in stages for s in stage.unconvolved_inputs} | set(range(len(stages))) - coarse
    kept = _kept_until_commit(plan, precision)
    without_journal = recomputable(plan, precision)
    deltas = shared({number for number in fine - kept if not stages[number].exposed}, dtype)
    for number in kept:
        deltas[number] = torch.zeros(sizes[number], dtype=dtype, device=device)
    coarse_deltas, coarse_units = shared(coarse, torch.float8_e4m3fn), shared(coarse, torch.float32, 64)
    buffers = []
    for number, (stage, geometry) in enumerate(zip(stages, geometries, strict=True)):
        journal = base = gate = remainder = None
        shape = (rows, *stage.shape[1:], padded(stage))
        if stage.keeps_base and number not in without_journal:
            journal = torch.zeros(sizes[number], dtype=dtype, device=device)
        if dtype is torch.float16 and stage.activation and stage.activation.name == "relu":
            gate, remainder = torch.zeros((2, *shape), dtype=dtype, device=device)
        elif stage.keeps_base:
            base = torch.zeros(shape, dtype=torch.float32, device=device)
        places = (layout.boxes[geometry], layout.owners[int(layout.starts[geometry]) :], layout.totals[geometry])
        unit = torch.tensor([units[number]], dtype=torch.float32, device=device)
        delta = journal if stage.exposed else deltas[number]
        stores = (delta, journal, base, gate, remainder, coarse_deltas[number], coarse_units[number])
        buffers.append(Buffers(*places, unit, *stores, padded(stage), *stage.shape[1:]))
    return layout, buffers


def _buffer_sizes(numbers: list[int], sizes: list[int]) -> dict[int, int]:
    return {n: max(size for own, size in zip(numbers, sizes, strict=True) if own == n) for n in set(numbers) - {-1}}


def geometries_of(plan: Plan) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Stages with equal windows share a geometry. Its windows, one stage that has it, and each stage's own."""
    side = max(plan.canvas_size)

    def tables(windows: list[list[np.ndarray]]) -> np.ndarray:
        return np.array([[np.pad(axis, ((0, side - len(axis)), (0, 0))) for axis in window] for window in windows])

    _, examples, geometries = np.unique(tables(plan.pixel_windows), axis=0, return_index=True, return_inverse=True)
    return tables(plan.windows)[examples], examples, geometries


def _make_layout(plan: Plan, slots: int, device: torch.device) -> tuple[Layout, list[int]]:
    reach, examples, geometries = geometries_of(plan)
    slots = ceil_div(slots, 4) * 4  # every geometry's part is aligned alike, so one compiled kernel serves all
    starts = np.cumsum([0, *(slots * largest_window(plan, number) for number in examples.tolist())])
    zeros = functools.partial(torch.zeros, dtype=torch.int32, device=device)
    parts = (zeros(len(reach), slots, BOX_FIELDS), zeros(len(reach), 4), zeros(int(starts[-1])))
    layout = Layout(torch.tensor(reach, device=device), *parts, torch.tensor(starts, device=device))
    return layout, geometries.flatten().tolist()
