"""The flags of PGD and CW, and the commands that run one of them on photographs."""

import argparse
import contextlib
from typing import Any

from .attack_options import add_untargeted_flag, labels_of, one_or_each
from .options import (
    Flags,
    add_checkpoint_arguments,
    add_model_arguments,
    add_run_flags,
    classifier_options,
    default_folder,
    fraction,
    run_options,
    target_list,
)

ATTACK_FLAGS: dict[str, dict[str, dict[str, Any]]] = {
    "pgd": {
        "epsilon": {"type": fraction, "help": "default: 38/255"},
        "steps": {"type": int, "help": "default: 50"},
        "step_size": {"type": fraction, "help": "default: 2.5 epsilon / steps, in whole levels"},
        "random_start": {"action": "store_const", "const": True},
    },
    "cw": {
        "kappa": {"type": float, "help": "default: 20"},
        "steps": {"type": int, "help": "for each constant (default: 1,000)"},
        "searches": {"type": int, "help": "how many constants are tried (default: 9)"},
        "constant": {"type": float, "help": "the first of them (default: 1)"},
        "learning_rate": {"type": float, "help": "default: 0.01"},
    },
}
GRADIENT_HELPS = {"backend": "auto, compile, eager or reference", "precision": "auto, fp32, tf32 or bf16"}


def add_method_flags(group: Flags, attack: str, prefix: str = "") -> None:
    for flag, options in ATTACK_FLAGS[attack].items():
        group.add_argument(f"--{prefix}{flag}".replace("_", "-"), metavar="N", **options)


def method_options(given: argparse.Namespace, attack: str, prefix: str = "") -> dict[str, Any]:
    return {flag: value for flag in ATTACK_FLAGS[attack] if (value := getattr(given, prefix + flag)) is not None}


def add_arguments_of(attack: str, parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("images", nargs="+", metavar="PHOTOGRAPHS", help="a folder, or image files")
    aim = parser.add_mutually_exclusive_group()
    aim.add_argument("--targets", type=target_list, help="one class for all, or one each (default: untargeted)")
    add_untargeted_flag(aim)
    add_method_flags(parser.add_argument_group(attack.upper()), attack)
    add_checkpoint_arguments(parser, f"runs/MODEL-{attack}")
    add_run_flags(parser, (), **GRADIENT_HELPS)


def execute(given: argparse.Namespace) -> None:
    from ..attacks.gradient.cw import cw
    from ..attacks.gradient.pgd import pgd
    from ..models.classifier import Classifier
    from ..results.files import ADVERSARIAL_FILE, check_folder
    from ..run.checkpoint import Checkpoint
    from ..run.workers import launched
    from ..studies.kept_runs import ending_if_interrupted

    out = given.out or default_folder(given.name or given.model, given.command)
    checkpoint = Checkpoint(out, given.checkpoint_every, given.overwrite)
    options = run_options(given) | method_options(given, given.command)
    options |= (
        {"targets": one_or_each(given.targets)} if given.targets else {"labels": labels_of(given.untargeted or True)}
    )
    if given.command == "pgd":
        options["seed"] = given.seed
    with launched(given.device) as workers, contextlib.ExitStack() as scope:
        if workers.leads:
            continues = checkpoint.made_the_result(ADVERSARIAL_FILE, "adversarial result")
            check_folder(checkpoint.folder, given.overwrite or continues)
            scope.enter_context(checkpoint)
        classifier = Classifier(**classifier_options(given))
        classifier.just_probed = True
        attack = pgd if given.command == "pgd" else cw
        result = attack(
            classifier, one_or_each(given.images), checkpoint=checkpoint, distributed=workers.count > 1, **options
        )
        ending_if_interrupted(result.config, has_checkpoint=True)
        if workers.leads:
            result.save(checkpoint.folder, overwrite=True)
            print(f"{result.summary()}\nSaved in {checkpoint.folder}: see images/ and results.csv")
