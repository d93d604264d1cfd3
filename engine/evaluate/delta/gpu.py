"""Runs a plan with the Triton kernels. A pass reads nothing back, so it can be replayed as a CUDA graph."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.delta.channelwise import Norm, Operation, Proposals, Taps, channelwise_
from ...kernels.delta.commit import Commit, commit_, list_commits
from ...kernels.delta.convolve import Filter, Tiling, convolve_, pack_filter, tilings_on
from ...kernels.delta.stage import write_base_
from ...kernels.delta.weigh import weigh_
from ...kernels.delta.windows import lay_out_
from ...models.modes import arithmetic
from .gpu_memory import STORAGE, allocate, geometries_of, largest_window, measure_units, recomputable, window_values
from .plan import Kind, Plan, Slopes, Stage, channel_vector
from .reference import bases_of

_REBUILD_BATCH = 32


class GpuExecutor:
    def __init__(self, plan: Plan, precision: str, rows: int, slots: int, samples: Tensor) -> None:
        """`samples` are images on the device, to measure how large differences get."""
        self.plan, self.precision, self.device = plan, precision, samples.device
        self._layout, self.buffers = allocate(plan, precision, measure_units(plan, samples), rows, slots, self.device)
        self._windows = [largest_window(plan, number) for number in range(len(plan.stages))]
        self._work = [self._prepare(number, stage) for number, stage in enumerate(plan.stages)]
        self.rows, self.slots = rows, slots
        self.recomputable = recomputable(plan, precision)
        convolutions = [number for number, work in enumerate(self._work) if isinstance(work, Filter)]
        self.tilings = {number: self.tilings_for(number)[0] for number in convolutions}
        self.keep_journals(False)

    def keep_journals(self, keep: bool) -> None:
        """Whether even the stages that a commit could compute again write a journal."""
        for number in self.recomputable:
            size = self.slots * window_values(self.plan, number)
            journal = torch.zeros(size, dtype=STORAGE[self.precision], device=self.device) if keep else None
            self.buffers[number] = self.buffers[number]._replace(journal=journal)
        commits = []
        for stage, out, work in zip(self.plan.stages, self.buffers, self._work, strict=True):
            if stage.keeps_base and out.journal is None:
                assert isinstance(work, Filter)
                commits.append(Commit(out, work, *(self.buffers[source] for source in stage.inputs)))
            elif stage.keeps_base:
                commits.append(Commit(out))
        self._commits = list_commits(commits)

    def rebuild(self, images: Tensor) -> list[Tensor]:
        self.rows = len(images)
        return self.rebuild_rows(torch.arange(len(images), device=self.device), images)

    def rebuild_rows(self, rows: Tensor, images: Tensor) -> list[Tensor]:
        """The outputs are those of all its rows."""
        with arithmetic(self.device):
            for first in range(0, len(images), _REBUILD_BATCH):
                part = images[first : first + _REBUILD_BATCH].contiguous(memory_format=torch.channels_last)
                for number, value in bases_of(self.plan, part):
                    write_base_(self.buffers[number], rows[first : first + len(part)], value.permute(0, 2, 3, 1))
        return [self._base(number).clone() for number in self.plan.outputs]

    def take_windows(self, plan: Plan) -> None:
        """Of a plan with the same stages and `pixel_windows`, and no larger windows than it was made for."""
        self.plan = plan
        self._windows = [largest_window(plan, number) for number in range(len(plan.stages))]
        self._layout.reach.copy_(torch.from_numpy(geometries_of(plan)[0]))

    def propagate(self, index: Tensor, change: Tensor) -> list[Tensor]:
        self._lay_out(index, change)
        for number in range(len(self._work)):
            self.run_stage(number)
        return [self._output(number, *index.shape) for number in self.plan.outputs]

    def take_slopes(self, slopes: list[Slopes]) -> None:
        """They take the place of `rebuild`. Every journal must be kept."""
        self._weights = []
        for out, maps in zip(self.buffers, slopes, strict=True):
            base, *weights = (None if values is None else values.permute(0, 2, 3, 1).contiguous() for values in maps)
            self._weights.append(weights)
            if base is not None:
                write_base_(out, slice(len(base)), base)

    def estimate(self, index: Tensor, change: Tensor) -> Tensor:
        self.rows = index.shape[1]
        self._lay_out(index, change)
        gains = change.new_zeros(index.shape)
        for number, (out, (before, after)) in enumerate(zip(self.buffers, self._weights, strict=True)):
            self.run_stage(number)
            for stored, weights, sign in ((out.journal, before, -1.0), (out.delta, after, 1.0)):
                if weights is not None:
                    assert stored is not None
                    weigh_(gains, out, stored, weights, sign)
        return gains

    def commit(self, depth: Tensor) -> None:
        commit_(self._commits, depth)

    def run_stage(self, number: int) -> None:
        stage, out, work = self.plan.stages[number], self.buffers[number], self._work[number]
        addend = None if stage.addend is None else self.buffers[stage.addend]
        sizes = (self.rows, self._proposals[0].numel() * self._windows[number])
        if isinstance(work, Filter):
            source = self.buffers[stage.sources[0]]
            tf32 = self.precision == "tf32"
            convolve_(out, source, addend, work, stage.activation, *sizes, self.tilings[number], tf32)
            return
        for operation in work:
            ready = operation._replace(second=self._proposals) if stage.kind is Kind.INPUT else operation
            channelwise_(out, ready, addend, stage.activation, *sizes)

    def operand_type(self, number: int) -> torch.dtype:
        """What a convolution multiplies."""
        source = self.buffers[self.plan.stages[number].sources[0]]
        return STORAGE[self.precision] if source.coarse is None else torch.float8_e4m3fn

    def tilings_for(self, number: int) -> list[Tiling]:
        """Those that fit in registers, the default first."""
        out = self.buffers[number]
        tilings = tilings_on(self.device)
        # fp8 holds two tiles of sums and fp32 has wider operands. An fp8 unit is that of a whole block's channels.
        if self.operand_type(number).itemsize != 2:
            return [tiling for tiling in tilings if tiling.positions <= 8 * tiling.warps]
        fitting = [tiling for tiling in tilings if out.coarse is None or not tiling.registers]
        if self.plan.stages[number].activation and out.gate is None:  # the rule needs more than ReLU's few values
            return [tiling for tiling in fitting if tiling.positions <= 64]
        return fitting

    def _lay_out(self, index: Tensor, change: Tensor) -> None:
        self._proposals = Proposals(index, change.contiguous(), math.prod(self.plan.canvas_size), *self.plan.box)
        lay_out_(self._layout, index, *self.plan.canvas_size)

    def _prepare(self, number: int, stage: Stage) -> Filter | list[Operation]:
        out = self.buffers[number]
        sources = [self.buffers[source] for source in stage.sources]
        scale = channel_vector(stage.scale, 1.0, stage, self.device)
        if stage.kind is Kind.CONVOLUTION:
            assert stage.weight is not None
            dtype = self.operand_type(number)
            geometry = (*stage.stride, *stage.padding, *stage.dilation)
            return pack_filter(stage.weight.to(self.device), scale, stage.groups, geometry, sources[0], out, dtype)
        scale = F.pad(scale, (0, out.channels - len(scale)))
        if stage.kind is Kind.COPY:
            # The last piece runs on through the padding, which a shared buffer may have left dirty.
            starts = list(itertools.accumulate((self.plan.stages[s].shape[0] for s in stage.sources[:-1]), initial=0))
            counts = [end - start for start, end in itertools.pairwise([*starts, out.channels])]
            pieces = zip(sources, starts, counts, strict=True)
            return [Operation("copy", scale, source, None, start, count) for source, start, count in pieces]
        if stage.kind is Kind.INPUT:
            return [Operation("input", scale)]
        if stage.kind is Kind.PRODUCT:
            return [Operation("product", scale, sources[0], sources[1])]
        if stage.kind is Kind.NORM:
            return [Operation("norm", scale, sources[0], Norm(stage.shape[0], stage.epsilon))]
        if stage.channels is not None:
            channels = F.pad(stage.channels, (0, out.channels - stage.shape[0]), value=-1)
            return [Operation("gather", scale, sources[0], channels.to(self.device, torch.int32))]
        kind = "maximum" if stage.kind is Kind.MAXIMUM else "sum"
        return [Operation(kind, scale, sources[0], self._taps(stage, out.channels))]

    def _taps(self, stage: Stage, channels: int) -> Taps:
        (top, down), (left, across) = (self._taps_along(stage, axis) for axis in (0, 1))
        weights = None
        if stage.weight is not None:
            weights = F.pad(stage.weight.flatten(1).T, (0, channels - stage.shape[0])).to(self.device).contiguous()
        return Taps(top, left, down, across, weights, down.shape[1], across.shape[1], *stage.dilation)

    def _taps_along(self, stage: Stage, axis: int) -> tuple[Tensor, Tensor]:
        """For each output coordinate: the first input that it reads, and the share of each from there on."""
        first, last = (torch.from_numpy(ends.copy()) for ends in stage.reach(axis))
        shares = torch.ones(len(first), stage.kernel[axis], dtype=torch.float32, device="cpu")
        if stage.averaging:
            taps = torch.arange(int((last - first).max()) + 1, device="cpu")
            shares = F.pad(stage.averaging[axis], (0, len(taps))).gather(1, first[:, None] + taps)
        return first.to(self.device, torch.int32), shares.to(self.device)

    def _base(self, number: int) -> Tensor:
        base = self.buffers[number].base
        assert base is not None
        return base[: self.rows, ..., : self.plan.stages[number].shape[0]].permute(0, 3, 1, 2)

    def _output(self, number: int, depth: int, rows: int) -> Tensor:
        stage = self.buffers[number]
        assert stage.journal is not None
        channels = self.plan.stages[number].shape[0]
        if not self.plan.tail:  # the logits have one position, which a proposal may not reach
            _, _, height, width, first = stage.boxes[: depth * rows].unbind(1)
            reached = height * width
            values = stage.journal.view(-1, stage.channels)[first * reached, :channels]
            return (values * stage.unit).where(reached[:, None] > 0, 0)[..., None, None]
        top, left, height, width, first = stage.boxes[: depth * rows, :, None, None].unbind(1)
        down = torch.arange(stage.height, device=self.device)[:, None] - top
        across = torch.arange(stage.width, device=self.device) - left
        inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
        values = stage.journal.view(-1, stage.channels)[(first + down * width + across) * inside]
        delta = (values[..., :channels] * stage.unit).where(inside[..., None], 0).permute(0, 3, 1, 2)
        changed: Tensor = delta.unflatten(0, (depth, rows)) + self._base(number)
        return changed.flatten(0, 1)
