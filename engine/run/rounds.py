"""Work on rows that do not depend on each other, in rounds of one batch a worker."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .workers import Message, Workers


class Rounds:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._leaving = self._all_leaving = False

    def agree(self, stop: bool) -> bool:
        self._leaving = stop
        return self._all_leaving

    def play(
        self, rows: Tensor, pending: Tensor, size: int, work: Callable[[Tensor], Iterator[Message]],
        enter: Callable[[Message], None],
    ) -> Iterator[None]:  # fmt: skip
        """One round, after which all workers know the same. `pending` has a flag for each of the `rows`.

        `work` yields empty messages until it has its batch's outcome. A worker that is to stop drops its batch.
        """
        batch = self._workers.share_of(rows)[self._workers.share_of(pending)][:size]
        news: Message = {}
        for news in work(batch) if len(batch) else ():
            if news or self._leaving:
                break
            yield
        for heard in self._workers.exchange(news | {"leaving": torch.tensor(self._leaving, device="cpu")}):
            self._all_leaving |= bool(heard.pop("leaving"))
            if heard:
                enter(heard)
        yield
