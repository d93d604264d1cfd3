"""Fool a model in an ONNX file. From the shell: spoof run digits.onnx -T 500"""

import tempfile
from pathlib import Path

import torch

import engine

with tempfile.TemporaryDirectory() as folder:
    # Stands in for a file from elsewhere. Like many, it takes one image at a time.
    path = Path(folder, "digits.onnx")
    torch.onnx.export(engine.Classifier("lenet").model, (torch.zeros(1, 1, 28, 28),), path, verbose=False)

    # The file gives the shape. It does not give the preprocessing: pass mean= and std= if it needs any.
    result = engine.spoof(engine.Classifier(path), T=500, device="cpu")

print(result.summary())
