"""95% intervals for tables of targets by seeds, where both are drawn at random and either may shift a whole line.

The variance is that of a crossed random-effects design, with Satterthwaite's degrees of freedom. Medians take it from
the share of values below them (Woodruff). A censored value is infinite.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from ...display.share import wilson

Cells = NDArray[np.float64]

_UPPER = 0.975
_DENSITY_SPAN = 0.15  # on each side of a median, as a share of the values


class Estimate(NamedTuple):
    """The ends are NaN if the runs show no spread, and infinite if they lie past the budget."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


UNKNOWN = Estimate(math.nan, math.nan, math.nan)


def margin_of(*tables: Cells) -> float:
    """Half the interval for the sum of the tables' means. They have the same targets, and seeds of their own."""
    targets = len(tables[0])
    variance = noise = doubt = 0.0
    for table in tables:
        if (seeds := table.shape[1]) > 1:
            by_seed = table.mean(0).var(ddof=1) / seeds
            variance += by_seed
            doubt += by_seed**2 / (seeds - 1)
            residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
            noise += (residuals**2).sum() / max(targets - 1, 1) / (seeds - 1) / seeds
    if targets > 1:
        by_target = np.sum([table.mean(1) for table in tables], 0).var(ddof=1)
        if by_target > noise:  # which the seeds' spread holds already
            variance += (by_target - noise) / targets
            doubt += (by_target / targets) ** 2 / (targets - 1)
    if not variance > 1e-24 * max(np.abs(table).max() for table in tables) ** 2:
        return math.nan
    fewest = min([size for table in tables for size in table.shape if size > 1]) - 1
    return float(stdtrit(max(variance**2 / doubt, fewest), _UPPER) * math.sqrt(variance))


def mean(cells: Cells, most: float) -> Estimate:
    value, margin = float(cells.mean()), margin_of(cells)
    return Estimate(value, *np.clip([value - margin, value + margin], 0, most).tolist())


def share(hits: Cells) -> Estimate:
    """Wilson's interval, on as many independent cases as would give the same margin (Korn and Graubard)."""
    value, margin = float(hits.mean()), margin_of(hits)
    worth = len(hits) if math.isnan(margin) else value * (1 - value) * (ndtri(_UPPER) / margin) ** 2
    return Estimate(value, *wilson(value, worth))


def median(cells: Cells, most: float) -> Estimate:
    value = _quantile(cells, 0.5)
    margin = margin_of(_is_below(cells, value))
    if math.isnan(margin):
        return Estimate(value, math.nan, math.nan)
    low = _quantile(cells, 0.5 - margin) if margin < 0.5 else 0
    return Estimate(value, low, _quantile(cells, 0.5 + margin) if margin < 0.5 else most)


def mean_difference(first: Cells, second: Cells, paired: bool) -> Estimate:
    """`paired` tables have the same seeds."""
    return _around(float(first.mean() - second.mean()), first, second, paired)


def share_difference(first: Cells, second: Cells, paired: bool) -> Estimate:
    value, low, high = mean_difference(first, second, paired)
    if math.isnan(low):  # so many targets can all go alike by chance
        unseen = wilson(0, len(first))[1]
        low, high = value - unseen * (1 + value), value + unseen * (1 - value)
    return Estimate(value, max(low, -1), min(high, 1))


def median_difference(first: Cells, second: Cells, paired: bool) -> Estimate:
    medians = [_quantile(cells, 0.5) for cells in (first, second)]
    if not np.isfinite(medians).all():
        return UNKNOWN
    pulls = [_sparsity(cells) * _is_below(cells, own) for cells, own in zip((first, second), medians, strict=True)]
    return _around(medians[0] - medians[1], pulls[0], pulls[1], paired)


def _around(value: float, first: Cells, second: Cells, paired: bool) -> Estimate:
    margin = margin_of(first - second) if paired else margin_of(first, -second)
    return Estimate(value, value - margin, value + margin)


def _quantile(cells: Cells, level: float) -> float:
    """One of the values: Kaplan and Meier's, since all are censored at one budget."""
    return float(np.quantile(cells, level, method="inverted_cdf"))


def _is_below(cells: Cells, value: float) -> Cells:
    return ((cells <= value) & np.isfinite(cells)).astype(np.float64)


def _sparsity(cells: Cells) -> float:
    """How far the median moves for each share of the values that crosses it."""
    known = cells[np.isfinite(cells)]
    low, high = 0.5 - _DENSITY_SPAN, min(0.5 + _DENSITY_SPAN, known.size / cells.size)
    return (min(_quantile(cells, high), float(known.max())) - _quantile(cells, low)) / (high - low)
