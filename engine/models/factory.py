"""A model from `file.py:function`, whose imports find what they would find in its own project."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, TypeGuard

from torch import Tensor, nn

from ..errors import SpoofError, cause_of
from ..import_names import ALIAS, holds_alias
from .published import Facts

_projects: set[Path] = set()  # the folders that model files have imported from


class _Classifier(Protocol):
    model: Callable[..., Any]
    name: str

    def __call__(self, images: Tensor) -> Tensor: ...

    def facts(self) -> Facts: ...


def is_classifier(made: object) -> TypeGuard[_Classifier]:
    """By its methods, since `Classifier` itself is built on this module."""
    return all(hasattr(type(made), name) for name in ("facts", "network_facts"))


def call_factory(file: Path, factory: str, arguments: dict[str, int]) -> Callable[..., Any]:
    spec = importlib.util.spec_from_file_location(f"spoof_model_{file.stem}", file)
    if not (factory and file.is_file() and spec and spec.loader):
        raise SpoofError(f"{file} must exist, and be given as {file}:function, where that returns the model")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with _lending_the_alias(), _importing_from(_folders_of(file)):
            spec.loader.exec_module(module)
            made = getattr(module, factory)
            model: Callable[..., Any] = made if isinstance(made, nn.Module) else made(**arguments)
    except Exception as error:
        raise SpoofError(f"{file}:{factory} failed with {type(error).__name__}: {cause_of(error)}") from error
    if not callable(model):
        raise SpoofError(f"{file}:{factory} returned a {type(model).__name__}, not a model")
    return model


def _folders_of(file: Path) -> list[Path]:
    """Its own, as for a script, and the working folder if the file lies deeper in that."""
    own = file.parent.resolve()
    return [own, Path.cwd()] if Path.cwd() in own.parents else [own]


@contextlib.contextmanager
def _lending_the_alias() -> Iterator[None]:
    """`import engine` is looked up afresh, so it finds the project's module if there is one, and else this library."""
    ours = _forget(ALIAS) if holds_alias() else {}
    try:
        yield
    finally:
        if ours:
            _forget(ALIAS)
            sys.modules.update(ours)


@contextlib.contextmanager
def _importing_from(folders: list[Path]) -> Iterator[None]:
    entries = [str(folder) for folder in folders]
    importlib.invalidate_caches()
    # Two projects may each have a model.py, and the second must not be given the first one's.
    for name in [name for name in sys.modules if "." not in name]:
        home = _home(getattr(sys.modules[name], "__spec__", None))
        if home in _projects:
            found = PathFinder.find_spec(name, entries)
            if (found or name == ALIAS) and _home(found) != home:
                _forget(name)
    _projects.update(folders)
    sys.path[:0] = entries
    try:
        yield
    finally:
        for entry in entries:
            with contextlib.suppress(ValueError):  # the file may have edited the path
                sys.path.remove(entry)


def _home(spec: ModuleSpec | None) -> Path | None:
    """The folder on the path in which a top-level module or package was found."""
    if not isinstance(spec, ModuleSpec):
        return None
    place = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(place).parent if place else None


def _forget(package: str) -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == package]
    return {name: sys.modules.pop(name) for name in names}
