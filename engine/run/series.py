"""What the runs of one job on several seeds share, so that the model is checked and tuned once."""

import dataclasses
from pathlib import Path
from typing import Any

from ..models.classifier import Classifier


@dataclasses.dataclass
class Series:
    size: int = 1
    folder: Path | None = None  # of the ledger of paid queries
    account: str = ""  # in that ledger: of the run under way, which may spend its share of the cap
    classifier: Classifier | None = None
    scoring: Any = None
