"""Stands between an attack and a model that costs money: it counts, caps and remembers every query."""

import collections
import contextlib
import hashlib
import math
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..errors import SpoofError, reported_as
from ..models.outputs import parts_of, rows_in
from ..models.probe import FailedCall

LEDGER_FILE = "queries.sqlite"

_TABLES = """
    pragma locking_mode = exclusive;  -- with which the log needs no shared memory, and works on a network's disk
    pragma journal_mode = wal;
    pragma synchronous = normal;
    create table if not exists answers (question blob primary key, purpose text not null, answer blob not null);
    create table if not exists spent (account text primary key, images integer not null);
"""


class CapReached(SpoofError):
    """The next call would pass `max_queries`."""


class Meter:
    """It is called in place of the model. A call is counted before it is made, since one that fails was still seen."""

    def __init__(self, model: Callable[[Tensor], Any]) -> None:
        self._model = model
        self.least_batch = 1
        self.check: Callable[[Any, int], None] | None = None  # refuses an output for so many images, before it is kept
        self.cap: int | None = None
        self.reserve = 0  # kept back for the final images
        self._purpose: str | None = ""
        self._asked: collections.Counter[bytes] = collections.Counter()

    @contextlib.contextmanager
    def opened(self, folder: Path | None, cap: int | None, account: str, accounts: int) -> Iterator[None]:
        """Each of the `accounts` has an equal share of the cap. With no folder, the ledger is a temporary file."""
        self.cap, self._account, self._accounts, self.reserve = cap, account, accounts, 0
        self._path = folder / LEDGER_FILE if folder else ""
        with self._reporting():
            self._ledger = sqlite3.connect(self._path)
        with contextlib.closing(self._ledger):
            with self._reporting():
                self._ledger.executescript(_TABLES)
            yield

    @property
    def spent(self) -> int:
        return sum(self._spending().values())

    @property
    def room(self) -> float:
        if self.cap is None:
            return math.inf
        spending = self._spending()
        own = self.cap // self._accounts - spending.get(self._account, 0)
        whole = self.cap - sum(spending.values())
        return whole if self._purpose is None else min(own, whole) - self.reserve

    @contextlib.contextmanager
    def asking_again(self, purpose: str | None) -> Iterator[None]:
        """Checks repeat an image on purpose, so each repeat is an answer of its own.

        With None, no answer is kept, and any account's room will do.
        """
        before, self._purpose, self._asked = (self._purpose, self._asked), purpose, collections.Counter()
        try:
            yield
        except SpoofError as error:
            if not isinstance(error, CapReached | FailedCall):  # a stray answer must not fail the check for ever
                with self._writing():
                    self._ledger.execute("delete from answers where purpose = ?", [purpose])
            raise
        finally:
            self._purpose, self._asked = before

    def forget_answers(self) -> None:
        with self._writing():
            self._ledger.execute("delete from answers")

    def __call__(self, images: Tensor) -> Any:
        questions = [self._question(image) for image in images.detach().cpu().contiguous()]
        answers = {question: answer for question in questions if (answer := self._recall(question))}
        new = {question: place for place, question in enumerate(questions) if question not in answers}
        if new:
            places = list(new.values())
            places += places[-1:] * (self.least_batch - len(places))
            self._charge(len(places))
            output = self._model(images[places])  # a copy, which the model may edit
            if self.check:
                self.check(output, len(places))
            fresh = dict(zip(new, _answers_in(output, len(places)), strict=False))
            self._keep(fresh)
            if len(new) == len(places) == len(images):
                return output  # whose form tells a probe more than its numbers do
            answers |= fresh
        return _output_of([answers[question] for question in questions])

    def _question(self, image: Tensor) -> bytes:
        question = hashlib.sha256(image.flatten().view(torch.uint8).numpy().data).digest()
        if self._purpose == "":
            return question
        self._asked[question] += 1
        return question + f"{self._purpose} {self._asked[question]}".encode()

    def _recall(self, question: bytes) -> bytes | None:
        with self._reporting():
            found = self._ledger.execute("select answer from answers where question = ?", [question]).fetchone()
        return found[0] if found else None

    def _keep(self, answers: dict[bytes, bytes]) -> None:
        if self._purpose is not None:
            with self._writing():
                rows = [(question, self._purpose, answer) for question, answer in answers.items()]
                self._ledger.executemany("insert into answers values (?, ?, ?)", rows)

    def _charge(self, count: int) -> None:
        if count > self.room:
            raise CapReached(f"max_queries={self.cap:,} is spent: a larger one goes on from here")
        with self._writing():
            statement = "insert into spent values (?, ?) on conflict (account) do update set images = images + ?"
            self._ledger.execute(statement, [self._account, count, count])

    def _spending(self) -> dict[str, int]:
        with self._reporting():
            return dict(self._ledger.execute("select account, images from spent").fetchall())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._reporting(), self._ledger:
            yield

    def _reporting(self) -> contextlib.AbstractContextManager[None]:
        return reported_as(f"cannot keep the ledger of queries {self._path}".strip(), sqlite3.Error)


def _answers_in(output: Any, count: int) -> list[bytes]:
    """Parts are numbered, and one with no numbers is kept empty, since `output=` may name a place."""
    rows = rows_in(output, count)
    if not rows:
        raise SpoofError(f"for {count} images, the model gave a {type(output).__name__} with no scores for each")
    nothing = torch.empty((count, 0), device="cpu")
    parts = {
        f"{place:06} {key or ''}": rows.get(key, nothing).detach().cpu() for place, key in enumerate(parts_of(output))
    }
    own = [{key: part[row, None].contiguous().clone() for key, part in parts.items()} for row in range(count)]
    return list(map(safetensors.torch.save, own))


def _output_of(answers: list[bytes]) -> Any:
    stored = (sorted(safetensors.torch.load(answer).items()) for answer in answers)
    rows = [{key.partition(" ")[2]: part for key, part in own} for own in stored]
    parts: dict[str, Tensor | None] = dict.fromkeys(rows[0])
    for key, first in rows[0].items():
        if first.numel() and all(key in row and row[key].numel() == first.numel() for row in rows):
            parts[key] = torch.cat([row[key].reshape(first.shape) for row in rows])
    return parts.get("", parts)
