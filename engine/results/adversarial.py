"""`Adversarial`: what PGD or CW made of some photographs, one row each."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..display.pictures import image_names, write_images
from ..display.summary import Columns, adversarial_headline, adversarial_summary, rows_of
from ..display.table import write_csv
from ..errors import SpoofError
from ..models.confidence import confidence_in
from ..pixels import pack, unpack
from .base import Contents, ScoredImages, lacks_signal, succeeds
from .files import ADVERSARIAL_FILE, LISTED_PICTURES, TABLE_FILE

_ROW_FIELDS = ("classes", "clean_predicted", "logits", "l2", "linf")
_COLUMNS = ("clean_predicted", "predicted", "confidence", "success", "l2", "linf", "no_signal")


@dataclass(repr=False, eq=False)
class Adversarial(ScoredImages):
    """An attack that was stopped early has rows only for the images that it finished, which may be none."""

    _FILE = ADVERSARIAL_FILE
    _KIND = "adversarial result"

    images: Tensor  # float32, N×C×H×W, 8-bit values in [0, 1]
    classes: Tensor  # the targets, or in an untargeted attack, the labels
    clean_predicted: Tensor
    logits: Tensor
    l2: Tensor  # distances from the images that were given
    linf: Tensor
    labels: list[str]  # of every class of the model
    config: dict[str, Any]

    @property
    def confidence(self) -> Tensor:
        """In the predicted class."""
        return confidence_in(self.logits, self.logits.argmax(1), self.activation)

    @property
    def success(self) -> Tensor:
        return succeeds(self.predicted, self.classes, self.config["targeted"])

    @property
    def no_signal(self) -> Tensor:
        """The images for which each class that would do stayed at zero, so that no gradient led there."""
        return lacks_signal(self.logits, self.classes, self.config["targeted"], self.activation)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Adversarial":
        tensors, notes = cls._read(folder)
        try:
            rows = {name: tensors[name] for name in _ROW_FIELDS}
            return cls(unpack(tensors["images"]), labels=notes["labels"], config=notes["config"], **rows)
        except KeyError as error:
            raise SpoofError(f"the result in {folder} is damaged: it has no {error}") from error

    def summary(self) -> str:
        return adversarial_summary(self._columns(), self.config)

    def __repr__(self) -> str:
        return f"<Adversarial on {self.config['model']['name']}: {adversarial_headline(self._columns(), self.config)}>"

    def _columns(self) -> Columns:
        aim = "target" if self.config["targeted"] else "label"
        return {aim: self.classes} | {name: getattr(self, name) for name in _COLUMNS}

    def _contents(self) -> Contents:
        tensors = {name: getattr(self, name) for name in _ROW_FIELDS} | {"images": pack(self.images)}
        return tensors, {"config": self.config, "labels": self.labels}

    def _write_derived(self, folder: Path) -> dict[str, Any]:
        names = image_names(self.logits.argmax(1).tolist(), self.labels)
        rows = rows_of(self._columns())
        for row, name in zip(rows, self.config.get("photographs", ()), strict=False):
            row["photograph"] = name
        write_csv(folder / TABLE_FILE, rows)
        write_images(self.images, names, folder)
        return self.config | {LISTED_PICTURES: names}
