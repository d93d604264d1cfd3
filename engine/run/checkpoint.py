"""A run's checkpoint folder: one run at a time, and only the run that made it."""

import math
import os
import time
from pathlib import Path
from typing import Any, NamedTuple, Self

import filelock
from torch import Tensor

from ..errors import SpoofError
from ..models.identity import same_signature
from ..results.files import LAST_FILE, RESULT_FILE
from ..store import read_store, refuse_foreign, write_store

CHECKPOINT_FILE = "checkpoint.safetensors"
_MAX_SHARE = 0.01  # of a run's time spent on writing, at the default interval


class Saved(NamedTuple):
    state: dict[str, Tensor]
    notes: dict[str, Any]


class Checkpoint:
    """Where a run keeps its work, so that the same call resumes it.

    Args:
        folder: One run at a time may use it.
        every: Seconds between writes. By default a minute, or more if writing is slow.
        replace: Whether one that is damaged, from other settings, or already saved as a result gives way.
    """

    def __init__(self, folder: str | os.PathLike[str], every: float | None = None, replace: bool = False) -> None:
        if every is not None and not every >= 0:
            raise SpoofError(f"the checkpoint interval must be 0 seconds or more, not {every}")
        self.folder = Path(folder).expanduser()
        self._every = every
        self.replace = replace
        self.path = self.folder / CHECKPOINT_FILE
        self._lock = filelock.FileLock(self.folder / ".lock", timeout=0)
        self._due = math.inf

    def __enter__(self) -> Self:
        try:
            self._lock.acquire()
        except filelock.Timeout as error:
            raise SpoofError(f"another run is using the folder {self.folder}") from error
        except OSError as error:
            raise SpoofError(f"cannot write to the folder {self.folder}: {error.strerror}") from error
        self._schedule(0)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def made_the_result(self, name: str = RESULT_FILE, kind: str = "result") -> bool:
        """Whether the result in this folder is this checkpoint's own, and so may be continued."""
        try:
            made = read_store(self.folder / name, kind)[1]["config"].get("id")
            return bool(read_store(self.path, "checkpoint")[1]["id"] == made)
        except SpoofError:
            return False

    def load(self, settings: dict[str, Any], budget: int) -> Saved | None:
        refuse_foreign(self.path)
        try:
            saved = Saved(*read_store(self.path, "checkpoint")) if self.path.exists() else None
            if saved:
                self._check(saved.notes, settings, budget)
        except SpoofError:
            if self.replace:
                return None
            raise
        return None if saved and self.replace and self._is_spent(saved.notes, budget) else saved

    def save(self, saved: Saved) -> None:
        began = time.monotonic()
        write_store(self.path, "checkpoint", *saved)
        self._schedule(time.monotonic() - began)

    def _is_spent(self, notes: dict[str, Any], budget: int) -> bool:
        """Whether the run is over and its result saved whole, so that nothing is left to resume."""
        last = self.folder / LAST_FILE
        saved = last.exists() and last.stat().st_mtime_ns >= self.path.stat().st_mtime_ns
        return bool(saved and notes["finished"] and notes["budget"] == budget)

    def _schedule(self, cost: float) -> None:
        self._due = time.monotonic() + (max(60, cost / _MAX_SHARE) if self._every is None else self._every)

    def _check(self, notes: dict[str, Any], settings: dict[str, Any], budget: int) -> None:
        found = differences(notes["settings"], settings)
        if notes["reached"] > budget:
            found.append(f"it is at step {notes['reached']:,}, past this run's {budget:,}")
        if found:
            raise SpoofError(
                f"the checkpoint in {self.folder} is from another run ({'; '.join(found[:3])}): "
                "choose another folder, or ask to overwrite it"
            )


def differences(earlier: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    changed = [name for name, now in settings.items() if not _same(earlier.get(name), now)]
    return [_difference(name, earlier.get(name), settings[name]) for name in changed]


def _difference(name: str, before: Any, now: Any) -> str:
    return (
        f"{name} on the probe images differ"
        if _is_signature(now)
        else f"{name} was {_brief(before)}, now {_brief(now)}"
    )


def _is_signature(value: Any) -> bool:
    return isinstance(value, dict) and "signature" in value


def _same(before: Any, now: Any) -> bool:
    if _is_signature(now):  # 0.2.0 kept none
        return before is None or same_signature(before["signature"], now["signature"])
    if isinstance(now, dict) and isinstance(before, dict):  # a sample of outputs, which machines round apart
        pairs = zip(before["sample"], now["sample"], strict=False)
        slack = 1e-3 * max(map(abs, before["sample"]))
        return all(abs(a - b) <= slack for a, b in pairs)
    return bool(before == now)


def _brief(value: Any) -> str:
    text = str([round(x, 4) for x in value["sample"]] if isinstance(value, dict) else value)
    return text if len(text) <= 40 else text[:39] + "…"
