"""What every result says about the software and hardware that made it."""

import platform
import sys
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..models.classifier import Classifier

_PACKAGES = ("torch", "torchvision", "triton", "onnxruntime", "timm", "transformers")


def environment(device: torch.device) -> dict[str, Any]:
    versions = {"spoof-engine": __version__, "python": platform.python_version()}
    versions |= {name: str(sys.modules[name].__version__) for name in _PACKAGES if sys.modules.get(name)}
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()
    return {
        "device": str(device),
        "hardware": hardware,
        "threads": torch.get_num_threads(),
        "versions": versions,
    }


def scores_record(classifier: Classifier) -> dict[str, Any]:
    """What the model computes, and how its logits are to be read."""
    return {
        "fingerprint": classifier.fingerprint,
        "signature": classifier.signature,
        "activation": classifier.activation,
    }


def name_of(function: object) -> str | None:
    return None if function is None else getattr(function, "__name__", type(function).__name__)


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
