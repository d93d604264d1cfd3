"""Triton's own compiler and launcher, against a CUDA driver that only inspects what it is handed."""

import ctypes
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.runtime.jit import JITFunction

# From the CUDA programming guide. Each block takes 1 KB of an SM's shared memory beyond its own.
SHARED_MEMORY_OF_AN_SM = {80: 164 * 1024, 89: 100 * 1024, 90: 228 * 1024}
THREADS_OF_AN_SM = {80: 2048, 89: 1536, 90: 2048}
REGISTERS_OF_AN_SM = 65_536
SCRATCH_ARGUMENTS = 2  # Triton adds these to every kernel

_LIBRARY = """
void (*on_launch)(void **);
int cuLaunchKernelEx(void *config, void *function, void **arguments, void **extra) { on_launch(arguments); return 0; }
int cuPointerGetAttribute(void **value, int attribute, void *pointer) { *value = pointer; return 0; }
int cuCtxGetCurrent(void **context) { *context = context; return 0; }
"""


class Launch(NamedTuple):
    name: str
    hash: str
    registers: int
    spilled: int  # bytes
    shared: int
    blocks: int  # that fit on one SM
    instructions: list[str]  # of those that a fast product needs


def install(capability, folder):
    """Returns the list to which each launch is added. Call it before entering the stand-in."""
    library, launches, known = _build_library(Path(folder)), [], {}
    driver = nvidia.CudaDriver()
    driver.get_current_target = lambda: GPUTarget("cuda", capability, 32)
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.utils.get_device_properties = lambda device: {"max_shared_mem": SHARED_MEMORY_OF_AN_SM[capability] - 1024}
    driver.utils.load_binary = lambda *_: (1, 1, 0, 0, 1024)
    driver.utils.unload_module = lambda module: None
    triton.runtime.driver.set_active(driver)
    run = JITFunction.run

    def inspected(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        if warmup:
            return
        if kernel.hash not in known:
            known[kernel.hash] = _describe(kernel, capability), _parameter_types(kernel)
        launch, types = known[kernel.hash]
        received = []

        @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p))
        def on_launch(addresses):
            received.extend(kind.from_address(addresses[number]).value for number, kind in enumerate(types))

        expected = list(_passed(tuple(kernel.src.signature.values()), arguments))
        assert len(types) == len(expected) + SCRATCH_ARGUMENTS, f"{kernel.name} takes {len(types)} arguments"
        ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
        run(function, *arguments, grid=grid, warmup=False, **options)
        assert received[:-SCRATCH_ARGUMENTS] == expected, f"{kernel.name} got {received}, not {expected}"
        launches.append(launch)

    JITFunction.run = inspected
    return launches


def _build_library(folder):
    """Every other function that Triton names does nothing."""
    text = "".join(Path(nvidia.__file__).with_suffix(suffix).read_text() for suffix in (".c", ".py"))
    named = set(re.findall(r"\b(cu[A-Z]\w+)\(", text))
    idle = [name + version for name in named if f" {name}(" not in _LIBRARY for version in ("", "_v2")]
    source = _LIBRARY + "".join(f"int {name}() {{ return 0; }}\n" for name in idle)
    path = folder / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    return ctypes.CDLL(path)


def _passed(signature, arguments):
    """The values that the kernel must receive, in order."""
    for kind, value in zip(signature, arguments, strict=False):  # constants come last, by name
        if isinstance(kind, tuple):
            yield from _passed(kind, value)
        elif kind == "fp32":
            yield ctypes.c_int32.from_buffer(ctypes.c_float(value)).value
        elif kind != "constexpr":
            yield value.data_ptr() if isinstance(value, Tensor) else value


def _parameter_types(kernel):
    header = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1]
    return [getattr(ctypes, f"c_int{bits}") for bits in re.findall(r"\.param \.[a-z](\d+)", header)]


def _describe(kernel, capability):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    threads, shared = 32 * kernel.metadata.num_warps, kernel.metadata.shared
    blocks = min(
        REGISTERS_OF_AN_SM // (threads * (registers + -registers % 8)),
        SHARED_MEMORY_OF_AN_SM[capability] // (shared + 1024),
        THREADS_OF_AN_SM[capability] // threads,
    )
    patterns = {"mma": r"mma\.sync", "wgmma": r"wgmma\.mma_async", "fp8": r"e4m3\.e4m3"}
    patterns["pipelined"] = r"cp\.async\.cg\.shared\.global.*0x10"
    found = [name for name, pattern in patterns.items() if re.search(pattern, kernel.asm["ptx"])]
    return Launch(kernel.name, kernel.hash, registers, spilled, shared, blocks, found)
