"""The CPU's instruction set and threads, for the kernels that use them."""

import os
from typing import Any

import torch

from .. import _native
from ..errors import SpoofError


def instruction_set() -> str:
    """The best that this processor has, unless SPOOF_SIMD names another."""
    available: list[str] = _native.instruction_sets()
    chosen = os.environ.get("SPOOF_SIMD", available[0])
    if chosen not in available:
        raise SpoofError(f"SPOOF_SIMD is {chosen!r}, but this processor runs {', '.join(available)}")
    return chosen


def thread_pool() -> Any:
    """A team of threads for MAP-Elites' kernels. One caller uses it at a time."""
    return _native.ThreadPool(instruction_set(), torch.get_num_threads())
