"""A job's evaluator over a run: chosen once, and built again with half the batch after running out of memory."""

import dataclasses

import torch

from ..evaluate.backend import Route, Table
from ..evaluate.choose import candidates, choose
from ..evaluate.job import Job
from ..evaluate.protocol import Evaluator
from ..evaluate.waves import MAX_DEPTH
from .options import RunOptions


class Scoring[E: Evaluator]:
    def __init__(self, table: Table[E], job: Job, options: RunOptions) -> None:
        self._table, self.job = table, job
        self.route = Route(options["backend"], options["precision"])
        self.reason = ""
        self._evaluator: E | None = None
        candidates(table, job, *self.route)  # refuses before any long work

    def evaluator(self) -> E:
        """Hold it no longer than a call of `advance`, so that its memory can be freed."""
        while self._evaluator is None:
            try:
                choice = choose(self._table, self.job, *self.route)
            except torch.OutOfMemoryError:
                self.shrink()
            else:
                self._evaluator = choice.evaluator
                self.take(choice.route, self.reason or choice.reason)
        return self._evaluator

    def take(self, route: Route, reason: str) -> None:
        """Settle on this route, in place of any other."""
        if self.reason and route != self.route:
            self._evaluator = None
        self.route, self.reason = route, reason

    def shrink(self) -> None:
        largest = min(self.job.dense_batch(), self.job.rows * (self.job.speculation or MAX_DEPTH))
        batch_size = self._evaluator.batch_size if self._evaluator else largest
        self._evaluator = None
        halved = self.job.model.halved(batch_size, least=self.job.speculation or 1)
        self.job = dataclasses.replace(self.job, batch_size=halved)
