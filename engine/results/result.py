"""`Result`: what a run found, one row per target."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..display.photographs import Photographs
from ..display.pictures import image_names, write_gallery, write_images
from ..display.summary import Columns, attack_name, fooling_headline, fooling_summary, rows_of, success_name, tiles_of
from ..display.table import Row, write_csv
from ..errors import SpoofError
from ..integers import whole_number
from ..kernels.climb.draw import Streams, make_streams
from ..kernels.elites.genomes import Genomes
from ..models.confidence import confidence_in
from ..pixel_budget import PixelBudget
from ..pixels import changed_values, pack, unpack
from .base import Contents, ScoredImages, lacks_signal, succeeds
from .climb_log import ClimbLog
from .files import TABLE_FILE, has_derived_files

_ROW_FIELDS = ("targets", "logits", "first_success", "pcr", "accepted", "queries")
_COLUMNS = ("confidence", "predicted", "success", "first_success", "pcr", "accepted", "queries")


class History(NamedTuple):
    steps: Tensor  # (S,)
    confidence: Tensor  # (N, S)
    success: Tensor  # (N, S)


@dataclass(repr=False, eq=False)
class Result(ScoredImages):
    """What a fooling run found, with a row for each target. docs/results.md explains the fields."""

    images: Tensor  # float32, N×C×H×W, in [0, 1]
    targets: Tensor
    logits: Tensor
    first_success: Tensor  # the first step at which the target was top-1, or a label was not, or −1
    pcr: Tensor  # the share of locations that differ from the start image
    accepted: Tensor
    queries: Tensor
    history: History
    labels: list[str]  # of every class of the model
    config: dict[str, Any]
    extras: dict[str, Tensor] = field(default_factory=dict)  # what only this attack keeps

    @property
    def confidence(self) -> Tensor:
        return confidence_in(self.logits, self.targets, self.activation)

    @property
    def success(self) -> Tensor:
        """By the run's own test, if it had one."""
        return self.extras.get("success", succeeds(self.predicted, self.targets, not self.untargeted))

    @property
    def objective(self) -> Tensor | None:
        """Its final value, if the run had one."""
        return self.extras.get("objective")

    @property
    def objective_history(self) -> Tensor | None:
        """Its values at `history.steps`, N×S."""
        return self.extras.get("objective_history")

    @property
    def untargeted(self) -> bool:
        """Whether `targets` are labels, which the attack was to leave. `confidence` is then what remains in them."""
        return bool(self.config.get("untargeted"))

    @functools.cached_property
    def value_pcr(self) -> Tensor:
        """The share of values that differ from the start image. NaN for MAP-Elites of 0.2.0, which kept no start."""
        if "start" in self.extras:
            return changed_values(self.images, self.extras["start"])
        return self.extras.get("value_pcr", self.pcr.new_full(self.pcr.shape, math.nan))

    @property
    def natural_labels(self) -> list[str]:
        """Without a retrained model's fooling class."""
        return self.labels[:-1] if self.config["model"].get("retrained") else self.labels

    @property
    def pixels(self) -> Tensor:
        """How many locations differ from the start image."""
        return (self.pcr.double() * self.images[0, 0].numel()).round().long()

    @property
    def needed_no_attack(self) -> Tensor:
        """The rows whose start image was a success already, such as a misclassified photograph."""
        return self.first_success == 0

    @property
    def photographs(self) -> Photographs | None:
        """For a run on photographs, what its summary and pictures are made from."""
        if "photographs" not in self.config:
            return None
        clean = self.extras["start"].expand_as(self.images)
        return Photographs(self._columns(), clean, self.images, self.labels, self.config)

    @property
    def no_signal(self) -> Tensor:
        """The climbs whose target's score stayed at zero. They show nothing, so they are not failures."""
        stuck = lacks_signal(self.logits, self.targets, not self.untargeted, self.activation) & (self.queries > 0)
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
        start = self.extras["start"].expand_as(self.images)
        budget = PixelBudget(self.config["max_pixels"], start) if "max_pixels" in self.config else None
        return self.climb_log.replay_(unpack(start[list(rows)]).contiguous(), self._streams, step, rows, budget)

    def pixels_at(self, steps: Tensor) -> Tensor:
        """How many locations of each SPOOF climb differed from the start, at its row of `steps`, N×K."""
        return self.climb_log.pixels_at(steps, self.extras["start"], self._streams, self.config.get("max_pixels"))

    @property
    def climb_log(self) -> ClimbLog:
        steps = self.extras["log_steps"]
        return ClimbLog(steps, self.extras["log_offsets"], self.extras.get("log_effective_steps", steps))

    @property
    def queries_a_step(self) -> float:
        """For each target. A generation of MAP-Elites is shared by its cells."""
        return self.config["population"] / len(self) if "population" in self.config else 1

    @property
    def _streams(self) -> Streams:
        streams = make_streams(self.images.shape[1:], self.targets, self.config["seed"], self.config["levels"])
        return streams.within(self.extras.get("mask"))

    def summary(self, rows: int = 20) -> str:
        """The model, the path that ran, a table of the first `rows` targets, and the paper's metrics."""
        if photographs := self.photographs:
            return photographs.summary(rows)
        return fooling_summary(self._columns(), self.labels, self.config, rows)

    def rows(self) -> list[Row]:
        """As in results.csv."""
        if photographs := self.photographs:
            return photographs.rows()
        return [{"target": row["target"], "name": self.labels[row["target"]]} | row for row in rows_of(self._columns())]

    def tiles(self, count: int) -> list[dict[str, Any]]:
        """The first images with their captions. A photograph has the clean one on its left."""
        photographs = self.photographs
        if photographs:
            return photographs.tiles(count)
        return tiles_of(self.images[:count], self.rows(), self.labels, success_name(self.config))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Result":
        return cls._built(folder, *cls._read(folder), unpack)

    @classmethod
    def load_figures(cls, folder: str | os.PathLike[str]) -> "Result":
        """Far sooner and smaller than `load`, since its `images` have a shape and no pixels."""
        return cls._built(folder, *cls._read(folder, hollow=["images"]), lambda images: images)

    @classmethod
    def _built(
        cls, folder: object, tensors: dict[str, Tensor], notes: dict[str, Any], decode: Callable[[Tensor], Tensor]
    ) -> "Result":
        try:
            return cls(
                images=decode(tensors["images"]),
                history=History(*(tensors[f"history.{name}"] for name in History._fields)),
                labels=notes["labels"],
                config=notes["config"],
                extras={name[7:]: tensor for name, tensor in tensors.items() if name.startswith("extras.")},
                **{name: tensors[name] for name in _ROW_FIELDS},
            )
        except KeyError as error:
            raise SpoofError(f"the result in {folder} is damaged: it has no {error}") from error

    def is_saved_in(self, folder: Path) -> bool:
        """Whether these images and query counts are saved there already, with every file."""
        try:
            saved = self.load(folder)
        except SpoofError:
            return False
        same = saved.images.equal(self.images) and saved.queries.equal(self.queries) and saved.labels == self.labels
        return same and has_derived_files(folder, saved.targets.tolist(), saved.labels, saved.config)

    def mend_folder(self, folder: Path) -> None:
        """In the folder that it was loaded from, write the derived files again if any is missing or damaged."""
        if not has_derived_files(folder, self.targets.tolist(), self.labels, self.config):
            self._replace_derived(folder, self._derived_in(folder))

    def headline(self) -> str:
        photographs = self.photographs
        return photographs.headline() if photographs else fooling_headline(self._columns())

    def __repr__(self) -> str:
        return f"<Result of {attack_name(self.config)} on {self.config['model']['name']}: {self.headline()}>"

    def _repr_html_(self) -> str:
        from ..display.html import render

        tiles = self.tiles(10)
        return render("result.html", summary=self.summary(len(tiles)), tiles=tiles)

    def _columns(self) -> Columns:
        columns = {"target": self.targets} | {name: getattr(self, name) for name in _COLUMNS}
        screened = self.targets.new_full((len(self),), bool(self.config.get("screened"))).bool()
        columns |= {"screened": screened, "no_signal": self.no_signal, "value_pcr": self.value_pcr}
        if self.objective is not None:
            columns["objective"] = self.objective
        if "photographs" in self.config:
            columns |= {"pixels": self.pixels, "needed_no_attack": self.needed_no_attack}
        return columns

    def _contents(self) -> Contents:
        tensors = {name: getattr(self, name) for name in _ROW_FIELDS} | {"images": pack(self.images)}
        tensors |= {f"history.{name}": tensor for name, tensor in self.history._asdict().items()}
        tensors |= {f"extras.{name}": tensor for name, tensor in self.extras.items()}
        return tensors, {"config": self.config, "labels": self.labels}

    def _write_derived(self, folder: Path) -> dict[str, Any]:
        write_csv(folder / TABLE_FILE, self.rows())
        write_images(self.images, image_names(self.targets.tolist(), self.labels), folder)
        write_gallery(self.tiles(len(self)), folder)
        return self.config
