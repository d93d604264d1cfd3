"""Fool a classifier, and save the images and their figures."""

import argparse
import contextlib

from ..presets import TITLES
from .attack_options import add_attack_arguments, attack_options, given_flags
from .options import (
    add_checkpoint_arguments,
    add_model_arguments,
    add_run_flags,
    classifier_options,
    default_folder,
    run_options,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--attack", choices=TITLES, default="spoof")
    parser.add_argument("--seed", type=int, default=0)
    add_attack_arguments(parser)
    add_checkpoint_arguments(parser, "runs/MODEL-ATTACK-seedSEED")
    add_model_arguments(parser)
    add_run_flags(parser)


def execute(given: argparse.Namespace) -> None:
    given_flags(given, given.attack)  # a slip need not wait for torch

    from ..models.classifier import Classifier
    from ..results.files import check_folder
    from ..run.checkpoint import Checkpoint
    from ..run.workers import launched
    from ..studies.kept_runs import run_whole

    out = given.out or default_folder(given.name or given.model, f"{given.attack}-seed{given.seed}")
    checkpoint = Checkpoint(out, given.checkpoint_every, given.overwrite)
    folder = checkpoint.folder
    with launched(given.device) as workers, contextlib.ExitStack() as scope:
        if workers.leads:
            check_folder(folder, given.overwrite or checkpoint.made_the_result())
            scope.enter_context(checkpoint)
        classifier = Classifier(**classifier_options(given))
        classifier.just_probed = True
        options = attack_options(given, given.attack)
        options |= run_options(given) | {"seed": given.seed, "checkpoint": checkpoint, "distributed": workers.count > 1}
        result = run_whole(given.attack, classifier, **options)
        if workers.leads:
            known = result.is_saved_in(folder) and not given.overwrite
            if not known:
                result.save(folder, overwrite=True)
            print(result.summary())
            print(f"{'Already finished' if known else 'Saved'} in {folder}: see gallery.png and results.csv")
