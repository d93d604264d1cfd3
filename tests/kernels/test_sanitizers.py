"""The tests of the C++ code again, on a build with AddressSanitizer and UBSan."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = ["tests/kernels/test_kernels.py", "tests/evaluate/test_delta.py", "tests/kernels/test_elite_kernels.py"]
FILES += ["tests/evaluate/test_estimators.py::test_windows_sum_what_leaks_from_them"]
LEFT_OUT = "not (gpu or real_weights or architectures or auto or 50000 or reference_executor or mislead or cuda)"


@pytest.mark.builds
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's runtime")
def test_under_sanitizers(tmp_path):
    for name in ("engine", "csrc", "bindings", "benches", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    build = os.environ | {
        "CC": "gcc",
        "CXX": "g++",
        "CPPFLAGS": flags,
        "LDFLAGS": flags,
        "SPOOF_OPTIMISATION": "-O1",
    }
    subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=tmp_path, env=build, check=True)
    assert b"__asan_report" in next((tmp_path / "engine").glob("_native*.so")).read_bytes()

    libraries = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True)
        for name in ("libasan.so", "libstdc++.so")
    )
    settings = {
        "LD_PRELOAD": " ".join(map(str.strip, libraries)),
        "ASAN_OPTIONS": "detect_leaks=0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-x", "--capture=sys", "-k", LEFT_OUT, *FILES]
    outcome = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout[-3000:] + outcome.stderr[:5000]
