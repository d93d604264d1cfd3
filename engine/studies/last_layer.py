"""Training a linear layer on fixed features."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_STEPS_AN_EPOCH, _MOST_BATCH = 200, 1024
# Adam moves every weight by about its rate, so these are divided by the square root of the width.
_NEW_ROW_RATE, _OLD_ROWS_RATE = 0.1, 0.002


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def predict(self, features: Tensor, rows: Tensor) -> Tensor:
        return torch.cat([self.logits(features[part]).argmax(1) for part in rows.split(4096)])


def train_layer(
    start: Layer, natural: Tensor, labels: Tensor, rows: Tensor, fooling: Tensor, *, whole: bool, epochs: int,
    seed: int, device: torch.device,
) -> Layer:  # fmt: skip
    """On `natural[rows]`, and on `fooling` as the last class. Unless `whole`, only that class's row changes."""
    classes, width = start.weight.shape
    generator = torch.Generator().manual_seed(seed)
    sample = torch.cat([natural[rows[:: len(rows) // 4096 + 1]], fooling[:: len(fooling) // 4096 + 1]]).to(device)
    # The change is learnt on centred features of unit size, so that one rate suits every model.
    centre = sample.mean(0)
    scale = (sample - centre).square().mean().sqrt().clamp(min=1e-12)
    fixed = Layer(start.weight.to(device), start.bias.to(device))
    old, new = (sample.new_zeros((count, width + 1)) for count in (classes - 1, 1))
    trained = [(new, _NEW_ROW_RATE), *[(old, _OLD_ROWS_RATE)] * whole]
    adam = torch.optim.Adam([{"params": [part], "lr": rate / width**0.5} for part, rate in trained], fused=True)
    count = len(rows) + len(fooling)
    batches = max(min(_STEPS_AN_EPOCH, count), -(-count // _MOST_BATCH))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, epochs * batches)
    emphasis = max(1, len(rows) / len(labels[rows].unique()) / len(fooling))  # it counts as much as any other class
    for _ in range(epochs):
        for batch in torch.randperm(count, generator=generator, device="cpu").tensor_split(batches):
            own, fake = rows[batch[batch < len(rows)]], batch[batch >= len(rows)] - len(rows)
            features = torch.cat([natural[own], fooling[fake]]).to(device)
            wanted = torch.cat([labels[own], torch.full_like(fake, classes - 1)]).to(device)
            inputs = F.pad((features - centre) / scale, (0, 1), value=width**0.5 / 4)
            logits = fixed.logits(features)
            logits[:, -1:] += inputs @ new.T
            if whole:
                logits[:, :-1] += inputs @ old.T
            error = logits.softmax(1)  # the cross-entropy's gradient
            error[torch.arange(len(batch), device=device), wanted] -= 1
            error[len(own) :] *= emphasis
            new.grad = error[:, -1:].T @ inputs / len(batch)
            if whole:
                old.grad = error[:, :-1].T @ inputs / len(batch)
            adam.step()
            schedule.step()
    change = torch.cat([old, new])
    weight, bias = change[:, :-1] / scale, change[:, -1] * width**0.5 / 4
    return Layer((fixed.weight + weight).cpu(), (fixed.bias + bias - weight @ centre).cpu())
