"""Fool your own fine-tuned checkpoint. From the shell, the same is:

spoof run resnet18 --weights pets.pt --num-classes 3 --normalize imagenet --input-shape 3,64,64 -T 2000
"""

import tempfile
from pathlib import Path

import torch
import torchvision

import engine

with tempfile.TemporaryDirectory() as folder:
    # An untrained network stands in for your training run.
    torch.manual_seed(0)
    weights = Path(folder, "pets.pt")
    torch.save({"epoch": 9, "state_dict": torchvision.models.resnet18(num_classes=3).state_dict()}, weights)

    classifier = engine.Classifier(
        "resnet18",
        weights=weights,
        num_classes=3,
        normalize="imagenet",  # whatever your training used: nothing in a checkpoint says
        input_shape=(3, 64, 64),
        labels=["cat", "dog", "fox"],
    )

result = engine.spoof(classifier, T=2000, targets=["dog"])
print(result.summary())
