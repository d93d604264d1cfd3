"""`Transfer`: what other models made of adversarial or fooling images."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import SpoofError
from ..models.classifier import summarise_model
from ..models.labels import printable
from ..store import read_store, write_store
from .files import TRANSFER_FILE, check_folder, replacing_views
from .landings import FoolingCounts, PhotoCounts
from .table import Table, write_csv


@dataclasses.dataclass(repr=False, eq=False)
class Transfer:
    """docs/transfer.md describes `records`, from which every table is counted."""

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

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the records, and each table as CSV."""
        path = check_folder(folder, overwrite)
        try:
            earlier = list(Transfer.load(path)._counts().sheets())
        except SpoofError:  # with no study there, no table is known to be ours
            earlier = []
        notes = {"names": self.names, "labels": self.labels, "config": self.config}
        write_store(path / TRANSFER_FILE, "transfer study", self.records, notes)
        with replacing_views(path, earlier, self.config):
            for name, rows in self._counts().sheets().items():
                write_csv(path / name, rows)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Transfer":
        path = Path(folder).expanduser()
        path = path if path.is_file() else path / TRANSFER_FILE
        if not path.is_file():
            raise SpoofError(f"there is no saved transfer study in {folder}: {TRANSFER_FILE} is missing")
        records, notes = read_store(path, "transfer study")
        return cls(records, notes["names"], notes["labels"], notes["config"])

    def _counts(self) -> PhotoCounts | FoolingCounts:
        kind = PhotoCounts if self.config["images"] == "photographs" else FoolingCounts
        return kind(
            {name: tensor.numpy() for name, tensor in self.records.items()}, self.names, self.labels, self.config
        )

    def __repr__(self) -> str:
        return f"<Transfer of {self.config['images']} among {', '.join(self.config['model_names'])}>"

    def _repr_html_(self) -> str:
        from .page import render

        return render("transfer.html", study=self)
