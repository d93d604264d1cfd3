"""A result's folder. `result.safetensors` holds everything; the other files are views of it."""

from __future__ import annotations

import json
import math
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..errors import SpoofError, cause_of
from .pictures import PER_PAGE, write_gallery, write_images
from .store import FORMAT_VERSION, read_store, write_store
from .tables import records, write_csv

if TYPE_CHECKING:
    from .result import Result

RESULT_FILE = "result.safetensors"
LAST_FILE = "config.json"  # written last, so it shows that a save was whole
_VIEWS = (LAST_FILE, "results.csv", "gallery.png", "gallery-[0-9]*.png", "images/[0-9]*_class[0-9]*.png")


def check_writable(path: Path) -> None:
    try:
        nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise SpoofError(f"cannot write to the folder {path}: {error.strerror}") from error


def check_folder(folder: str | os.PathLike[str], overwrite: bool) -> Path:
    """Refuse a folder that a result cannot be written to, or only by replacing something. Creates nothing."""
    path = Path(folder).expanduser()
    check_writable(path)
    taken = [*path.glob(RESULT_FILE), *_views_in(path)]
    if taken and not overwrite:
        raise SpoofError(f"{taken[0]} exists: choose another folder, or ask to overwrite it")
    return path


def save_result(result: Result, tensors: dict[str, Tensor], folder: str | os.PathLike[str], overwrite: bool) -> None:
    path = check_folder(folder, overwrite)
    try:
        path.mkdir(parents=True, exist_ok=True)
        write_store(path / RESULT_FILE, "result", tensors, {"config": result.config, "labels": result.labels})
        for stale in _views_in(path):
            stale.unlink()
        _write_views(result, path)
    except OSError as error:
        raise SpoofError(f"cannot write to the folder {path}: {cause_of(error)}") from error


def load_result(folder: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    path = Path(folder).expanduser()
    path = path if path.is_file() else path / RESULT_FILE
    if not path.is_file():
        raise SpoofError(f"there is no saved result in {folder}: {RESULT_FILE} is missing")
    return read_store(path, "result")


def holds_result(folder: Path, result: Result) -> bool:
    """Whether these images and query counts are saved there already, with every file."""
    try:
        saved = type(result).load(folder)
    except SpoofError:
        return False
    same = saved.images.equal(result.images) and saved.queries.equal(result.queries) and saved.labels == result.labels
    return same and len(_views_in(folder)) >= 2 + len(result) + math.ceil(len(result) / PER_PAGE)


def _views_in(folder: Path) -> list[Path]:
    return [view for pattern in _VIEWS for view in folder.glob(pattern)]


def _write_views(result: Result, folder: Path) -> None:
    write_csv(folder / "results.csv", records(result))
    write_images(result, folder / "images")
    write_gallery(result, folder)
    (folder / LAST_FILE).write_text(json.dumps({"format": FORMAT_VERSION, **result.config}, indent=2) + "\n")
