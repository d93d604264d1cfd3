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


def model_settings(classifier: Classifier, described: dict[str, Any], number: int | None = None) -> dict[str, Any]:
    """What a checkpoint must match, under names that read in an error. Of several models, each has a `number`."""
    whose = f"model {number}'s" if number else "the model's"
    settings = {f"{whose} {name}" if number else name: value for name, value in described.items() if name != "name"}
    settings[f"{whose} output"] = {"sample": classifier.sample_scores}  # all that 0.2.0 kept
    settings[f"{whose} scores"] = {"signature": classifier.signature}  # code is in no hash
    return settings


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
