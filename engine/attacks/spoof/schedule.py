"""SPOOF's slices and waves as a `Search`: which climbs advance next, on which worker."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...evaluate.protocol import Evaluator
from ...results.result import Result
from ...run.monitor import Status
from ...run.runner import Run
from .state import SpoofState
from .wave import Wave

_EXCHANGE_SECONDS = 2.0


class Schedule:
    """`climb` takes one wave through its slice, yielding how many images the model has scored since."""

    def __init__(
        self,
        run: Run,
        ledger: SpoofState,
        budget: int,
        climb: Callable[[Wave, Any], Iterator[int]],
        evaluator: Any,
    ) -> None:
        self._run, self._ledger, self._budget, self._climb = run, ledger, budget, climb
        self._evaluator: Evaluator = evaluator
        self._workers = run.workers
        self._wave: Wave | None = None
        self._settled = self._workers.count == 1
        self._mine = torch.zeros_like(ledger.steps, dtype=torch.bool)
        self._mine[ledger.unfinished(budget).nonzero()[self._workers.rank :: self._workers.count, 0]] = True
        self._others: list[dict[str, Tensor]] = []  # their waves, as last heard of
        self._next_exchange = time.monotonic() + _EXCHANGE_SECONDS

    def advance(self) -> Iterator[None]:
        while self._has_work():
            try:
                yield from self._climb_next_wave()
                continue
            except torch.OutOfMemoryError:
                if self._run.route.backend == "reference":
                    raise
                self._wave = None
                self._run.job.shrink()
                del self._evaluator
            self._evaluator = self._run.build(*self._run.route).evaluator  # here the old one is freed
        # All workers leave after the same exchange: the one at which none had anything left.
        while not self._settled:
            self._next_exchange = 0
            yield

    def agree(self, stop: bool) -> bool:
        if self._workers.count == 1:
            return bool(stop)
        return time.monotonic() >= self._next_exchange and self._exchange(stop)

    def status(self) -> Status:
        steps, odds = self._ledger.steps.clone(), self._ledger.odds.clone()
        for live in (*self._others, self._live()):
            steps[live["wave_rows"]], odds[live["wave_rows"]] = live["wave_steps"], live["wave_odds"]
        remaining = (self._budget - steps)[~(odds >= self._ledger.goal.stop_odds)]
        return Status(int(steps.sum()), int(remaining.sum()), odds.sigmoid())

    def state(self) -> tuple[dict[str, Tensor], int]:
        # A half-done slice is done again on resuming, which keeps every rounding. Paid queries are kept.
        return self._ledger.state(self._wave if self._run.classifier.opaque else None)

    def result(self, config: dict[str, Any], alone: bool) -> Result:
        if self._wave:
            self._ledger.record(self._wave)
            self._wave = None
        if not alone and self._workers.count > 1:
            self._exchange(stop=True)
        images = self._ledger.current_images()
        waiting = (self._ledger.steps == 0) & (len(self._ledger.start) == 1)
        if waiting.any():  # an early stop need not score one start image a thousand times
            rows, places = (
                torch.arange(len(images), device="cpu")
                .where(~waiting, waiting.byte().argmax())
                .unique(return_inverse=True)
            )
            logits = self._run.final_logits(images[rows], alone)[places]
        else:
            logits = self._run.final_logits(images, alone)
        config |= {"wave_size": self._evaluator.wave_size, "model_calls": self._ledger.model_calls}
        return self._ledger.result(logits, self._run.classifier.labels, config)

    def _has_work(self) -> bool:
        return bool((self._ledger.unfinished(self._budget) & self._mine).any())

    def _climb_next_wave(self) -> Iterator[None]:
        wave = self._ledger.next_wave(self._budget, self._evaluator.wave_size, self._mine)
        assert wave is not None
        for count in self._climb(wave, self._evaluator):
            self._wave = wave
            self._ledger.count_calls(count)
            yield
        self._wave = None
        self._ledger.record(wave)

    def _live(self) -> dict[str, Tensor]:
        ledger, wave = self._ledger, self._wave
        live = (wave.rows, wave.climbs.step.cpu(), wave.climbs.odds.cpu()) if wave else None
        empty = (ledger.steps[:0], ledger.steps[:0], ledger.odds[:0])
        return dict(zip(("wave_rows", "wave_steps", "wave_odds"), live or empty, strict=True))

    def _exchange(self, stop: bool) -> bool:
        flags = torch.tensor([stop, self._has_work()], device="cpu")
        messages = self._workers.exchange(self._ledger.news(self._mine) | self._live() | {"flags": flags})
        self._others = [message for rank, message in enumerate(messages) if rank != self._workers.rank]
        for message in self._others:
            self._ledger.merge(message)
        self._next_exchange = time.monotonic() + _EXCHANGE_SECONDS
        stop, busy = functools.reduce(torch.logical_or, (message["flags"] for message in messages)).tolist()
        self._settled = not busy
        return bool(stop)
