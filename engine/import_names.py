"""One library under two names. Its modules are loaded as `spoof_engine`, and `engine` is an alias of them.

Many projects have an engine.py. Since no relative import here goes through that name, it can be lent to theirs.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

NAME = "spoof_engine"
ALIAS = "engine"


def load_library() -> None:
    spec = importlib.util.spec_from_file_location(NAME, Path(__file__).with_name("__init__.py"))
    assert spec
    assert spec.loader
    sys.modules[NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[NAME])
    sys.meta_path.insert(0, _AliasImporter())


def take_alias() -> None:
    if NAME not in sys.modules:
        load_library()
    sys.modules[ALIAS] = sys.modules[NAME]


def holds_alias() -> bool:
    return sys.modules.get(ALIAS) is sys.modules[NAME]


class _AliasImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers `import engine.x` with the module `spoof_engine.x`, which would otherwise be run a second time."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{ALIAS}.") or not holds_alias():
            return None
        if name == f"{ALIAS}.__main__":  # `python -m` wants its code, not a module
            return None
        real = importlib.util.find_spec(_real_name(name))
        if real is None:
            return None
        spec = ModuleSpec(name, self, origin=real.origin)
        spec.submodule_search_locations = real.submodule_search_locations
        return spec

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_real_name(module.__name__))


def _real_name(alias: str) -> str:
    return NAME + alias.removeprefix(ALIAS)
