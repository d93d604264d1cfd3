"""Launch kernels as the engine does, through Triton's own compiler and launcher, on a stub driver. Prints JSON.

With the checkout on PYTHONPATH:
python tests/stub_launches.py CAPABILITY every-kernel     each kernel, in each form that the tuner may pick
python tests/stub_launches.py CAPABILITY resnet50:random  the counts of one fp16 step with 1,000 targets
"""

import collections
import json
import sys
import tempfile

import stand_in
import stand_in.driver
import torch
from networks import NETWORKS, SHAPE, residual, with_head
from torch import nn
from torchvision.models.vision_transformer import VisionTransformer

import engine
from benches.gpu_layers import bytes_of_a_query
from engine.attacks.goal import make_goal
from engine.attacks.spoof.algorithm import make_step
from engine.attacks.spoof.wave import Wave
from engine.evaluate.delta.evaluator import DeltaEvaluator
from engine.evaluate.delta.gpu_memory import bytes_needed
from engine.evaluate.delta.planner import make_plan
from engine.evaluate.job import Job
from engine.evaluate.placed import PlacedModel
from engine.evaluate.probe import nothing_kept
from engine.evaluate.screen.estimators import WindowEstimator
from engine.evaluate.vit.gpu import HalfTokenEvaluator
from engine.evaluate.vit.plan import make_token_plan
from engine.evaluate.waves import fit_gpu_wave
from engine.kernels import pixel
from engine.kernels.climb.advance import Climbs, Scored, advance_
from engine.kernels.delta.convolve import tilings_on
from engine.kernels.elites.breed import Variation, breed_
from engine.kernels.elites.replace import select_elites_

GPU = torch.device("cuda", 0)


def empty(*shape, dtype=torch.float32, **options):
    return torch.empty(shape, dtype=dtype, device=GPU, **options)


def launch_climb_kernels():
    rows, targets = 1000, torch.arange(1000, device=GPU)
    for levels in (256, None):
        index, value = pixel.propose((3, 224, 224), targets, 2**40, 0, levels=levels)
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.uint8):
        images = empty(rows, 3, 16, 16, dtype=dtype, memory_format=torch.channels_last)
        pixel.select_(images, index, pixel.mutate_(images, index, value), value.double(), value.double())
    for dtype in (torch.float32, torch.float64):
        odds = pixel.log_odds(empty(rows, 1000, dtype=dtype), targets)
    climbs = Climbs(images.float(), targets, targets, odds, value, empty(rows, 8), empty(rows, 8, dtype=torch.int8))
    for depth in (1, 24):
        advance_(climbs, Scored(index.expand(depth, -1), value, odds, odds, odds > 0), 0, 4.5)


def launch_elite_kernels():
    genes, parents = empty(4, 3 * 224 * 224, dtype=torch.int16), empty(4, dtype=torch.int64)
    for dtype, layout in ((torch.float16, torch.channels_last), (torch.float32, torch.contiguous_format)):
        for images in (empty(4, 3, 224, 224, dtype=dtype, memory_format=layout), None):
            breed_(None, genes, parents, genes, images, empty(3, 256, dtype=dtype), Variation(0, 0, 5, 2**29))
    for rows in (genes, genes[:, :0]):
        select_elites_(empty(4, 4, dtype=torch.float64), empty(4, dtype=torch.float64), rows, rows)


def widest_tiles():
    """The convolutions that need most registers: 128 channels at a time, with a residual and an activation."""
    return with_head(
        SHAPE, nn.Conv2d(3, 128, 1), nn.ReLU(), residual(nn.Conv2d(128, 128, 1)), nn.ReLU(),
        residual(nn.Conv2d(128, 128, 3, padding=1)), nn.GELU(), nn.AdaptiveAvgPool2d(1),
    )  # fmt: skip


def delta_evaluator(classifier, precision):
    job = Job(PlacedModel(classifier, GPU), 2, 1, speculation=1)
    if job.model.plan(make_token_plan):
        return job, HalfTokenEvaluator(job, job.model.plan(make_token_plan))
    return job, DeltaEvaluator(job, make_plan(job.model.graph, classifier.mean, classifier.std), precision)


def launch_step(job, evaluator):
    evaluator.begin(job.model.blank(2), torch.arange(2, device=GPU))
    evaluator.query(empty(1, 2, dtype=torch.int64), empty(1, 2))
    evaluator.commit(nothing_kept(2, GPU))


def launch_every_form(precision):
    job, evaluator = delta_evaluator(engine.Classifier(widest_tiles(), SHAPE), precision)
    executor = evaluator.executor
    for journals in (False, True) if executor.recomputable else (True,):
        executor.keep_journals(journals)
        for tiling in tilings_on(GPU):
            executor.tilings |= {n: tiling for n in executor.tilings if tiling in executor.tilings_for(n)}
            launch_step(job, evaluator)


def launch_estimates():
    job = Job(PlacedModel(engine.Classifier(NETWORKS["residual"](), SHAPE), GPU), 1, 1)
    estimator = WindowEstimator(job, job.model.plan(make_plan), exact_work=1e12)
    estimator.gains(
        job.model.blank(1), lambda logits: logits[:, 0], empty(4, 1, dtype=torch.int64).zero_(), empty(4, 1)
    )


def every_kernel(launches, capability):
    groups = {"climb": launch_climb_kernels, "elites": launch_elite_kernels}
    for precision in ("fp16", "tf32", "fp32", "fp8") if capability >= 89 else ("fp16", "tf32", "fp32"):
        groups[precision] = lambda precision=precision: launch_every_form(precision)
    models = {name: engine.Classifier(make(), SHAPE) for name, make in NETWORKS.items()}
    models["ViT-B"] = engine.Classifier(
        VisionTransformer(224, 16, 2, 12, 768, 3072).eval(), (3, 224, 224), normalize=False
    )
    for name, classifier in models.items():
        groups[name] = lambda classifier=classifier: launch_step(*delta_evaluator(classifier, "fp16"))
    groups["estimates"] = launch_estimates
    found = {}
    for name, launch in groups.items():
        launches.clear()
        launch()
        found[name] = list({kernel.hash: kernel._asdict() for kernel in launches}.values())
    return found


def step_counts(launches, model):
    job, evaluator = delta_evaluator(engine.Classifier(model), "fp16")
    plan, rows = evaluator.plan, torch.arange(2, device=GPU)
    streams = pixel.make_streams(job.model.classifier.input_shape, rows, 0, 256)
    wave = Wave(rows, streams, job.model.blank(2), range(9), make_goal(None, None))
    wave.begin(*wave.score(evaluator.begin(wave.climbs.images, rows)))
    step = make_step(wave, evaluator, 1)
    step.warm_up()
    launches.clear()
    step()
    convolutions = [kernel for kernel in launches if kernel.name == "_convolve"]
    moved = sum((bytes_of_a_query(evaluator.executor, n) for n in range(len(plan.stages))), collections.Counter())
    sizes = bytes_needed(plan, "fp16")
    return {
        "launches": len(step._graph.work),
        "Triton launches": collections.Counter(kernel.name for kernel in launches),
        "registers": collections.Counter(kernel.registers for kernel in convolutions),
        "blocks an SM": collections.Counter(kernel.blocks for kernel in convolutions),
        "spilled": sum(kernel.spilled for kernel in launches),
        "instructions": sorted(set.intersection(*(set(kernel.instructions) for kernel in convolutions))),
        "bytes a query": moved,
        "bytes a target": sum(sizes),
        "targets a wave": fit_gpu_wave(
            Job(PlacedModel(job.model.classifier, GPU), 1000, 1), *sizes, plan.multiply_adds(windowed=True)
        ).rows,
    }


@torch.no_grad()
def main(capability, subject):
    with tempfile.TemporaryDirectory() as folder:
        launches = stand_in.driver.install(capability, folder)
        with stand_in.cards() as machine:
            machine.capability = divmod(capability, 10)
            machine.memory = 78 * 2**30  # what an 80 GB card has free
            found = every_kernel(launches, capability) if subject == "every-kernel" else step_counts(launches, subject)
    print(json.dumps(found))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
