"""A plan for changes of a whole box, over all channels. A proposal's index names the box's top left corner."""

import dataclasses
import functools

import numpy as np

from .plan import Pair, Plan


@dataclasses.dataclass
class BoxPlan(Plan):
    size: Pair = (1, 1)
    of_pixels: list[list[np.ndarray]] = dataclasses.field(default_factory=list)

    @property
    def pixel_windows(self) -> list[list[np.ndarray]]:
        return self.of_pixels

    @functools.cached_property
    def windows(self) -> list[list[np.ndarray]]:
        tables = [_hulls(np.stack([own[axis] for own in self.of_pixels]), self.size[axis]) for axis in (0, 1)]
        return [list(pair) for pair in zip(*tables, strict=True)]

    @functools.cached_property
    def box(self) -> tuple[int, ...]:
        return (self.stages[0].shape[0], *(max(int(np.diff(window).max()), 1) for window in self.windows[0]))


def _hulls(windows: np.ndarray, side: int) -> np.ndarray:
    """For each stage and coordinate, the range around the windows of `side` coordinates from there on."""
    far = np.iinfo(np.int32).max
    signed = np.where(windows[..., :1] < windows[..., 1:], windows * np.array([1, -1], np.int32), far)
    padded = np.pad(signed, ((0, 0), (0, side - 1), (0, 0)), constant_values=far)
    least = np.lib.stride_tricks.sliding_window_view(padded, side, axis=1).min(3)
    hulls = np.where(least == far, 0, abs(least))
    return np.ascontiguousarray(hulls, np.int32)


def widened(plan: Plan, size: Pair) -> BoxPlan:
    shared = {field.name: getattr(plan, field.name) for field in dataclasses.fields(Plan)}
    return BoxPlan(**shared, size=size, of_pixels=plan.windows)
