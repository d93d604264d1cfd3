"""CPPN genomes in flat arrays, their checking, and their mutation in C++."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import _native
from ...errors import SpoofError
from ..dispatch import buffers

MAX_NODES: int = _native.MAX_NODES
MAX_LINKS: int = _native.MAX_LINKS
INPUTS = 4
MAX_OUTPUTS = 64
MAX_WEIGHT = 10

_ARRAYS = {
    "nodes": (torch.int32, ()),
    "links": (torch.int32, ()),
    "activations": (torch.uint8, (MAX_NODES,)),
    "sources": (torch.uint8, (MAX_LINKS,)),
    "targets": (torch.uint8, (MAX_LINKS,)),
    "weights": (torch.float32, (MAX_LINKS,)),
}


@dataclass(eq=False, repr=False)
class Genomes:
    """A row each. Nodes 0 to 3 are x, y, the distance from the centre and 1; then the outputs; then the rest."""

    outputs: int
    nodes: Tensor  # how many of the row's activations count
    links: Tensor  # and how many of its sources, targets and weights
    activations: Tensor  # 0: sine, 1: sigmoid, 2: Gaussian, 3: clipped linear
    sources: Tensor
    targets: Tensor
    weights: Tensor

    @classmethod
    def blank(cls, count: int, outputs: int) -> Genomes:
        if outputs > MAX_OUTPUTS:
            raise SpoofError(f"a CPPN paints at most {MAX_OUTPUTS} channels, not {outputs}")
        genomes = cls(
            outputs,
            *(torch.zeros(count, *shape, dtype=kind, device="cpu") for kind, shape in _ARRAYS.values()),
        )
        genomes.nodes += INPUTS + outputs
        return genomes

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Genomes:
        if missing := [name for name in ("outputs", *_ARRAYS) if f"genomes.{name}" not in tensors]:
            raise SpoofError(f"the genomes are damaged: they have no {missing[0]}")
        return cls(int(tensors["genomes.outputs"]), *(tensors[f"genomes.{name}"] for name in _ARRAYS)).checked()

    def to_tensors(self) -> dict[str, Tensor]:
        arrays = {
            "outputs": torch.tensor(self.outputs, device="cpu"),
            **dict(zip(_ARRAYS, self.arrays(), strict=True)),
        }
        return {f"genomes.{name}": array for name, array in arrays.items()}

    def arrays(self) -> list[Tensor]:
        return [getattr(self, name) for name in _ARRAYS]

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, rows: Any) -> Genomes:
        # A plain slice stays a view: a gather would wake torch's threads, which then spin against the model's.
        plain = isinstance(rows, slice) and rows.step is None
        chosen = rows if plain else torch.arange(len(self), device="cpu")[rows].view(-1)
        return Genomes(self.outputs, *(array[chosen] for array in self.arrays()))

    def __setitem__(self, rows: Tensor, others: Genomes) -> None:
        for array, other in zip(self.arrays(), others.arrays(), strict=True):
            array[rows] = other

    def __repr__(self) -> str:
        return f"<{len(self)} CPPN genomes with {self.outputs} outputs>"

    def edges(self, row: int) -> list[tuple[int, int, float]]:
        columns = (array[row, : self.links[row]].tolist() for array in (self.sources, self.targets, self.weights))
        return list(zip(*columns, strict=True))

    def checked(self) -> Genomes:
        """Native code trusts its genomes, so all that come from outside pass through here."""
        if not (isinstance(self.outputs, int) and 1 <= self.outputs <= MAX_OUTPUTS):
            raise SpoofError(f"the genomes are damaged: they have {self.outputs!r} outputs")
        for (name, (kind, shape)), array in zip(_ARRAYS.items(), self.arrays(), strict=True):
            if not isinstance(array, Tensor) or (array.dtype, array.shape) != (
                kind,
                (self.nodes.numel(), *shape),
            ):
                raise SpoofError(f"the genomes are damaged: {name} must be {kind}, shaped {('N', *shape)}")
        own = Genomes(self.outputs, *(array.detach().cpu().contiguous() for array in self.arrays()))
        for row in range(len(own)):
            if fault := own._fault(row):
                raise SpoofError(f"genome {row} is damaged: {fault}")
        return own

    def _fault(self, row: int) -> str | None:
        nodes = int(self.nodes[row])
        links = int(self.links[row])
        if not (INPUTS + self.outputs <= nodes <= MAX_NODES and 0 <= links <= MAX_LINKS):
            return f"it claims {nodes} nodes and {links} links, where the limits are {MAX_NODES} and {MAX_LINKS}"
        if self.activations[row].max() > 3:
            return "an activation is not one of 0 to 3"
        graph: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
        for source, target, weight in self.edges(row):
            if not (source < nodes and INPUTS <= target < nodes) or INPUTS <= source < INPUTS + self.outputs:
                return f"no link can lead from node {source} to node {target}"
            if not abs(weight) <= MAX_WEIGHT:
                return f"a weight is {weight}, outside ±{MAX_WEIGHT}"
            graph.add(target, source)
        try:
            graph.prepare()
        except graphlib.CycleError as error:
            return f"its links form a cycle through nodes {error.args[1][:-1]}"
        return None


def mutate_genomes_(
    pool: Any, archive: Genomes, parents: Tensor, offspring: Genomes, seed: int, generation: int
) -> None:
    """Fill `offspring` with mutants of the archive's `parents`; in generation 0, with new genomes."""
    elites, children = (buffers(*genomes.arrays()) for genomes in (archive, offspring))
    pool.mutate(elites, parents.numpy(), children, offspring.outputs, seed, generation)
