"""Fool a classifier, and save the images and their figures."""

import argparse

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
    parser.add_argument("--seeds", type=int, metavar="N", help="run this many, from --seed on, each in DIR/seedSEED")
    cap = "the most images that the model may see, probes and resumes included"
    parser.add_argument("--max-queries", type=int, metavar="N", help=cap)
    add_attack_arguments(parser)
    add_checkpoint_arguments(parser, "runs/MODEL-ATTACK-seedSEED, or runs/MODEL-ATTACK-seeds")
    add_model_arguments(parser)
    add_run_flags(parser)


def execute(given: argparse.Namespace) -> None:
    given_flags(given, given.attack)  # a slip need not wait for torch

    from ..models.classifier import Classifier
    from ..run.workers import launched
    from ..studies.kept_runs import ending_if_interrupted
    from ..studies.seeds import SeedSet, listed_seeds

    several = given.seeds is not None
    suffix = "seeds" if several else f"seed{given.seed}"
    folder = (given.out or default_folder(given.name or given.model, f"{given.attack}-{suffix}")).expanduser()
    seeds = listed_seeds(given.seeds, given.seed) if several else [given.seed]
    runs = SeedSet(seeds, folder, given.overwrite, given.checkpoint_every, nested=several)
    with launched(given.device) as workers, runs.held(workers.leads):
        classifier = Classifier(**classifier_options(given), probe_now=False)
        options = attack_options(given, given.attack) | run_options(given) | {"distributed": workers.count > 1}
        for result, known in runs.perform(given.attack, classifier, workers.leads, options):
            ending_if_interrupted(result.config, has_checkpoint=True)
            if workers.leads and several:
                spent = "; stopped by max_queries" if result.config["stopped"] else ""
                print(f"Seed {result.config['seed']}: {result.headline()}{spent}", flush=True)
            elif workers.leads:
                print(result.summary())
                print(f"{'Already finished' if known else 'Saved'} in {folder}: see gallery.png and results.csv")
        if workers.leads and several:
            print(f"Saved in {folder}: give that folder to spoof compare or spoof report")
