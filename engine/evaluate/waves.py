"""How many climbs advance together, and how many proposals of each are scored at once."""

from typing import NamedTuple

import torch

from ..integers import ceil_div
from .job import Job

MAX_DEPTH = 64
USUAL_ACCEPTANCE = 0.1  # for a depth that has to be fixed before the climb
_GPU_SLOTS = 2048


class WaveShape(NamedTuple):
    rows: int
    depth: int
    burst: int


def steps_gained(depth: int, acceptance: float) -> float:
    """The expected progress of a row that scores `depth` proposals and stops at the first accepted."""
    return (1 - (1 - acceptance) ** depth) / acceptance


def best_depth(rows: int, acceptance: float, overhead: float, limit: int) -> int:
    """The depth with most progress per cost, where a pass costs `overhead` images beyond its own."""
    depths = range(1, min(max(limit, 1), MAX_DEPTH) + 1)
    return max(depths, key=lambda depth: steps_gained(depth, acceptance) / (overhead + rows * depth))


def even_wave_size(rows: int, limit: int) -> int:
    return ceil_div(rows, ceil_div(rows, max(limit, 1)))


def fit_dense_wave(job: Job, dtype: torch.dtype) -> WaveShape:
    limit = job.dense_batch(dtype)
    rows = even_wave_size(job.rows, limit // (job.speculation or 1))
    depth = job.speculation or best_depth(rows, USUAL_ACCEPTANCE, job.model.overhead, limit // rows)
    return WaveShape(rows, depth, job.model.burst(rows * depth))


def fit_gpu_wave(job: Job, row_bytes: int, slot_bytes: int, multiply_adds: float) -> WaveShape:
    """For a path that keeps `row_bytes` for each climb, and `slot_bytes` for each proposal in flight."""
    room = free_room(job.device)
    slots = job.batch_size or _GPU_SLOTS
    fewest = job.speculation or 1
    rows = even_wave_size(job.rows, min(slots // fewest, room // (row_bytes + fewest * slot_bytes)))
    # Launching a pass costs what the card could do in about half a millisecond.
    overhead = 5e10 / max(multiply_adds, 1)
    deepest = min(slots // rows, (room - rows * row_bytes) // (rows * slot_bytes))
    depth = job.speculation or best_depth(rows, USUAL_ACCEPTANCE, overhead, deepest)
    return WaveShape(rows, depth, max(1, min(round(400 * overhead / (rows * depth)), 32)))


def free_room(device: torch.device) -> int:
    """Most of the free memory. The rest is for the weights, and for the dense pass that rebuilds the bases."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(0.7 * (torch.cuda.mem_get_info(device)[0] + cached))
