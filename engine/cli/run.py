"""Fool a classifier, and save the images and their figures."""

import argparse
import contextlib
import re
from pathlib import Path
from typing import Any

from ..errors import SpoofError, cause_of
from .options import add_model_arguments, add_speed_arguments, classifier_options, target_list


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--targets", type=target_list, help="such as 3,7,peacock,10-19 (default: every class)"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--levels", type=levels, default=256, help="values a pixel can take, or none (default: 256)"
    )
    parser.add_argument(
        "--stop-at", type=float, metavar="CONFIDENCE", help="leave a target here, such as 0.99"
    )
    group = parser.add_argument_group("SPOOF")
    group.add_argument("-T", type=int, default=50_000, help="steps for each target (default: 50,000)")
    group.add_argument("--init", default="black", help="black (default), white, random, or an image file")
    group.add_argument("--speculation", type=int, metavar="N", help="proposals of one target scored at once")
    group = parser.add_argument_group("output")
    group.add_argument("--out", type=Path, metavar="DIR", help="default: runs/MODEL-ATTACK-seedSEED")
    group.add_argument("--overwrite", action="store_true", help="replace another run that is in the folder")
    group.add_argument("--checkpoint-every", type=float, metavar="SECONDS", help="default: 60")
    group.add_argument("--progress", action=argparse.BooleanOptionalAction, help="default: on a terminal")
    add_model_arguments(parser)
    add_speed_arguments(parser).add_argument(
        "--backend", default="auto", help="auto, delta, onnx, compile, eager or reference"
    )


def levels(text: str) -> int | None:
    return None if text.lower() == "none" else int(text)


def execute(given: argparse.Namespace) -> None:
    import torch.distributed

    from ..attacks.spoof import spoof
    from ..attacks.workers import launched
    from ..models.classifier import Classifier
    from ..results.checkpoint import Checkpoint
    from ..results.files import check_folder, holds_result

    name = re.sub(r"[^\w.]+", "-", Path(given.model).name).strip("-.")
    checkpoint = Checkpoint(
        given.out or Path("runs", f"{name}-spoof-seed{given.seed}"), given.checkpoint_every, given.overwrite
    )
    folder = checkpoint.folder
    with launched(given.device) as distributed, contextlib.ExitStack() as scope:
        leads = not distributed or torch.distributed.get_rank() == 0
        if leads:
            # Beside a checkpoint lies that run's own result, and the checkpoint refuses any other run.
            check_folder(folder, given.overwrite or checkpoint.path.exists())
            scope.enter_context(checkpoint)
        classifier = Classifier(**classifier_options(given))
        shared = (
            "targets",
            "seed",
            "levels",
            "stop_at",
            "backend",
            "precision",
            "device",
            "batch_size",
            "progress",
        )
        options = {name: getattr(given, name) for name in shared}
        options |= {"checkpoint": checkpoint, "distributed": distributed}
        init = _read_start(given.init, classifier.input_shape[0])
        result = spoof(classifier, given.T, init=init, speculation=given.speculation, **options)
        if leads:
            known = holds_result(folder, result) and not given.overwrite
            if not known:
                result.save(folder, overwrite=True)
            print(result.summary())
            print(f"{'Already finished' if known else 'Saved'} in {folder}: see gallery.png and results.csv")


def _read_start(init: str, channels: int) -> Any:
    import numpy as np
    from PIL import Image, ImageOps

    from ..attacks.start import INITS

    if init in INITS:
        return init
    try:
        with Image.open(init) as file:
            picture = ImageOps.exif_transpose(file).convert("L" if channels == 1 else "RGB")
    except OSError as error:
        raise SpoofError(f"--init must be {', '.join(INITS)} or an image file: {cause_of(error)}") from error
    return np.atleast_3d(picture).transpose(2, 0, 1).astype(np.float32) / 255
