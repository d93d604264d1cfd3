"""`Result`: what a run found, one row per target."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import SpoofError
from ..integers import whole_number
from ..kernels.climb.draw import make_streams
from ..kernels.elites.genomes import Genomes
from ..models.classifier import summarise_model
from ..models.confidence import SOFTMAX, confidence_in, is_zero
from ..pixels import pack, unpack
from . import files
from .climb_log import ClimbLog
from .summary import attack_name, headline, summary_lines, tiles_of

_ROW_FIELDS = ("targets", "logits", "first_success", "pcr", "accepted", "queries")


class History(NamedTuple):
    steps: Tensor  # (S,)
    confidence: Tensor  # (N, S)
    success: Tensor  # (N, S)


@dataclass(repr=False, eq=False)
class Result:
    """All tensors are on the CPU. `logits`, and all that follows from them, come from the plain model."""

    images: Tensor  # float32, N×C×H×W, in [0, 1]
    targets: Tensor
    logits: Tensor
    first_success: Tensor  # the first step at which the target was top-1, or −1
    pcr: Tensor  # the share of locations that differ from the start image
    accepted: Tensor
    queries: Tensor
    history: History
    labels: list[str]  # of every class of the model
    config: dict[str, Any]
    extras: dict[str, Tensor] = field(default_factory=dict)  # what only this attack keeps

    @property
    def activation(self) -> str:
        """What turns `logits` into the model's own confidence: softmax, sigmoid or exp."""
        return str(self.config.get("activation", SOFTMAX))

    @property
    def confidence(self) -> Tensor:
        return confidence_in(self.logits, self.targets, self.activation)

    @property
    def predicted(self) -> Tensor:
        return predicted_by(self.logits, self.activation)

    @property
    def success(self) -> Tensor:
        return self.predicted == self.targets

    @property
    def no_signal(self) -> Tensor:
        """The climbs whose target's score stayed at zero. They show nothing, so they are not failures."""
        own = self.logits.gather(1, self.targets[:, None])[:, 0]
        stuck = is_zero(own, self.activation) & (self.queries > 0)
        return stuck & (self.accepted == 0) if self.config.get("objective") else stuck

    @property
    def genomes(self) -> Genomes | None:
        """CPPN-Fool's elites, for `render_cppn`."""
        return Genomes.from_tensors(self.extras) if self.config["attack"] == "cppn" else None

    def images_at(self, step: int, rows: Sequence[int] | None = None) -> Tensor:
        """The images, or those in `rows`, as they stood after `step` queries each; 0 gives the start images."""
        if "log_steps" not in self.extras:
            raise SpoofError(f"only SPOOF climbs can be replayed; this is {self.config['attack']}")
        step = whole_number("step", step, 0, self.config["T"])
        rows = range(len(self)) if rows is None else [whole_number("a row", row, 0, len(self) - 1) for row in rows]
        streams = make_streams(self.images.shape[1:], self.targets, self.config["seed"], self.config["levels"])
        start = unpack(self.extras["start"].expand_as(self.images)[list(rows)]).contiguous()
        steps, offsets = self.extras["log_steps"], self.extras["log_offsets"]
        log = ClimbLog(steps, offsets, self.extras.get("log_effective_steps", steps))
        return log.replay_(start, streams, step, rows)

    def summary(self, rows: int = 20) -> str:
        """The model, the path that ran, a table of the first `rows` targets, and the paper's metrics."""
        return "\n".join([summarise_model(self.config["model"]), *summary_lines(self, rows)])

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the result, its table, a PNG for each target and a gallery."""
        tensors = {name: getattr(self, name) for name in _ROW_FIELDS} | {"images": pack(self.images)}
        tensors |= {f"history.{name}": tensor for name, tensor in self.history._asdict().items()}
        tensors |= {f"extras.{name}": tensor for name, tensor in self.extras.items()}
        files.save_result(self, tensors, folder, overwrite)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Result":
        tensors, notes = files.load_result(folder)
        try:
            return cls(
                images=unpack(tensors["images"]),
                history=History(*(tensors[f"history.{name}"] for name in History._fields)),
                labels=notes["labels"],
                config=notes["config"],
                extras={name[7:]: tensor for name, tensor in tensors.items() if name.startswith("extras.")},
                **{name: tensors[name] for name in _ROW_FIELDS},
            )
        except KeyError as error:
            raise SpoofError(f"the result in {folder} is damaged: it has no {error}") from error

    def __len__(self) -> int:
        return len(self.targets)

    def __repr__(self) -> str:
        return f"<Result of {attack_name(self)} on {self.config['model']['name']}: {headline(self)}>"

    def _repr_html_(self) -> str:
        from .page import image_address, render

        shown = tiles_of(self, 10)
        tiles = [tile | {"address": image_address(tile["image"])} for tile in shown]
        return render("result.html", summary=self.summary(len(shown)), tiles=tiles)


def predicted_by(logits: Tensor, activation: str) -> Tensor:
    """−1 where the scores are NaN, or all zero."""
    unscored = logits.isnan().any(1) | is_zero(logits, activation).all(1)
    return logits.argmax(1).where(~unscored, -1)
