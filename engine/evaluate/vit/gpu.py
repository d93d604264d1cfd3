"""A vision transformer's differences in fp16, on a GPU.

Linear layers multiply Δ alone, on the vendor's kernels. Each norm, attention and activation keeps its input for the
current image. Every tensor has a power-of-two unit that keeps it inside fp16's range.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import SpoofError
from ...kernels.climb.advance import Kept
from ...kernels.delta.activate import activate
from ...kernels.delta.attention import attend
from ...kernels.delta.commit import Commit, commit_, list_commits
from ...kernels.delta.norm import add_and_norm
from ...kernels.delta.stage import Buffers, whole_maps, write_base_
from ...models.modes import arithmetic
from ..job import Job
from ..probe import extreme_images
from ..protocol import EditEvaluator
from ..waves import fit_gpu_wave
from .blocks import Linear, Norm
from .plan import TokenPlan
from .products import plain_product

_PEAK = 2048  # in units: 32 times below fp16's largest value, and its smallest step is finer than fp32's
_REBUILD_BATCH = 32


class _Values(NamedTuple):
    """One half of a block, for some images: norm, linear layer, attention or activation, and linear layer."""

    stream: Tensor
    normed: Tensor
    widened: Tensor
    mixed: Tensor
    branch: Tensor


class _Half:
    def __init__(self, norm: Norm, first: Linear, second: Linear, sample: _Values, rows: int, slots: int) -> None:
        stream_unit, normed_unit, widened_unit, mixed_unit, branch_unit = map(_unit_of, sample)
        self.stream_unit, self.mixed_unit, self.branch_unit = stream_unit, mixed_unit, branch_unit
        device = sample.stream.device
        self.stream = whole_maps(rows, slots, sample.stream.shape[1], sample.stream.shape[2], stream_unit, device)
        self.widened = whole_maps(rows, slots, sample.widened.shape[1], sample.widened.shape[2], widened_unit, device)
        self.epsilon, self.tokens_out = norm.epsilon, sample.branch.shape[1]
        self.gain = (torch.ones_like(first.weight[0]) if norm.weight is None else norm.weight) / normed_unit
        self.widen = (first.weight * (normed_unit / widened_unit)).half().T
        self.narrow = (second.weight * (mixed_unit / branch_unit)).half().T


class HalfTokenEvaluator(EditEvaluator):
    capturable = True
    note = "transformer, on Δ in Triton kernels"

    def __init__(self, job: Job, plan: TokenPlan) -> None:
        self._plan = plan
        samples = _forward(plan, extreme_images(job))[0]
        kept = sum(half.stream[0].numel() + half.widened[0].numel() for half in samples)
        kept += 2 * plan.black_tokens.numel() if plan.entry_norm else 0  # the embedded tokens, in fp32
        passing = max(sum(value[0].numel() for value in half) for half in samples)
        self.wave_size, self._depth, self.burst = fit_gpu_wave(
            job, 4 * kept, 2 * kept + 8 * passing, job.model.multiply_adds
        )
        layers = []
        for block in plan.blocks:
            layers += [(block.norm, block.qkv, block.project), (block.second_norm, block.expand, block.contract)]
        self.batch_size = self.wave_size * self._depth
        sizes = (self.wave_size, self.batch_size)
        self._halves = [_Half(*parts, sample, *sizes) for parts, sample in zip(layers, samples, strict=True)]
        self._commits = list_commits([Commit(stage) for half in self._halves for stage in (half.stream, half.widened)])

    def begin(self, images: Tensor, targets: Tensor) -> Tensor:
        self._canvas = images.flatten(1).T
        finals = []
        for first in range(0, len(images), _REBUILD_BATCH):
            rows = slice(first, min(first + _REBUILD_BATCH, len(images)))
            halves, final = _forward(self._plan, images[rows])
            for half, values in zip(self._halves, halves, strict=True):
                write_base_(half.stream, rows, values.stream[:, None])
                write_base_(half.widened, rows, values.widened[:, None])
            finals.append(final)
        gates = [stage.gate for half in self._halves for stage in (half.stream, half.widened)]
        ends = torch.stack([end for gate in gates if gate is not None for end in gate[: len(images)].aminmax()])
        if ends.abs().max() >= torch.finfo(torch.float16).max:
            raise SpoofError('the model\'s values on these images overflow fp16: pass precision="fp32"')
        self._final = torch.cat(finals)
        if self._plan.entry_norm:
            self._rows = torch.arange(len(images), device=images.device)
            with arithmetic(images.device):
                self._tokens = torch.cat([self._plan.embed(part) for part in images.split(_REBUILD_BATCH)])
        return self._plan.logits(self._final)

    def depth(self, climbing: Tensor, acceptance: float) -> int:
        return self._depth

    def query(self, index: Tensor, value: Tensor) -> Tensor:
        token, change = self._plan.token_change(index, value - self._canvas.gather(0, index.clamp(min=0)))
        if norm := self._plan.entry_norm:
            before = self._tokens[self._rows, token]
            self._token = token
            self._changed = before + change
            change = norm(self._changed) - norm(before)
        depth, rows = index.shape
        unit = self._halves[0].stream_unit
        stream = change.new_zeros((depth * rows, *self._plan.black_tokens.shape), dtype=torch.float16)
        places = token.view(-1, 1, 1).expand(-1, 1, stream.shape[2])
        branch = stream.scatter(1, places, (change / unit).half().flatten(0, 1)[:, None])
        units = (unit, unit)
        for number, half in enumerate(self._halves):
            block = self._plan.blocks[number // 2]
            normed = add_and_norm(half.stream, (stream, branch), units, half.gain, half.epsilon, rows)
            stream, widened = _journal(half.stream, depth * rows), _journal(half.widened, depth * rows)
            torch.mm(normed.flatten(0, 1), half.widen, out=widened.flatten(0, 1))
            if number % 2:
                mixed = activate(half.widened, widened, block.activation, half.mixed_unit, rows)
            else:
                mixed = attend(half.widened, widened, block.heads, block.scale, half.tokens_out, half.mixed_unit, rows)
            branch = mixed @ half.narrow
            units = (half.stream_unit, half.branch_unit)
        moved = stream.float() * units[0] + branch.float() * units[1]
        self._candidates = self._final + moved.unflatten(0, (depth, rows))
        return self._plan.logits(self._candidates.flatten(0, 1))

    def commit(self, kept: Kept) -> None:
        commit_(self._commits, kept.depth)
        self._final.copy_(kept.chosen(self._candidates, self._final))
        if self._plan.entry_norm:
            place = (self._rows, self._token[kept.depth.clamp(min=0), self._rows])
            self._tokens[place] = kept.chosen(self._changed, self._tokens[place])


def fits_half_kernels(plan: TokenPlan) -> bool:
    """The kernels move eight channels at a time."""
    layers = [layer for block in plan.blocks for layer in (block.qkv, block.expand)]
    return all(size % 8 == 0 for layer in layers for size in layer.weight.shape)


def _forward(plan: TokenPlan, images: Tensor) -> tuple[list[_Values], Tensor]:
    """A plain pass: the values in each half of each block, and the tokens that the head reads."""
    seen: list[Tensor] = []

    def product(layer: Linear, x: Tensor) -> Tensor:
        seen.extend((x, plain_product(layer, x)))
        return seen[-1]

    with arithmetic(images.device):
        stream = plan.enter(plan.embed(images))
        first = plan.blocks[0]
        final = plan.run(stream, product(first.qkv, first.norm(stream)), product)
    halves = []
    for start in range(0, len(seen), 4):
        halves.append(_Values(stream, *seen[start : start + 4]))
        stream = stream[:, : halves[-1].branch.shape[1]] + halves[-1].branch
    return halves, final


def _unit_of(sample: Tensor) -> float:
    return float(2.0 ** round(math.log2((float(sample.abs().max()) or 1) / _PEAK)))


def _journal(stage: Buffers, slots: int) -> Tensor:
    assert stage.journal is not None
    return stage.journal.view(-1, stage.width, stage.channels)[:slots]
