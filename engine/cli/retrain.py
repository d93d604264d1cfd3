"""Add a class for fooling images to a model, and train its last layer again."""

import argparse
from pathlib import Path

from ..errors import SpoofError
from ..presets import TITLES
from ..run.options import DeviceOptions
from .attack_options import add_attack_arguments, attack_options
from .options import (
    add_model_arguments,
    add_natural_arguments,
    add_run_flags,
    classifier_options,
    default_folder,
    fraction,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_natural_arguments(parser, required=True)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--fooling", type=Path, nargs="+", metavar="RUN", help="saved results, or folders above them")
    source.add_argument("--attack", choices=TITLES, help="or make the fooling images with this (default: spoof)")
    parser.add_argument("--fooling-images", type=int, metavar="N", help="to make (default: 12 a class, 400 at least)")
    parser.add_argument("--held-out", type=fraction, default=1 / 6, metavar="SHARE", help="of those (default: 1/6)")
    parser.add_argument("--epochs", type=int, default=10, help="default: 10")
    parser.add_argument("--seed", type=int, default=0)
    add_attack_arguments(parser)
    group = parser.add_argument_group("output")
    group.add_argument("--out", type=Path, metavar="DIR", help="default: runs/MODEL-retrained")
    group.add_argument("--overwrite", action="store_true", help="replace a model that is in the folder")
    add_model_arguments(parser)
    add_run_flags(parser, without=["backend"])


def execute(given: argparse.Namespace) -> None:
    from ..models.classifier import Classifier
    from ..models.saved import check_model_folder
    from ..results.files import FOR_RETRAINING
    from ..studies.retrain.defence import retrain
    from ..studies.retrain.retrainer import check_retrainable

    folder = check_model_folder(given.out or default_folder(given.name or given.model, "retrained"), given.overwrite)
    attack = None if given.fooling else given.attack or "spoof"
    if given.fooling and given.precision != "auto":
        raise SpoofError("--precision is for making fooling images: features are always in fp32")
    classifier = Classifier(**classifier_options(given))
    check_retrainable(classifier)
    options = attack_options(given, attack)
    if attack:
        options["precision"] = given.precision
    flags = ("validation", "held_out", "epochs", "seed", "fooling_images", *DeviceOptions.__annotations__)
    retrained = retrain(
        classifier, attack or given.fooling, given.natural, attack_options=options, checkpoint=folder / FOR_RETRAINING,
        **{flag: getattr(given, flag) for flag in flags},
    )  # fmt: skip
    retrained.save(folder, given.overwrite)
    print(f"{retrained.summary()}\nSaved in {folder}: give that path as MODEL")
