"""Compile every kernel just as the real code launches it, for a GPU that need not be here.

python tests/compile_for_gpu.py CAPABILITY PRECISION MODEL…   prints a line of JSON for each compiled kernel.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from networks import NETWORKS, SHAPE
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import engine
from engine.evaluate.delta.gpu import GpuExecutor
from engine.evaluate.delta.planner import make_plan
from engine.evaluate.job import Job
from engine.kernels import dispatch, pixel
from engine.kernels.advance import Climbs, Scored, advance_
from engine.kernels.breed import Litter, breed_
from engine.kernels.elites import select_elites_


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def launch_climb_kernels():
    rows, targets = 1000, torch.arange(1000)
    for levels in (256, None):
        index, value = pixel.propose((3, 224, 224), targets, 2**40, 0, levels=levels)
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.uint8):
        images = torch.empty(rows, 3, 16, 16, dtype=dtype, memory_format=torch.channels_last)
        pixel.select_(images, index, pixel.mutate_(images, index, value), value.double(), value.double())
    for dtype in (torch.float32, torch.float64):
        odds = pixel.log_odds(torch.empty(rows, 1000, dtype=dtype), targets)
    traces = torch.empty(rows, 8), torch.empty(rows, 8, dtype=torch.int8)
    climbs = Climbs(images.float(), targets, targets, odds, value, *traces)
    for depth in (1, 24):
        advance_(climbs, Scored(index.expand(depth, -1), value, odds, odds, odds > 0), 0, 4.5)


def launch_elite_kernels():
    genes, parents = torch.empty(4, 3 * 224 * 224, dtype=torch.int16), torch.zeros(4, dtype=torch.int64)
    for dtype, layout in ((torch.float16, torch.channels_last), (torch.float32, torch.contiguous_format)):
        for images in (torch.empty(4, 3, 224, 224, dtype=dtype, memory_format=layout), None):
            breed_(None, genes, parents, genes, images, torch.empty(3, 256, dtype=dtype), Litter(0, 0, 5, 2**29))
    for rows in (genes, genes[:, :0]):
        select_elites_(torch.empty(4, 4, dtype=torch.float64), torch.empty(4, dtype=torch.float64), rows, rows)


def launch_delta_kernels(name, precision):
    classifier = engine.Classifier(NETWORKS[name](), SHAPE) if name in NETWORKS else engine.Classifier(f"{name}:random")
    job = Job(classifier, torch.device("cpu"), 2, 1)
    executor = GpuExecutor(make_plan(job.program, classifier.mean, classifier.std), precision, 2, 2, job.blank(1))
    executor.rebuild(job.blank(2))
    executor.propagate(torch.zeros(1, 2, dtype=torch.int64), torch.ones(1, 2))
    executor.commit(torch.zeros(2, dtype=torch.int64))


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    ptx = kernel.asm["ptx"]
    found = {"mma": "mma.sync" in ptx, "wgmma": "wgmma.mma_async" in ptx, "fp8": "e4m3.e4m3" in ptx}
    found["pipelined"] = bool(re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx))
    return {
        "name": kernel.name,
        "registers": registers,
        "spilled": stack,
        "shared": kernel.metadata.shared,
        **found,
    }


@torch.no_grad()
def main(capability, precision, *names):
    triton.runtime.driver.set_active(AbsentDriver(int(capability)))
    dispatch.TRITON_DEVICES.add("cpu")
    compiled, run = {}, JITFunction.run

    def compile_only(self, *arguments, warmup, **keywords):
        kernel = run(self, *arguments, warmup=True, **keywords)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    for name in names:
        others = {"climb": launch_climb_kernels, "elites": launch_elite_kernels}
        others[name]() if name in others else launch_delta_kernels(name, precision)
    for kernel in compiled.values():
        print(json.dumps(describe(kernel)))


if __name__ == "__main__":
    main(*sys.argv[1:])
