"""How many climbs, and how many proposals for each, a GPU's memory holds at once."""

from typing import NamedTuple

import torch

from .job import Job
from .protocol import MAX_DEPTH, USUAL_ACCEPTANCE, best_depth, even_wave_size

_SLOTS = 2048


class WaveShape(NamedTuple):
    rows: int
    depth: int
    burst: int


def fit_wave(job: Job, row_bytes: int, slot_bytes: int, multiply_adds: float) -> WaveShape:
    """For a path that keeps `row_bytes` for each climb, and `slot_bytes` for each proposal in flight."""
    room, slots = free_room(job.device), job.batch_size or _SLOTS
    fewest = job.speculation or 1
    rows = even_wave_size(job.rows, min(slots // fewest, room // (row_bytes + fewest * slot_bytes)))
    # Launching a pass costs what the card could do in about half a millisecond.
    overhead = 5e10 / max(multiply_adds, 1)
    deepest = min(slots // rows, (room - rows * row_bytes) // (rows * slot_bytes), MAX_DEPTH)
    depth = job.speculation or best_depth(rows, USUAL_ACCEPTANCE, overhead, deepest)
    job.in_flight = rows * depth
    return WaveShape(rows, depth, max(1, min(round(400 * overhead / job.in_flight), 32)))


def free_room(device: torch.device) -> int:
    """Most of the free memory. The rest is for the weights, and for the dense pass that rebuilds the bases."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(0.7 * (torch.cuda.mem_get_info(device)[0] + cached))
