"""The MNIST classifier of the SPOOF paper. scripts/train_lenet.py trains the weights that ship."""

from collections import OrderedDict
from pathlib import Path

from torch import nn

WEIGHTS = Path(__file__).parent / "data" / "lenet.safetensors"
INPUT_SHAPE = (1, 28, 28)


def build_lenet(num_classes: int = 10) -> nn.Module:
    """An untrained LeNet for digits in [0, 1]."""
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(1, 20, 5),
            pool1=nn.MaxPool2d(2),
            conv2=nn.Conv2d(20, 50, 5),
            pool2=nn.MaxPool2d(2),
            flatten=nn.Flatten(),
            dense=nn.Linear(800, 500),
            relu=nn.ReLU(),
            head=nn.Linear(500, num_classes),
        )
    )
