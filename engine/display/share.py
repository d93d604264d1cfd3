"""A share of cases, with its 95% confidence interval, where cases come in groups that are not independent."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_Z = 1.959964


class Share(NamedTuple):
    hits: int
    total: int
    low: float
    high: float

    @property
    def value(self) -> float:
        return self.hits / self.total if self.total else math.nan

    def __str__(self) -> str:
        return f"{self.value:.1%} ({100 * self.low:.0f}–{100 * self.high:.0f})" if self.total else ""


def share_of(hits: NDArray[np.bool_], groups: NDArray[Any]) -> Share:
    """Wilson's interval, on as many cases as the spread between `groups` (whole numbers) shows them to be worth."""
    if not (total := len(hits)):
        return Share(0, 0, 0.0, 1.0)
    found = int(hits.sum())
    p = found / total
    sizes = np.bincount(groups)
    count = int(np.count_nonzero(sizes))
    if 0 < found < total and count > 1:
        variance = ((np.bincount(groups, hits) - p * sizes) ** 2).sum() / total**2 * count / (count - 1)
        independent = p * (1 - p) / (total - 1)
        # Few groups show their spread poorly (Korn and Graubard).
        worth = total * independent / max(variance, independent) * (_student(total - 1) / _student(count - 1)) ** 2
    else:  # no spread can be seen, so assume the worst: that a group's cases all go alike
        worth = total**2 / (sizes**2).sum()
    return Share(found, total, *wilson(p, worth))


def wilson(p: float, cases: float) -> tuple[float, float]:
    spread = _Z**2 / cases
    middle = (p + spread / 2) / (1 + spread)
    half = math.sqrt(spread * (p * (1 - p) + spread / 4)) / (1 + spread)
    return max(0.0, float(middle - half)), min(1.0, float(middle + half))


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t, as a series in 1 / freedom."""
    return _Z + 2.37227 / freedom + 2.82250 / freedom**2 + 2.55585 / freedom**3 + 1.58953 / freedom**4
