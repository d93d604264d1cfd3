"""Refuse at once a job that would not fit in the host's memory."""

import math
import os
from pathlib import Path

import psutil

from ..errors import SpoofError


def check_memory(rows: int, shape: tuple[int, ...], classes: int, population: int = 0) -> None:
    """Refuse a job whose result would not fit: its images as floats and as bytes, logits and history."""
    needed = rows * (5 * math.prod(shape) + 20 * classes + 2_000)
    if population:  # genes of the elites and the children, and each child's score for each cell
        needed += (rows + population) * (3 * math.prod(shape) + 20_000) + population * (24 * rows + 8 * classes)
    require_memory(needed, f"the results of {rows:,} targets")


def available_memory() -> float:
    return min([psutil.virtual_memory().available, *_group_limits()]) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def require_memory(needed: int, what: str) -> None:
    available = available_memory()
    if needed > available:
        raise SpoofError(
            f"{what} need {needed / 1e9:,.1f} GB of memory, and "
            f"{available / 1e9:,.1f} GB are free: take fewer at a time"
        )


def _group_limits() -> list[int]:
    """What Slurm or a container allows this process, through version 2 control groups."""
    try:
        group = Path(Path("/proc/self/cgroup").read_text().splitlines()[-1].partition("::/")[2])
        files = [Path("/sys/fs/cgroup", part, "memory.max") for part in (group, *group.parents)]
        return [int(limit) for file in files if file.exists() and (limit := file.read_text().strip()).isdigit()]
    except OSError:
        return []
