"""The package as users install it: outside the checkout, and with no extras."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = (
    "engine",
    "spoof_engine",
    "kernels",
    "csrc",
    "bindings",
    "setup.py",
    "pyproject.toml",
    "MANIFEST.in",
    "README.md",
    "LICENSE",
)
QUICK_BUILD = os.environ | {"SPOOF_OPTIMISATION": "-O0"}
# Blocks the extras' packages, then runs the installed command.
WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys("timm transformers huggingface_hub onnx onnxruntime onnxscript cupy".split()))
import engine.kernels.elites.cppn
assert engine.__file__.startswith(sys.argv[1]) and "__global__" in engine.kernels.elites.cppn.cuda_source()
sys.argv = [sys.argv[1] + "/bin/spoof", "run", "lenet", "-T", "50"]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def from_a_wheel(source):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", source], check=True, env=QUICK_BUILD
    )  # by way of an sdist
    return next((source / "dist").glob("*.whl"))


def from_git(source):
    for command in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.org commit -qm test"):
        subprocess.run(["git", *command.split()], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.builds
@pytest.mark.parametrize("package", [from_a_wheel, from_git])
def test_the_installed_command_runs(package, tmp_path):
    if package is from_git and not shutil.which("git"):
        pytest.skip("needs git")
    source, site = tmp_path / "source", tmp_path / "site"
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(
        ROOT,
        source,
        symlinks=True,
        ignore=lambda folder, names: set(names) - set(SOURCES) if Path(folder) == ROOT else ignored(folder, names),
    )
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
    ]
    subprocess.run([*install, package(source)], check=True, env=QUICK_BUILD)
    assert {re.sub(r"-.*", "", path.name) for path in site.iterdir()} == {"engine", "bin", "spoof_engine"}
    assert (site / "engine" / "py.typed").exists()
    command = [sys.executable, "-c", WITHOUT_EXTRAS, site]
    output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, text=True)
    assert "Fooling-ASR" in output


def test_the_version_is_the_distributions():
    import engine

    assert engine.__version__ == importlib.metadata.version("spoof-engine")
