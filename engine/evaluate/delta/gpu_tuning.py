"""Each convolution's tiling: the one that `make gpu-check` found fastest on this card, or a default."""

import json
import os
import re
from pathlib import Path

import torch

from ...kernels.delta_convolve import TILINGS, Tiling


def tilings_of(dtype: torch.dtype) -> tuple[Tiling, ...]:
    """Those that fit in registers, the default first. fp8 holds two tiles of sums, and fp32 wider operands."""
    return TILINGS if dtype.itemsize == 2 else tuple(t for t in TILINGS if t.positions <= 8 * t.warps)


def tiling_for(key: str, dtype: torch.dtype, device: torch.device) -> Tiling:
    choices, tuned = tilings_of(dtype), _read(device).get(key)
    return next((tiling for tiling in choices if list(tiling) == tuned), choices[0])


def remember(device: torch.device, tilings: dict[str, Tiling]) -> Path:
    path = _path(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(_read(device) | tilings, indent=1))
    return path


def _path(device: torch.device) -> Path:
    card = re.sub(r"\W+", "-", torch.cuda.get_device_name(device)) if device.type == "cuda" else "cpu"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "spoof-engine", f"{card}.json")


def _read(device: torch.device) -> dict[str, list[int]]:
    try:
        return dict(json.loads(_path(device).read_text()))
    except (OSError, ValueError, TypeError):  # it is only a cache
        return {}
