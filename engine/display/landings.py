"""Counting where misclassifications land (Ozbulak et al.), for photographs and for fooling images."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..models import hierarchy
from ..models.labels import short_name
from ..models.same_classes import imagenet_offset
from .pictures import file_name
from .share import Share, share_of
from .table import Percent, Row, Table

Array = NDArray[Any]

EVENT_COLUMNS = ("photograph", "attack", "source", "victim", "step", "landed", "rank")
NEVER = -1  # in `fooled_at`
_CLOSE_SIZES = (10, 200)
_LEAST_SIZE = 5  # of the collections in the CSV file
_BRANCHES = ("organism", "artifact")
_SHOWN = (
    "organism", "animal", "vertebrate", "mammal", "canine", "feline", "primate", "bird", "reptile", "fish",
    "arthropod", "artifact", "instrumentality", "device", "container", "vehicle", "equipment", "clothing", "structure",
)  # fmt: skip
_LAST_NOTE = "The usual transfer rate, whether or not the source was fooled. CW's last iterate is the image it returns."
_CLOSE_NOTE = (
    "A class's close collection is the smallest one above it that has {} to {} classes, or else the largest with fewer."
).format(*_CLOSE_SIZES)


def picture_name(photograph: str) -> str:
    """Of a saved adversarial image. The hash tells apart names that are shortened alike."""
    digest = hashlib.sha256(ascii(photograph).encode()).hexdigest()[:12]
    return f"{file_name(PurePath(photograph).stem)}_{digest}.png"


def _by_source(cells: list[Row], attack: str, kind: str) -> list[Row]:
    rows: dict[str, Row] = {}
    for cell in cells:
        if cell["attack"] == attack:
            row = rows.setdefault(cell["source"], {"source \\ victim": cell["source"]})
            row[cell["victim"]] = None if kind == "untargeted" and cell["source"] == cell["victim"] else cell[kind]
    return list(rows.values())


@dataclasses.dataclass
class _Counts:
    records: dict[str, Array]
    names: list[str]
    labels: list[str]
    config: dict[str, Any]

    @functools.cached_property
    def offset(self) -> int | None:
        """Of ImageNet's classes among the models'. With None, there are no collections."""
        return imagenet_offset(self.labels)

    @property
    def classes(self) -> int:
        """The natural ones. The next is the fooling class, if a model is retrained."""
        return len(self.labels) - bool(self.config.get("retrained"))

    def caught(self, said: Array, victim: int, groups: Array) -> Row:
        """A column, if any of the models is retrained."""
        if not (retrained := self.config.get("retrained")):
            return {}
        return {"caught": share_of(said == self.classes, groups) if victim in retrained else Share(0, 0, 0, 1)}

    def members(self, collection: hierarchy.Collection) -> Array:
        inside = np.zeros(len(self.labels), bool)
        inside[np.array(collection.classes) + (self.offset or 0)] = True
        return inside

    @functools.cached_property
    def close(self) -> Array:
        """[a, b] tells whether class b is in class a's close collection."""
        close = np.eye(len(self.labels), dtype=bool)
        for index in range(1000):
            above = [found for found in hierarchy.collections(index) if len(found.classes) <= _CLOSE_SIZES[1]]
            for found in [found for found in above if len(found.classes) >= _CLOSE_SIZES[0]][:1] or above[-1:]:
                close[index + (self.offset or 0)] = self.members(found)
        return close

    def name_of(self, index: int) -> str:
        return short_name(self.labels[index]) if index >= 0 else ""


class PhotoCounts(_Counts):
    """An event is the first transfer of one (photograph, attack, source, victim)."""

    def heading(self) -> list[str]:
        kept = self.records["kept"]
        test = "classifies rightly" if self.config["labelled"] else "agrees on"
        settings = [
            f"{name.upper()}: {', '.join(_setting(key, value) for key, value in options.items())}."
            for name, options in self.config["attacks"].items()
        ]
        count = f"{int(kept.sum()):,} of {len(kept):,} photographs are kept: those that every model {test}."
        return [count, *settings, "Brackets hold 95% confidence intervals over photographs."]

    def tables(self) -> list[Table]:
        cells = list(self._matrix())
        tables = [self._square(cells, attack, kind) for attack in self._attacks for kind in ("untargeted", "targeted")]
        last = list(self._last_iterates())
        for attack in dict.fromkeys(cell["attack"] for cell in last):
            title = f"{attack.upper()}: photographs whose last iterate is misclassified"
            tables.append(Table(title, _by_source(last, attack, "misclassified"), [_LAST_NOTE]))
            if self.config.get("retrained"):
                title = f"{attack.upper()}: photographs whose last iterate is caught in the fooling class"
                tables.append(Table(title, _by_source(last, attack, "caught"), ["These count as no transfer."]))
        paper = "The paper has about 60% in the top 3, and 71% in the top 5. Chance would put 0.4% in the top 5."
        title = "Untargeted transfers: the victim's rank of the wrong class, on the clean photograph"
        tables.append(Table(title, list(self._ranks()), [] if self.offset is None else [paper]))
        if self.offset is not None:
            rows = [self._collection(hierarchy.collection(name), self._untargeted) for name in _SHOWN]
            title = "Untargeted transfers that stay inside the photograph's collection"
            tables.append(Table(title, [row for row in rows if row["transfers"]], ["The paper has 84% for canine."]))
            tables.append(Table("Organisms against artifacts", list(self._branches()), [_CLOSE_NOTE]))
        return tables

    def sheets(self) -> dict[str, Iterable[Row]]:
        sheets = {"photographs.csv": self._photographs(), "transfers.csv": self._transfers()}
        sheets |= {"matrix.csv": self._matrix(), "ranks.csv": self._ranks()}
        if "last_said" in self.records:
            sheets["last_iterate.csv"] = self._last_iterates()
        if self.offset is not None:
            sheets |= {"collections.csv": self._every_collection(), "branches.csv": self._branches()}
        return dict(sheets)

    @property
    def _attacks(self) -> list[str]:
        return list(self.config["attacks"])

    @functools.cached_property
    def _events(self) -> dict[str, Array]:
        events = dict(zip(EVENT_COLUMNS, self.records["events"].T, strict=True))
        events |= {name: self.records[name][events["photograph"]] for name in ("label", "target")}
        return events | {"targeted": events["landed"] == events["target"]}

    @functools.cached_property
    def _untargeted(self) -> dict[str, Array]:
        return _where(self._events, ~self._events["targeted"])

    def _splits(self) -> Iterator[tuple[str, dict[str, Array]]]:
        events = self._untargeted
        models = self.config["model_names"]
        yield "all", events
        for number, attack in enumerate(self._attacks if len(self._attacks) > 1 else ()):
            yield attack.upper(), _where(events, events["attack"] == number)
        for number in self.config["sources"]:
            yield f"from {models[number]}", _where(events, events["source"] == number)
        for number, model in enumerate(models):
            yield f"to {model}", _where(events, events["victim"] == number)

    def _matrix(self) -> Iterator[Row]:
        kept = self.records["kept"].nonzero()[0]
        models = self.config["model_names"]
        for number, attack in enumerate(self._attacks):
            for source in self.config["sources"]:
                own = _where(self._events, (self._events["attack"] == number) & (self._events["source"] == source))
                for victim, name in enumerate(models):
                    found = _where(own, own["victim"] == victim)
                    targeted = np.isin(kept, found["photograph"][found["targeted"]])
                    if victim == source:
                        targeted = self.records["fooled_at"][kept, number, source] != NEVER
                    untargeted = np.isin(kept, found["photograph"][~found["targeted"]])
                    shares = {"targeted": share_of(targeted, kept), "untargeted": share_of(untargeted, kept)}
                    yield {"attack": attack, "source": models[source], "victim": name, **shares}

    def _square(self, cells: list[Row], attack: str, kind: str) -> Table:
        notes = ["The diagonal is the attack's success on the source itself."] if kind == "targeted" else []
        return Table(
            f"{attack.upper()}: photographs whose first transfer is {kind}", _by_source(cells, attack, kind), notes
        )

    def _last_iterates(self) -> Iterator[Row]:
        """Work from 0.2.0 has no such record, and is left out."""
        models = self.config["model_names"]
        for number, attack in enumerate(self._attacks if "last_said" in self.records else ()):
            for source in self.config["sources"]:
                said = self.records["last_said"][:, number, source]
                known = (said[:, source] >= 0).nonzero()[0]
                for victim, name in enumerate(models if len(known) else ()):
                    right, reached = (said[known, victim] == self.records[own][known] for own in ("label", "target"))
                    wrong = ~right & (said[known, victim] != self.classes)
                    shares = {"misclassified": share_of(wrong, known), "targeted": share_of(reached, known)}
                    caught = self.caught(said[known, victim], victim, known)
                    yield {"attack": attack, "source": models[source], "victim": name, **shares, **caught}

    def _ranks(self) -> Iterator[Row]:
        for split, events in self._splits():
            median = float(np.median(events["rank"])) if len(events["rank"]) else None
            yield {"split": split, "transfers": len(events["rank"]), "median rank": median, **_tops(events)}

    def _collection(self, collection: hierarchy.Collection, events: dict[str, Array]) -> Row:
        inside = self.members(collection)
        events = _where(events, inside[events["label"]])
        row = {"collection": collection.name, "classes": len(collection.classes), "transfers": len(events["label"])}
        row["inside"] = share_of(inside[events["landed"]], events["photograph"])
        return row | {"by chance": self._chance(len(collection.classes), inside[events["target"]])} | _tops(events)

    def _chance(self, sizes: Array | int, holds_target: Array) -> Percent | None:
        """If the wrong class were drawn evenly from all but the true class and the target."""
        return Percent(np.mean((sizes - 1 - holds_target) / (self.classes - 2))) if len(holds_target) else None

    def _every_collection(self) -> Iterator[Row]:
        listed = [found for found in reversed(hierarchy.collections()) if _LEAST_SIZE <= len(found.classes) < 1000]
        for split, events in self._splits():
            for collection in listed:
                yield {"split": split, "synset": collection.synset} | self._collection(collection, events)

    def _branches(self) -> Iterator[Row]:
        for split, events in self._splits():
            for branch in map(hierarchy.collection, _BRANCHES):
                own = _where(events, self.members(branch)[events["label"]])
                sizes = self.close.sum(1)[own["label"]]
                whole = self._collection(branch, events)
                yield {
                    "split": split,
                    "branch": branch.name,
                    "transfers": whole["transfers"],
                    "in the branch": whole["inside"],
                    "by chance": whole["by chance"],
                    "in the close collection": share_of(self.close[own["label"], own["landed"]], own["photograph"]),
                    "close by chance": self._chance(sizes, self.close[own["label"], own["target"]]),
                }

    def _photographs(self) -> Iterator[Row]:
        columns = [self.records[name] for name in ("label", "target", "kept")]
        for name, label, target, kept in zip(self.names, *columns, strict=True):
            row = {"photograph": name, "kept": bool(kept), "label": int(label), "name": self.name_of(label)}
            row["target"] = int(target) if kept else None
            yield row | {"picture": picture_name(name) if kept else None} if self.config.get("saves_images") else row

    def _transfers(self) -> Iterator[Row]:
        models = self.config["model_names"]
        attacks = self._attacks
        for event in self.records["events"]:
            photograph, attack, source, victim, step, landed, rank = event.tolist()
            label, target = (int(self.records[name][photograph]) for name in ("label", "target"))
            yield {
                "photograph": self.names[photograph], "attack": attacks[attack], "source": models[source],
                "victim": models[victim], "step": step, "label": label, "label name": self.name_of(label),
                "target": target, "landed": landed, "landed name": self.name_of(landed), "targeted": landed == target,
                "clean rank": rank,
            }  # fmt: skip


class FoolingCounts(_Counts):
    """Only images that fool the model that they were made for count."""

    def heading(self) -> list[str]:
        fooled = self.records["fooled"]
        count = f"{int(fooled.sum()):,} of {len(fooled):,} images fool their own model, and count here."
        return [count, "Brackets hold 95% confidence intervals over target classes."]

    def tables(self) -> list[Table]:
        notes = [] if self.offset is None else [_CLOSE_NOTE]
        return [Table("What other models call the fooling images", list(self._shares()), notes)]

    def sheets(self) -> dict[str, Iterable[Row]]:
        return {"fooling.csv": self._shares(), "transfers.csv": self._images()}

    def _shares(self) -> Iterator[Row]:
        for number, name in enumerate(self.names):
            own = _where(self.records, self.records["fooled"] & (self.records["run"] == number))
            targets = own["target"]
            for victim, model in enumerate(self.config["model_names"]):
                landed = own["landed"][:, victim]
                row: Row = {"images of": name, "shown to": model, "images": len(targets)}
                row |= {"same class": share_of(landed == targets, targets)}
                row |= {"top 5": share_of(own["rank"][:, victim] <= 5, targets)}
                row |= self.caught(landed, victim, targets)
                if self.offset is not None:
                    row["close collection"] = share_of(self.close[targets, landed], targets)
                    row["by chance"] = Percent(self.close.mean(1)[targets].mean()) if len(targets) else None
                yield row

    def _images(self) -> Iterator[Row]:
        columns = [self.records[name].tolist() for name in ("run", "target", "fooled", "landed", "rank")]
        for run, target, fooled, landings, ranks in zip(*columns, strict=True):
            for model, landed, rank in zip(self.config["model_names"], landings, ranks, strict=True):
                yield {
                    "images of": self.names[run], "target": target, "target name": self.name_of(target),
                    "fools its own model": fooled, "shown to": model, "landed": landed,
                    "landed name": self.name_of(landed), "target's rank": rank,
                }  # fmt: skip


def _setting(name: str, value: Any) -> str:
    if name in ("epsilon", "step_size"):
        return f"{name} {255 * value:.4g}/255"
    return f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"


def _where(columns: dict[str, Array], chosen: Array) -> dict[str, Array]:
    places = chosen.nonzero()[0]
    return {name: column[places] for name, column in columns.items()}


def _tops(events: dict[str, Array]) -> Row:
    return {f"top {k}": share_of(events["rank"] <= k, events["photograph"]) for k in (3, 5)}
