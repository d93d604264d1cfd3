"""Tune the GPU delta executor's tilings, and set each layer's time against its floor.

python -m benches.gpu_layers resnet50:random
"""

import argparse
import functools
from collections.abc import Callable

import torch
from tabulate import tabulate

from engine import Classifier
from engine.evaluate.delta.evaluator import DeltaEvaluator
from engine.evaluate.delta.gpu import GpuExecutor
from engine.evaluate.delta.gpu_tuning import remember, tilings_of
from engine.evaluate.delta.planner import make_plan
from engine.evaluate.job import Job
from engine.evaluate.probe import clock, probe_images
from engine.models.modes import isolated, resolve_device


def seconds_of(run: Callable[[], object], device: torch.device, repeats: int) -> float:
    run()
    began = clock(device)
    for _ in range(repeats):
        run()
    return (clock(device) - began) / repeats


def measure_ceilings(device: torch.device, size: int, repeats: int) -> tuple[float, float]:
    """Multiply-adds a second in a large fp16 product, and bytes a second in a large copy."""
    square = torch.randn(size, size, device=device).half()
    source = square.repeat(4, 1)
    copy = torch.empty_like(source)
    product_seconds = seconds_of(lambda: square @ square, device, repeats)
    return size**3 / product_seconds, 2 * source.nbytes / seconds_of(lambda: copy.copy_(source), device, repeats)


def floor_counts(executor: GpuExecutor, number: int) -> tuple[float, float]:
    """A stage's multiply-adds in the last pass, and the bytes that it must read or write once."""
    stage, out = executor.plan.stages[number], executor.buffers[number]

    def values(other: int) -> int:
        return int(executor.buffers[other].total[0]) * executor.plan.stages[other].shape[0]

    stores = [out.delta, out.coarse] + (
        [out.journal, out.base if out.gate is None else out.gate] if stage.activation else []
    )
    moved = values(number) * sum(store.element_size() for store in stores if store is not None)
    for source in stage.inputs:
        read = executor.buffers[source]
        moved += values(source) * min(s.element_size() for s in (read.delta, read.coarse) if s is not None)
    weights = 0 if stage.weight is None else stage.weight.numel()
    return int(out.total[0]) * weights, moved + 2 * weights


def tune_and_profile(
    classifier: Classifier, device: torch.device, precision: str, rows: int, size: int = 8192, repeats: int = 10
) -> tuple[str, float]:
    """A table of the layers, and the whole pass's time over its floor. The best tilings are kept for later runs."""
    arithmetic_rate, memory_rate = measure_ceilings(device, size, repeats)
    job = Job(classifier, device, rows, 1, speculation=1)
    evaluator = DeltaEvaluator(job, make_plan(job.program, classifier.mean, classifier.std), precision)
    executor, images = evaluator.executor, probe_images(job, evaluator.wave_size)
    assert isinstance(executor, GpuExecutor)
    evaluator.begin(images)
    evaluator.query(
        torch.randint(images[0].numel(), (1, len(images)), device=device), torch.rand(1, len(images), device=device)
    )
    table, total, total_floor = [], 0.0, 0.0
    for number, stage in enumerate(executor.plan.stages):  # in order, so that each finds its real inputs
        time_it = functools.partial(seconds_of, functools.partial(executor.run_stage, number), device, repeats)
        if number in executor.tilings:
            times = {}
            for tiling in tilings_of(executor.operand_type(number)):
                executor.tilings[number] = tiling
                times[tiling] = time_it()
            executor.tilings[number] = min(times, key=times.__getitem__)
        seconds, (multiply_adds, moved) = time_it(), floor_counts(executor, number)
        floors = (multiply_adds / arithmetic_rate, moved / memory_rate)
        total, total_floor = total + seconds, total_floor + max(floors)
        figures = [f"{1e6 * value:,.0f}" for value in (seconds, *floors)] + [f"{seconds / max(*floors, 1e-9):.1f}×"]
        table.append([number, stage.kind.name.lower(), stage.shape, *figures, tuple(executor.tilings.get(number, ()))])
    remember(device, {executor.layer_key(number): tiling for number, tiling in executor.tilings.items()})
    headers = ("stage", "kind", "shape", "µs", "arithmetic floor", "memory floor", "over floor", "tiling")
    ceilings = f"{arithmetic_rate / 1e12:.0f} T multiply-adds/s, {memory_rate / 1e12:.2f} TB/s"
    title = f"{classifier.name}, {precision}, {len(images)} slots; this card's ceilings are {ceilings}"
    return f"{title}\n{tabulate(table, headers, disable_numparse=True)}", total / total_floor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--targets", type=int, default=1000)
    given = parser.parse_args()
    with isolated():
        table, ratio = tune_and_profile(Classifier(given.model), resolve_device("cuda"), given.precision, given.targets)
    print(f"{table}\nthe pass takes {ratio:.2f}× its floor")


if __name__ == "__main__":
    main()
