"""Collects stages, fusing each operation into the stage before it where nothing else reads that."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.delta.activation import Activation
from .plan import Kind, Stage


class NoRule(Exception):
    """This use of the operation has no delta rule. Raised before any stage is changed."""


class Map(NamedTuple):
    """A value of the graph that a stage computes."""

    stage: int
    exclusive: bool  # one operation reads it, and so may change the stage
    flat: bool = False  # seen as N×(C·H·W)


class Builder:
    def __init__(self, shape: tuple[int, ...], mean: tuple[float, ...] | None, std: tuple[float, ...] | None) -> None:
        self.stages = [Stage(Kind.INPUT, shape)]
        if mean and std:
            means, stds = (torch.tensor(values, dtype=torch.float64, device="cpu") for values in (mean, std))
            self.affine(Map(0, exclusive=True), 1 / stds, -means / stds)

    def shape(self, value: object, flat: bool | None = None) -> tuple[int, ...]:
        if not isinstance(value, Map) or flat not in (None, value.flat):
            raise NoRule
        return self.stages[value.stage].shape

    def add_stage(self, stage: Stage) -> int:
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
        earlier, later = sorted((first, second))
        number = self._extend(later, self.stages[later.stage].addend is None and earlier.stage != later.stage)
        self.stages[number].addend = earlier.stage
        return number

    def activate(self, value: Map, activation: Activation) -> int:
        number = self._extend(value)
        self.stages[number].activation = activation
        return number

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
