"""An experiment's cells: one run each, in a folder that only the same settings lead to."""

import dataclasses
import math
import random
from pathlib import Path
from typing import Any, NamedTuple

from ...attacks.gradient.descent import positive
from ...errors import SpoofError
from ...integers import ceil_div, whole_number
from ...models.classifier import Classifier
from ...models.labels import Targets
from ...models.saved import MODEL_FILE
from ...results.files import FOR_RETRAINING
from ...store import checksum_of
from ..kept_runs import attack_folder, folder_name, model_folder
from ..retrain.defence import FIRST_FOOLING_SEED
from .paper import RETRAINED_BUDGET, SEEDS, Experiment, Recipe


@dataclasses.dataclass
class Narrowing:
    attacks: list[str] | None = None
    targets: Targets = None
    classes: int | None = None  # this many, drawn at random
    seeds: int = SEEDS
    budget: float = 1  # as a share of the paper's queries for each class
    fooling_images: int | None = None
    screen: bool | str = False


class Series(NamedTuple):
    """The runs of one attack on one model, which differ only in their seeds."""

    recipe: Recipe
    options: dict[str, Any]
    folder: Path
    seeds: range

    @property
    def cells(self) -> dict[int, Path]:
        return {seed: self.folder / f"seed{seed}" for seed in self.seeds}

    @property
    def queries(self) -> int:
        """Of one run."""
        given = self.options
        return int(given["T"] * len(given["targets"]) if "T" in given else given["population"] * given["generations"])


class Line(NamedTuple):
    """One model under one attack: before retraining, making the fooling images, and after."""

    classifier: Classifier
    before: Series
    fooling: Series | None = None
    model_folder: Path | None = None
    on_retrained: Series | None = None

    @property
    def is_retrained(self) -> bool:
        return self.model_folder is None or (self.model_folder / MODEL_FILE).exists()

    @property
    def after(self) -> Series | None:
        """Filed under the model's checksum, so that a model which is made again gets runs of its own."""
        if not (self.model_folder and self.on_retrained):
            return None
        checksum = checksum_of(self.model_folder / MODEL_FILE)[:8] if self.is_retrained else "unmade"
        return self.on_retrained._replace(folder=self.model_folder / checksum / self.on_retrained.folder.name)


def lay_out(
    experiment: Experiment, classifier: Classifier, narrowing: Narrowing, path: dict[str, str], natural: Any, out: Path
) -> list[Line]:
    """`path` has the back end and precision. `natural` is what tells one set of natural images from another."""
    recipes = [recipe for recipe in experiment.recipes if recipe.attack in (narrowing.attacks or [recipe.attack])]
    if unknown := set(narrowing.attacks or ()) - {recipe.attack for recipe in recipes}:
        raise SpoofError(f"this experiment has no attack {min(unknown)}")
    targets = _targets(classifier, narrowing)
    home = out / model_folder(classifier)
    seeds = range(whole_number("seeds", narrowing.seeds, 1, FIRST_FOOLING_SEED))
    budget = positive("budget", narrowing.budget)

    def series(recipe: Recipe, parent: Path, more: int = 1) -> Series:
        options: dict[str, Any] = recipe.options | path | {"targets": targets}
        if recipe.attack == "spoof":
            screen = "sieve" if narrowing.screen is True else narrowing.screen  # True named 0.2.0's folders of groups
            options |= {"T": max(1, round(options["T"] * budget * more)), "screen": screen}
        else:
            options |= _scaled(recipe.options, budget * len(targets) / experiment.classes)
            options["backend"] = "auto" if path["backend"] in ("delta", "reference") else path["backend"]
        return Series(recipe, options, parent / attack_folder(recipe.title, recipe.attack, options), seeds)

    if not experiment.fooling_images:
        return [Line(classifier, series(recipe, home)) for recipe in recipes]
    count = experiment.fooling_images // experiment.classes * len(targets)
    if narrowing.fooling_images is not None:
        count = whole_number("fooling images", narrowing.fooling_images, 2, 10**6)
    extra = range(FIRST_FOOLING_SEED, FIRST_FOOLING_SEED + ceil_div(count, len(targets)))
    lines = []
    for recipe in recipes:
        before = series(recipe, home)
        fooling = before._replace(folder=before.folder / FOR_RETRAINING, seeds=extra)
        retrained = home / folder_name(f"retrained on {recipe.attack}", before.folder.name, len(extra), natural)
        lines.append(Line(classifier, before, fooling, retrained, series(recipe, retrained, RETRAINED_BUDGET)))
    return lines


def _targets(classifier: Classifier, narrowing: Narrowing) -> list[int]:
    targets = sorted(set(classifier.targets(narrowing.targets).tolist()))
    if narrowing.classes is None:
        return targets
    return sorted(random.Random(0).sample(targets, whole_number("classes", narrowing.classes, 1, len(targets))))


def _scaled(sizes: dict[str, int], share: float) -> dict[str, int]:
    """MAP-Elites with this share of the queries. Generations go first, until they are as few as the population."""
    queries = max(1, round(sizes["population"] * sizes["generations"] * share))
    population = min(sizes["population"], math.isqrt(queries))
    return {"population": population, "generations": round(queries / population)}
