"""The one exception that the library raises for bad input."""

import importlib
from typing import Any


class SpoofError(ValueError):
    """A problem that the user can fix. Its message is one line that names the cause."""


def cause_of(error: BaseException, limit: int = 300) -> str:
    """Another library's exception as one short line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "…"


def require(module: str, extra: str) -> Any:
    """Import an optional package, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SpoofError(
            f'{module} is needed ({cause_of(error)}): in the project\'s folder, run pip install ".[{extra}]"'
        ) from error
