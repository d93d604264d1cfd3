"""Every kernel through Triton's compiler and launcher, for three generations of card. Nothing is computed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from stand_in.driver import SHARED_MEMORY_OF_AN_SM

pytestmark = pytest.mark.builds

ROOT = Path(__file__).parents[2]


def launched(capability, subject):
    """Each launch's arguments are checked on the way, by the stub driver."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tests" / "stub_launches.py", str(capability), subject]
    return json.loads(subprocess.check_output(command, env=environment | {"PYTHONPATH": str(ROOT)}))


def kernels_in_the_source():
    text = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    return set(re.findall(r"\blaunch\(\s*(_\w+)", text))


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_every_kernel_in_every_form_fits_the_card(capability):
    groups = launched(capability, "every-kernel")
    kernels = [kernel for group in groups.values() for kernel in group]
    assert {kernel["name"] for kernel in kernels} == kernels_in_the_source()
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY_OF_AN_SM[capability] - 1024, kernel
        assert kernel["blocks"] >= 1, kernel
        # In a light kernel, ptxas may choose to spill a word or two so that one more block fits.
        assert kernel["spilled"] <= (0 if kernel["registers"] > 96 else 16), kernel
    tensor_cores = "wgmma" if capability == 90 else "mma"
    for precision in {"fp16", "tf32", "fp8"} & set(groups):
        products = [kernel["instructions"] for kernel in groups[precision] if kernel["name"] == "_convolve"]
        assert all({tensor_cores, "pipelined"} <= set(instructions) for instructions in products)
        assert any("fp8" in instructions for instructions in products) == (precision == "fp8")


def test_a_step_of_resnet_50_on_hopper():
    counts = launched(90, "resnet50:random")
    assert counts["Triton launches"]["_commit"] == 1
    assert counts["launches"] <= 80
    assert counts["spilled"] == 0
    assert max(map(int, counts["registers"])) <= 128
    assert min(map(int, counts["blocks an SM"])) >= 2
    assert counts["instructions"] == ["pipelined", "wgmma"]
    assert counts["targets a wave"] == 1000
    moved = counts["bytes a query"]
    assert moved["journal"] + moved["gate"] < 0.3 * sum(moved.values())
