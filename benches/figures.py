"""Keep each figure of `make gpu-check` as it comes, in the JSON file that $FIGURES names."""

import json
import os
from pathlib import Path

from filelock import FileLock


def record(name: str, **figures: object) -> None:
    if "FIGURES" not in os.environ:
        return
    path = Path(os.environ["FIGURES"])
    with FileLock(path.with_suffix(".lock")):
        known = json.loads(path.read_text()) if path.exists() else {}
        known[name] = known.get(name, {}) | figures
        draft = path.with_suffix(".part")  # a check may be killed at any moment
        draft.write_text(json.dumps(known, indent=1) + "\n")
        draft.replace(path)
