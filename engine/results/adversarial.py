"""`Adversarial`: what PGD or CW made of some photographs, one row each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.functional import one_hot

from ..display.pictures import image_names, write_images
from ..display.summary import Columns, adversarial_headline, adversarial_summary, rows_of
from ..display.table import write_csv
from ..models.confidence import confidence_in, is_zero
from .base import ScoredImages
from .files import LISTED_PICTURES, TABLE_FILE

_COLUMNS = ("clean_predicted", "predicted", "confidence", "success", "l2", "linf", "no_signal")


@dataclass(repr=False, eq=False)
class Adversarial(ScoredImages):
    """An attack that was stopped early has rows only for the images that it finished, which may be none."""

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
        return (self.predicted == self.classes).eq(self.config["targeted"]) & (self.predicted >= 0)

    @property
    def no_signal(self) -> Tensor:
        """The images for which each class that would do stayed at zero, so that no gradient led there."""
        wanted: Tensor = one_hot(self.classes, self.logits.shape[1]).bool() == self.config["targeted"]
        return (is_zero(self.logits, self.activation) | ~wanted).all(1)

    def summary(self) -> str:
        return adversarial_summary(self._columns(), self.config)

    def __repr__(self) -> str:
        return f"<Adversarial on {self.config['model']['name']}: {adversarial_headline(self._columns(), self.config)}>"

    def _columns(self) -> Columns:
        aim = "target" if self.config["targeted"] else "label"
        return {aim: self.classes} | {name: getattr(self, name) for name in _COLUMNS}

    def _write_derived(self, folder: Path) -> dict[str, Any]:
        names = image_names(self.logits.argmax(1).tolist(), self.labels)
        write_csv(folder / TABLE_FILE, rows_of(self._columns()))
        write_images(self.images, names, folder)
        return self.config | {LISTED_PICTURES: names}
