"""`Adversarial`: what PGD or CW made of some photographs, one row each."""

import os
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import one_hot

from ..models.classifier import summarise_model
from ..models.confidence import confidence_in, is_zero
from .files import check_folder, save_images
from .pictures import image_names
from .result import predicted_by
from .summary import no_signal_notice


@dataclass(repr=False, eq=False)
class Adversarial:
    """All tensors are on the CPU. `logits`, and all that follows from them, come from the plain model."""

    images: Tensor  # float32, N×C×H×W, 8-bit values in [0, 1]
    classes: Tensor  # the targets, or in an untargeted attack, the labels
    clean_predicted: Tensor
    logits: Tensor
    l2: Tensor  # distances from the images that were given
    linf: Tensor
    labels: list[str]  # of every class of the model
    config: dict[str, Any]

    @property
    def predicted(self) -> Tensor:
        return predicted_by(self.logits, self.config["activation"])

    @property
    def confidence(self) -> Tensor:
        """In the predicted class."""
        return confidence_in(self.logits, self.logits.argmax(1), self.config["activation"])

    @property
    def success(self) -> Tensor:
        return (self.predicted == self.classes).eq(self.config["targeted"]) & (self.predicted >= 0)

    @property
    def no_signal(self) -> Tensor:
        """The images for which each class that would do stayed at zero, so that no gradient led there."""
        wanted: Tensor = one_hot(self.classes, self.logits.shape[1]).bool() == self.config["targeted"]
        return (is_zero(self.logits, self.config["activation"]) | ~wanted).all(1)

    def summary(self) -> str:
        config, seconds = self.config, self.config["timings"]
        notice = f"{no_signal_notice(self.no_signal)}\n" if self.no_signal.any() else ""
        return (
            f"{summarise_model(config['model'])}\n{self._headline()}\n{notice}"
            f"{config['iterations']:,} iterations in {seconds['search']:.1f} s on {config['device']} "
            f"({config['backend']} {config['precision']}), after {seconds['setup']:.1f} s of set-up"
        )

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a PNG for each image, named by its predicted class, their table and the config."""
        columns = {"target" if self.config["targeted"] else "label": self.classes.tolist()}
        columns |= {
            name: getattr(self, name).tolist()
            for name in ("clean_predicted", "predicted", "confidence", "success", "l2", "linf", "no_signal")
        }
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        names = image_names(self.logits.argmax(1).tolist(), self.labels)
        save_images(check_folder(folder, overwrite), self.images, names, rows, self.config)

    def __len__(self) -> int:
        return len(self.classes)

    def __repr__(self) -> str:
        return f"<Adversarial on {self.config['model']['name']}: {self._headline()}>"

    def _headline(self) -> str:
        aim = "targeted" if self.config["targeted"] else "untargeted"
        given = int((self.success & (self.clean_predicted == self.classes).eq(self.config["targeted"])).sum())
        silent = int(self.no_signal.sum())
        unheard = f", and had no signal on {silent:,} more" if silent else ""
        return (
            f"{aim} {self.config['attack'].upper()} succeeds on {int(self.success.sum()):,} of {len(self) - silent:,}"
            f"{f' ({given:,} needed no attack)' * bool(given)}{unheard}, "
            f"median L2 {self.l2.quantile(0.5):.3g}, largest L∞ {255 * self.linf.max():.3g}/255"
        )
