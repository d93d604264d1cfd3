"""SPOOF in a loop of your own, on the public kernels."""

import torch

import engine
from engine.kernels.pixel import log_odds, mutate_, propose, select_

model = engine.Classifier("lenet")
targets = torch.arange(10)
images = torch.zeros(10, *model.input_shape)

best = log_odds(model(images), targets)
for step in range(300):
    index, value = propose(model.input_shape, targets, seed=0, step=step)
    old = mutate_(images, index, value)
    select_(images, index, old, log_odds(model(images), targets), best)

print(f"median confidence {best.sigmoid().median():.2%}")
