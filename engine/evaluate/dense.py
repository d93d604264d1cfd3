"""Score proposals by running the whole model on a batch that is edited in place."""

import functools
import math

import torch
from torch import Tensor

from ..kernels.climb.advance import Kept
from ..kernels.climb.swap import swap_
from ..models.modes import arithmetic
from ..models.onnx import NO_CUDA_PROVIDER, has_cuda_provider
from ..pixels import cast_values
from .backend import TOO_DEAR, Backend, Cost, Rates, best_rate, half_on_a_gpu, needs_graph, needs_module
from .job import Job
from .protocol import ImageEvaluator
from .rescoring import RESCORED
from .runtimes import DTYPES, CompiledRuntime, EagerRuntime, OnnxRuntime, Runtime
from .waves import MAX_DEPTH, best_depth, fit_dense_wave

_PROBING_SHARE = 0.02  # of a run that already has a delta path, to spend on compiling a rival


class DenseEvaluator(ImageEvaluator):
    """The inputs hold copies of the wave, one for each level of speculation."""

    def __init__(self, kind: type[Runtime], job: Job, precision: str) -> None:
        self._job = job
        self._tf32 = precision == "tf32"
        classifier = job.model.classifier
        on_gpu = job.device.type == "cuda"
        self.wave_size, self._copies, _ = fit_dense_wave(job, DTYPES[precision])
        self._most_copies = 1 if classifier.opaque else MAX_DEPTH
        # A compiled model and a CUDA graph each serve one shape.
        self._adaptive = not job.speculation and (classifier.opaque or not (on_gpu or kind.one_shape))
        if self._adaptive:
            self._copies = min(job.dense_batch(DTYPES[precision]) // self.wave_size, self._most_copies)
        # A compiled model runs its whole batch anyway, so a small wave speculates in the spare places.
        self._fills_batch = self._adaptive or (kind.one_shape and not job.speculation)
        self.batch_size = self._copies * self.wave_size
        self._runtime = kind(job, precision, self.batch_size)
        self.inputs = self._runtime.batch
        self.capturable = on_gpu and self._runtime.capturable
        self.burst = 1 if classifier.opaque else job.model.burst(self.batch_size)
        self.is_plain = kind is EagerRuntime and (precision == "fp32" or classifier.opaque)
        if not (on_gpu or kind.one_shape) and job.model.is_heavy:
            self.rows_to_time = torch.get_num_threads()
        self._normalise = classifier.normalise
        self._plane = classifier.input_shape[1] * classifier.input_shape[2]
        self._scaling = classifier.mean and [
            torch.tensor(values, dtype=torch.float32, device=job.device) for values in (classifier.mean, classifier.std)
        ]

    def score_inputs(self, count: int) -> Tensor:
        return self._runtime(count)

    def logits(self, images: Tensor) -> Tensor:
        device, scores = self._job.device, []
        for part in images.split(len(self.inputs)):
            if self._runtime.one_shape and 2 * len(part) < len(self.inputs):
                scores.append(self._job.plain_logits(part).float())
                continue
            self.inputs[: len(part)] = cast_values(self._normalise(part.to(device)), self.inputs.dtype)
            with arithmetic(device, self._tf32):
                scores.append(self._runtime(len(part)).to(device, torch.float32, copy=True))
        return torch.cat(scores)

    def begin(self, images: Tensor, targets: Tensor) -> Tensor:
        self._images = images
        self._climbing: Tensor | None = None  # the rows that the batch holds, once it is not all of them
        self._fill(images)
        return self._runtime(len(images))

    def depth(self, climbing: Tensor, acceptance: float) -> int:
        if not self._adaptive:
            return len(self._wave) // self._rows
        rows = int(climbing.count_nonzero())
        if rows < self._rows:
            self._climbing = climbing.nonzero()[:, 0].to(self._images.device)
            self._fill(self._images[self._climbing])
        return best_depth(rows, acceptance, self._job.model.overhead, len(self._wave) // rows)

    def query(self, index: Tensor, value: Tensor) -> Tensor:
        shape = index.shape
        if self._climbing is not None:
            index, value = index[:, self._climbing], value[:, self._climbing]
        self._index = index = index.reshape(-1)
        self._slots = self._wave[: index.shape[0]]
        self._old = swap_(self._slots, index, self._encode(index, value.reshape(-1)))
        logits = self._runtime(index.shape[0])
        if self._climbing is None:
            return logits
        spread = logits.new_zeros((*shape, logits.shape[1]))
        return spread.index_copy_(1, self._climbing, logits.unflatten(0, (shape[0], -1))).flatten(0, 1)

    def commit(self, kept: Kept) -> None:
        swap_(self._slots, self._index, self._old)
        self._write(kept.place, kept.value)

    def edit(self, images: Tensor, index: Tensor, value: Tensor) -> int:
        swap_(images, index, value)
        self._write(index, value)
        return 0

    def _write(self, place: Tensor, value: Tensor) -> None:
        if self._climbing is not None:
            place, value = place[self._climbing], value[self._climbing]
        swap_(self._wave, place, self._encode(place, value))

    def _fill(self, images: Tensor) -> None:
        self._rows = rows = len(images)
        copies = min(self.batch_size // rows, self._most_copies) if self._fills_batch else self._copies
        self._wave = self.inputs[: copies * rows]
        self._wave.unflatten(0, (-1, rows)).copy_(cast_values(self._normalise(images), self._wave.dtype))

    def _encode(self, index: Tensor, value: Tensor) -> Tensor:
        """Only the changed values are normalised, by the same arithmetic as a whole image."""
        if self._scaling:
            channel = index // self._plane
            value = (value - self._scaling[0][channel]) / self._scaling[1][channel]
        return cast_values(value, self._wave.dtype)


def _only_on_delta(precision: str) -> str | None:
    return None if precision in ("auto", *DTYPES, *RESCORED) else f"only the delta back end has {precision}"


def _eager_refusal(job: Job, precision: str) -> str | None:
    return None if job.model.classifier.opaque else needs_module(job, "the eager back end") or _only_on_delta(precision)


def _why_only_eager(job: Job) -> str:
    if job.model.hooked:
        return 'the model has hooks, which only eager calls; if they keep no state, backend="delta" may be faster'
    return "the only fast path for this kind of model"


def _onnx_refusal(job: Job, precision: str) -> str | None:
    if job.model.is_file and precision not in ("auto", "fp32", "tf32"):
        return f"ONNX Runtime runs {job.model.classifier.name} in the file's own precision, and not in {precision}"
    if job.model.is_file and job.device.type == "cuda" and not has_cuda_provider():
        return NO_CUDA_PROVIDER
    return needs_graph(job, "the onnx back end") or _only_on_delta(precision)


def _onnx_is_automatic(job: Job, precision: str) -> bool:
    exports = job.device.type == "cpu" and precision in ("auto", "fp32") and not job.model.hooked
    return exports or not job.model.is_module


def _compile_objection(job: Job, rates: Rates) -> str | None:
    fixed, per_module = (20, 0.2) if job.device.type == "cuda" else (12, 0.1)
    cost = Cost(headroom=2.5, fixed=fixed, per_module=per_module, per_gigabyte=10)
    fastest = max(rates.values())
    if best_rate(rates, "delta") == fastest and cost.seconds(job) > _PROBING_SHARE * job.queries / fastest:
        return TOO_DEAR
    return cost.objection(job, rates, ceiling=1.2 * best_rate(rates, "onnx") or math.inf)


EAGER = Backend(
    "eager",
    functools.partial(DenseEvaluator, EagerRuntime),
    _eager_refusal,
    automatic=lambda job, precision: True,
    objection=Cost(headroom=4, fixed=0.2, per_module=0, per_gigabyte=1).objection,
    precisions=half_on_a_gpu,
    why_alone=_why_only_eager,
)
ONNX = Backend(
    "onnx",
    functools.partial(DenseEvaluator, OnnxRuntime),
    _onnx_refusal,
    _onnx_is_automatic,
    objection=Cost(headroom=2.5, fixed=1, per_module=0.015, per_gigabyte=8).objection,
    is_baseline=lambda job: job.model.is_file,
)
COMPILE = Backend(
    "compile",
    functools.partial(DenseEvaluator, CompiledRuntime),
    refusal=lambda job, precision: needs_module(job, "the compile back end") or _only_on_delta(precision),
    objection=_compile_objection,
    precisions=half_on_a_gpu,
    follows="eager",
)
