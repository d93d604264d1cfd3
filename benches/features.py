"""Each attack through each interface, beside its best peer or the bare model: python -m benches.features"""

import argparse
import dataclasses
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

import engine
from engine.models.modes import CPU
from engine.pixels import to_picture
from engine.studies.bench import time_passes

from .adversarial import SPEED_OPTIONS, peer_rates
from .files import exported
from .measured import Row, keep
from .reach import bare_rate

RESNET18, MOBILENET, REGNET = "timm/resnet18.tv_in1k", "timm/mobilenetv2_100.ra_in1k", "regnet_x_800mf:random"
_PHOTOGRAPHS = 8
_FACTORY = """
import engine

def hidden():
    model = engine.Classifier({model!r})
    return engine.Classifier(lambda images: model(images), model.input_shape, labels=model.labels)
"""
_COMMANDS = {"spoof": ["run"], "direct_fool": ["run", "--attack=direct"], "cppn_fool": ["run", "--attack=cppn"]}


@dataclasses.dataclass
class Feature:
    name: str
    function: str
    model: str
    large: dict[str, Any]
    small: dict[str, Any] | None = None
    on_photographs: bool = False

    @property
    def descends(self) -> bool:
        return self.function in SPEED_OPTIONS


_CLIMBS, _FEW_CLIMBS = {"T": 200, "targets": range(16)}, {"T": 50, "targets": range(4)}
_CELLS = {"population": 400, "generations": 2, "backend": "onnx"}  # which `auto` takes for a job of usual length
_FEW_CELLS = {"population": 50, "generations": 4, "targets": range(10)}
_CW = {"kappa": 20, "searches": 1}
FEATURES = [
    Feature("SPOOF", "spoof", RESNET18, _CLIMBS, _FEW_CLIMBS),
    Feature("SPOOF", "spoof", MOBILENET, _CLIMBS, _FEW_CLIMBS),
    Feature("SPOOF, screened", "spoof", MOBILENET, _CLIMBS | {"screen": True}),
    Feature("SPOOF, 150 pixels of a photograph", "spoof", REGNET, {"T": 200, "max_pixels": 150}, on_photographs=True),
    Feature("Direct-Fool", "direct_fool", RESNET18, _CELLS, _FEW_CELLS),
    Feature("CPPN-Fool", "cppn_fool", MOBILENET, _CELLS, _FEW_CELLS),
    Feature("PGD", "pgd", RESNET18, {"steps": 20}, {"steps": 2}, on_photographs=True),
    Feature("CW", "cw", MOBILENET, _CW | {"steps": 20}, _CW | {"steps": 2}, on_photographs=True),
]


class Timing(NamedTuple):
    work: int  # queries or iterations
    seconds: float  # of the search


def _timing_of(found: engine.Result | engine.Adversarial) -> Timing:
    work = found.config["iterations"] if isinstance(found, engine.Adversarial) else found.queries.sum()
    return Timing(int(work), found.config["timings"]["search"])


class Interfaces:
    """One model in each form that a user may have it, and some pictures to attack."""

    def __init__(self, model: str, folder: Path) -> None:
        self.folder, self.photographs = folder, folder / "photographs"
        self.module = engine.Classifier(model)
        self.file = exported(self.module, folder)
        (folder / "models.py").write_text(_FACTORY.format(model=model))
        scaling = {key: getattr(self.module, key) for key in ("mean", "std") if self.module.mean}
        self._forms: dict[str, dict[str, Any]] = {
            "Module": {"model": model},
            "ONNX file": {"model": str(folder / "model.onnx"), **scaling},
            "Callable": {"model": f"{folder / 'models.py'}:hidden"},
        }
        self.photographs.mkdir()
        torch.manual_seed(0)
        self.images = torch.nn.functional.interpolate(torch.rand(_PHOTOGRAPHS, 3, 7, 7), size=224, mode="bilinear")
        for number, image in enumerate(self.images):
            to_picture(image).save(self.photographs / f"{number}.png")

    def in_python(self, feature: Feature, form: str, options: dict[str, Any]) -> Timing:
        options = options | {"device": "cpu"}
        if feature.on_photographs:
            options |= {"images" if feature.descends else "init": self.photographs, "targets": range(_PHOTOGRAPHS)}
        return _timing_of(getattr(engine, feature.function)(engine.Classifier(**self._forms[form]), **options))

    def by_command(self, feature: Feature, form: str, options: dict[str, Any]) -> Timing:
        out = Path(tempfile.mkdtemp(dir=self.folder))
        options = self._forms[form] | options | {"device": "cpu", "out": out}
        words = [*_COMMANDS.get(feature.function, [feature.function]), options.pop("model")]
        if feature.on_photographs:
            words.append(str(self.photographs) if feature.descends else f"--init={self.photographs}")
            options["targets"] = range(_PHOTOGRAPHS)
        words += [_flag(name, value) for name, value in options.items()]
        subprocess.run([sys.executable, "-m", "engine", *words], capture_output=True, check=True)
        return _timing_of((engine.Adversarial if feature.descends else engine.Result).load(out))

    def peer_rate(self, feature: Feature, seconds: float) -> tuple[str, float]:
        if not feature.descends:
            return "Bare ONNX Runtime", bare_rate(self.file, seconds)
        rates = peer_rates(self.module, feature.function, self.images, torch.arange(_PHOTOGRAPHS))
        return max(rates.items(), key=lambda pair: pair[1])

    def callable_rate(self, seconds: float) -> float:
        function = runpy.run_path(str(self.folder / "models.py"))["hidden"]().model
        with torch.no_grad():
            return time_passes(lambda: function(self.images), len(self.images), seconds, CPU)["rate"]


def _flag(name: str, value: Any) -> str:
    flag = "-T" if name == "T" else f"--{name.replace('_', '-')}"
    if value is True:
        return flag
    return f"{flag}={','.join(map(str, value)) if isinstance(value, range | tuple) else value}"


def large_job(feature: Feature, model: Interfaces, seconds: float) -> Row:
    """The peer is timed between each two forms, since the machine's pace drifts."""
    peer, before = model.peer_rate(feature, seconds)
    row: Row = {"Feature": feature.name, "Model": model.module.name, "Peer": peer, "Its rate": before}
    for form in ("Module", "ONNX file") if "screen" in feature.large else ("Module", "ONNX file", "Callable"):
        opaque = form == "Callable" and not feature.descends
        before = model.callable_rate(seconds) if opaque else before
        options = feature.large
        if opaque:  # with no fast path, so a shorter job
            options = {
                name: value // 4 if name == "T" else value for name, value in options.items() if name != "backend"
            }
        runs = [way(feature, form, options) for way in (model.in_python, model.by_command)]
        after = model.callable_rate(seconds) if opaque else model.peer_rate(feature, seconds)[1]
        for column, found in zip((form, f"{form}, by command"), runs, strict=True):
            row[column] = found.work / found.seconds / ((before + after) / 2)
        before = after
    return row


def small_job(feature: Feature, model: Interfaces, options: dict[str, Any]) -> Row:
    row: Row = {"Feature": feature.name, "Model": model.module.name}
    for column, way, form in (
        ("Module", model.in_python, "Module"),
        ("ONNX file", model.in_python, "ONNX file"),
        ("Callable", model.in_python, "Callable"),
        ("Module, by command", model.by_command, "Module"),
    ):
        began = time.perf_counter()
        row["Queries or iterations"] = way(feature, form, options).work
        row[column] = time.perf_counter() - began
    return row | {"The peer, with no set-up": row["Queries or iterations"] / model.peer_rate(feature, 1)[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="time the features with one of these in their names")
    parser.add_argument("--seconds", type=float, default=1.5, help="of each timing of a bare model")
    given = parser.parse_args()
    for feature in (own for own in FEATURES if any(word in own.name for word in given.words)):
        with tempfile.TemporaryDirectory() as scratch:
            model = Interfaces(feature.model, Path(scratch))
            keep("features", [large_job(feature, model, given.seconds)], keys=2)
            if feature.small:
                keep("small-jobs", [small_job(feature, model, feature.small)], keys=2)


if __name__ == "__main__":
    main()
