"""Exact evaluators for a vision transformer.

Both embed only the changed token, reuse the first block's other queries, keys and values, and finish the
last block only for the tokens that the head reads.
"""

import abc
import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels.climb.advance import Kept
from ..job import Job
from ..protocol import EditEvaluator
from ..runtimes import DTYPES, compiled
from ..waves import fit_dense_wave
from .blocks import Block, Linear, Norm
from .plan import TokenPlan
from .products import Products, plain_product

Journal = dict[Linear, tuple[Tensor, Tensor]]  # each linear layer's input and output


class _TokenEvaluator(EditEvaluator):
    def __init__(self, plan: TokenPlan, rows: int, copies: int, dtype: torch.dtype) -> None:
        self._plan, self._copies, self._dtype = plan, copies, dtype
        self.wave_size = rows
        self.batch_size = rows * copies

    def begin(self, images: Tensor, targets: Tensor) -> Tensor:
        self._canvas = images.flatten(1).T
        self._rows = torch.arange(len(images), device=images.device)
        self._tokens = self._plan.embed(images)
        self._levels = torch.arange(self._copies, device=images.device)[:, None]
        self._state = [part.repeat(self._copies, 1, 1, 1) for part in self._first_block(self._tokens)]
        return self._logits(1, fresh=True)

    def depth(self, climbing: Tensor, acceptance: float) -> int:
        return self._copies

    def query(self, index: Tensor, value: Tensor) -> Tensor:
        self._token, change = self._plan.token_change(index, value - self._canvas.gather(0, index.clamp(min=0)))
        self._changed = self._tokens[self._rows, self._token] + change
        self._new = self._first_block(self._changed)
        places = (self._levels[: len(index)], self._rows, self._token)
        old = [part[places] for part in self._state]
        self._write(places, self._new)
        logits = self._logits(len(index), fresh=False)
        self._write(places, old)
        return logits

    def commit(self, kept: Kept) -> None:
        chosen = (kept.depth.clamp(min=0), self._rows)
        keep = (kept.depth >= 0)[:, None]
        place = (self._rows, self._token[chosen])
        self._tokens[place] = self._changed[chosen].where(keep, self._tokens[place])
        values = [new[chosen].where(keep, part[0][place]) for new, part in zip(self._new, self._state, strict=True)]
        self._write((self._levels, *place), values)

    def _first_block(self, tokens: Tensor) -> list[Tensor]:
        block = self._plan.blocks[0]
        tokens = self._plan.enter(tokens)
        return [tokens.to(self._dtype), plain_product(block.qkv, block.norm(tokens)).to(self._dtype)]

    def _write(self, places: tuple[Tensor, ...], values: list[Tensor]) -> None:
        for part, value in zip(self._state, values, strict=True):
            part[places] = value

    @abc.abstractmethod
    def _logits(self, depth: int, fresh: bool) -> Tensor: ...


class DenseTokenEvaluator(_TokenEvaluator):
    """The rest is an ordinary pass; on a GPU, a compiled one."""

    def __init__(self, job: Job, plan: TokenPlan, precision: str) -> None:
        dtype = DTYPES[precision]
        on_gpu = job.device.type == "cuda"
        rows, depth, self.burst = fit_dense_wave(job, dtype)
        super().__init__(plan, rows, depth, dtype)
        self.capturable = on_gpu
        self.note = "transformer, with tokens reused"
        rest = dataclasses.replace(plan, blocks=[_converted(block, dtype) for block in plan.blocks])
        product = plain_product if on_gpu else Products(dtype)
        self._run: Callable[..., Tensor] = lambda x, qkv: rest.logits(rest.run(x, qkv, product))
        if on_gpu:
            self._run = compiled(self._run, freezing=False)

    def _logits(self, depth: int, fresh: bool) -> Tensor:
        # Always every level, so that the compiler sees one shape.
        return self._run(*(part.flatten(0, 1) for part in self._state))[: depth * len(self._rows)]


class DeltaTokenEvaluator(_TokenEvaluator):
    """Each linear layer multiplies, in bf16, only its input's difference from the current image's.

    Rounding is then relative to the difference. Everything else is fp32, as in a plain pass.
    """

    note = "transformer, with tokens reused and linear layers on Δ"
    tolerance = 2e-3

    def __init__(self, job: Job, plan: TokenPlan) -> None:
        super().__init__(plan, 1, job.speculation or 1, torch.float32)  # one image's tokens fill the cores' caches
        self._product = Products(torch.bfloat16, bias=False)
        self._base: Journal = {}

    def commit(self, kept: Kept) -> None:
        super().commit(kept)
        if (depth := int(kept.depth)) >= 0:
            self._base = self._journals[depth]

    def _logits(self, depth: int, fresh: bool) -> Tensor:
        self._journals: list[Journal] = []

        def product(layer: Linear, x: Tensor) -> Tensor:
            if fresh:
                y = plain_product(layer, x)
            else:
                base_input, base_output = self._base[layer]
                y = self._product(layer, x - base_input).float().add_(base_output)
            self._journals[-1][layer] = x, y
            return y

        logits = []
        for level in range(depth):
            self._journals.append({})
            logits.append(self._plan.logits(self._plan.run(self._state[0][level], self._state[1][level], product)))
        if fresh:
            self._base = self._journals[0]
        return torch.cat(logits)


def _converted(block: Block, dtype: torch.dtype) -> Block:
    def linear(layer: Linear) -> Linear:
        return Linear(layer.weight.to(dtype), layer.bias.to(dtype))

    def norm(layer: Norm) -> Norm:
        weight, bias = (None if part is None else part.to(dtype) for part in (layer.weight, layer.bias))
        return Norm(weight, bias, layer.epsilon)

    attention = block._replace(norm=norm(block.norm), qkv=linear(block.qkv), project=linear(block.project))
    return attention._replace(
        second_norm=norm(block.second_norm), expand=linear(block.expand), contract=linear(block.contract)
    )
