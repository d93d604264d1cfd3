"""CPPN-Fool: MAP-Elites on small networks that paint an image from its coordinates."""

from collections.abc import Sequence
from typing import Unpack

import torch
from torch import Tensor

from ...errors import SpoofError
from ...integers import whole_number
from ...kernels.cpu import thread_pool
from ...kernels.elites.cppn import render_
from ...kernels.elites.genomes import Genomes, mutate_genomes_
from ...kernels.elites.replace import select_elites_
from ...models.classifier import Model
from ...models.modes import CPU, resolve_device
from ...pixels import unpack
from ...results.result import Result
from ...run.memory import check_memory
from .evolution import EvolutionOptions, Sizes, evolve

MAX_SIDE = 32_768


class CppnEncoding:
    """Genomes are mutated in C++, so they live on the host; only scores and images are on a GPU."""

    def __init__(self, sizes: Sizes) -> None:
        self._size, self._seed = sizes.shape[1:], sizes.seed
        self._pool = thread_pool()
        self._archive, self._offspring = (Genomes.blank(n, sizes.shape[0]) for n in (sizes.cells, sizes.population))

    def conceive(self, generation: int, parents: Tensor) -> None:
        mutate_genomes_(self._pool, self._archive, parents.cpu(), self._offspring, self._seed, generation)

    def develop(self, children: range, images: Tensor | None, palette: Tensor) -> None:
        if images is not None:
            render_(self._pool, self._offspring[children.start : children.stop], images, palette)

    def select_(self, fitness: Tensor, best: Tensor) -> Tensor:
        no_genes = (fitness.new_empty((count, 0), dtype=torch.int16) for count in fitness.shape)
        winners = select_elites_(fitness, best, *no_genes)
        children = winners.cpu()
        self._archive[children >= 0] = self._offspring[children[children >= 0]]
        return winners

    def levels(self) -> Tensor:
        return _paint(self._archive, self._size, torch.arange(256, dtype=torch.uint8, device=CPU))

    def founder_levels(self, children: Tensor) -> Tensor:
        self.conceive(0, children.new_zeros(len(self._offspring)))
        return _paint(self._offspring[children], self._size, torch.arange(256, dtype=torch.uint8, device=CPU))

    def state(self) -> dict[str, Tensor]:
        return self._archive.to_tensors()

    def restore(self, state: dict[str, Tensor]) -> None:
        self._archive = Genomes.from_tensors(state)

    extras = state


def cppn_fool(
    model: Model, population: int = 400, generations: int = 5_000, **options: Unpack[EvolutionOptions]
) -> Result:
    """Evolve patterns that fool the model, by MAP-Elites on small networks that paint them.

    Args:
        model: A name, a path, an `nn.Module`, a function on N×C×H×W tensors, or a `Classifier`.
        population: Children in each generation.
        generations: How many, the random first one included.
        **options: Those of `spoof` that apply: `targets`, `seed`, `stop_at`, `objective`, `stop_at_objective`,
            `success`, `features`, `max_queries`, and its `options`. See docs/map-elites.md.
    """
    return evolve("cppn", CppnEncoding, model, population, generations, options)


def render_cppn(genomes: Genomes, size: int | Sequence[int] = (224, 224), device: str | torch.device = "cpu") -> Tensor:
    """Paint CPPN-Fool's elites again, as N×C×H×W 8-bit values in [0, 1].

    Args:
        genomes: A result's `genomes`, or some of them.
        size: A side, or (height, width).
        device: Where to paint them.
    """
    if not isinstance(genomes, Genomes):
        raise SpoofError(f"render_cppn takes a CPPN-Fool result's genomes, not a {type(genomes).__name__}")
    sides = [whole_number("size", side, 1, MAX_SIDE) for side in (size if isinstance(size, Sequence) else (size, size))]
    if len(sides) != 2:
        raise SpoofError(f"size must be (height, width), not {size}")
    genomes = genomes.checked()
    check_memory(len(genomes), (genomes.outputs, *sides), classes=0)
    return _paint(genomes, sides, unpack(torch.arange(256, dtype=torch.uint8, device=resolve_device(device))))


def _paint(genomes: Genomes, size: Sequence[int], colours: Tensor) -> Tensor:
    images = colours.new_empty((len(genomes), genomes.outputs, *size))
    if len(genomes):
        render_(thread_pool(), genomes, images, colours.repeat(genomes.outputs, 1))
    return images
