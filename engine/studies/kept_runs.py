"""Fooling runs by the attack's name, kept in folders that are named after all that decides them."""

import contextlib
import hashlib
import json
import logging
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..attacks.map_elites.cppn import cppn_fool
from ..attacks.map_elites.direct import direct_fool
from ..attacks.spoof.attack import spoof
from ..display.pictures import file_name
from ..errors import SpoofError
from ..logs import logger
from ..models.classifier import Classifier
from ..models.identity import computes_the_same
from ..results.files import LAST_FILE, RESULT_FILE
from ..results.result import Result
from ..run.checkpoint import CHECKPOINT_FILE, Checkpoint
from ..run.record import scores_record
from ..run.workers import Workers

ATTACKS: dict[str, Callable[..., Result]] = {"spoof": spoof, "direct": direct_fool, "cppn": cppn_fool}
_PLACING = ("device", "batch_size", "progress", "distributed", "callback", "callback_every")  # not the outcome


def run_whole(attack: str, classifier: Classifier, **options: Any) -> Result:
    """An interruption ends the program, where an attack alone would return its work so far."""
    result = ATTACKS[attack](classifier, **options)
    ending_if_interrupted(result.config, bool(options.get("checkpoint")))
    return result


def ending_if_interrupted(config: dict[str, Any], has_checkpoint: bool) -> None:
    if config["stopped"] == "signal":  # as a container's first process, SIGTERM itself ends nothing
        raise SystemExit(128 + signal.SIGTERM) if has_checkpoint else KeyboardInterrupt


def folder_name(title: str, *decided_by: Any) -> str:
    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        if not isinstance(value, Iterable):
            raise SpoofError(
                f"runs with a {type(value).__name__} among their options cannot be kept: pass their results"
            )
        return list(value)

    digest = hashlib.sha256(json.dumps(decided_by, sort_keys=True, default=plain).encode())
    return f"{file_name(title).lower()}-{digest.hexdigest()[:8]}"


def model_folder(classifier: Classifier) -> str:
    return folder_name(Path(classifier.name).name, classifier.describe(), classifier.labels, classifier.fingerprint)


def attack_folder(title: str, attack: str, options: dict[str, Any]) -> str:
    return folder_name(title, attack, {name: value for name, value in options.items() if name not in _PLACING})


def is_finished(folder: Path) -> bool:
    return (folder / RESULT_FILE).exists() and (folder / LAST_FILE).exists()


def keep_run(
    folder: str | os.PathLike[str], attack: str, classifier: Classifier, workers: Workers, **options: Any
) -> None:
    """Run or resume it, unless it is finished."""
    checkpoint = Checkpoint(folder)
    if workers.share({}, is_finished(checkpoint.folder))[1]:
        if workers.leads:
            kept = Result.load(checkpoint.folder)
            if not computes_the_same(kept.config, scores_record(classifier)):
                raise SpoofError(
                    f"the run in {checkpoint.folder} is of a model that gives other scores than {classifier.name} "
                    "does now: give this one a name of its own (--name), or choose another folder"
                )
            kept.mend_folder(checkpoint.folder)
        return
    result = run_whole(attack, classifier, checkpoint=checkpoint, **options)
    if workers.leads:
        with checkpoint:
            result.save(checkpoint.folder, overwrite=True)
            (checkpoint.folder / CHECKPOINT_FILE).unlink(missing_ok=True)  # as large as the result, and of no more use


@contextlib.contextmanager
def quiet_runs() -> Iterator[None]:
    """Among hundreds of runs, each need not announce itself. Warnings still show."""

    def matters(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    logger.addFilter(matters)
    try:
        yield
    finally:
        logger.removeFilter(matters)
