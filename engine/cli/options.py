"""Flags that several subcommands share."""

import argparse
import csv
import re
from pathlib import Path
from typing import Any

MODEL_HELP = (
    "lenet, a torchvision name (resnet50, resnet50:IMAGENET1K_V2, alexnet:random), a Hugging Face name "
    "(timm/resnet50.tv_in1k), an ONNX file, a saved model's folder, or file.py:factory"
)
_CLASSIFIER_OPTIONS = ("model", "input_shape", "mean", "std", "outputs", "labels", "weights", "num_classes")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    group = parser.add_argument_group("the model")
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
    group.add_argument("--labels", type=Path, metavar="FILE", help="class names: one a line, or JSON")
    group.add_argument("--weights", metavar="FILE", help="your own checkpoint for that architecture")
    group.add_argument("--num-classes", type=int, metavar="N", help="the classes of that checkpoint")


def add_speed_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("speed")
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    group.add_argument("--precision", default="auto", help="auto, fp32, tf32, fp16, bf16 or fp8")
    group.add_argument("--batch-size", type=int, metavar="N", help="the most images scored at once")
    return group


def classifier_options(given: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(given, name) for name in _CLASSIFIER_OPTIONS}
    options["normalize"] = given.normalize != "false" and given.normalize
    return options


def integers(text: str) -> list[int]:
    return [int(part) for part in re.split(r"[,x× ]+", text.strip("()[] "))]


def numbers(text: str) -> list[float]:
    return [float(part) for part in re.split(r"[, ]+", text.strip("()[] "))]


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
