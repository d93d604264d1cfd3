"""Climbs from black with seed 0, kept as their accepted steps: a few kilobytes for an hour's work."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import engine
from engine.kernels.climb.draw import make_streams
from engine.results.climb_log import ClimbLog


class Trace(NamedTuple):
    targets: torch.Tensor
    steps: torch.Tensor
    offsets: torch.Tensor
    backend: str
    precision: str

    def images_at(self, step: int, shape: tuple[int, ...]) -> torch.Tensor:
        streams = make_streams(shape, self.targets, seed=0, levels=256)
        black = torch.zeros(len(self.targets), *shape)
        return ClimbLog(self.steps, self.offsets, self.steps).replay_(black, streams, step)

    def save(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        np.savez_compressed(
            path, allow_pickle=False, **{name: np.asarray(part) for name, part in self._asdict().items()}
        )


def trace_of(result: engine.Result) -> Trace:
    log = (result.extras["log_steps"], result.extras["log_offsets"])
    return Trace(result.targets, *log, result.config["backend"], result.config["precision"])


def load_trace(path: Path) -> Trace:
    with np.load(path) as file:
        targets, steps, offsets = (torch.from_numpy(file[name]) for name in ("targets", "steps", "offsets"))
        return Trace(targets, steps, offsets, str(file["backend"]), str(file["precision"]))
