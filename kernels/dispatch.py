"""What every kernel file shares: the choice of Triton or C++, and arrays of other libraries."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

try:
    import triton
    import triton.language as tl
except ImportError:  # CPU builds of torch come without it
    triton = tl = None

__all__ = [
    "adopt",
    "buffers",
    "ceil_div",
    "compile_together",
    "jit",
    "launch",
    "power_of_two",
    "takes_arrays",
    "tl",
    "triton",
    "uses_triton",
]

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


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def buffers(*tensors: Tensor) -> list[np.ndarray[Any, Any]]:
    """Views for the C++ kernels. NumPy has no bfloat16, so its bits go as int16."""
    return [(t.view(torch.int16) if t.dtype is torch.bfloat16 else t).numpy() for t in tensors]


def _is_foreign(value: object) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, Tensor)


def _is_unusual(value: object) -> bool:
    """Whether it is a NumPy array that torch cannot share."""
    return isinstance(value, np.ndarray) and (min(value.strides, default=0) < 0 or not value.flags.writeable)


def adopt(value: Any) -> Any:
    """Another library's array as a tensor, sharing its memory where DLPack allows. Anything else as it is."""
    if _is_foreign(value):
        value = from_dlpack(value.copy() if _is_unusual(value) else value)
    return value.detach() if isinstance(value, Tensor) else value


def takes_arrays[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Let a public kernel take CuPy or NumPy arrays, without a copy, and answer in kind."""

    def in_place(value: Any) -> Any:
        if _is_unusual(value):
            raise ValueError("a reversed or read-only array cannot be used in place: pass a copy")
        return adopt(value)

    @functools.wraps(function)
    def adapted(*arguments: Any, **keywords: Any) -> Any:
        foreign = next(filter(_is_foreign, (*arguments, *keywords.values())), None)
        library = foreign is not None and importlib.import_module(type(foreign).__module__.split(".")[0])
        with contextlib.ExitStack() as stack:
            if library and library.__name__ == "cupy":
                stack.enter_context(torch.cuda.stream(_stream_of(library, foreign)))
            answer: Any = function(*map(in_place, arguments), **{name: in_place(v) for name, v in keywords.items()})
            if not library:
                return answer
            many = isinstance(answer, tuple)
            return tuple(map(library.from_dlpack, answer)) if many else library.from_dlpack(answer)

    return adapted


def _stream_of(cupy: Any, array: Any) -> torch.cuda.Stream:
    device = array.device.id
    pointer = cupy.cuda.get_current_stream(device).ptr
    return torch.cuda.ExternalStream(pointer, device) if pointer else torch.cuda.default_stream(device)
