"""A network as a short list of stages that carry a difference. The CPU and GPU executors share it."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...graph.nodes import Node
from ...kernels.delta.activation import Activation
from .preprocessing import Preprocessing, ranges_of

Pair = tuple[int, int]


class Kind(enum.IntEnum):
    """In the order of csrc/delta/stage.h."""

    INPUT = 0
    COPY = 1  # its sources, concatenated by channel
    CONVOLUTION = 2  # also a linear layer, whose kernel covers the whole map
    DEPTHWISE = 3
    AVERAGE = 4
    MAXIMUM = 5
    PRODUCT = 6  # of two maps, the second of which may be 1×1
    NORM = 7  # of each position's channels, to mean 0 and variance 1
    GATHER = 8  # some channels, in any order


@dataclass
class Stage:
    """`activation(operation(sources) · scale + bias + addend)`. Stages name each other by position."""

    kind: Kind
    shape: tuple[int, ...]  # C, H, W
    sources: tuple[int, ...] = ()
    weight: Tensor | None = None  # as conv2d takes it
    groups: int = 1
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)  # before the map; what follows it is implied by the shape
    dilation: Pair = (1, 1)
    averaging: tuple[Tensor, Tensor] | None = None  # for each axis, the weight of input i in output o, at [o, i]
    channels: Tensor | None = None  # for each output of a gather, its source's channel, or −1 for zeros
    epsilon: float = 0  # added to a norm's variance
    scale: Tensor | None = None
    bias: Tensor | None = None
    addend: int | None = None
    activation: Activation | None = None
    exposed: bool = False  # others read its base as its value, so it has no activation
    borrows_base: bool = False  # a copy whose base follows from its exposed sources'
    origin: Node | None = None

    @property
    def keeps_base(self) -> bool:
        """Whether its value before the activation is stored for the current image."""
        return self.exposed or (self.activation is not None and not self.borrows_base)

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.sources if self.addend is None else (*self.sources, self.addend)

    @property
    def unconvolved_inputs(self) -> tuple[int, ...]:
        return self.inputs[1:] if self.kind is Kind.CONVOLUTION else self.inputs

    def reach(self, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """The first and last input coordinate that each output coordinate reads."""
        if self.averaging:
            used = self.averaging[axis].cpu().numpy() != 0
            return used.argmax(1), used.shape[1] - 1 - used[:, ::-1].argmax(1)
        first = np.arange(self.shape[1 + axis]) * self.stride[axis] - self.padding[axis]
        return first, first + (self.kernel[axis] - 1) * self.dilation[axis]


class Slopes(NamedTuple):
    """One stage's maps, each N×C×H×W, for an estimate: the sum over all stages of Δ times its weights."""

    base: Tensor | None
    before: Tensor | None  # the weights of Δ before the activation, whose term is subtracted
    after: Tensor | None  # and of Δ after it, or where there is none


@dataclass
class Plan:
    stages: list[Stage]
    outputs: list[int]  # the logits' stage, or those that the tail reads
    preprocessing: Preprocessing | None = None  # between the canvas and the first stage
    tail: Callable[..., Tensor] | None = None  # the rest of the network, run densely on N×C×H×W values
    tail_start: Node | None = None
    tail_multiply_adds: int = 0

    @functools.cached_property
    def windows(self) -> list[list[np.ndarray]]:
        """`windows[stage][axis][p]` is the range [low, high) that a change at coordinate p can reach."""
        windows: list[list[np.ndarray]] = []
        for stage in self.stages:
            windows.append([self._window(stage, axis, windows) for axis in (0, 1)])
        return windows

    @property
    def pixel_windows(self) -> list[list[np.ndarray]]:
        """Those of a change to one pixel. Stages in which they are equal have equal `windows`."""
        return self.windows

    @property
    def canvas_size(self) -> tuple[int, int]:
        down, across = self.windows[0]
        return len(down), len(across)

    @property
    def canvas_values(self) -> int:
        """How many indices a proposal can have. Behind preprocessing, it names only a position."""
        return math.prod(self.canvas_size) * (self.stages[0].shape[0] - self.box[0] + 1)

    @property
    def box(self) -> tuple[int, ...]:
        """The shape of a proposal's change to the first stage."""
        return self.preprocessing.box if self.preprocessing else (1, 1, 1)

    def first_inputs(self, images: Tensor, batch_size: int) -> Tensor:
        if not self.preprocessing:
            return images
        return torch.cat([self.preprocessing.whole(part) for part in images.split(batch_size)]).contiguous()

    def changes(self, images: Tensor, index: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Proposals (depth, rows) as an executor takes them."""
        if self.preprocessing:
            change = self.preprocessing.changes(images, index, value)
            return index.where(index < 0, index % self.canvas_values), change
        return index, (value - images.flatten(1).T.gather(0, index.clamp(min=0)))[..., None, None, None]

    def finish(self, outputs: Sequence[Tensor], batch_size: int) -> Tensor:
        """The logits, by the tail."""
        assert self.tail
        parts = zip(*(output.split(batch_size) for output in outputs), strict=True)
        return torch.cat([self.tail(*part) for part in parts])

    def mean_positions(self, stage: int) -> float:
        return math.prod(float(np.diff(window).mean()) for window in self.windows[stage])

    def multiply_adds(self, windowed: bool) -> float:
        """For one query: over the windows, on average, or over whole maps."""
        return self.tail_multiply_adds + sum(self.stage_multiply_adds(i, windowed) for i in range(len(self.stages)))

    def stage_multiply_adds(self, number: int, windowed: bool) -> float:
        stage = self.stages[number]
        if stage.weight is None:
            return 0
        if not windowed:
            return stage.weight.numel() * math.prod(stage.shape[1:])
        spread = self.mean_positions(stage.sources[0]) / math.prod(stage.stride)
        return stage.weight.numel() * min(self.mean_positions(number), spread)

    def base_values(self) -> int:
        return sum(math.prod(stage.shape) for stage in self.stages if stage.keeps_base)

    def weight_values(self) -> int:
        return sum(stage.weight.numel() for stage in self.stages if stage.weight is not None)

    def share_buffers(self, needed: Callable[[int], bool]) -> list[int]:
        """A buffer number for each stage's Δ (−1 where none is `needed`), reused after its last reader."""
        last_read = {source: number for number, stage in enumerate(self.stages) for source in stage.inputs}
        busy_until: list[int] = []
        buffers = [-1] * len(self.stages)
        for number in filter(needed, range(len(self.stages))):
            free = [buffer for buffer, until in enumerate(busy_until) if until < number]
            buffers[number] = max(free, key=busy_until.__getitem__, default=len(busy_until))  # the warmest
            busy_until[buffers[number] : buffers[number] + 1] = [last_read.get(number, number)]
        return buffers

    def _window(self, stage: Stage, axis: int, known: list[list[np.ndarray]]) -> np.ndarray:
        size = stage.shape[1 + axis]
        if stage.kind is Kind.INPUT and self.preprocessing:
            return self.preprocessing.windows[axis]
        if stage.kind is Kind.INPUT:
            return np.arange(size, dtype=np.int32)[:, None] + np.array([0, 1], np.int32)
        first, last = stage.reach(axis)
        outputs = np.arange(size)
        touched = np.zeros((len(known[0][axis]), size), bool)
        for source in stage.sources:
            low, high = known[source][axis].T[:, :, None]
            broadcast = stage.kind is Kind.PRODUCT and self.stages[source].shape[1:] == (1, 1)
            touched |= (low < high) & (broadcast | ((first < high) & (last >= low)))
        if stage.addend is not None:
            low, high = known[stage.addend][axis].T[:, :, None]
            touched |= (low <= outputs) & (outputs < high)
        return ranges_of(touched)


def channel_vector(values: Tensor | None, default: float, stage: Stage, device: torch.device) -> Tensor:
    """A stage's scale or bias as an executor takes it."""
    filled = torch.tensor(default) if values is None else values
    return filled.to(device, torch.float32).expand(stage.shape[0]).contiguous()
