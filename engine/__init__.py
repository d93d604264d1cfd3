"""Measure how easily image classifiers are fooled. Names load on first use, so importing is quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .attacks.ask_tell import SpoofSearch as SpoofSearch
    from .attacks.cppn import cppn_fool as cppn_fool
    from .attacks.cppn import render_cppn as render_cppn
    from .attacks.direct import direct_fool as direct_fool
    from .attacks.spoof import spoof as spoof
    from .errors import SpoofError as SpoofError
    from .kernels.genomes import Genomes as Genomes
    from .models.classifier import Classifier as Classifier
    from .results.checkpoint import Checkpoint as Checkpoint
    from .results.result import Result as Result

__version__ = "0.1.0"

_HOMES = {
    "Checkpoint": ".results.checkpoint",
    "Classifier": ".models.classifier",
    "Genomes": ".kernels.genomes",
    "Result": ".results.result",
    "SpoofError": ".errors",
    "SpoofSearch": ".attacks.ask_tell",
    "cppn_fool": ".attacks.cppn",
    "direct_fool": ".attacks.direct",
    "render_cppn": ".attacks.cppn",
    "spoof": ".attacks.spoof",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
