"""Direct-Fool: MAP-Elites on the pixels themselves."""

import math
from typing import Unpack

import torch
from torch import Tensor

from ...kernels.cpu import thread_pool
from ...kernels.elites.breed import Variation, breed_, levels_of
from ...kernels.elites.replace import select_elites_
from ...models.classifier import Model
from ...results.result import Result
from .evolution import EvolutionOptions, Sizes, evolve


def mutation_rate(generation: int, values: int) -> float:
    """0.1, halved every 1,000 generations, but never below one value a child."""
    return min(max(0.1 * 0.5 ** (generation // 1000), 1 / values), 0.25)


class DirectEncoding:
    def __init__(self, sizes: Sizes) -> None:
        self._shape = sizes.shape
        self._seed = sizes.seed
        self._values = math.prod(sizes.shape)
        self._pool = thread_pool()
        self._archive, self._offspring = (
            torch.zeros((count, self._values), dtype=torch.int16, device=sizes.device)
            for count in (sizes.cells, sizes.population)
        )

    def conceive(self, generation: int, parents: Tensor) -> None:
        self._parents = parents
        self._variation = Variation(
            self._seed, 0, generation, math.ceil(mutation_rate(generation, self._values) * 2**32)
        )

    def develop(self, children: range, images: Tensor | None, palette: Tensor) -> None:
        part = slice(children.start, children.stop)
        variation = self._variation._replace(first_child=children.start)
        breed_(self._pool, self._archive, self._parents[part], self._offspring[part], images, palette, variation)

    def select_(self, fitness: Tensor, best: Tensor) -> Tensor:
        return select_elites_(fitness, best, self._offspring, self._archive)

    def levels(self) -> Tensor:
        return self._images_of(self._archive)

    def founder_levels(self, children: Tensor) -> Tensor:
        self.conceive(0, torch.zeros(len(self._offspring), dtype=torch.int64, device=self._offspring.device))
        self.develop(range(len(self._offspring)), None, self._offspring[:1])
        return self._images_of(self._offspring)[children]

    def state(self) -> dict[str, Tensor]:
        return {"genes": self._archive}

    def restore(self, state: dict[str, Tensor]) -> None:
        self._archive.copy_(state["genes"])

    def extras(self) -> dict[str, Tensor]:
        return {}

    def _images_of(self, genes: Tensor) -> Tensor:
        return torch.cat([levels_of(part).cpu() for part in genes.split(64)]).view(-1, *self._shape)


def direct_fool(
    model: Model, population: int = 400, generations: int = 20_000, **options: Unpack[EvolutionOptions]
) -> Result:
    """Evolve noise that fools the model, by MAP-Elites on the pixels.

    Args:
        model: A name, a path, an `nn.Module`, a function on N×C×H×W tensors, or a `Classifier`.
        population: Children in each generation.
        generations: How many, the random first one included.
        **options: Those of `spoof` that apply: `targets`, `seed`, `stop_at`, `objective`, `stop_at_objective`,
            `success`, `features`, `max_queries`, and its `options`. See docs/map-elites.md.
    """
    return evolve("direct", DirectEncoding, model, population, generations, options)
