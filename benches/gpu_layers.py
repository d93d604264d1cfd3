"""Tune the GPU delta executor's tilings, and set each layer's time against its floor.

python -m benches.gpu_layers resnet50:random
"""

import argparse
import functools
from collections import Counter

import torch
from tabulate import tabulate
from torch import Tensor

from engine import Classifier
from engine.evaluate.delta.evaluator import DeltaEvaluator
from engine.evaluate.delta.gpu import GpuExecutor
from engine.evaluate.delta.gpu_tuning import seconds_of, tune
from engine.evaluate.delta.planner import make_plan
from engine.evaluate.job import Job
from engine.evaluate.probe import probe_images, probe_targets
from engine.evaluate.protocol import USUAL_ACCEPTANCE
from engine.models.modes import isolated, resolve_device

from .figures import record

_TUNING_SECONDS = 40  # a later run goes on from there


def measure_ceilings(device: torch.device, size: int, repeats: int) -> tuple[float, float]:
    """Multiply-adds a second in a large fp16 product, and bytes a second in a large copy."""
    square = torch.randn(size, size, device=device).half()
    source = square.repeat(4, 1)
    copy = torch.empty_like(source)
    product_seconds = seconds_of(lambda: square @ square, device, repeats)
    return size**3 / product_seconds, 2 * source.nbytes / seconds_of(lambda: copy.copy_(source), device, repeats)


def bytes_of_a_query(executor: GpuExecutor, number: int) -> Counter[str]:
    """What a stage must read or write once for the average proposal, by kind."""
    plan, stage, out = executor.plan, executor.plan.stages[number], executor.buffers[number]

    def size(of: int, *stores: Tensor | None) -> int:
        values = round(plan.mean_positions(of) * plan.stages[of].shape[0])
        return values * sum(store.element_size() for store in stores if store is not None)

    inputs = 0
    for source in stage.inputs:
        read = executor.buffers[source]
        inputs += size(source, read.delta if read.coarse is None else read.coarse)
    moved = Counter(differences=inputs + size(number, out.delta, out.coarse))
    if stage.activation:
        moved.update(journal=size(number, out.journal), gate=size(number, out.base, out.gate))
    if stage.keeps_base:
        change = inputs if out.journal is None else size(number, out.journal)
        moved.update(commit=round(USUAL_ACCEPTANCE * (change + 2 * size(number, out.base, out.gate, out.remainder))))
    return moved


def floor_counts(executor: GpuExecutor, number: int) -> tuple[float, float]:
    """A stage's multiply-adds and bytes in a pass over all slots."""
    weight, moved = executor.plan.stages[number].weight, bytes_of_a_query(executor, number)
    multiply_adds = executor.slots * executor.plan.stage_multiply_adds(number, windowed=True)
    weight_bytes = 0 if weight is None else 2 * weight.numel()
    return multiply_adds, executor.slots * (moved.total() - moved["commit"]) + weight_bytes


def tune_and_profile(
    classifier: Classifier, device: torch.device, precision: str, rows: int, size: int, repeats: int = 10
) -> tuple[str, float]:
    """A table of the layers, and the whole pass's time over its floor. The best tilings are kept for later runs."""
    arithmetic_rate, memory_rate = measure_ceilings(device, size, repeats)
    job = Job(classifier, device, rows, 1, speculation=1)
    evaluator = DeltaEvaluator(job, make_plan(job.graph, classifier.mean, classifier.std), precision)
    executor, images = evaluator.executor, probe_images(job, evaluator.wave_size)
    assert isinstance(executor, GpuExecutor)
    tune(executor, _TUNING_SECONDS)
    evaluator.begin(images, probe_targets(job, len(images)))
    evaluator.query(
        torch.randint(images[0].numel(), (1, len(images)), device=device), torch.rand(1, len(images), device=device)
    )
    table, total, total_floor = [], 0.0, 0.0
    for number, stage in enumerate(executor.plan.stages):  # in order, so that each finds its real inputs
        seconds = seconds_of(functools.partial(executor.run_stage, number), device, repeats)
        multiply_adds, moved = floor_counts(executor, number)
        floors = (multiply_adds / arithmetic_rate, moved / memory_rate)
        total, total_floor = total + seconds, total_floor + max(floors)
        figures = [f"{1e6 * value:,.0f}" for value in (seconds, *floors)] + [f"{seconds / max(*floors, 1e-9):.1f}×"]
        table.append([number, stage.kind.name.lower(), stage.shape, *figures, tuple(executor.tilings.get(number, ()))])
    headers = ("stage", "kind", "shape", "µs", "arithmetic floor", "memory floor", "over floor", "tiling")
    ceilings = f"{arithmetic_rate / 1e12:.0f} T multiply-adds/s, {memory_rate / 1e12:.2f} TB/s"
    title = f"{classifier.name}, {precision}, {len(images)} slots; this card's ceilings are {ceilings}"
    return f"{title}\n{tabulate(table, headers, disable_numparse=True)}", total / total_floor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--targets", type=int, default=1000)
    parser.add_argument("--side", type=int, default=8192, help="of the matrices that show the card's ceilings")
    given = parser.parse_args()
    classifier, device = Classifier(given.model), resolve_device("cuda")
    with isolated():
        table, ratio = tune_and_profile(classifier, device, given.precision, given.targets, given.side)
    record(f"layers {given.model}", time_over_floor=ratio)
    print(f"{table}\nthe pass takes {ratio:.2f}× its floor")


if __name__ == "__main__":
    main()
