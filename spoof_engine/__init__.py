"""The library under a name that a project's own engine.py does not hide. Its source is in ../engine."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine import *  # noqa: F403
else:
    __path__ = [str(Path(__file__).parent.parent / "engine")]
    from .import_names import load_library

    load_library()
