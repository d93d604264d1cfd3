"""See whether attacks on one model fool others, and where the misclassifications land."""

import argparse
import contextlib
from pathlib import Path

from .gradient import ATTACK_FLAGS, GRADIENT_HELPS, add_method_flags, method_options
from .options import (
    add_checkpoint_arguments,
    add_model_flags,
    add_run_flags,
    default_folder,
    flattened,
    names,
    options_for_each,
    run_options,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", type=Path, nargs="+", metavar="DIR", help="photographs, or saved fooling runs")
    parser.add_argument("--models", type=names, nargs="+", metavar="MODEL", help="default: the paper's seven")
    parser.add_argument("--sources", type=names, metavar="A,B", help="the models to attack, or their places from 0")
    parser.add_argument("--attacks", type=names, default=["pgd", "cw"], metavar="A,B", help="default: pgd,cw")
    parser.add_argument("--limit", type=int, metavar="N", help="keep this many photographs, drawn at random")
    parser.add_argument("--unlabelled", action="store_true", help="the folders' names are not classes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save-images", action="store_true", help="keep each attack's last image, in images/")
    for attack in ATTACK_FLAGS:
        add_method_flags(parser.add_argument_group(attack.upper()), attack, f"{attack}_")
    add_checkpoint_arguments(parser, "runs/DIR-transfer-seedSEED")
    add_model_flags(parser, "each model")
    add_run_flags(parser, (), **GRADIENT_HELPS)


def execute(given: argparse.Namespace) -> None:
    from ..models.classifier import Classifier
    from ..results.files import TRANSFER_FILE, check_folder
    from ..run.checkpoint import Checkpoint
    from ..run.workers import launched
    from ..studies.transfer.model_set import PAPER_MODELS
    from ..studies.transfer.study import are_runs, transfer

    images = given.images[0] if len(given.images) == 1 else given.images
    out = given.out or default_folder(given.images[0].resolve().name, f"transfer-seed{given.seed}")
    checkpoint = Checkpoint(out, given.checkpoint_every, given.overwrite)
    options = run_options(given) | {"attacks": given.attacks, "limit": given.limit, "seed": given.seed}
    options |= {attack: method_options(given, attack, f"{attack}_") for attack in ATTACK_FLAGS}
    options["save_images"] = checkpoint.folder / "images" if given.save_images else None
    sources = given.sources and [int(source) if source.isdecimal() else source for source in given.sources]
    with launched(given.device) as workers, contextlib.ExitStack() as scope:
        if workers.leads:
            continues = checkpoint.made_the_result(TRANSFER_FILE, "transfer study")
            check_folder(checkpoint.folder, given.overwrite or continues)
        if not are_runs(images):
            options["checkpoint"] = scope.enter_context(checkpoint) if workers.leads else checkpoint
            options["distributed"] = workers.count > 1
        elif not workers.leads:  # one pass over the images is too little to share out
            return
        models = [Classifier(**each) for each in options_for_each(given, flattened(given.models) or PAPER_MODELS)]
        study = transfer(images, models, sources=sources, labelled=not given.unlabelled, **options)
        if workers.leads:
            study.save(checkpoint.folder, overwrite=True)
            print(f"{study.summary()}\n\nSaved in {checkpoint.folder}: see its CSV files, or give it to spoof report")
