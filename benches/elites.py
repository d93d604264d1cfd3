"""MAP-Elites beside the bare classifier, and the CPPN renderer beside PyTorch: python -m benches.elites"""

import argparse
import dataclasses
import unittest.mock
from collections.abc import Callable
from typing import Any

import torch

import engine
from engine import Genomes
from engine.attacks.map_elites.cppn import CppnEncoding
from engine.evaluate.job import Job
from engine.evaluate.placed import PlacedModel
from engine.kernels.cpu import thread_pool
from engine.kernels.elites.cppn import render_, render_reference, translate
from engine.kernels.elites.genomes import mutate_genomes_
from engine.models.modes import arithmetic, isolated, resolve_device
from engine.studies.bench import time_passes
from engine.studies.peers import passes_of

from .figures import record

LIVE_NODES = 50


def grown_genomes(count: int, outputs: int, generations: int, seed: int, select: bool = False) -> Genomes:
    """Lineages of mutants. With `select`, a child stays only if no fewer of its nodes reach an output."""
    pool, rows = thread_pool(), torch.arange(count)
    genomes, offspring = Genomes.blank(count, outputs), Genomes.blank(count, outputs)
    for generation in range(generations):
        mutate_genomes_(pool, genomes, rows, offspring, seed, generation)
        before, after = (translate(pool, population)[1] for population in (genomes, offspring))
        kept = (after >= before) & (before < LIVE_NODES) | (not select)
        genomes[kept] = offspring[kept]
    return genomes


def large_genomes(count: int) -> Genomes:
    genomes = grown_genomes(count, 3, generations=400, seed=0, select=True)
    assert translate(thread_pool(), genomes)[1].min() >= LIVE_NODES
    return genomes


def time_renderers(device: torch.device, seconds: float, count: int, side: int) -> str:
    genomes, pool = large_genomes(count if device.type == "cuda" else min(count, 32)), thread_pool()
    images = torch.empty(len(genomes), 3, side, side, device=device)
    palette = torch.arange(256, device=device).repeat(3, 1) / 255
    ours = time_passes(lambda: render_(pool, genomes, images, palette), len(genomes), seconds, device)["rate"]
    few = range(min(count, 8))
    plain = time_passes(
        lambda: [render_reference(genomes, row, side, side, device) for row in few], len(few), seconds, device
    )["rate"]
    title = f"renderer, {LIVE_NODES} live nodes, 3×{side}×{side}"
    record(title, images_per_second=ours, pytorch=plain)
    return f"{title}: {ours:,.0f} images/s; PyTorch {plain:,.0f}; {ours / plain:.1f}×"


def whole_run_rate(
    fool: Callable[..., engine.Result], classifier: engine.Classifier, generations: int, **options: Any
) -> float:
    """Over the whole search. CPPN-Fool's parents are replaced by large genomes in each generation."""
    conceive = CppnEncoding.conceive
    large = large_genomes(len(options["targets"])) if fool is engine.cppn_fool else None

    def from_large_parents(encoding: CppnEncoding, generation: int, parents: torch.Tensor) -> None:
        assert large
        encoding._archive[torch.arange(len(large))] = large
        conceive(encoding, generation + 1, parents)

    with unittest.mock.patch.object(CppnEncoding, "conceive", from_large_parents):
        result = fool(classifier, generations=generations, **options)
    return float(result.queries.sum() / result.config["timings"]["search"])


@dataclasses.dataclass
class Comparison:
    device: torch.device
    backend: str
    precision: str
    population: int
    targets: int
    seconds: float

    def row(self, model: str) -> list[str]:
        classifier = engine.Classifier(model)
        with isolated(), arithmetic(self.device):
            passes = passes_of(
                f"bare-{self.backend}", Job(PlacedModel(classifier, self.device), self.population, 1), self.precision
            )
            bare = max(time_passes(run, size, self.seconds / 2, self.device)["rate"] for size, run in passes.items())
            del passes
        options = {name: getattr(self, name) for name in ("device", "backend", "precision", "population")}
        generations = max(round(self.seconds * bare / self.population), 1)
        rates = [
            whole_run_rate(fool, classifier, generations, targets=range(self.targets), **options)
            for fool in (engine.direct_fool, engine.cppn_fool)
        ]
        record(f"MAP-Elites {model}", bare=bare, direct_fool=rates[0], cppn_fool=rates[1])
        return [model, f"{bare:,.1f}", *(f"{rate:,.1f} ({rate / bare:.1%})" for rate in rates)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["alexnet:random", "timm/resnet50.tv_in1k"])
    parser.add_argument("--device")
    parser.add_argument("--population", type=int, default=400)
    parser.add_argument("--targets", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=7)
    given = parser.parse_args()
    device = resolve_device(given.device)
    path = ("compile", "fp16") if device.type == "cuda" else ("onnx", "fp32")
    comparison = Comparison(device, *path, given.population, given.targets, given.seconds)
    side = engine.Classifier(given.models[0]).input_shape[-1]
    print(time_renderers(device, given.seconds / 4, given.targets, side), flush=True)
    for model in given.models:
        print("{}, images/s: bare {}, Direct-Fool {}, CPPN-Fool {}".format(*comparison.row(model)), flush=True)


if __name__ == "__main__":
    main()
