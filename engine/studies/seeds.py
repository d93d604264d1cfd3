"""One attack on several seeds, with the model loaded, checked and tuned once."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import SpoofError
from ..integers import MAX_SEED, whole_number
from ..logs import logger
from ..models.classifier import Model
from ..models.labels import as_list
from ..results.files import check_folder
from ..results.result import Result
from ..run.checkpoint import Checkpoint
from ..run.series import Series
from ..run.workers import Workers
from .kept_runs import ATTACKS

MAX_SEEDS = 10_000


def run_seeds(
    model: Model, seeds: int | Iterable[int], attack: str = "spoof", *, out: str | os.PathLike[str] | None = None,
    overwrite: bool = False, **options: Any,
) -> list[Result]:  # fmt: skip
    """One attack on several seeds, with the model loaded, checked and tuned once.

    Args:
        model: A name, a path, an `nn.Module`, a function on N×C×H×W tensors, or a `Classifier`.
        seeds: How many, from 0, or the seeds themselves.
        attack: "spoof", "direct" or "cppn".
        out: A folder. Each run is saved in its `seedN`, and the same call resumes the set.
        overwrite: Whether other runs there give way.
        **options: The attack's, such as `T` and `targets`. `max_queries` is for the whole set.
    """
    if attack not in ATTACKS:
        raise SpoofError(f"attack must be one of {', '.join(ATTACKS)}, not {attack!r}")
    if refused := options.keys() & {"seed", "checkpoint", "series"}:
        raise SpoofError(f"run_seeds takes no {min(refused)}: give seeds, and the folder as out")
    leads = Workers(options.get("distributed", False)).leads
    runs = SeedSet(listed_seeds(seeds), None if out is None else Path(out).expanduser(), overwrite)
    with runs.held(leads):
        return [result for result, _ in runs.perform(attack, model, leads, options)]


def listed_seeds(seeds: int | Iterable[int], first: int = 0) -> list[int]:
    if not isinstance(seeds, Iterable):
        seeds = range(first, first + whole_number("seeds", seeds, 1, MAX_SEEDS))
    listed = [whole_number("a seed", seed, 0, MAX_SEED) for seed in as_list(seeds)]
    if not 0 < len(listed) <= MAX_SEEDS or len(set(listed)) < len(listed):
        raise SpoofError(f"seeds must be 1 to {MAX_SEEDS:,} different numbers")
    return listed


class SeedSet:
    """Each seed has a folder of its own in `folder`, unless it is a lone run that is not `nested`."""

    def __init__(
        self, seeds: list[int], folder: Path | None, overwrite: bool, every: float | None = None, nested: bool = True
    ) -> None:
        self._seeds, self._nested = seeds, nested
        self._whole = Checkpoint(folder, every, overwrite) if folder else None
        self._checkpoints = {
            seed: Checkpoint(folder / f"seed{seed}", every, overwrite) if folder and nested else self._whole
            for seed in seeds
        }

    @contextlib.contextmanager
    def held(self, leads: bool) -> Iterator[None]:
        """Refuse any folder that is taken, before the model is loaded, and keep other runs out."""
        if not (leads and self._whole):
            yield
            return
        for checkpoint in filter(None, self._checkpoints.values()):
            check_folder(checkpoint.folder, checkpoint.replace or checkpoint.made_the_result())
        with self._whole:
            yield

    def perform(self, attack: str, model: Model, leads: bool, options: dict[str, Any]) -> Iterator[tuple[Result, bool]]:
        """Each result, and whether it was saved already. One that the user stops is the last."""
        if self._whole or options.get("max_queries") is None:
            yield from self._each(attack, model, leads, options, self._whole.folder if self._whole else None)
            return
        with tempfile.TemporaryDirectory() as scratch:
            yield from self._each(attack, model, leads, options, Path(scratch))

    def _each(
        self, attack: str, model: Model, leads: bool, options: dict[str, Any], ledger_folder: Path | None
    ) -> Iterator[tuple[Result, bool]]:
        series = Series(len(self._seeds), ledger_folder)
        for number, (seed, checkpoint) in enumerate(self._checkpoints.items(), start=1):
            if self._nested:
                series.account = str(seed)
                if leads:
                    logger.info("Seed %d: run %d of %d.", seed, number, series.size)
            result = ATTACKS[attack](model, seed=seed, checkpoint=checkpoint, series=series, **options)
            known = False
            if leads and checkpoint and result.config["stopped"] != "signal":
                known = result.is_saved_in(checkpoint.folder) and not checkpoint.replace
                if not known:
                    result.save(checkpoint.folder, overwrite=True)
            yield result, known
            if result.config["stopped"] in ("signal", "callback"):
                return
