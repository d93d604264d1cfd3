"""The little of CuPy that the engine calls. CUDA source is compiled for the CPU, and its threads run in turn."""

import contextlib
import ctypes
import importlib.machinery
import subprocess
import sys
import types

import numpy as np
import torch

from .machine import card_of, machine, place, unwatched

_CUDA_FOR_THE_HOST = """
#include <bit>
#include <cmath>
#define __global__
#define __device__
#define __forceinline__ inline
#define __align__(bytes) alignas(bytes)
#define __fadd_rn(a, b) ((a) + (b))
#define __fsub_rn(a, b) ((a) - (b))
#define __fmul_rn(a, b) ((a) * (b))
#define __fdiv_rn(a, b) ((a) / (b))
#define __fmaf_rn fmaf
#define __fsqrt_rn sqrtf
#define __float_as_uint std::bit_cast<unsigned>
#define __uint_as_float std::bit_cast<float>
struct { unsigned x, y; } blockIdx, blockDim, threadIdx;

template <class... Parameters>
bool launch(void (*kernel)(Parameters...), unsigned across, unsigned down, unsigned threads, char* packed, char* end) {
    if (end - packed != (sizeof(Parameters) + ...)) return false;
    blockDim.x = threads;
    for (blockIdx.y = 0; blockIdx.y < down; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x < across; ++blockIdx.x)
            for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
                char* next = packed;
                struct Call { Call(decltype(kernel) function, Parameters... values) { function(values...); } };
                Call{kernel, ((Parameters*)(next += sizeof(Parameters)))[-1]...};  // braces fix the order
            }
    return true;
}
"""
_ENTRY = (
    'extern "C" int run(int x, int y, int threads, char* at, int n) { return launch(%s, x, y, threads, at, at + n); }'
)


class Array(np.ndarray):
    __module__ = "cupy"
    device = types.SimpleNamespace(id=0)

    def get(self):
        return np.array(self)


def _from_dlpack(tensor):
    assert card_of(tensor) is not None, "CuPy takes no tensor on the CPU"
    with unwatched():
        return tensor.numpy().view(Array)


def _compile(code, name, path):
    source = _CUDA_FOR_THE_HOST + code + _ENTRY % name
    flags = ["-std=c++20", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-x", "c++"]
    subprocess.run(["c++", *flags, "-o", path, "-"], input=source, text=True, check=True)
    library = ctypes.CDLL(path)

    def kernel(grid, block, arguments):
        packed = b"".join(argument.tobytes() for argument in arguments)
        assert library.run(*grid, *block, packed, len(packed)), f"{name} takes other arguments"
        machine.counts[name] += 1

    return kernel


def install(patch, folder):
    def raw_module(code, options, name_expressions):
        return types.SimpleNamespace(get_function=lambda name: _compile(code, name, folder / f"{hash(name)}.so"))

    def scope(*_):
        return contextlib.nullcontext()

    cupy = types.ModuleType("cupy")
    cupy.__spec__ = importlib.machinery.ModuleSpec("cupy", None)
    cupy.ndarray, cupy.from_dlpack, cupy.RawModule = Array, _from_dlpack, raw_module
    for maker in (np.zeros, np.arange, np.asarray):
        setattr(cupy, maker.__name__, lambda *given, maker=maker, **named: maker(*given, **named).view(Array))
    cupy.cuda = types.SimpleNamespace(Device=scope, Stream=scope, ExternalStream=scope)
    cupy.cuda.get_current_stream = lambda device: types.SimpleNamespace(ptr=1)
    patch.setitem(sys.modules, "cupy", cupy)
    patch.setattr(
        "engine.arrays.from_dlpack",
        lambda array: place(torch.from_numpy(array), 0 if isinstance(array, Array) else None),
    )
    return cupy
