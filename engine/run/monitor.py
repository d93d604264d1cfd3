"""Tells the user how a run is going: the progress bar and the callback."""

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm
from tqdm.std import TqdmDefaultWriteLock  # type: ignore[attr-defined]

from .options import Metrics, RunOptions

_REFRESH_SECONDS = 0.25


class Status(NamedTuple):
    done: int
    remaining: int
    confidence: Tensor | None = None  # of each target; NaN until it has begun
    unit: str = "queries"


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
    def __init__(self, status: Callable[[], Status], options: RunOptions, leads: bool) -> None:
        self._status, self._every = status, options["callback_every"]
        self._callback = options["callback"] if leads else None
        self._done_before, remaining, _, unit = status()
        self._bar = progress_bar(leads and options["progress"], self._done_before + remaining, self._done_before, unit)
        self._began = self._next_refresh = time.perf_counter()
        self._next_call = self._began + self._every

    def look(self, last: bool = False) -> bool:
        """Whether the callback asks to stop. Cheap to call often: the status is read only when it is due."""
        now = time.perf_counter()
        if not self._bar.disable and (last or now >= self._next_refresh):
            self._next_refresh = now + _REFRESH_SECONDS
            self._show(self._status())
        if self._callback is None or not (last or now >= self._next_call):
            return False
        self._next_call = now + self._every
        answer = self._callback(self._metrics())
        # Only a true boolean stops: what a logger's or a file's method happens to return must not.
        answer = answer.item() if isinstance(answer, Tensor | np.generic) and answer.ndim == 0 else answer
        return answer is True

    def close(self) -> None:
        self._bar.close()

    def _show(self, status: Status) -> None:
        if self._bar.unit.strip() != status.unit:
            self._bar.unit = f" {status.unit}"
            self._bar.reset()
        self._bar.total = status.done + status.remaining
        if status.confidence is not None:
            self._bar.set_postfix_str(f"median confidence {status.confidence.nanquantile(0.5):.2%}", refresh=False)
        self._bar.update(status.done - self._bar.n)

    def _metrics(self) -> Metrics:
        done, remaining, confidence, unit = self._status()
        seconds = time.perf_counter() - self._began  # after the status, which waits for the device
        metrics = {unit: done, f"{unit}_left": remaining, "seconds": seconds}
        metrics[f"{unit}_per_second"] = (done - self._done_before) / seconds
        if confidence is None:
            return metrics
        return metrics | {
            "targets_begun": int((~confidence.isnan()).sum()),
            "median_confidence": float(confidence.nanquantile(0.5)),
            "mean_confidence": float(confidence.nanmean()),
            "min_confidence": float(confidence.nanquantile(0)),
        }
