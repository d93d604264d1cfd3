"""Any operation on one image, computed at a few elements only.

No operation has a rule here. Each is run on samples to see which form it has, and is then called itself.
Tensors are flat, and an index counts their elements in order.
"""

import contextlib
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...graph.nodes import Argument, Node, ScaledWeight, multiplied_out
from .no_rule import NoRule

Read = Callable[[Node, Tensor], Tensor]  # a source's values at an index
# For each element: the first canvas row that it depends on, minus the last, and the same for columns. ∞ if none.
Reach = Tensor

_SAMPLE = 4096  # elements on which an operation along an axis is tested; the other forms are tested on all
_LONGEST_AXIS = 128
# Through these, a NaN reaches every element that depends on it.
_FILTERS = ("conv", "upsample", "_upsample", "avg_pool", "adaptive_avg", "max_pool2d", "grid_sampler")
_PRODUCTS = ("linear", "matmul", "mm", "bmm", "einsum")


class Call:
    """A node with one tensor as its result. `known` has the values of the nodes that do not depend on the image."""

    def __init__(self, node: Node, known: Mapping[Node, Any]) -> None:
        self._part = node.args[1] if node.operation is operator.getitem else None
        self.node: Node = node if self._part is None else node.args[0]
        self.sources = [source for source in self.node.sources if source not in known]
        self._known = known

    def __call__(
        self, values: Mapping[Node, Tensor], change: Callable[[str, Argument], Argument] | None = None
    ) -> Tensor:
        """`change` may replace each other argument, given its name."""
        node = self.node
        edits = bool(node.schema and node.schema.is_mutable)

        def given(name: str, value: Argument) -> Argument:
            varies = isinstance(value, Node) and value in values
            value = tree_map_only(Node, lambda part: values.get(part, self._known.get(part)), value)
            value = tree_map_only(ScaledWeight, multiplied_out, value)
            value = change(name, value) if change and not varies else value
            return value.clone() if edits and isinstance(value, Tensor) else value

        args = map(given, node.arguments, node.args)
        result = node.operation(*args, **{name: given(name, value) for name, value in node.kwargs.items()})
        output: Tensor = result if self._part is None else result[self._part]
        return output


class Step(ABC):
    is_exact = True  # whether `at` gives the very bits of the whole operation

    @abstractmethod
    def at(self, index: Tensor, read: Read) -> Tensor: ...

    @abstractmethod
    def reach(self, reaches: Mapping[Node, Reach]) -> Reach: ...


class Elementwise(Step):
    def __init__(self, call: Call, samples: Mapping[Node, Tensor], result: Tensor, has_table: bool = False) -> None:
        """Constants are broadcast, unless one is a table that the image's values index."""
        self._call, self._shape, self._has_table = call, result.shape, has_table
        self._places = {
            source: None if sample.shape == result.shape else _counting(sample).expand(result.shape).flatten()
            for source, sample in samples.items()
        }
        self._constants: dict[str, Tensor] = {}

    def at(self, index: Tensor, read: Read) -> Tensor:
        def constant_at(name: str, value: Argument) -> Argument:
            if self._has_table or not isinstance(value, Tensor) or not value.ndim:
                return value
            if name not in self._constants:
                self._constants[name] = value.expand(self._shape).flatten()
            return self._constants[name][index]

        values = {node: read(node, index if place is None else place[index]) for node, place in self._places.items()}
        return self._call(values, constant_at)

    def reach(self, reaches: Mapping[Node, Reach]) -> Reach:
        parts = [reaches[node] if place is None else reaches[node][:, place] for node, place in self._places.items()]
        return torch.stack(parts).amin(0)


class Lookup(Elementwise):
    def __init__(self, call: Call, samples: Mapping[Node, Tensor], result: Tensor) -> None:
        super().__init__(call, samples, result, has_table=True)


class Rearrangement(Step):
    """Each element is one of a source's, or a constant."""

    def __init__(self, call: Call, samples: Mapping[Node, Tensor], result: Tensor) -> None:
        self._filling = result.flatten()
        self._origins: dict[Node, tuple[Tensor, Tensor]] = {}  # where it is the source, and of which element
        zeros = {source: torch.zeros_like(sample, dtype=torch.float64) for source, sample in samples.items()}
        unmarked = call(zeros).flatten()
        for source, sample in samples.items():
            marks = (call(zeros | {source: _counting(sample).double() + 1}).flatten() - unmarked).long()
            if not 0 <= marks.min() <= marks.max() <= sample.numel():
                raise NoRule
            self._origins[source] = marks > 0, (marks - 1).clamp(min=0)

    def at(self, index: Tensor, read: Read) -> Tensor:
        values = self._filling[index]
        for source, (is_origin, place) in self._origins.items():
            values = read(source, place[index]).to(values.dtype).where(is_origin[index], values)
        return values

    def reach(self, reaches: Mapping[Node, Reach]) -> Reach:
        parts = [
            reaches[node][:, place].where(is_origin, math.inf) for node, (is_origin, place) in self._origins.items()
        ]
        return torch.stack(parts).amin(0)


class AlongAxis(Step):
    """Such as a median, a sort or a mean, over a short axis or several that are adjacent."""

    def __init__(self, call: Call, samples: Mapping[Node, Tensor], result: Tensor) -> None:
        ((self._source, sample),) = samples.items()
        given = call.node.arguments["dim"]
        axes = sorted(axis % sample.ndim for axis in ([given] if isinstance(given, int) else given))
        self._call, self._axis = call, -1 if isinstance(given, int) else [-1]
        self._length = math.prod(sample.shape[axes[0] : axes[-1] + 1])
        self._inner = math.prod(sample.shape[axes[-1] + 1 :])
        self._results = result.numel() * self._length // sample.numel()  # for each line along the axis
        if self._length > _LONGEST_AXIS or not self._results:
            raise NoRule

    def at(self, index: Tensor, read: Read) -> Tensor:
        line, inner = index // self._inner, index % self._inner
        along = torch.arange(self._length, device=index.device)
        places = ((line // self._results * self._length)[:, None] + along) * self._inner + inner[:, None]
        lines = read(self._source, places.flatten()).view_as(places)
        results = self._call({self._source: lines}, lambda name, value: self._axis if name == "dim" else value)
        return results.reshape(len(index), -1).gather(1, (line % self._results)[:, None])[:, 0]

    def reach(self, reaches: Mapping[Node, Reach]) -> Reach:
        lines = reaches[self._source].view(4, -1, self._length, self._inner).amin(2, keepdim=True)
        return lines.expand(-1, -1, self._results, -1).flatten(1)


class Filter:
    """A resizing, a blur or the like. It is run on whole images, since no other order of its sums rounds alike."""

    def __init__(self, call: Call, samples: Mapping[Node, Tensor]) -> None:
        if not call.node.name.startswith(_FILTERS + _PRODUCTS) or len(samples) != 1:
            raise NoRule(call.node)
        self._call = call
        ((self._source, sample),) = samples.items()
        self._sample = sample if sample.is_floating_point() else sample.float()

    def reach(self, reaches: Mapping[Node, Reach]) -> Reach:
        """Sets to NaN what depends on each canvas row or column in turn."""
        bounds = []
        for first, minus_last in reaches[self._source].view(2, 2, *self._sample.shape):
            found = first.new_full((2, self._call({self._source: self._sample}).numel()), math.inf)
            for line in range(int(first.min()), 1 - int(minus_last.min())) if first.isfinite().any() else ():
                marked = self._sample.masked_fill((first <= line) & (minus_last <= -line), math.nan)
                reached = self._call({self._source: marked}).flatten().isnan()
                found = found.minimum(found.new_tensor([[line], [-line]]).where(reached, math.inf))
            bounds.append(found)
        return torch.cat(bounds)


def step_for(call: Call, values: Mapping[Node, Tensor], generator: torch.Generator) -> Step | Filter:
    """`values` are those of its sources for some image. They give only shapes, types and the range of integers."""
    samples = {source: _noise_like(values[source], generator) for source in call.sources}
    result = call(samples)
    shuffled = torch.randperm(result.numel(), generator=generator, device="cpu").to(result.device)
    # A constant that was taken for an element, or the reverse, shows on other values.
    others = {source: _noise_like(values[source], generator) for source in call.sources}
    for form in (Elementwise, Lookup, Rearrangement, AlongAxis):
        with contextlib.suppress(NoRule, RuntimeError, LookupError, TypeError, ValueError):
            step = form(call, others, call(others))
            index = shuffled[:_SAMPLE] if form is AlongAxis else shuffled
            expected = result.flatten()[index]
            found = step.at(index, lambda source, places: samples[source].flatten()[places])
            if found.shape == expected.shape and torch.allclose(found, expected, 1e-5, 1e-7, equal_nan=True):
                step.is_exact = form is not AlongAxis or found.equal(expected)
                return step
    return Filter(call, samples)


def _noise_like(value: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.rand(value.shape, generator=generator, device="cpu").to(value.device)
    if value.is_floating_point():
        return noise.to(value.dtype)
    low = int(value.min())
    return (low + noise * (max(int(value.max()), low + 1) + 1 - low)).floor().to(value.dtype)


def _counting(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).view(like.shape)
