"""What every kernel file shares: the choice of Triton or C++, and how each is called."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError:  # CPU builds of torch come without it
    triton = tl = None


__all__ = ["buffers", "compile_together", "jit", "launch", "tl", "triton", "uses_triton"]

_only_compiling = contextvars.ContextVar("only_compiling", default=False)


def jit(*unspecialised: str) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`. Arguments named here may change between launches without a new compilation."""
    return lambda kernel: triton.jit(kernel, do_not_specialize=unspecialised) if triton else kernel


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **constants: Any) -> Any:
    """Launch on the current stream of `first`'s device, which need not be the current device."""
    constants.setdefault("enable_fp_fusion", True)  # Triton is changing its default, and warns unless told
    with torch.cuda.device_of(first):
        return kernel.run(first, *arguments, grid=grid, warmup=_only_compiling.get(), **constants)


def compile_together(work: Callable[[], object]) -> None:
    """Compile the kernels that `work` would launch, on all cores. None runs, so it must not rely on what they write."""

    def compile_all() -> None:
        _only_compiling.set(True)
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
            work()

    contextvars.copy_context().run(compile_all)


def buffers(*tensors: Tensor) -> list[np.ndarray[Any, Any]]:
    """Views for the C++ kernels. NumPy has no bfloat16, so its bits go as int16."""
    return [(t.view(torch.int16) if t.dtype is torch.bfloat16 else t).numpy() for t in tensors]
