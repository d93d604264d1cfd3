"""Fool a classifier, and save the images and their figures."""

import argparse
import contextlib
import re
import signal
from pathlib import Path
from typing import Any

from ..errors import SpoofError, cause_of
from .options import add_model_arguments, add_speed_arguments, classifier_options, target_list

# Population and generations.
PRESETS = {
    attack: {"original": (400, generations), "extended": (1_000, 50_000), "mnist": (200, 200)}
    for attack, generations in (("direct", 20_000), ("cppn", 5_000))
}
_SPOOF_FLAGS, _EVOLUTION_FLAGS = (
    ("T", "init", "levels", "speculation", "screen"),
    ("preset", "population", "generations"),
)
_SHARED_FLAGS = ("targets", "seed", "stop_at", "backend", "precision", "device", "batch_size", "progress")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--attack", choices=("spoof", *PRESETS), default="spoof")
    parser.add_argument("--targets", type=target_list, help="such as 3,7,peacock,10-19 (default: every class)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stop-at", type=float, metavar="CONFIDENCE", help="leave a target here, such as 0.99")
    group = parser.add_argument_group("--attack spoof")
    group.add_argument("-T", type=int, help="steps for each target (default: 50,000)")
    group.add_argument("--init", help="black (default), white, random, or an image file")
    group.add_argument("--levels", type=levels, help="values that a pixel can take (default: 256), or none")
    group.add_argument("--speculation", type=int, metavar="N", help="proposals of one target scored at once")
    group.add_argument("--screen", action="store_const", const=True, help="faster, but uses gradients: not black-box")
    group = parser.add_argument_group("--attack direct or cppn")
    group.add_argument("--preset", choices=PRESETS["direct"], help="the paper's sizes (default: original)")
    group.add_argument("--population", type=int, metavar="N", help="in place of the preset's")
    group.add_argument("--generations", type=int, metavar="N", help="in place of the preset's")
    group = parser.add_argument_group("output")
    group.add_argument("--out", type=Path, metavar="DIR", help="default: runs/MODEL-ATTACK-seedSEED")
    group.add_argument("--overwrite", action="store_true", help="replace another run that is in the folder")
    group.add_argument("--checkpoint-every", type=float, metavar="SECONDS", help="default: 60")
    group.add_argument("--progress", action=argparse.BooleanOptionalAction, help="default: on a terminal")
    add_model_arguments(parser)
    add_speed_arguments(parser).add_argument(
        "--backend", default="auto", help="auto, delta, onnx, compile, eager or reference"
    )


def levels(text: str) -> int | str:
    return "none" if text.lower() == "none" else int(text)


def execute(given: argparse.Namespace) -> None:
    for flag in _EVOLUTION_FLAGS if given.attack == "spoof" else _SPOOF_FLAGS:
        if getattr(given, flag) is not None:
            raise SpoofError(f"{'-' if flag == 'T' else '--'}{flag} does not apply to --attack {given.attack}")

    import torch.distributed

    from ..attacks.workers import launched
    from ..models.classifier import Classifier
    from ..results.checkpoint import Checkpoint
    from ..results.files import check_folder, holds_result

    name = re.sub(r"[^\w.]+", "-", Path(given.model).name).strip("-.")
    checkpoint = Checkpoint(
        given.out or Path("runs", f"{name}-{given.attack}-seed{given.seed}"),
        given.checkpoint_every,
        given.overwrite,
    )
    folder = checkpoint.folder
    with launched(given.device) as distributed, contextlib.ExitStack() as scope:
        leads = not distributed or torch.distributed.get_rank() == 0
        if leads:
            check_folder(folder, given.overwrite or checkpoint.made_the_result())
            scope.enter_context(checkpoint)
        classifier = Classifier(**classifier_options(given))
        options = {flag: getattr(given, flag) for flag in _SHARED_FLAGS}
        result = _attack(given, classifier, options | {"checkpoint": checkpoint, "distributed": distributed})
        if result.config["stopped"] == "signal":  # as a container's first process, SIGTERM itself ends nothing
            raise SystemExit(128 + signal.SIGTERM)
        if leads:
            known = holds_result(folder, result) and not given.overwrite
            if not known:
                result.save(folder, overwrite=True)
            print(result.summary())
            print(f"{'Already finished' if known else 'Saved'} in {folder}: see gallery.png and results.csv")


def _attack(given: argparse.Namespace, classifier: Any, options: dict[str, Any]) -> Any:
    from .. import cppn_fool, direct_fool, spoof

    flags = _SPOOF_FLAGS if given.attack == "spoof" else _EVOLUTION_FLAGS
    own: dict[str, Any] = {flag: getattr(given, flag) for flag in flags if getattr(given, flag) is not None}
    if given.attack == "spoof":
        own["init"] = _read_start(own.get("init", "black"), classifier.input_shape[0])
        if given.levels == "none":
            own["levels"] = None
        return spoof(classifier, **own, **options)
    preset = PRESETS[given.attack][own.pop("preset", "original")]
    sizes: dict[str, Any] = dict(zip(("population", "generations"), preset, strict=True)) | own
    return (direct_fool if given.attack == "direct" else cppn_fool)(classifier, **sizes, **options)


def _read_start(init: str, channels: int) -> Any:
    import numpy as np
    from PIL import Image, ImageOps

    from ..attacks.start import INITS

    if init in INITS:
        return init
    try:
        with Image.open(init) as file:
            if file.mode.startswith(("I", "F")):
                raise SpoofError(f"{init} has more than 8 bits a value, which would be clipped: save it with 8")
            if file.has_transparency_data and file.convert("RGBA").getchannel("A").getextrema() != (255, 255):
                raise SpoofError(f"{init} is partly transparent, so its colours are ambiguous: flatten it first")
            picture = ImageOps.exif_transpose(file).convert("L" if channels == 1 else "RGB")
    except OSError as error:
        raise SpoofError(f"--init must be {', '.join(INITS)} or an image file: {cause_of(error)}") from error
    return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1).astype(np.float32) / 255
