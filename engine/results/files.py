"""The rules of a result's folder: which files are ours, whether they are whole, and when they may be replaced."""

import contextlib
import csv
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from ..display.pictures import gallery_names, image_names
from ..errors import SpoofError, reported_as
from ..store import check_writable, read_store, refuse_foreign

RESULT_FILE = "result.safetensors"
TRANSFER_FILE = "transfer.safetensors"
ADVERSARIAL_FILE = "adversarial.safetensors"
STORE_FILES = (RESULT_FILE, TRANSFER_FILE, ADVERSARIAL_FILE)
LAST_FILE = "config.json"  # written last, so it shows that a save was whole
TABLE_FILE = "results.csv"
TRANSFER_SHEETS = tuple(
    f"{name}.csv"
    for name in ("photographs", "transfers", "matrix", "last_iterate", "ranks", "collections", "branches", "fooling")
)
FOR_RETRAINING = "for-retraining"  # runs in a folder of this name are found only from inside it
LISTED_PICTURES = "pictures"  # in the config of an `Adversarial`
_PICTURE = re.compile(r"gallery(-\d+)?\.png|images/\d{4,}_class\d+(_[\w-]+)?\.png")


def check_folder(folder: str | os.PathLike[str], overwrite: bool) -> Path:
    """Refuse a folder that a result cannot be written to, or only by replacing something. Creates nothing."""
    path = Path(folder).expanduser()
    check_writable(path)
    stores = [path / name for name in STORE_FILES]
    for store in stores:
        refuse_foreign(store)
    config = _read_config(path)
    if config and "format" not in config and not any(store.exists() for store in stores):
        raise SpoofError(f"{path / LAST_FILE} exists, and spoof-engine did not write it: choose another folder")
    names = (*STORE_FILES, *TRANSFER_SHEETS, LAST_FILE, TABLE_FILE, *_pictures_in(path))
    taken = [path / name for name in names if (path / name).exists()]
    if taken and not overwrite:
        raise SpoofError(f"{taken[0]} exists: choose another folder, or ask to overwrite it")
    return path


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    with reported_as(f"cannot write to the folder {folder}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        yield


def find_saved(place: str | os.PathLike[str], name: str) -> list[Path]:
    """The files of that name at or under a place, with seed2 before seed10."""
    path = Path(place).expanduser()
    if not path.exists():
        raise SpoofError(f"{path} does not exist")
    if path.is_file():
        return [path] if path.name == name else []
    found = [file for file in path.rglob(name) if FOR_RETRAINING not in file.relative_to(path).parts]
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))


def is_report(path: Path) -> bool:
    """Whether it is a page that we wrote."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return b'<meta name="generator" content="spoof-engine">' in file.read(1024)
    return False


def own_pictures(folder: Path) -> list[str]:
    """Those that the folder's last save wrote, by its own record."""
    written = set(_read_config(folder).get(LISTED_PICTURES, ()))
    with contextlib.suppress(SpoofError):  # with no record, nothing is known to be ours
        tensors, notes = read_store(folder / RESULT_FILE, "result")
        written.update(_pictures_of(tensors["targets"].tolist(), notes["labels"]))
    return [name for name in _pictures_in(folder) if name in written]


def has_derived_files(folder: Path, targets: list[int], labels: list[str], config: dict[str, Any]) -> bool:
    """None is missing, cut short or unreadable. One that the user has added to still counts."""
    try:
        table = (folder / TABLE_FILE).read_text(encoding="utf-8", errors="replace")
        rows = list(csv.reader(io.StringIO(table)))
        for name in _pictures_of(targets, labels):
            with Image.open(folder / name) as picture:
                picture.verify()
    except (OSError, SyntaxError, csv.Error):  # Pillow reports a bad checksum as a SyntaxError
        return False
    return len(rows) > len(targets) and table.endswith("\n") and config.keys() <= _read_config(folder).keys()


def _pictures_in(folder: Path) -> list[str]:
    """Those named as ours are. A user's copy may be among them."""
    names = [file.relative_to(folder).as_posix() for file in (*folder.glob("gallery*"), *folder.glob("images/*"))]
    return [name for name in names if _PICTURE.fullmatch(name)]


def _pictures_of(targets: list[int], labels: list[str]) -> list[str]:
    return [*gallery_names(len(targets)), *image_names(targets, labels)]


def _read_config(folder: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    try:
        config = json.loads((folder / LAST_FILE).read_bytes())
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}
