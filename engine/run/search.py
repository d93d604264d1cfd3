"""What an attack or a study gives the runner: its state and its step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from .checkpoint import Saved
from .monitor import Status


class Search[Outcome](ABC):
    settings: dict[str, Any]  # all that its checkpoint and the other workers must match
    budget = 0  # steps, if a larger number of them extends a finished run
    has_partial_result = True

    @abstractmethod
    def resume(self, saved: Saved) -> None:
        """Make ready, from a checkpoint's contents. They are empty for a new run."""

    @abstractmethod
    def advance(self) -> Iterator[None]:
        """Do the work that is left, yielding often, at points where the other methods may be called."""

    @abstractmethod
    def recover(self) -> bool:
        """After `advance` ran out of memory: take a smaller batch, and tell whether it may be called again."""

    @abstractmethod
    def agree(self, stop: bool) -> bool:
        """With several workers: whether all stop now, given whether this one wants to."""

    @abstractmethod
    def status(self) -> Status: ...

    def is_finished(self) -> bool:
        return not self.status().remaining

    @abstractmethod
    def save(self) -> Saved: ...

    @abstractmethod
    def result(self, record: dict[str, Any], alone: bool) -> Outcome:
        """The work so far. After an error it is made `alone`: the model or other workers may be gone."""
