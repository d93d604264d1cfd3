"""Elementwise activations, and the rule that carries a difference through them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import jit, tl

# In the order of csrc/delta/stage.h, after "none".
FUNCTIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "relu": lambda x, a, b: x.relu(),
    "clamp": lambda x, a, b: x.clamp(a, b),
    "leaky_relu": lambda x, a, b: F.leaky_relu(x, a),
    "elu": lambda x, a, b: F.elu(x, a),
    "sigmoid": lambda x, a, b: x.sigmoid(),
    "tanh": lambda x, a, b: x.tanh(),
    "hardsigmoid": lambda x, a, b: F.hardsigmoid(x),
    "hardswish": lambda x, a, b: F.hardswish(x),
    "silu": lambda x, a, b: F.silu(x),
    "mish": lambda x, a, b: F.mish(x),
    "gelu": lambda x, a, b: F.gelu(x),
    "gelu_tanh": lambda x, a, b: F.gelu(x, approximate="tanh"),
}


class Activation(NamedTuple):
    name: str
    a: float = 0.0
    b: float = 0.0

    @property
    def never_falls(self) -> bool:
        sloped = self.name in ("leaky_relu", "elu") and self.a >= 0
        return sloped or self.name in ("relu", "clamp", "sigmoid", "tanh", "hardsigmoid")

    def __call__(self, x: Tensor) -> Tensor:
        return FUNCTIONS[self.name](x, self.a, self.b)

    def difference(self, base: Tensor, delta: Tensor) -> Tensor:
        """f(base + Δ) − f(base). ReLU's form has no cancellation, and gives exact zeros."""
        if self.name == "relu":
            return torch.where(base > 0, delta.maximum(-base), (base + delta).relu())
        return self(base + delta) - self(base)


@jit()
def _activate(x: tl.tensor, NAME: tl.constexpr, A: tl.constexpr, B: tl.constexpr) -> tl.tensor:
    if NAME == "clamp":
        y = tl.minimum(tl.maximum(x, A), B)
    elif NAME == "leaky_relu":
        y = tl.where(x > 0, x, A * x)
    elif NAME == "elu":
        y = tl.where(x > 0, x, A * (tl.exp(tl.minimum(x, 0.0)) - 1))
    elif NAME == "sigmoid":
        y = tl.sigmoid(x)
    elif NAME == "tanh":
        y = 2 * tl.sigmoid(2 * x) - 1
    elif NAME == "hardsigmoid":
        y = tl.minimum(tl.maximum(x + 3, 0.0), 6.0) * (1 / 6)
    elif NAME == "hardswish":
        y = x * tl.minimum(tl.maximum(x + 3, 0.0), 6.0) * (1 / 6)
    elif NAME == "silu":
        y = x * tl.sigmoid(x)
    elif NAME == "mish":
        grown = tl.exp(tl.minimum(x, 20.0))
        y = x * grown * (grown + 2) / (grown * (grown + 2) + 2)
    elif NAME == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        tl.static_assert(NAME == "gelu_tanh")
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return y


@jit()
def difference(base: tl.tensor, delta: tl.tensor, NAME: tl.constexpr, A: tl.constexpr, B: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        change = tl.where(base > 0, tl.maximum(delta, -base), tl.maximum(base + delta, 0.0))
    else:
        change = tl.where(delta == 0, 0.0, _activate(base + delta, NAME, A, B) - _activate(base, NAME, A, B))
    return change
