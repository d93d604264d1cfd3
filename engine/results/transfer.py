"""`Transfer`: what other models made of adversarial or fooling images."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from ..display.landings import FoolingCounts, PhotoCounts
from ..display.table import Table, write_csv
from ..errors import SpoofError
from ..models.description import summarise_model
from ..models.labels import printable
from .base import Contents, Saved
from .files import TRANSFER_FILE


@dataclasses.dataclass(repr=False, eq=False)
class Transfer(Saved):
    """docs/transfer.md describes `records`, from which every table is counted."""

    _FILE = TRANSFER_FILE
    _KIND = "transfer study"

    records: dict[str, Tensor]
    names: list[str]  # of the photographs, or of the runs that made the fooling images
    labels: list[str]  # of every class
    config: dict[str, Any]

    def tables(self) -> list[Table]:
        return self._counts().tables()

    def summary(self) -> str:
        return "\n\n".join(["\n".join(self.heading()), *map(str, self.tables())])

    def heading(self) -> list[str]:
        models = [summarise_model(model) for model in self.config["models"]]
        resized = [f"Images are resized for {name}, which takes another size." for name in self.config["resized"]]
        return [*models, *map(printable, resized), *self._counts().heading()]

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Transfer":
        records, notes = cls._read(folder)
        return cls(records, notes["names"], notes["labels"], notes["config"])

    def _counts(self) -> PhotoCounts | FoolingCounts:
        kind = PhotoCounts if self.config["images"] == "photographs" else FoolingCounts
        arrays = {name: tensor.numpy() for name, tensor in self.records.items()}
        return kind(arrays, self.names, self.labels, self.config)

    def _contents(self) -> Contents:
        return self.records, {"names": self.names, "labels": self.labels, "config": self.config}

    def _derived_in(self, folder: Path) -> list[str]:
        try:
            return list(Transfer.load(folder)._counts().sheets())
        except SpoofError:  # with no study there, no table is known to be ours
            return []

    def _write_derived(self, folder: Path) -> dict[str, Any]:
        for name, rows in self._counts().sheets().items():
            write_csv(folder / name, rows)
        return self.config

    def __repr__(self) -> str:
        return f"<Transfer of {self.config['images']} among {', '.join(self.config['model_names'])}>"

    def _repr_html_(self) -> str:
        from ..display.html import render

        return render("transfer.html", heading=self.heading(), tables=self.tables())
