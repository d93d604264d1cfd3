"""The options that every attack and study shares, for Python and for the command. It does not import torch."""

import argparse
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, cast

from ..errors import SpoofError
from ..integers import MAX_SEED, whole_number

if TYPE_CHECKING:
    import os

    import torch

    from .checkpoint import Checkpoint
    from .series import Series

Metrics = dict[str, float]


class Option:
    """A default and, if the command has a flag for it, argparse's description of that."""

    def __init__(self, default: object = None, **flag: Any) -> None:
        self.default, self.flag = default, flag


class DeviceOptions(TypedDict, total=False):
    device: Annotated["str | torch.device | None", Option(help="cpu, cuda or cuda:N (default: cuda if there is one)")]
    batch_size: Annotated[int | None, Option(type=int, metavar="N", help="the most images scored at once")]
    progress: Annotated[bool | None, Option(action=argparse.BooleanOptionalAction, help="default: on a terminal")]


class StudyOptions(DeviceOptions, total=False):
    backend: Annotated[str, Option("auto", help="auto, or one such as delta, onnx, compile, eager or reference")]
    precision: Annotated[str, Option("auto", help="auto, fp32, or one such as tf32, fp16, fp16+fp32 or int16+fp32")]
    checkpoint: Annotated["Checkpoint | str | os.PathLike[str] | None", Option()]
    distributed: Annotated[bool, Option(False)]


class RunOptions(StudyOptions, total=False):
    callback: Annotated[Callable[[Metrics], object] | None, Option()]
    callback_every: Annotated[float, Option(1.0)]


class FoolingOptions(RunOptions, total=False):
    max_queries: Annotated[int | None, Option()]
    series: Annotated["Series | None", Option()]  # from `run_seeds`


OPTIONS: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in FoolingOptions.__annotations__.items()}


def with_defaults(given: Mapping[str, object], caller: str, taken: type = RunOptions) -> FoolingOptions:
    """Every option, from those of `taken` that this caller was given."""
    if unknown := given.keys() - taken.__annotations__.keys():
        hint = ": for several seeds, call engine.run_seeds" if "seeds" in unknown else ""
        raise SpoofError(f"{caller} has no option {', '.join(sorted(unknown))}{hint}")
    options = cast(FoolingOptions, {name: given.get(name, option.default) for name, option in OPTIONS.items()})
    if options["batch_size"] is not None:
        options["batch_size"] = whole_number("batch_size", options["batch_size"], 1, 2**20)
    if options["max_queries"] is not None:
        options["max_queries"] = whole_number("max_queries", options["max_queries"], 1, MAX_SEED)
    return options
