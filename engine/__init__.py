"""Measure how easily image classifiers are fooled. Names load on first use, so importing is quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import hierarchy as hierarchy
    from . import plot as plot
    from .attacks.ask_tell import SpoofSearch as SpoofSearch
    from .attacks.cppn import cppn_fool as cppn_fool
    from .attacks.cppn import render_cppn as render_cppn
    from .attacks.cw import cw as cw
    from .attacks.direct import direct_fool as direct_fool
    from .attacks.pgd import pgd as pgd
    from .attacks.spoof import spoof as spoof
    from .errors import SpoofError as SpoofError
    from .kernels.genomes import Genomes as Genomes
    from .models.classifier import Classifier as Classifier
    from .results.adversarial import Adversarial as Adversarial
    from .results.checkpoint import Checkpoint as Checkpoint
    from .results.result import Result as Result
    from .results.transfer import Transfer as Transfer
    from .studies.report import report as report
    from .studies.retrain import retrain as retrain
    from .studies.transfer import transfer as transfer

__version__ = "0.2.0"

_HOMES = {
    "Adversarial": ".results.adversarial",
    "Checkpoint": ".results.checkpoint",
    "Classifier": ".models.classifier",
    "Genomes": ".kernels.genomes",
    "Result": ".results.result",
    "SpoofError": ".errors",
    "SpoofSearch": ".attacks.ask_tell",
    "Transfer": ".results.transfer",
    "cppn_fool": ".attacks.cppn",
    "cw": ".attacks.cw",
    "direct_fool": ".attacks.direct",
    "pgd": ".attacks.pgd",
    "render_cppn": ".attacks.cppn",
    "report": ".studies.report",
    "retrain": ".studies.retrain",
    "spoof": ".attacks.spoof",
    "transfer": ".studies.transfer",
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
