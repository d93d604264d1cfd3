"""Builds engine._native. It takes plain buffers, so the build needs no torch."""

import os
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup


def files(*patterns: str) -> list[str]:
    return [str(path) for pattern in patterns for path in sorted(Path().glob(pattern))]


ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "engine._native",
            sources=files("bindings/*.cpp", "csrc/**/*.cpp"),
            depends=files("bindings/*.h", "csrc/**/*.h"),
            include_dirs=["csrc"],
            cxx_std=17,
            extra_compile_args=[
                os.environ.get("SPOOF_OPTIMISATION", "-O3"),
                "-Wall",
                "-Wextra",
                "-pthread",
                "-ffp-contract=fast",
                "-fno-math-errno",
                "-fno-trapping-math",
            ],
            extra_link_args=["-pthread"],
        )
    ]
)
