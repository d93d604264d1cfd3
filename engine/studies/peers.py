"""What the benchmark measures our back ends against."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import SpoofError
from ..evaluate.backend import needs_module
from ..evaluate.job import Job
from ..evaluate.probe import probe_images
from ..evaluate.runtimes import DTYPES, CompiledRuntime, EagerRuntime, OnnxRuntime, Runtime
from ..pixels import cast_values

_RUNTIMES: dict[str, type[Runtime]] = {"eager": EagerRuntime, "compile": CompiledRuntime, "onnx": OnnxRuntime}

# A peer is one pass to repeat, for each batch size worth trying.
Passes = dict[int, Callable[[], object]]


def plain_loop(job: Job, size: int) -> Callable[[], object]:
    """The paper's batched loop as one would first write it: copy, change, normalise, classify, select."""
    images = job.model.blank(size)
    rows = torch.arange(size, device=job.device)
    targets = rows % job.model.classifier.num_classes

    def confidence(batch: Tensor) -> Tensor:
        logits: Tensor = job.model.network(job.model.classifier.normalise(batch))
        return logits.softmax(1)[rows, targets]

    best = confidence(images)

    def step() -> None:
        candidates = images.clone()
        index = torch.randint(images[0].numel(), (size,), device=job.device)
        candidates.view(size, -1)[rows, index] = torch.rand(size, device=job.device)
        score = confidence(candidates)
        better = score > best
        images[better], best[better] = candidates[better], score[better]

    return step


def passes_of(peer: str, job: Job, precision: str) -> Passes:
    usual = job.dense_batch(DTYPES[precision])
    on_gpu = job.device.type == "cuda"
    if peer == "loop":
        size = min(job.rows, job.dense_batch())
        return {size: plain_loop(job, size)}
    backend = peer.removeprefix("bare-")
    if backend == "compile" and (refusal := needs_module(job, "torch.compile")):
        raise SpoofError(refusal)
    one_size = on_gpu or job.batch_size or backend == "compile"
    sizes = [min(usual, job.rows) if on_gpu else usual] if one_size else [max(usual // 2, 1), usual, 2 * usual]
    runtime = _RUNTIMES[backend](job, precision, max(sizes))
    images = job.model.classifier.normalise(probe_images(job, len(runtime.batch)))
    runtime.batch.copy_(cast_values(images, runtime.batch.dtype))
    return {size: functools.partial(runtime, size) for size in sizes}
