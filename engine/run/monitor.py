"""Tells the user how a run is going: the progress bar and the callback."""

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm
from tqdm.std import TqdmDefaultWriteLock  # type: ignore[attr-defined]

Metrics = dict[str, float]
Callback = Callable[[Metrics], object]

_REFRESH_SECONDS = 0.25


class Status(NamedTuple):
    queries: int  # made so far
    remaining: int
    confidence: Tensor  # of each target; NaN until it has begun


class _Bar(tqdm):  # type: ignore[type-arg]
    """tqdm's usual lock spans processes: it starts a helper process, which warns of a leak when a signal ends us."""

    _lock = TqdmDefaultWriteLock.th_lock


def progress_bar(progress: bool | None, total: int, initial: int = 0, unit: str = "queries") -> Any:
    """By default, shown only on a terminal or in a notebook."""
    terminal = bool(sys.stderr and sys.stderr.isatty())
    return _Bar(
        total=total,
        initial=initial,
        unit=f" {unit}",
        unit_scale=True,
        smoothing=0.05,
        mininterval=_REFRESH_SECONDS if terminal else 5,
        miniters=1,
        bar_format="{percentage:3.0f}%|{bar}| {rate_noinv_fmt}{postfix}, {remaining} left",
        disable=not (terminal or "ipykernel" in sys.modules if progress is None else progress),
    )


class Monitor:
    def __init__(
        self, status: Callable[[], Status], progress: bool | None, callback: Callback | None, every: float
    ) -> None:
        self._status, self._callback, self._every = status, callback, every
        self._queries_before, remaining, _ = status()
        self._bar = progress_bar(progress, self._queries_before + remaining, self._queries_before)
        self._began = time.perf_counter()
        self._next_refresh, self._next_call = self._began, self._began + every

    def look(self, last: bool = False) -> bool:
        """Whether the callback asks to stop. Cheap to call often: the status is read only when it is due."""
        now = time.perf_counter()
        if not self._bar.disable and (last or now >= self._next_refresh):
            self._next_refresh = now + _REFRESH_SECONDS
            queries, remaining, confidence = self._status()
            self._bar.total = queries + remaining
            self._bar.set_postfix_str(f"median confidence {confidence.nanquantile(0.5):.2%}", refresh=False)
            self._bar.update(queries - self._bar.n)
        if self._callback is None or not (last or now >= self._next_call):
            return False
        self._next_call = now + self._every
        answer = self._callback(self._metrics())
        # Only a true boolean stops: what a logger's or a file's method happens to return must not.
        answer = answer.item() if isinstance(answer, Tensor | np.generic) and answer.ndim == 0 else answer
        return answer is True

    def close(self) -> None:
        self._bar.close()

    def _metrics(self) -> Metrics:
        queries, remaining, confidence = self._status()
        seconds = time.perf_counter() - self._began  # after the status, which waits for the device
        return {
            "queries": queries,
            "queries_left": remaining,
            "seconds": seconds,
            "queries_per_second": (queries - self._queries_before) / seconds,
            "targets_begun": int((~confidence.isnan()).sum()),
            "median_confidence": float(confidence.nanquantile(0.5)),
            "mean_confidence": float(confidence.nanmean()),
            "min_confidence": float(confidence.nanquantile(0)),
        }
