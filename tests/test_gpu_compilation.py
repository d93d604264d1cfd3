import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from networks import NETWORKS

pytest.importorskip("triton")

REAL_MODELS = ("resnet50", "alexnet", "vgg16")
SMALLEST_SHARED_MEMORY = 99 * 1024  # of a block, on sm_86 and sm_89


def compiled(capability, precision, *names):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [
        sys.executable,
        Path(__file__).with_name("compile_for_gpu.py"),
        str(capability),
        precision,
        *names,
    ]
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=environment, text=True).splitlines()]
    assert [kernel for kernel in kernels if kernel["spilled"] or kernel["shared"] > SMALLEST_SHARED_MEMORY] == []
    return kernels


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_and_delta_rule_compiles(capability):
    names = {kernel["name"] for kernel in compiled(capability, "fp16", "climb", "elites", *NETWORKS)}
    assert names >= {
        "_draw",
        "_swap",
        "_select",
        "_odds",
        "_advance",
        "_boxes",
        "_owners",
        "_channelwise",
        "_commit",
        "_breed",
        "_select_elites",
    }


@pytest.mark.parametrize(("capability", "precision"), [(80, "fp16"), (90, "fp16"), (90, "fp8")])
def test_real_models_use_tensor_cores_and_pipelined_loads(capability, precision):
    products = [kernel for kernel in compiled(capability, precision, *REAL_MODELS) if kernel["name"] == "_convolve"]
    assert len(products) >= 8
    assert all(kernel["wgmma" if capability == 90 else "mma"] and kernel["pipelined"] for kernel in products)
    assert any(kernel["fp8"] for kernel in products) == (precision == "fp8")
