"""Run one of the SPOOF paper's experiments, and set its figures beside the paper's."""

import argparse
from pathlib import Path

from ..errors import SpoofError
from .options import (
    add_model_flags,
    add_natural_arguments,
    add_run_flags,
    flattened,
    fraction,
    names,
    options_for_each,
    run_options,
    target_list,
)

_MNIST_CACHE = Path("~/.cache/spoof-engine")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "experiment",
        choices=("mnist", "table2", "table3", "init"),
        help="LeNet before and after retraining; pretrained ImageNet models; retrained ones; three start images",
    )
    parser.add_argument("--estimate", action="store_true", help="only say how long it will take")
    parser.add_argument("--out", type=Path, default="runs/reproduce", metavar="DIR", help="default: runs/reproduce")
    group = parser.add_argument_group("narrowing")
    group.add_argument("--models", type=names, nargs="+", metavar="MODEL", help="in place of the paper's")
    group.add_argument("--attacks", type=names, metavar="A,B", help="of spoof, direct and cppn")
    group.add_argument("--classes", type=int, metavar="N", help="this many, drawn at random")
    group.add_argument("--targets", type=target_list, help="these classes, such as 3,7,peacock,10-19")
    group.add_argument("--seeds", type=int, default=5, metavar="N", help="how many (default: 5)")
    group.add_argument(
        "--budget", type=fraction, default=1, metavar="SHARE", help="of the paper's queries, such as 0.1"
    )
    group.add_argument("--screen", action="store_true", help="screened SPOOF: faster, but not black-box")
    group = parser.add_argument_group("retraining, in mnist and table3")
    add_natural_arguments(group, required=False)
    group.add_argument("--fooling-images", type=int, metavar="N", help="for each (default: 12 a class; mnist, 40)")
    add_model_flags(parser, "each model")
    add_run_flags(parser)


def execute(given: argparse.Namespace) -> None:
    from ..models.classifier import Classifier
    from ..photos.mnist import download_mnist
    from ..run.workers import launched
    from ..studies.reproduce.grid import Narrowing
    from ..studies.reproduce.paper import EXPERIMENTS
    from ..studies.reproduce.run import Reproduction

    experiment = EXPERIMENTS[given.experiment]
    out = given.out.expanduser()
    if not experiment.fooling_images and (given.natural or given.validation or given.fooling_images):
        raise SpoofError(f"{given.experiment} retrains nothing: leave out the flags for that")
    narrowed = ("attacks", "targets", "classes", "seeds", "budget", "fooling_images", "screen")
    with launched(given.device) as workers:
        natural = given.natural
        if given.experiment == "mnist" and natural is None:
            natural = _MNIST_CACHE.expanduser()
            download_mnist(natural)
        models = dict.fromkeys(flattened(given.models) or experiment.models)
        reproduction = Reproduction(
            given.experiment, [Classifier(**each) for each in options_for_each(given, list(models))],
            Narrowing(**{flag: getattr(given, flag) for flag in narrowed}), out,
            natural=natural, validation=given.validation, distributed=workers.count > 1, **run_options(given),
        )  # fmt: skip
        estimate = reproduction.estimate()
        if workers.leads:
            print(estimate, flush=True)
        if not given.estimate and (made := reproduction.perform()):
            print(*made[0], f"Saved in {out}: see {made[1].name} and {given.experiment}.csv", sep="\n\n")
