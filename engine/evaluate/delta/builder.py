"""Collects stages, fusing each operation into the stage before it where nothing else reads that."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...graph.nodes import Node
from ...kernels.delta.activation import Activation
from .no_rule import NoRule
from .plan import Kind, Pair, Stage

# For each element of one image's value, its place in the stage's C·H·W. A split has several, and a plain map none.
View = Tensor | list[Tensor] | None


class Map(NamedTuple):
    """A value of the graph that a stage computes."""

    stage: int
    exclusive: bool  # one operation reads it, and so may change the stage
    flat: bool = False  # seen as N×(C·H·W)
    view: View = None


class Builder:
    def __init__(self, shape: tuple[int, ...], mean: tuple[float, ...] | None, std: tuple[float, ...] | None) -> None:
        self.stages = [Stage(Kind.INPUT, shape)]
        self.origin: Node | None = None  # of the stages that are added next
        if mean and std:
            means, stds = (torch.tensor(values, dtype=torch.float64, device="cpu") for values in (mean, std))
            self.affine(Map(0, exclusive=True), 1 / stds, -means / stds)

    def shape(self, value: object, flat: bool | None = None) -> tuple[int, ...]:
        if not isinstance(value, Map) or flat not in (None, value.flat):
            raise NoRule
        return self.stages[value.stage].shape

    def add_stage(self, stage: Stage) -> int:
        stage.origin = self.origin
        self.stages.append(stage)
        return len(self.stages) - 1

    def affine(self, value: Map, scale: Tensor | None, bias: Tensor | None) -> int:
        number = self._extend(value, self.stages[value.stage].addend is None)
        stage = self.stages[number]
        if scale is not None:
            scale = scale.double().cpu()
            stage.scale = scale if stage.scale is None else stage.scale * scale
            stage.bias = None if stage.bias is None else stage.bias * scale
        if bias is not None:
            stage.bias = bias.double().cpu() + (0 if stage.bias is None else stage.bias)
        return number

    def add(self, first: Map, second: Map) -> int:
        earlier, later = sorted((first, second), key=lambda value: value.stage)
        number = self._extend(later, self.stages[later.stage].addend is None and earlier.stage != later.stage)
        self.stages[number].addend = earlier.stage
        return number

    def activate(self, value: Map, activation: Activation) -> int:
        number = self._extend(value)
        self.stages[number].activation = activation
        return number

    def resample(self, value: Map, size: tuple[int, ...], stride: Pair, padding: Pair) -> int:
        """Every `stride`th position, after that many zeros. Negative padding crops."""
        channels = self.shape(value)[0]
        ones = torch.ones(channels, 1, 1, 1, device="cpu")
        return self.add_stage(
            Stage(Kind.DEPTHWISE, (channels, *size), (value.stage,), ones, channels, (1, 1), stride, padding)
        )

    def gather(self, value: Map, channels: Tensor) -> Map:
        """These channels of the value's stage, in this order. −1 gives zeros."""
        count, *size = self.shape(value)
        if channels.equal(torch.arange(count, device="cpu")):
            return Map(value.stage, value.exclusive)
        stage = Stage(Kind.GATHER, (len(channels), *size), (value.stage,), channels=channels)
        return Map(self.add_stage(stage), exclusive=True)

    def expose(self, value: Map) -> int:
        """A stage whose base is this value, for others to read."""
        stage = self.stages[value.stage]
        number = value.stage if stage.activation is None else self._copy(value)
        self.stages[number].exposed = True
        return number

    def take_rising_activation(self, value: Map) -> Activation | None:
        """max(f(x)) is f(max(x)) if f never falls, which saves a base and most of f's work."""
        stage = self.stages[value.stage]
        if not (value.exclusive and stage.activation and stage.activation.never_falls):
            return None
        activation, stage.activation = stage.activation, None
        return activation

    def _extend(self, value: Map, fits: bool = True) -> int:
        stage = self.stages[value.stage]
        return value.stage if fits and value.exclusive and not stage.keeps_base else self._copy(value)

    def _copy(self, value: Map) -> int:
        return self.add_stage(Stage(Kind.COPY, self.shape(value), (value.stage,)))
