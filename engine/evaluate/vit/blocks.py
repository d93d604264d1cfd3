"""A transformer's block as weights, whichever library built it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ...kernels.delta.activation import Activation


@dataclass(eq=False)
class Linear:
    weight: Tensor
    bias: Tensor


Product = Callable[[Linear, Tensor], Tensor]


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.epsilon)


class Block(NamedTuple):
    norm: Norm
    qkv: Linear
    heads: int
    scale: float
    project: Linear
    second_norm: Norm
    expand: Linear
    activation: Activation
    contract: Linear

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each (batch, heads, tokens, width)."""
        return tuple(qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind())

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, scale=self.scale)

    def after_attention(self, x: Tensor, attended: Tensor, product: Product) -> Tensor:
        x = x + product(self.project, attended.transpose(1, 2).flatten(2))
        hidden = self.activation(product(self.expand, self.second_norm(x)))
        return x + product(self.contract, hidden)
