"""A plan whose windows stay near the changed pixel. What would leave them is dropped."""

import dataclasses
import functools
import math

import numpy as np

from ..delta.plan import Kind, Plan, Stage
from ..delta.preprocessing import ranges_of

NONLINEAR = (Kind.MAXIMUM, Kind.PRODUCT, Kind.NORM)


@dataclasses.dataclass
class NarrowPlan(Plan):
    breadth: float = 1  # a window's side, over the square root of its map's

    @functools.cached_property
    def _centres(self) -> dict[int, list[np.ndarray]]:
        """By a stage's id, for each axis and canvas coordinate: where that lies on the stage's map."""
        centres: dict[int, list[np.ndarray]] = {}
        for stage in self.stages:
            if stage.kind is Kind.INPUT:
                centres[id(stage)] = [(Plan._window(self, stage, axis, []).sum(1) - 1) / 2 for axis in (0, 1)]
                continue
            centres[id(stage)] = [
                np.interp(centre, np.mean(stage.reach(axis), 0), np.arange(stage.shape[1 + axis]))
                for axis, centre in enumerate(centres[id(self.stages[stage.sources[0]])])
            ]
        return centres

    def _window(self, stage: Stage, axis: int, known: list[list[np.ndarray]]) -> np.ndarray:
        reached = super()._window(stage, axis, known)
        if stage.kind in (Kind.INPUT, *NONLINEAR):  # only what is linear can leak
            return reached
        if is_pooled(stage):  # one change moves it so little that it is as good as linear
            return np.zeros_like(reached)
        size = stage.shape[1 + axis]
        side = min(max(round(self.breadth * math.sqrt(size)), 1), size)
        centres = self._centres[id(stage)][axis]
        low = np.floor(centres + 1 - side / 2).clip(0, size - side)[:, None]
        places = np.arange(size)
        is_near = (low <= places) & (places < low + side)
        return ranges_of(is_near & (reached[:, :1] <= places) & (places < reached[:, 1:]))


def is_pooled(stage: Stage) -> bool:
    return stage.shape[1:] == (1, 1)


def narrowed(plan: Plan, breadth: float) -> NarrowPlan:
    """Its stages up to the head, which no window reaches."""
    reached = (number for number, stage in enumerate(plan.stages) if not is_pooled(stage) or stage.kind is Kind.MAXIMUM)
    last = max(reached, default=0)
    stages = [dataclasses.replace(stage, borrows_base=False) for stage in plan.stages[: last + 1]]
    return NarrowPlan(stages, [], plan.preprocessing, breadth=breadth)
