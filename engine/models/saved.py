"""A classifier's own folder: its graph, weights, preprocessing and class names in one safetensors file."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from ..errors import SpoofError, cause_of
from ..graph.stored import GraphModel, StoredGraph
from ..store import check_writable, read_store, refuse_foreign, write_store
from .published import Facts

MODEL_FILE = "classifier.safetensors"
_FACTS = ("name", "input_shape", "mean", "std", "labels", "retraining", "activation")


def check_model_folder(folder: str | os.PathLike[str], overwrite: bool) -> Path:
    path = Path(folder).expanduser()
    check_writable(path)
    refuse_foreign(path / MODEL_FILE)
    if (path / MODEL_FILE).exists() and not overwrite:
        raise SpoofError(f"{path / MODEL_FILE} exists: choose another folder, or ask to overwrite it")
    return path


def write_model(folder: Path, graph: StoredGraph, facts: Facts) -> None:
    notes = {name: value for name, value in dataclasses.asdict(facts).items() if name in _FACTS}
    notes |= {"steps": graph.steps, "output": graph.output, "roles": graph.roles}
    write_store(folder / MODEL_FILE, "classifier", graph.tensors, notes)


def read_model(file: Path) -> GraphModel:
    tensors, notes = read_store(file, "classifier")
    try:
        model = GraphModel(StoredGraph(notes["steps"], notes["output"], notes["roles"], tensors))
        stated: dict[str, Any] = {"activation": None} | notes  # 0.2.0 wrote none
        Facts(**{name: stated[name] for name in _FACTS}, outputs="logits").attach_to(model)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise SpoofError(f"{file} is not a model that can be run: {cause_of(error)}") from error
    return model
