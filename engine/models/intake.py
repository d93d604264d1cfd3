"""From `Classifier`'s arguments to a model and what it states. Nothing here calls the model."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import SpoofError
from ..integers import whole_number
from .loading import Loaded, load_model
from .onnx import OnnxModel
from .onnx_facts import onnx_facts
from .outputs import KINDS
from .published import Facts, facts_of


def obtain(model: object, weights: str | os.PathLike[str] | None, num_classes: int | None) -> Loaded:
    if isinstance(model, Loaded):
        return model
    if isinstance(model, str | os.PathLike):
        classes = None if num_classes is None else whole_number("num_classes", num_classes, 1)
        return load_model(os.fspath(model), None if weights is None else Path(weights).expanduser(), classes)
    if weights is not None or num_classes is not None:
        raise SpoofError(
            "weights and num_classes go with a model's name: name your class as 'file.py:Class', "
            "or load the module's weights yourself"
        )
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if isinstance(model, type) or not callable(model):
        raise SpoofError(f"the model must be a name, a path, a module or a function, not {model!r:.80}")
    inner: Any = model
    while isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(inner, "_orig_mod"):
        inner = inner._orig_mod if hasattr(inner, "_orig_mod") else inner.module
    return Loaded(inner, getattr(inner, "__name__", type(inner).__name__))


def check_options(outputs: str, name: str | None, output: int | str | None) -> None:
    if outputs not in KINDS:
        raise SpoofError(
            f"outputs must be one of {', '.join(KINDS)}, not {outputs!r}; to pick among several outputs, pass output="
        )
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise SpoofError(f"name must be some text, not {name!r:.40}")
    if isinstance(output, bool) or not isinstance(output, int | str | None):
        raise SpoofError(f"output must be a name or a place from 0, not {output!r:.40}")


def facts_for(loaded: Loaded, shape: tuple[int, ...] | None, channels_last: bool | None, wants_labels: bool) -> Facts:
    if isinstance(loaded.model, OnnxModel):
        loaded.model.arrange(shape or (loaded.facts.input_shape if loaded.facts else None), channels_last)
        return loaded.facts or onnx_facts(loaded.model, wants_labels)
    if channels_last is not None:
        raise SpoofError("channels_last describes an ONNX file's input; any other model gets N×C×H×W")
    return loaded.facts or facts_of(loaded.model)
