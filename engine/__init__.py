"""Measure how easily image classifiers are fooled. Names load on first use, so importing is quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import hierarchy as hierarchy
    from . import plot as plot
    from .attacks.gradient.cw import cw as cw
    from .attacks.gradient.pgd import pgd as pgd
    from .attacks.map_elites.cppn import cppn_fool as cppn_fool
    from .attacks.map_elites.cppn import render_cppn as render_cppn
    from .attacks.map_elites.direct import direct_fool as direct_fool
    from .attacks.spoof.ask_tell import SpoofSearch as SpoofSearch
    from .attacks.spoof.attack import spoof as spoof
    from .embedding.incremental import Incremental as Incremental
    from .embedding.scorer import Scorer as Scorer
    from .errors import SpoofError as SpoofError
    from .kernels.elites.genomes import Genomes as Genomes
    from .models.classifier import Classifier as Classifier
    from .reporting.page import report as report
    from .results.adversarial import Adversarial as Adversarial
    from .results.result import Result as Result
    from .results.transfer import Transfer as Transfer
    from .run.checkpoint import Checkpoint as Checkpoint
    from .studies.compare.comparison import Comparison as Comparison
    from .studies.compare.comparison import compare as compare
    from .studies.retrain.defence import retrain as retrain
    from .studies.seeds import run_seeds as run_seeds
    from .studies.transfer.study import transfer as transfer

__version__ = "0.3.0"

_HOMES = {
    "Adversarial": ".results.adversarial",
    "Checkpoint": ".run.checkpoint",
    "Classifier": ".models.classifier",
    "Comparison": ".studies.compare.comparison",
    "Genomes": ".kernels.elites.genomes",
    "Incremental": ".embedding.incremental",
    "Result": ".results.result",
    "Scorer": ".embedding.scorer",
    "SpoofError": ".errors",
    "SpoofSearch": ".attacks.spoof.ask_tell",
    "Transfer": ".results.transfer",
    "compare": ".studies.compare.comparison",
    "cppn_fool": ".attacks.map_elites.cppn",
    "cw": ".attacks.gradient.cw",
    "direct_fool": ".attacks.map_elites.direct",
    "pgd": ".attacks.gradient.pgd",
    "render_cppn": ".attacks.map_elites.cppn",
    "report": ".reporting.page",
    "retrain": ".studies.retrain.defence",
    "run_seeds": ".studies.seeds",
    "spoof": ".attacks.spoof.attack",
    "transfer": ".studies.transfer.study",
}
_MODULES = ("hierarchy", "plot")
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if __name__ == "engine":
    from .import_names import take_alias

    take_alias()
