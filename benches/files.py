"""A model as the ONNX file that its user would have."""

from pathlib import Path
from typing import Any

import torch

import engine
from engine.evaluate.placed import PlacedModel
from engine.logs import suppressed_logs
from engine.models.modes import CPU, isolated


def exported(classifier: engine.Classifier, folder: Path) -> engine.Classifier:
    with isolated(), suppressed_logs():
        torch.onnx.export(PlacedModel(classifier, CPU).program, f=folder / "model.onnx", dynamo=True, verbose=False)
    scaling: dict[str, Any] = {"mean": classifier.mean, "std": classifier.std} if classifier.mean else {}
    return engine.Classifier(folder / "model.onnx", classifier.input_shape, outputs="logits", **scaling)
