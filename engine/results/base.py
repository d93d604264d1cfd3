"""What all results share: how they are saved and loaded, and the figures that follow from logits."""

import abc
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..errors import SpoofError
from ..models.confidence import SOFTMAX, is_zero
from ..store import FORMAT_VERSION, read_store, write_store
from .files import ADVERSARIAL_FILE, LAST_FILE, RESULT_FILE, TABLE_FILE, check_folder, own_pictures, writing_to

Contents = tuple[dict[str, Tensor], dict[str, Any]]  # of a store file: tensors and notes


class Saved(abc.ABC):
    """In its folder, one store file holds everything. The tables, pictures and config are derived from that."""

    _FILE: ClassVar[str] = RESULT_FILE
    _KIND: ClassVar[str] = "result"
    config: dict[str, Any]

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write it to a folder, with its tables as CSV, its images as PNG and its config."""
        path = check_folder(folder, overwrite)
        earlier = self._derived_in(path)  # before the record of them is replaced
        write_store(path / self._FILE, self._KIND, *self._contents())
        self._replace_derived(path, earlier)

    @classmethod
    def _read(cls, folder: str | os.PathLike[str], hollow: Collection[str] = ()) -> Contents:
        path = Path(folder).expanduser()
        path = path if path.is_file() else path / cls._FILE
        if not path.is_file():
            raise SpoofError(f"there is no saved {cls._KIND} in {folder}: {cls._FILE} is missing")
        return read_store(path, cls._KIND, hollow)

    def _replace_derived(self, folder: Path, earlier: list[str]) -> None:
        with writing_to(folder):
            for name in (LAST_FILE, *earlier):
                (folder / name).unlink(missing_ok=True)
            config = {"format": FORMAT_VERSION, **self._write_derived(folder)}
            (folder / LAST_FILE).write_text(json.dumps(config, indent=2) + "\n")

    @abc.abstractmethod
    def _contents(self) -> Contents: ...

    @abc.abstractmethod
    def _derived_in(self, folder: Path) -> list[str]:
        """The files that the folder's last save wrote. No other is removed."""

    @abc.abstractmethod
    def _write_derived(self, folder: Path) -> dict[str, Any]:
        """Returns the config to write after them."""


class ScoredImages(Saved):
    """All tensors are on the CPU. `logits`, and all that follows from them, come from the plain model."""

    logits: Tensor

    @property
    def activation(self) -> str:
        """What turns `logits` into the model's own confidence: softmax, sigmoid or exp."""
        return str(self.config.get("activation", SOFTMAX))

    @property
    def predicted(self) -> Tensor:
        return predicted_by(self.logits, self.activation)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write it to a folder, with its table as CSV, its images as PNG and its config."""
        super().save(folder, overwrite)
        for other in {RESULT_FILE, ADVERSARIAL_FILE} - {self._FILE}:  # whose table and pictures were just replaced
            (Path(folder).expanduser() / other).unlink(missing_ok=True)

    def __len__(self) -> int:
        return len(self.logits)

    def _derived_in(self, folder: Path) -> list[str]:
        return [TABLE_FILE, *own_pictures(folder)]


def predicted_by(logits: Tensor, activation: str) -> Tensor:
    """−1 where the scores are NaN, or all zero."""
    unscored = logits.isnan().any(1) | is_zero(logits, activation).all(1)
    return logits.argmax(1).where(~unscored, -1)


def succeeds(predicted: Tensor, classes: Tensor, targeted: bool) -> Tensor:
    """Whether each class was reached or, if not `targeted`, left."""
    return (predicted == classes).eq(targeted) & (predicted >= 0)


def lacks_signal(logits: Tensor, classes: Tensor, targeted: bool, activation: str) -> Tensor:
    """Whether each class that would do has stayed at zero."""
    wanted = (torch.arange(logits.shape[1], device=logits.device) == classes[:, None]) == targeted
    return (is_zero(logits, activation) | ~wanted).all(1)
