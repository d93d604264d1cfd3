"""The one exception that the library raises for bad input."""

import contextlib
import importlib
import inspect
from collections.abc import Iterator
from typing import Any


class SpoofError(ValueError):
    """A problem that the user can fix. Its message is one line that names the cause."""


def cause_of(error: BaseException, limit: int = 300) -> str:
    """Another library's exception as one short line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "…"


@contextlib.contextmanager
def reported_as(problem: str, *kinds: type[Exception]) -> Iterator[None]:
    """Raise "problem: cause" in place of an exception of these kinds, or with none given, of any."""
    caught = kinds or (Exception,)
    try:
        yield
    except caught as error:
        raise SpoofError(f"{problem}: {cause_of(error)}") from error


def check_function(name: str, function: Any, *parameters: str) -> None:
    """Refuse a user's function, if one is given, that cannot be called with these arguments."""
    try:
        if function is not None:
            with contextlib.suppress(ValueError):  # some built-ins show no signature
                inspect.signature(function).bind(*parameters)
    except TypeError as error:
        raise SpoofError(f"{name} must be a function of ({', '.join(parameters)}): {error}") from error


def require(module: str, extra: str) -> Any:
    """Import an optional package, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SpoofError(
            f'{module} is needed ({cause_of(error)}): in the project\'s folder, run pip install ".[{extra}]"'
        ) from error
