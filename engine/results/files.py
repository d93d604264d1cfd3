"""A result's folder. `result.safetensors` holds everything; the other files are views of it."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..errors import SpoofError, cause_of
from ..store import FORMAT_VERSION, check_writable, read_store, refuse_foreign, write_store
from .pictures import image_names, write_gallery, write_images
from .summary import records
from .table import write_csv
from .views import LAST_FILE, LISTED_PICTURES, TABLE_FILE, are_whole, own_pictures, pictures_in, read_config

if TYPE_CHECKING:
    from .result import Result

RESULT_FILE = "result.safetensors"
TRANSFER_FILE = "transfer.safetensors"
TRANSFER_SHEETS = tuple(
    f"{name}.csv" for name in ("photographs", "transfers", "matrix", "ranks", "collections", "branches", "fooling")
)
FOR_RETRAINING = "for-retraining"  # runs in a folder of this name are found only from inside it


def check_folder(folder: str | os.PathLike[str], overwrite: bool) -> Path:
    """Refuse a folder that a result cannot be written to, or only by replacing something. Creates nothing."""
    path = Path(folder).expanduser()
    check_writable(path)
    stores = [path / RESULT_FILE, path / TRANSFER_FILE]
    for store in stores:
        refuse_foreign(store)
    config = read_config(path)
    if config and "format" not in config and not any(store.exists() for store in stores):
        raise SpoofError(f"{path / LAST_FILE} exists, and spoof-engine did not write it: choose another folder")
    names = (RESULT_FILE, TRANSFER_FILE, *TRANSFER_SHEETS, LAST_FILE, TABLE_FILE, *pictures_in(path))
    taken = [path / name for name in names if (path / name).exists()]
    if taken and not overwrite:
        raise SpoofError(f"{taken[0]} exists: choose another folder, or ask to overwrite it")
    return path


def save_result(result: Result, tensors: dict[str, Tensor], folder: str | os.PathLike[str], overwrite: bool) -> None:
    path = check_folder(folder, overwrite)
    earlier = own_pictures(path, path / RESULT_FILE)  # before its record of them is replaced
    write_store(path / RESULT_FILE, "result", tensors, {"config": result.config, "labels": result.labels})
    _write_result_views(path, result, earlier)


def save_images(
    folder: Path, images: Tensor, names: list[str], rows: list[dict[str, Any]], config: dict[str, Any]
) -> None:
    """Pictures, their table and the config, with no result file behind them."""
    earlier = own_pictures(folder, folder / RESULT_FILE)
    with replacing_views(folder, [TABLE_FILE, *earlier], config | {LISTED_PICTURES: names}):
        write_csv(folder / TABLE_FILE, rows)
        write_images(images, names, folder)


def mend_views(folder: Path, saved: Result) -> None:
    """Write them again from the result that is saved there, if any is missing or damaged."""
    if not _has_views(folder, saved):
        _write_result_views(folder, saved, own_pictures(folder, folder / RESULT_FILE))


def _write_result_views(folder: Path, result: Result, earlier: list[str]) -> None:
    with replacing_views(folder, [TABLE_FILE, *earlier], result.config):
        write_csv(folder / TABLE_FILE, records(result))
        write_images(result.images, image_names(result.targets.tolist(), result.labels), folder)
        write_gallery(result, folder)


@contextlib.contextmanager
def replacing_views(folder: Path, earlier: list[str], config: dict[str, Any]) -> Iterator[None]:
    """Remove the files named, and after the body has written the new ones, write the config."""
    with writing_to(folder):
        for name in (LAST_FILE, *earlier):
            (folder / name).unlink(missing_ok=True)
        yield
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
    return same and _has_views(folder, saved)


def _has_views(folder: Path, saved: Result) -> bool:
    return are_whole(folder, saved.targets.tolist(), saved.labels, saved.config)
