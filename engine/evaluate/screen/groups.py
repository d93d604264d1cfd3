"""For the grouped search: estimate a proposal's gain on a ViT from its own token alone, at about 1/200 of a pass.

The changed token goes through every block against the cached keys and values. In each, its new key and
value move every other token's attention output, and those moves are summed against the cached gradient.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import SpoofError
from ..backend import Backend
from ..job import Job
from ..probe import TOLERANCE, probe_images, require_close
from ..protocol import GroupScreen
from ..runtimes import DTYPES
from ..vit.blocks import Block, Linear
from ..vit.plan import TokenPlan, make_token_plan
from ..vit.products import Products, has_fast_bf16
from ..waves import even_wave_size


class Attention(NamedTuple):
    """One block's, for the current images. The first three are (rows, heads, tokens, width)."""

    q: Tensor
    k: Tensor
    v: Tensor
    gradient: Tensor  # of the score, by the attention's output
    log_total: Tensor  # of each query's softmax
    output_slope: Tensor  # gradient · output


class _Layer(torch.autograd.Function):
    """A linear layer whose backward pass is in low precision, and has no weight gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: Linear, forward: Products, backward: Products) -> Tensor:
        context.back = lambda gradient: backward(layer, gradient)
        return forward(layer, x).float()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return context.back(gradient).float(), None, None, None


class TokenScreen(GroupScreen):
    def __init__(self, job: Job, plan: TokenPlan, precision: str) -> None:
        on_gpu = job.device.type == "cuda"
        rough = torch.bfloat16 if on_gpu or has_fast_bf16() else torch.float32
        self._plan = plan
        self._exact = Products(DTYPES[precision])
        self._rough = Products(rough, bias=False)
        self._back = Products(rough, bias=False, transposed=True)
        self.note = "transformer, screened by the changed token"
        room = job.model.usual_batch() // 12 if on_gpu else 1  # the backward pass keeps every block
        self.wave_size = self.batch_size = even_wave_size(job.rows, job.batch_size or room)

    def begin(self, rows: int) -> None:
        self._rows = rows

    def score(self, images: Tensor) -> Tensor:
        self._seen: list[Tensor] = []
        self._layers: dict[Linear, tuple[Tensor, Tensor]] = {}

        def product(layer: Linear, x: Tensor) -> Tensor:
            y: Tensor = _Layer.apply(x, layer, self._exact, self._back)
            self._layers[layer] = x.detach(), y.detach()
            return y

        def attend(block: Block, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            output = block.attend(q, k, v).requires_grad_()
            self._seen += [q, k, v, output]
            return output

        with torch.enable_grad():
            self._tokens = self._plan.embed(images)
            first = self._plan.blocks[0]
            x = self._plan.enter(self._tokens)
            self._final = self._plan.run(x, product(first.qkv, first.norm(x)), product, attend)
            return self._plan.logits(self._final)

    def adopt(self, score: Tensor, chosen: Tensor, rows: Tensor) -> None:
        *gradients, slope = torch.autograd.grad(score, [*self._seen[3::4], self._final], torch.ones_like(score))
        fresh = [self._tokens, self._final.detach(), slope, *itertools.chain(*self._layers.values())]
        for number, (block, gradient) in enumerate(zip(self._plan.blocks, gradients, strict=True)):
            q, k, v, output = (part.detach() for part in self._seen[4 * number : 4 * number + 4])
            fresh += Attention(q, k, v, gradient, (q * block.scale @ k.mT).logsumexp(3), (gradient * output).sum(3))
        if len(rows) == self._rows:
            self._cache: list[Tensor] = fresh
            return
        for kept, part in zip(self._cache, fresh, strict=True):
            kept[rows] = part[chosen]

    def estimate(self, index: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        parts = iter(self._cache)
        tokens, final, slope = itertools.islice(parts, 3)
        layers = {layer: (next(parts), next(parts)) for layer in self._layers}
        token, moved = self._plan.token_change(index, change)
        own = (torch.arange(len(token), device=token.device)[:, None], token)

        def product(layer: Linear, x: Tensor) -> Tensor:
            base_input, base_output = layers[layer]
            return base_output[own] + self._rough(layer, x - base_input[own])

        x = self._plan.enter(tokens[own] + moved)
        gain = torch.zeros_like(change)
        for number, block in enumerate(self._plan.blocks):
            cached = Attention(*(next(parts) for _ in Attention._fields))
            q, k, v = block.split(product(block.qkv, block.norm(x)))
            gain += _effect_on_others(block, cached, token, k, v)
            if number == len(self._plan.blocks) - 1 and self._plan.read < tokens.shape[1]:
                return gain, token
            attended = _attend_as_changed(block, cached, token, q, k, v)
            x = block.after_attention(x, attended, product)
        return gain + (slope[own] * (x - final[own])).sum(2), token  # the head reads this token too


def _of_token(values: Tensor, token: Tensor) -> Tensor:
    return values.gather(2, token[:, None, :, None].expand(-1, values.shape[1], -1, values.shape[3]))


def _effect_on_others(block: Block, cached: Attention, token: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Query i's output becomes (o − p·v + p'·v') / (1 − p + p'), for its old and new weights on the token."""

    def pull(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        weight = (key * block.scale @ cached.q.mT).sub_(cached.log_total[:, :, None]).clamp_(max=30).exp_()
        return weight, (value @ cached.gradient.mT).sub_(cached.output_slope[:, :, None]).mul_(weight)

    (before, lost), (after, won) = pull(_of_token(cached.k, token), _of_token(cached.v, token)), pull(k, v)
    moves = won.sub_(lost).div_(after.sub_(before).add_(1).clamp_(min=1e-6)).sum(1)
    itself = torch.arange(moves.shape[2], device=token.device) == token[..., None]
    return moves.masked_fill_(itself, 0).sum(2)


def _attend_as_changed(block: Block, cached: Attention, token: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    place = token[:, None, :, None].expand(*q.shape[:3], 1)
    weights = (q @ cached.k.mT).scatter_(3, place, (q * k).sum(3, keepdim=True)).mul_(block.scale).softmax(3)
    return weights @ cached.v + weights.gather(3, place) * (v - _of_token(cached.v, token))


def _checked_screen(job: Job, precision: str) -> GroupScreen:
    if not (plan := job.model.plan(make_token_plan)):
        raise SpoofError('screen="groups" is for plain vision transformers: screen=True takes any network')
    screen = TokenScreen(job, plan, precision)
    images = probe_images(job, 1)
    require_close(screen.score(images).detach(), job.plain_logits(images), TOLERANCE[precision])
    job.model.probe_queries += 2
    return screen


def _refusal(job: Job, precision: str) -> str | None:
    if job.speculation:
        return "the grouped search is a path of its own: leave out speculation"
    if not job.model.is_module:
        return "the grouped search reads the model's gradients, and needs a torch module"
    return None


GROUPS = Backend(
    "delta",
    _checked_screen,
    _refusal,
    automatic=lambda job, precision: True,
    why_alone=lambda job: "screening was asked for",
    failure="{model} cannot be screened",
)
