"""What an ONNX file states of its preprocessing and its class names."""

import ast
import contextlib
import json
from typing import Any

import torch

from ..errors import reported_as
from .labels import read_labels
from .onnx import OnnxModel
from .onnx_graph import OnnxGraph
from .onnx_input import pixel_range
from .published import Facts

_LABEL_KEYS = (
    "names", "class_names", "classes", "class_labels", "labels", "label_names", "id2label", "categories",
    "character",  # RapidAI's conversions of Paddle models
)  # fmt: skip


def onnx_facts(model: OnnxModel, wants_labels: bool) -> Facts:
    """Call it once the model is arranged."""
    graph = model.graph
    name = model.path.name
    channels, *size = model.layout.shape
    if None in size and isinstance(stated := _parsed(graph.metadata.get("imgsz", "")), list) and len(stated) == 2:
        size = stated  # Ultralytics' own size, in a file that takes any
    facts = Facts(channels=channels)
    if channels and size[0] and size[1]:
        facts.input_shape = (channels, size[0], size[1])
    if wants_labels:
        facts.labels = model.class_labels or _labels_in(graph, name)
    pixels = pixel_range(graph)
    if model.dtype is torch.uint8:
        if isinstance(pixels, tuple) and pixels != (0, 255):
            facts.doubt = f"{name} takes uint8 pixels, but states that they span {pixels[0]} to {pixels[1]}"
    elif isinstance(pixels, str):
        facts.doubt = f"{name} may take pixels from 0 to 255, for which mean=0 and std=1/255, since {pixels}"
    elif pixels and pixels != (0, 1):
        black, white = pixels
        facts.mean = [-black / (white - black)]
        facts.std = [1 / (white - black)]
    return facts


def _labels_in(graph: OnnxGraph, name: str) -> list[str] | None:
    for key in _LABEL_KEYS:
        text = graph.metadata.get(key, "").strip()
        value = _parsed(text)
        if not isinstance(value, list | tuple | dict):
            value = [part.strip() for part in (text.splitlines() if "\n" in text else text.split(","))]
            if len(value) < 2:  # such as the number of classes
                continue
        with reported_as(f"cannot read the {key} in {name}, so pass labels", ValueError, TypeError):
            return read_labels(value)
    return None


def _parsed(text: str) -> Any:
    """JSON, or a Python literal as Ultralytics writes. Neither runs code."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    return None
