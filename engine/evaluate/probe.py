"""Check a fast path against the plain model, and time it, before a run relies on it."""

import math
import time

import torch
from torch import Tensor

from ..errors import SpoofError
from ..kernels.climb.advance import Kept
from ..kernels.climb.draw import draw, make_streams
from ..kernels.climb.odds import target_odds
from ..kernels.climb.swap import swap_
from .job import Job
from .protocol import EditEvaluator
from .replay import Replay
from .waves import USUAL_ACCEPTANCE, steps_gained

# The error allowed in the logits, as a share of their size.
TOLERANCE = {"fp32": 1e-4, "tf32": 2e-2, "fp16": 2e-2, "bf16": 2e-1, "fp8": 5e-2}
_TIMING_SECONDS = 0.1


def lost_gain(gain: Tensor, true_gain: Tensor) -> float:
    """The size of the wrong decisions, as a share of the gain that was on offer."""
    lost = float(true_gain[(gain > 0) != (true_gain > 0)].abs().sum())
    offered = float(true_gain.clamp(min=0).sum())
    return lost / offered if offered else math.inf if lost else 0.0


def probe_images(job: Job, rows: int) -> Tensor:
    """Canvases as they look in mid-climb: black, with a few values set."""
    generator = torch.Generator().manual_seed(0)
    images = job.model.blank(rows)
    values = images[0].numel()
    count = max(values // 500, min(values, 32))
    index = torch.randint(values, (rows, count), generator=generator, device="cpu")
    value = torch.randint(256, (rows, count), generator=generator, device="cpu").float() / 255
    return images.view(rows, -1).scatter_(1, index.to(job.device), value.to(job.device)).view_as(images)


def extreme_images(job: Job) -> Tensor:
    """Nearly black, nearly white and noisy canvases, on which to measure how large values get."""
    images = probe_images(job, 4)
    images[2] = 1 - images[2]
    images[3] = torch.rand(images[3].shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return images


def probe_targets(job: Job, rows: int) -> Tensor:
    return torch.arange(rows, device=job.device) % job.model.classifier.num_classes


def nothing_kept(rows: int, device: torch.device) -> Kept:
    none = torch.full((rows,), -1, device=device)
    return Kept(none, none, torch.zeros(rows, dtype=torch.float32, device=device))


def check(job: Job, evaluator: EditEvaluator, precision: str, proposals: int) -> float:
    """Raise unless the evaluator follows the plain model through accepted changes. Return its lost gain."""
    rows = min(evaluator.wave_size, max(proposals // 2, 1))
    images = probe_images(job, rows)
    targets = probe_targets(job, rows)
    rounds = max(proposals // rows, 2)
    index, value = _proposals(job, rows, rounds)
    logits = [evaluator.begin(images, targets).double().clone()]
    truth = [job.plain_logits(images).double()]
    for place, new in zip(index, value, strict=True):
        logits.append(evaluator.query(place[None], new[None]).double().clone())
        swap_(images, place, new)
        evaluator.commit(Kept(torch.zeros_like(place), place, new))
        truth.append(job.plain_logits(images).double())
    job.model.probe_queries += 2 * (rounds + 1) * rows
    ours, true = (torch.stack(steps).nan_to_num(0, 0, 0) for steps in (logits, truth))
    require_close(ours, true, evaluator.tolerance or TOLERANCE[precision.removesuffix("+fp32")])
    gain, true_gain = (target_odds(z.flatten(0, 1), targets)[0].view(-1, rows).diff(dim=0) for z in (ours, true))
    return lost_gain(gain, true_gain)


def require_close(logits: Tensor, truth: Tensor, tolerance: float) -> None:
    error = float((logits - truth).norm() / truth.norm().clamp(min=1e-30))
    if not error <= tolerance:
        raise SpoofError(f"its logits differ from the plain model's by {error:.2g} of their size")


def measure_rate(job: Job, evaluator: EditEvaluator) -> float:
    """Queries per second that a climb can expect."""
    rows = min(evaluator.wave_size, evaluator.rows_to_time or evaluator.wave_size)
    evaluator.begin(probe_images(job, rows), probe_targets(job, rows))
    depth = evaluator.depth(torch.ones(rows, dtype=torch.bool, device="cpu"), USUAL_ACCEPTANCE)
    index, value = _proposals(job, rows, depth)
    kept = nothing_kept(rows, job.device)

    def step() -> None:
        evaluator.query(index, value)
        evaluator.commit(kept)

    replay = Replay(step, evaluator)
    passes = replay.warm_up()
    times: list[float] = []
    fewest = 1 if evaluator.is_plain else 2  # ONNX Runtime lays out its memory in the second pass of a shape
    while len(times) < fewest or sum(times) < _TIMING_SECONDS:
        began = clock(job.device)
        replay()
        times.append(clock(job.device) - began)
    job.model.probe_queries += rows + (passes + len(times)) * index.numel()
    return rows * steps_gained(depth, USUAL_ACCEPTANCE) / min(times)


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _proposals(job: Job, rows: int, depth: int) -> tuple[Tensor, Tensor]:
    first = torch.zeros(rows, dtype=torch.int64, device=job.device)
    return draw(make_streams(job.model.classifier.input_shape, first, 0, 256), first, first + depth, depth)
