"""Models on random weights that are small enough for Triton's interpreter."""

import torch
from torch import nn
from torchvision.models.vision_transformer import VisionTransformer

from engine import Classifier


def cnn() -> Classifier:
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 64, 3, 3), nn.ReLU(), nn.Conv2d(64, 64, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    return Classifier(nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 4)), (3, 9, 9), 0.5, 0.25)


def vit() -> Classifier:
    torch.manual_seed(0)
    model = VisionTransformer(16, 8, 2, 1, 16, 32, num_classes=4)
    nn.init.normal_(model.heads.head.weight)  # torchvision starts it at zero
    return Classifier(model, (3, 16, 16), 0.5, 0.25)
