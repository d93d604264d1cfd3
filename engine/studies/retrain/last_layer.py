"""Training a linear layer on fixed features."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...integers import ceil_div

_STEPS_AN_EPOCH = 200
_MOST_BATCH = 1024
_RATE = 0.3  # divided by the square root of the width, since Adam moves every weight by about its rate
_OLD_ROWS_SHARES = (0.3, 0.01)  # of that rate, tried in turn
_PRIOR = 50  # the pull of the old rows towards what they were, in images
_NEW_ROW_DECAY = 1e-3
_WHOLE_LAYER_FROM = 100  # natural images of every class: with fewer, the old rows would only be spoilt
_LEAD = 15  # in logits, that each kind of image has at the start
_ALLOWED_LOSS = 0.0025  # of accuracy, against a layer whose old rows are kept
_FOOLING_WEIGHT = 5  # at least this many natural classes' worth


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def predict(self, features: Tensor) -> Tensor:
        return torch.cat([self.logits(part).argmax(1) for part in features.split(4096)])

    def accuracy(self, features: Tensor, labels: Tensor, rows: Tensor) -> float:
        return sum(int((self.predict(features[part]) == labels[part]).sum()) for part in rows.split(4096)) / len(rows)


def train_layer(
    start: Layer, natural: Tensor, labels: Tensor, rows: Tensor, fooling: Tensor, **options: Any
) -> tuple[Layer, bool, int]:
    """On `natural[rows]`, and on `fooling` as the last class.

    The old rows change too, unless the natural images are few, or some that are set aside show that it costs accuracy.
    Returns the layer, whether they changed, and how many natural images it was trained on.
    """
    natural_classes = len(start.bias) - 1
    if labels[rows].bincount(minlength=natural_classes).min() < _WHOLE_LAYER_FROM:
        return _descend(start, natural, labels, rows, fooling, 0, **options), False, len(rows)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(options["seed"]), device="cpu")
    aside, rows = rows[order].tensor_split([min(len(rows) // 5, max(len(rows) // 20, 3_000))])
    safe = _descend(start, natural, labels, rows, fooling, 0, **options)
    for share in _OLD_ROWS_SHARES:
        whole = _descend(start, natural, labels, rows, fooling, share, **options)
        if whole.accuracy(natural, labels, aside) >= safe.accuracy(natural, labels, aside) - _ALLOWED_LOSS:
            return whole, True, len(rows)
    return safe, False, len(rows)


def _principal_axes(sample: Tensor) -> tuple[Tensor, Tensor]:
    """The centre, and axes in which the features are partly whitened and of unit size: one rate suits any model."""
    centred = sample - sample.mean(0)
    variances, axes = torch.linalg.eigh((centred.T @ centred).double() / len(sample))
    gains = (variances.clamp(min=0) + variances.mean()).clamp(min=1e-24).rsqrt()
    size = (variances * gains**2).mean().clamp(min=1e-24).sqrt()
    return sample.mean(0), (axes * gains / size).float()


def _aim_last_row_(layer: Layer, axes: Tensor, natural: Tensor, fooling: Tensor) -> None:
    """Start it as Fisher's discriminant. From zero, Adam would fit the noise in a few images first."""

    def lead(features: Tensor) -> Tensor:  # of the best natural class over the fooling class
        logits = layer.logits(features)
        return (logits[:, :-1].amax(1) - logits[:, -1]).mean()

    apart = fooling.mean(0) - natural.mean(0)
    direction = axes @ (axes.T @ apart)
    at_natural = (lead(natural) - _LEAD).clamp(max=0)
    at_fooling = (lead(fooling) + _LEAD).clamp(min=0)
    direction *= (at_fooling - at_natural) / (direction @ apart).clamp(min=1e-12)
    layer.weight[-1] += direction
    layer.bias[-1] += at_natural - direction @ natural.mean(0)


def _descend(
    start: Layer, natural: Tensor, labels: Tensor, rows: Tensor, fooling: Tensor, old_share: float, *, epochs: int,
    seed: int, device: torch.device,
) -> Layer:  # fmt: skip
    classes, width = start.weight.shape
    count = len(rows) + len(fooling)
    generator = torch.Generator().manual_seed(seed)
    samples = [natural[rows[:: len(rows) // 4096 + 1]].to(device), fooling[:: len(fooling) // 4096 + 1].to(device)]
    centre, axes = _principal_axes(sample := torch.cat(samples))
    fixed = Layer(start.weight.to(device, copy=True), start.bias.to(device, copy=True))
    _aim_last_row_(fixed, axes, *samples)
    old, new = (sample.new_zeros((size, width + 1)) for size in (classes - 1, 1))
    rate = _RATE / width**0.5
    groups = [{"params": [new], "lr": rate, "weight_decay": _NEW_ROW_DECAY}]
    if old_share:
        groups.append({"params": [old], "lr": rate * old_share, "weight_decay": _PRIOR / count})
    adam = torch.optim.Adam(groups, fused=True)
    batches = max(min(_STEPS_AN_EPOCH, count), ceil_div(count, _MOST_BATCH))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, epochs * batches)
    emphasis = max(1, _FOOLING_WEIGHT * len(rows) / max(len(labels[rows].unique()), _FOOLING_WEIGHT) / len(fooling))
    for _ in range(epochs):
        for batch in torch.randperm(count, generator=generator, device="cpu").tensor_split(batches):
            own = rows[batch[batch < len(rows)]]
            fake = batch[batch >= len(rows)] - len(rows)
            features = torch.cat([natural[own], fooling[fake]]).to(device)
            wanted = torch.cat([labels[own], torch.full_like(fake, classes - 1)]).to(device)
            inputs = F.pad((features - centre) @ axes, (0, 1), value=width**0.5 / 4)
            logits = fixed.logits(features)
            logits[:, -1:] += inputs @ new.T
            if old_share:
                logits[:, :-1] += inputs @ old.T
            error = logits.softmax(1)  # the cross-entropy's gradient
            error[torch.arange(len(batch), device=device), wanted] -= 1
            error[len(own) :] *= emphasis
            new.grad = error[:, -1:].T @ inputs / len(batch)
            if old_share:
                old.grad = error[:, :-1].T @ inputs / len(batch)
            adam.step()
            schedule.step()
    change = torch.cat([old, new])
    weight = change[:, :-1] @ axes.T
    bias = change[:, -1] * width**0.5 / 4
    return Layer((fixed.weight + weight).cpu(), (fixed.bias + bias - weight @ centre).cpu())
