"""An attack from another library, on `Incremental`. It needs `pip install adversarial-robustness-toolbox`."""

import numpy as np
import torch
from art.attacks.evasion import SquareAttack
from art.estimators.classification import PyTorchClassifier

import engine

model = engine.Classifier("timm/resnet18.a1_in1k")
fast = engine.Incremental(model)  # the only line that differs

np.random.seed(0)
images = np.random.rand(1, 3, 7, 7).astype(np.float32).repeat(32, 2).repeat(32, 3)
estimator = PyTorchClassifier(
    fast, torch.nn.CrossEntropyLoss(), model.input_shape, model.num_classes, clip_values=(0, 1)
)
adversarial = SquareAttack(estimator, eps=1 / 255, max_iter=30, p_init=0.02, verbose=False).generate(images)

print(f"{fast.incremental_share:.0%} of {fast.images_scored} images were scored as differences")
