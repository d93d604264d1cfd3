"""The files that show a saved result: which of a folder's are ours, and whether they are whole."""

import contextlib
import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from PIL import Image

from ..errors import SpoofError
from ..store import read_store
from .pictures import gallery_names, image_names

LAST_FILE = "config.json"  # written last, so it shows that a save was whole
TABLE_FILE = "results.csv"
LISTED_PICTURES = "pictures"  # in the config of a save that has no other record
_PICTURE = re.compile(r"gallery(-\d+)?\.png|images/\d{4,}_class\d+(_[\w-]+)?\.png")


def pictures_in(folder: Path) -> list[str]:
    """Those named as ours are. A user's copy may be among them."""
    names = [file.relative_to(folder).as_posix() for file in (*folder.glob("gallery*"), *folder.glob("images/*"))]
    return [name for name in names if _PICTURE.fullmatch(name)]


def pictures_of(targets: list[int], labels: list[str]) -> list[str]:
    return [*gallery_names(len(targets)), *image_names(targets, labels)]


def own_pictures(folder: Path, result_file: Path) -> list[str]:
    """Those that the folder's last save wrote, by its own record."""
    written = set(read_config(folder).get(LISTED_PICTURES, ()))
    with contextlib.suppress(SpoofError):  # with no record, nothing is known to be ours
        tensors, notes = read_store(result_file, "result")
        written.update(pictures_of(tensors["targets"].tolist(), notes["labels"]))
    return [name for name in pictures_in(folder) if name in written]


def read_config(folder: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    try:
        config = json.loads((folder / LAST_FILE).read_bytes())
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}


def are_whole(folder: Path, targets: list[int], labels: list[str], config: dict[str, Any]) -> bool:
    """None is missing, cut short or unreadable. One that the user has added to still counts."""
    try:
        table = (folder / TABLE_FILE).read_text(encoding="utf-8", errors="replace")
        rows = list(csv.reader(io.StringIO(table)))
        for name in pictures_of(targets, labels):
            with Image.open(folder / name) as picture:
                picture.verify()
    except (OSError, SyntaxError, csv.Error):  # Pillow reports a bad checksum as a SyntaxError
        return False
    return len(rows) > len(targets) and table.endswith("\n") and config.keys() <= read_config(folder).keys()
