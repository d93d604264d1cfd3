"""A result's folder. `result.safetensors` holds everything; the other files are views of it."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..errors import SpoofError, cause_of
from ..store import FORMAT_VERSION, check_writable, read_store, write_store
from .pictures import PER_PAGE, write_gallery, write_images
from .summary import records
from .table import write_csv

if TYPE_CHECKING:
    from .result import Result

RESULT_FILE = "result.safetensors"
TRANSFER_FILE = "transfer.safetensors"
TRANSFER_SHEETS = tuple(
    f"{name}.csv" for name in ("photographs", "transfers", "matrix", "ranks", "collections", "branches", "fooling")
)
FOR_RETRAINING = "for-retraining"  # runs in a folder of this name are found only from inside it
LAST_FILE = "config.json"  # written last, so it shows that a save was whole
_VIEWS = (LAST_FILE, "results.csv", "gallery.png", "gallery-[0-9]*.png", "images/[0-9]*_class[0-9]*.png")


def check_folder(folder: str | os.PathLike[str], overwrite: bool) -> Path:
    """Refuse a folder that a result cannot be written to, or only by replacing something. Creates nothing."""
    path = Path(folder).expanduser()
    check_writable(path)
    taken = [file for name in (RESULT_FILE, TRANSFER_FILE, *TRANSFER_SHEETS) for file in path.glob(name)]
    taken += _views_in(path)
    if taken and not overwrite:
        raise SpoofError(f"{taken[0]} exists: choose another folder, or ask to overwrite it")
    return path


def save_result(result: Result, tensors: dict[str, Tensor], folder: str | os.PathLike[str], overwrite: bool) -> None:
    path = check_folder(folder, overwrite)
    write_store(path / RESULT_FILE, "result", tensors, {"config": result.config, "labels": result.labels})
    with write_views(path, records(result), result.config):
        write_images(result.images, result.targets, result.labels, path / "images")
        write_gallery(result, path)


@contextlib.contextmanager
def write_views(folder: Path, rows: list[dict[str, Any]], config: dict[str, Any]) -> Iterator[Path]:
    """Replace the folder's table and config. The body writes the pictures."""
    with writing_to(folder):
        for stale in _views_in(folder):
            stale.unlink()
        write_csv(folder / "results.csv", rows)
        yield folder
        (folder / LAST_FILE).write_text(json.dumps({"format": FORMAT_VERSION, **config}, indent=2) + "\n")


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise SpoofError(f"cannot write to the folder {folder}: {cause_of(error)}") from error


def load_result(folder: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    path = Path(folder).expanduser()
    path = path if path.is_file() else path / RESULT_FILE
    if not path.is_file():
        raise SpoofError(f"there is no saved result in {folder}: {RESULT_FILE} is missing")
    return read_store(path, "result")


def find_saved(place: str | os.PathLike[str], name: str) -> list[Path]:
    """The files of that name at or under a place, with seed2 before seed10."""
    path = Path(place).expanduser()
    if not path.exists():
        raise SpoofError(f"{path} does not exist")
    found = [path] * (path.name == name) if path.is_file() else list(path.rglob(name))
    found = [file for file in found if FOR_RETRAINING not in file.relative_to(path).parts]
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))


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
