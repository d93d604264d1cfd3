"""Small networks for the tests. Between them they use every delta rule."""

import random

import torch
import torch.nn.functional as F
from torch import nn

import engine

ACTIVATIONS = [
    nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(), nn.Hardtanh(-0.3, 0.4), nn.LeakyReLU(0.2), nn.ELU(0.7), nn.Sigmoid(),
    nn.Tanh(), nn.Hardsigmoid(), nn.Hardswish(), nn.SiLU(), nn.Mish(), nn.GELU(), nn.GELU("tanh"),
]  # fmt: skip


class Apply(nn.Module):
    """`function(x, *parts)` as a module."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def lively(model):
    """Weights under which a change reaches the output, and batch norms that do something."""
    for part in model.modules():
        if isinstance(part, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(part.weight)
        if isinstance(part, nn.LayerNorm):
            nn.init.uniform_(part.weight, -1.5, 1.5)
            nn.init.uniform_(part.bias, -0.5, 0.5)
        if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor, low, high in (
                (part.running_mean, -0.3, 0.3),
                (part.running_var, 0.5, 2),
                (part.weight, -1.5, 1.5),
            ):
                nn.init.uniform_(tensor, low, high)
    return model.eval()


def small_cnn(shape=(3, 12, 10), classes=6):
    layers = [nn.Conv2d(shape[0], 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.3)]
    return lively(nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * shape[1] * shape[2], classes)))


def small_classifier(shape=(3, 12, 10), classes=6):
    torch.manual_seed(0)
    mean, std = [0.4, 0.5, 0.6][: shape[0]], [0.2, 0.25, 0.3][: shape[0]]
    return engine.Classifier(small_cnn(shape, classes), shape, mean, std)


def residual(*layers):
    return Apply(lambda x, branch: x + branch(x), nn.Sequential(*layers))


def concatenated(*branches):
    return Apply(lambda x, *parts: torch.cat([x, *(part(x) for part in parts)], 1), *branches)


def squeeze_excite(channels):
    gate = nn.Sequential(nn.Linear(channels, 4), nn.ReLU(), nn.Linear(4, channels), nn.Sigmoid())
    return Apply(lambda x, gate: x * gate(x.mean((2, 3))).view(-1, channels, 1, 1), gate)


def channels_last_block(x, norm, widen, narrow):
    y = narrow(F.gelu(widen(norm(x.permute(0, 2, 3, 1))))) * torch.linspace(0.5, 2, x.shape[1], device=x.device)
    return y.permute(0, 3, 1, 2)


def shuffled_halves(x, convolution):
    kept, changed = x.chunk(2, 1)
    y = torch.cat([kept, convolution(changed).relu()], 1)
    return y.view(y.size(0), 2, -1, *y.shape[2:]).transpose(1, 2).contiguous().view(y.shape)


def with_head(shape, *layers):
    body = nn.Sequential(*layers, nn.Flatten()).eval()
    return lively(nn.Sequential(body, nn.Linear(body(torch.zeros(2, *shape)).shape[1], 5)))


SHAPE = (3, 9, 8)
NETWORKS = {
    "residual": lambda: with_head(
        SHAPE, nn.Conv2d(3, 64, 3, 2, 1), nn.BatchNorm2d(64), nn.ReLU(True), nn.MaxPool2d(2, ceil_mode=True),
        residual(nn.Conv2d(64, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, (3, 1), padding=(1, 0))), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
    ),
    "dense": lambda: with_head(
        SHAPE, nn.Conv2d(3, 16, 2, 2), concatenated(nn.Conv2d(16, 16, 1)), nn.BatchNorm2d(32), nn.ReLU(),
        concatenated(nn.Conv2d(32, 5, 1), nn.Conv2d(32, 3, 2, padding=1, dilation=2)), nn.BatchNorm2d(40), nn.Sigmoid(),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    ),
    "mobile": lambda: with_head(
        SHAPE, nn.ZeroPad2d((0, 1, 1, 0)), nn.Conv2d(3, 96, 2, 2), nn.Hardswish(), nn.Conv2d(96, 96, 2, groups=96),
        nn.SiLU(), squeeze_excite(96), nn.Conv2d(96, 160, 1, groups=4), nn.ReLU6(), nn.AdaptiveMaxPool2d(1),
    ),
    "activations": lambda: with_head(
        SHAPE, nn.Conv2d(3, 4, 3, 3), *(residual(activation) for activation in ACTIVATIONS[2:])
    ),
    "layouts": lambda: with_head(
        SHAPE, nn.Conv2d(3, 40, 2),
        residual(Apply(channels_last_block, nn.LayerNorm(40), nn.Linear(40, 7), nn.Linear(7, 40))),
        Apply(shuffled_halves, nn.Conv2d(20, 20, 1)), Apply(lambda x: F.pad(x[:, :, ::2, 1::3], (0, 0, 0, 0, 3, 2))),
        nn.Sigmoid(), Apply(lambda x: x.permute(0, 2, 3, 1)),
    ),
    "defended": lambda: with_head(
        SHAPE, Apply(lambda x: F.pad((8 * x).round().flip(3) / 8, (2, 1, 1, 0), "reflect")),
        nn.Conv2d(3, 16, 3, 2), nn.ReLU(),
    ),
    "tail": lambda: with_head(
        SHAPE, nn.Conv2d(3, 6, 3, 2), nn.ReLU(), residual(nn.Conv2d(6, 6, 1), nn.GroupNorm(2, 6)), nn.Conv2d(6, 4, 2)
    ),
}  # fmt: skip


def random_network(seed):
    """A network of random layers and sizes, and its input shape."""
    torch.manual_seed(seed)
    pick = random.Random(seed)
    shape = (pick.randint(1, 4), pick.randint(5, 23), pick.randint(5, 23))

    def pair(low, high):
        return pick.randint(low, high), pick.randint(low, high)

    def convolution(c):
        groups = pick.choice([1, 1, *(g for g in (2, 3, 4, c) if c % g == 0)])
        outputs = groups * pick.choice([1, 2] if groups > 4 else [1, 5, 16, 24, 48, 70, 144])
        return nn.Conv2d(c, outputs, pair(1, 4), pair(1, 3), pair(0, 2), pair(1, 2), groups, pick.random() < 0.5)

    def same(c, outputs):
        return nn.Conv2d(c, outputs, pair(1, 4), padding="same", dilation=pair(1, 2))

    def activation(_):
        return pick.choice([nn.ReLU(), pick.choice(ACTIVATIONS)])

    makers = [
        convolution, convolution, convolution, activation, activation, activation, nn.BatchNorm2d, squeeze_excite,
        lambda c: nn.MaxPool2d(pair(2, 3), pair(1, 3), pair(0, 1), pair(1, 2), ceil_mode=pick.random() < 0.5),
        lambda c: nn.AvgPool2d(pair(2, 3), pair(1, 3), pair(0, 1), *map(bool, pair(0, 1)), pick.choice([None, 3])),
        lambda c: nn.AdaptiveAvgPool2d(pair(1, 7)),
        lambda c: residual(same(c, c), activation(c), nn.BatchNorm2d(c)),
        lambda c: nn.Sequential(
            concatenated(same(c, outputs := pick.choice([3, 32]))), nn.BatchNorm2d(c + outputs), activation(c)
        ),
        lambda c: nn.ZeroPad2d((*pair(-1, 2), *pair(0, 2))),
        lambda c: Apply(lambda x: (x * 0.5 - 0.1) / 1.5 + x * F.sigmoid(x)),
    ]  # fmt: skip
    layers, x = [], torch.rand(2, *shape)
    while len(layers) < 7:
        layer = pick.choice(makers)(x.shape[1]).eval()
        try:
            y = layer(x.clone())
        except RuntimeError:  # the map is too small for it
            continue
        if y.numel() and y.isfinite().all() and y.shape[1] < 400:
            layers.append(layer)
            x = y
    return with_head(shape, *layers), shape
