"""The SPOOF paper's experiments, and the figures that it reports (Gupta, Adami and Dolson, Tables 1 to 5)."""

import re
from typing import Any, NamedTuple

from ...presets import PRESETS, TITLES

SEEDS = 5
RETRAINED_BUDGET = 3  # SPOOF gets this many times the steps on a retrained model
IMAGENET_MODELS = ("alexnet", "resnet50", "vit_b_16")


class Recipe(NamedTuple):
    title: str
    attack: str
    options: dict[str, Any]


class Experiment(NamedTuple):
    title: str
    models: tuple[str, ...]
    classes: int
    recipes: list[Recipe]
    fooling_images: int = 0  # for each retraining, if there are any
    held_out: float = 0


def _spoof(steps: int = 50_000, init: str = "black") -> Recipe:
    return Recipe("SPOOF" if init == "black" else f"SPOOF ({init} start)", "spoof", {"T": steps, "init": init})


def _evolved(attack: str, preset: str) -> Recipe:
    return Recipe(TITLES[attack] + ("" if preset == "mnist" else f" ({preset})"), attack, PRESETS[attack][preset])


_TABLE_2 = [_evolved(attack, preset) for attack in ("cppn", "direct") for preset in ("original", "extended")]
_TABLE_2.append(_spoof())
_TABLE_3 = [_evolved("cppn", "original"), _evolved("direct", "extended"), _spoof()]
_MNIST = [_evolved("cppn", "mnist"), _evolved("direct", "mnist"), _spoof(500)]

EXPERIMENTS = {
    "mnist": Experiment("MNIST", ("lenet",), 10, _MNIST, 400, 1 / 4),
    "table2": Experiment("Table 2: pretrained classifiers", IMAGENET_MODELS, 1000, _TABLE_2),
    "table3": Experiment("Table 3: retrained classifiers", IMAGENET_MODELS, 1000, _TABLE_3, 12_000, 1 / 6),
    "init": Experiment(
        "SPOOF from three starts", IMAGENET_MODELS, 1000, [_spoof(init=init) for init in ("black", "white", "random")]
    ),
}


class Published(NamedTuple):
    """Hours on an H200, then percentages."""

    hours: float | None = None
    median_confidence: float | None = None
    success: float | None = None
    median_pcr: float | None = None
    mean_confidence: float | None = None
    mean_pcr: float | None = None


# By architecture and whether it is retrained, in the order of the recipes.
_FIGURES: dict[tuple[str, bool], tuple[list[Recipe], list[tuple[float | None, ...]]]] = {
    ("alexnet", False): (_TABLE_2, [
        (2.81, 90.81, 93.44, 100, 76.74, 100), (73.80, 99.15, 98.72, 100, 91.43, 100),
        (0.42, 25.89, 65.40, 100, 37.83, 100), (1.92, 99.91, 99.14, 100, 93.76, 100),
        (0.20, 96.85, 89.12, 2.35, 75.42, 2.31),
    ]),
    ("resnet50", False): (_TABLE_2, [
        (2.84, 51.62, 87.00, 100, 50.44, 100), (75.28, 81.82, 97.12, 100, 72.77, 100),
        (0.69, 28.67, 81.34, 100, 35.02, 100), (3.06, 79.51, 96.44, 100, 71.52, 100),
        (0.58, 98.02, 96.04, 1.25, 79.53, 1.23),
    ]),
    ("vit_b_16", False): (_TABLE_2, [
        (2.83, 79.48, 93.94, 100, 69.10, 100), (77.80, 92.41, 99.68, 100, 87.23, 100),
        (1.53, 95.08, 100, 100, 93.49, 100), (6.39, 99.49, 100, 100, 99.13, 100),
        (1.65, 99.61, 100, 3.62, 99.41, 3.63),
    ]),
    ("alexnet", True): (_TABLE_3, [
        (2.87, 83.97, 90.91, 100, 71.39, 100), (1.92, 99.72, 98.96, 100, 92.43, 100),
        (0.50, 97.24, 92.57, 3.09, 78.42, 3.03),
    ]),
    ("resnet50", True): (_TABLE_3, [
        (2.61, 60.05, 82.34, 100, 55.04, 100), (2.97, 2.60, 35.40, 100, 16.06, 100),
        (1.73, 99.72, 94.15, 1.74, 82.47, 1.73),
    ]),
    ("vit_b_16", True): (_TABLE_3, [
        (2.89, 75.42, 93.23, 100, 65.67, 100), (6.32, 99.95, 100, 100, 99.89, 100),
        (4.76, 99.99, 100, 2.95, 99.99, 3.02),
    ]),
    ("lenet", False): (_MNIST, [(None, 99.99), (None, 99.99), (None, 99.68, None, 21.08)]),
}  # fmt: skip
_NAMES = {
    "alexnet": r"alexnet",
    "resnet50": r"resnet-?50",
    "vit_b_16": r"vit_b_16|vit.base.patch16.224",
    "lenet": r"lenet",
}


def architecture_of(name: str, classes: int) -> str | None:
    """Which of the paper's models this is, by its name, whoever trained it."""
    for architecture, pattern in _NAMES.items():
        fits = re.fullmatch(rf"([\w.-]+/)?({pattern})([.:].*| with .*)?", name.lower())
        if fits and classes == (10 if architecture == "lenet" else 1000):
            return architecture
    return None


def published(architecture: str | None, recipe: Recipe, retrained: bool) -> Published:
    recipes, figures = _FIGURES.get((architecture or "", retrained), ([], []))
    return Published(*figures[recipes.index(recipe)]) if recipe in recipes else Published()
