"""MAP-Elites' selection: each cell's best child replaces its elite, in place, if it is strictly better."""

from __future__ import annotations

import torch
from torch import Tensor

from ... import _native
from ..dispatch import buffers, jit, launch, tl, uses_triton


def select_elites_reference_(fitness: Tensor, best: Tensor, offspring: Tensor, archive: Tensor) -> Tensor:
    highest, child = fitness.where(~fitness.isnan(), -torch.inf).max(0)  # ties go to the earlier child
    won = highest > best
    best[won] = highest[won]
    archive[won] = offspring[child[won]]
    return child.where(won, -1)


def select_elites_(fitness: Tensor, best: Tensor, offspring: Tensor, archive: Tensor) -> Tensor:
    """`fitness` is fp64, (children, cells). Genes are int16 rows, perhaps of no width. Returns the winners, or −1."""
    children, cells = fitness.shape
    winners = torch.empty(cells, dtype=torch.int64, device=fitness.device)
    if uses_triton(fitness.device):
        genes = offspring.shape[1]
        rows = (offspring, archive) if genes else (None, None)
        launch(_select_elites, (cells,), fitness, best, winners, *rows, children, genes, BLOCK=1024, COPY=8192)
    else:
        _native.select_elites(*buffers(fitness, best, winners, offspring, archive))
    return winners


@jit("children")
def _select_elites(
    fitness: tl.tensor, best: tl.tensor, winners: tl.tensor, offspring: tl.tensor, archive: tl.tensor,
    children: tl.tensor, genes: tl.tensor, BLOCK: tl.constexpr, COPY: tl.constexpr,
) -> None:  # fmt: skip
    cell = tl.program_id(0).to(tl.int64)
    leading, winner = tl.load(best + cell), tl.full((), -1, tl.int64)
    for start in range(0, children, BLOCK):
        child = (start + tl.arange(0, BLOCK)).to(tl.int64)
        scores = tl.load(fitness + child * tl.num_programs(0) + cell, child < children, other=float("-inf"))
        scores = tl.where(scores == scores, scores, float("-inf"))
        highest = tl.max(scores, 0)
        winner = tl.where(highest > leading, tl.min(tl.where(scores == highest, child, children), 0), winner)
        leading = tl.maximum(leading, highest)
    tl.store(best + cell, leading)
    tl.store(winners + cell, winner)
    if offspring is not None:  # noqa: SIM102 (decided when compiling)
        if winner >= 0:
            for start in range(0, genes, COPY):
                gene = start + tl.arange(0, COPY)
                tl.store(
                    archive + cell * genes + gene,
                    tl.load(offspring + winner * genes + gene, gene < genes),
                    gene < genes,
                )
