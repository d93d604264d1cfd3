"""NumPy's and CuPy's arrays as tensors, with no copy."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack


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
        library = library_of(foreign)
        with stream_of(foreign):
            answer: Any = function(*map(in_place, arguments), **{name: in_place(v) for name, v in keywords.items()})
            if not library:
                return answer
            many = isinstance(answer, tuple)
            return tuple(map(library.from_dlpack, answer)) if many else library.from_dlpack(answer)

    return adapted


def library_of(value: object) -> Any:
    """The package of another library's array. None for anything else."""
    return importlib.import_module(type(value).__module__.split(".")[0]) if _is_foreign(value) else None


def stream_of(array: Any) -> contextlib.AbstractContextManager[None]:
    """For a CuPy array, makes torch work on CuPy's current stream."""
    library = library_of(array)
    if not library or library.__name__ != "cupy":
        return contextlib.nullcontext()
    device = array.device.id
    pointer = library.cuda.get_current_stream(device).ptr
    stream = torch.cuda.ExternalStream(pointer, device) if pointer else torch.cuda.default_stream(device)
    return torch.cuda.stream(stream)
