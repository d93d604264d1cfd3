"""Flags that several subcommands share."""

import argparse
import csv
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from ..errors import SpoofError
from ..run.options import OPTIONS

Flags = argparse._ActionsContainer  # a parser, or a group of its flags

MODEL_HELP = (
    "lenet, a torchvision name (resnet50, resnet50:IMAGENET1K_V2, alexnet:random), a Hugging Face name "
    "(timm/resnet50.tv_in1k), an ONNX file, a saved model's folder, or file.py:factory"
)
_CLASSIFIER_OPTIONS = (
    "input_shape", "mean", "std", "outputs", "labels", "weights", "num_classes",
    "name", "output", "max_batch", "channels_last",
)  # fmt: skip


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_model_flags(parser, "the model")


def add_model_flags(parser: argparse.ArgumentParser, title: str) -> None:
    group = parser.add_argument_group(title)
    group.add_argument("--input-shape", type=integers, metavar="C,H,W", help="if the model does not say")
    group.add_argument("--mean", type=numbers, metavar="R,G,B", help="subtracted from the [0, 1] canvas")
    group.add_argument("--std", type=numbers, metavar="R,G,B", help="divides it after that")
    group.add_argument(
        "--normalize",
        type=str.lower,
        choices=("auto", "imagenet", "false"),
        default="auto",
        help="auto: the preprocessing that the model publishes",
    )
    group.add_argument(
        "--outputs",
        choices=("auto", "logits", "probabilities", "log_probabilities"),
        default="auto",
        help="what the model returns",
    )
    group.add_argument("--output", metavar="NAME|PLACE", help="which of the model's outputs has the class scores")
    group.add_argument("--name", help="what results and reports call the model")
    group.add_argument("--max-batch", type=int, metavar="N", help="the most images that the model takes in one call")
    layout = "of an ONNX file's input, if it does not show"
    group.add_argument("--channels-last", action=argparse.BooleanOptionalAction, help=layout)
    group.add_argument("--labels", type=Path, metavar="FILE", help="class names: text, CSV, JSON or a Python literal")
    group.add_argument("--weights", metavar="FILE", help="your own checkpoint; FILE:KEY picks one of its models")
    group.add_argument("--num-classes", type=int, metavar="N", help="the classes of that checkpoint")


def add_run_flags(parser: argparse.ArgumentParser, without: Sequence[str] = (), **helps: str) -> None:
    """The shared options that have flags. `helps` replace their own."""
    group = parser.add_argument_group("running")
    for name, option in OPTIONS.items():
        if option.flag and name not in without:
            flag: dict[str, Any] = option.flag | {"help": helps.get(name, option.flag["help"])}
            group.add_argument(f"--{name.replace('_', '-')}", default=option.default, **flag)


def run_options(given: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(given).items() if name in OPTIONS}


def add_checkpoint_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    group = parser.add_argument_group("output")
    group.add_argument("--out", type=Path, metavar="DIR", help=f"default: {default}")
    group.add_argument("--overwrite", action="store_true", help="replace another run that is in the folder")
    group.add_argument("--checkpoint-every", type=float, metavar="SECONDS", help="default: 60")


def add_natural_arguments(group: Flags, required: bool) -> None:
    natural = "a folder of images for each class, or MNIST's files"
    group.add_argument("--natural", type=Path, required=required, metavar="DIR", help=natural)
    validation = "images to measure accuracy on, or a share of those (default: 0.1; MNIST's test set)"
    group.add_argument("--validation", type=folder_or_share, metavar="DIR|SHARE", help=validation)


def default_folder(subject: str, suffix: str) -> Path:
    name = re.sub(r"[^\w.]+", "-", Path(subject).name).strip("-.")
    return Path("runs", f"{name}-{suffix}")


def classifier_options(given: argparse.Namespace, model: str | None = None) -> dict[str, Any]:
    options = {"model": model or given.model} | {name: getattr(given, name) for name in _CLASSIFIER_OPTIONS}
    options["normalize"] = given.normalize != "false" and given.normalize
    return options


def options_for_each(given: argparse.Namespace, models: Sequence[str]) -> list[dict[str, Any]]:
    if given.name and len(models) > 1:
        raise SpoofError("--name is for one model: name several in their factories, with Classifier(name=)")
    return [classifier_options(given, model) for model in models]


def integers(text: str) -> list[int]:
    return [int(part) for part in re.split(r"[,x× ]+", text.strip("()[] "))]


def numbers(text: str) -> list[float]:
    return [float(part) for part in re.split(r"[, ]+", text.strip("()[] "))]


def fraction(text: str) -> float:
    """`0.1`, `8/255` or `10%`"""
    try:
        return float(Fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    except (ZeroDivisionError, OverflowError) as error:
        raise ValueError(text) from error


def folder_or_share(text: str) -> Path | float:
    return fraction(text) if re.fullmatch(r"[\d./%]*\d%?", text) and not Path(text).is_dir() else Path(text)


def flattened(lists: list[list[str]] | None) -> list[str]:
    """Names may be parted by spaces or by commas."""
    return [name for part in lists or () for name in part]


def names(text: str) -> list[str]:
    return [part.strip() for part in next(csv.reader([text], skipinitialspace=True), []) if part.strip()]


def target_list(text: str) -> list[int | str]:
    """`3,7,peacock,10-19`"""
    targets: list[int | str] = []
    for part in names(text):
        if span := re.fullmatch(r"(\d{1,6})-(\d{1,6})", part):
            if int(span[1]) > int(span[2]):
                raise argparse.ArgumentTypeError(f"the range {part} is empty")
            targets += range(int(span[1]), int(span[2]) + 1)
        else:
            targets.append(int(part) if re.fullmatch(r"-?\d+", part) else part)
    return targets
