"""A model's logits with their gradient by the image, and never by the weights."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import SpoofError
from ..graph.simplify import prepared
from ..models.modes import arithmetic
from .backend import TOO_DEAR, Backend, Rates, Table, needs_graph
from .job import Job
from .protocol import GradientEvaluator
from .runtimes import DTYPES, compiled
from .vit.products import has_fast_bf16

# A run's forward multiply-adds from which each step repays its set-up.
_WORTH_FOLDING = {"cpu": 1.5e11, "cuda": 3e13}
_WORTH_COMPILING = {"cpu": torch.inf, "cuda": 4e15}  # on a CPU, the compiled pass is no faster
_WORTH_BF16 = 5e7  # multiply-adds an image
_LEAST_COSINE = {"fp32": 0.999, "tf32": 0.9, "bf16": 0.85}  # with the plain model's gradient

SAMPLE_SIZE = 4


class _Gradient(GradientEvaluator):
    def __init__(self, job: Job, forward: Callable[[Tensor], Tensor], tf32: bool, one_shape: bool = False) -> None:
        self._forward, self._tf32, self._one_shape = forward, tf32, one_shape
        self._normalise = job.model.classifier.normalise
        self.batch_size = min(job.rows, job.batch_size or _usual_batch(job))

    def __call__(self, images: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        count = len(images)
        spare = self.batch_size - count if self._one_shape else 0
        with torch.enable_grad(), arithmetic(images.device, self._tf32):
            given = (F.pad(images, (0, 0, 0, 0, 0, 0, 0, spare)) if spare else images).detach().requires_grad_()
            logits = self._forward(self._normalise(given).clone())[:count]

        def pull(by_logits: Tensor) -> Tensor:
            with arithmetic(images.device, self._tf32):
                return torch.autograd.grad(logits, given, by_logits.to(logits.dtype))[0][:count].nan_to_num_()

        return logits.detach().float(), pull

    def probe(self, sample: Tensor) -> Tensor:
        logits, pull = self(sample[: self.batch_size])
        weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        gradient = pull((weights - weights.mean(1, keepdim=True)).to(logits.device)).flatten(1)
        if not gradient.any():
            raise SpoofError("they are zero or NaN everywhere")
        return gradient


def gradient_backends(sample: Tensor) -> Table[GradientEvaluator]:
    """`sample` has a few images like those to come, on the job's device. Each path is checked on them."""
    reference = Backend(
        "reference",
        functools.partial(_plain, sample),
        _plain_refusal,
        automatic=lambda job, precision: True,
        failure="PGD and CW need gradients, where engine.spoof needs only scores, and {model} gives none",
    )

    def on_graph(name: str, compiles: bool, worth: dict[str, float]) -> Backend[GradientEvaluator]:
        return Backend(
            name,
            functools.partial(_tuned, sample, compiles),
            refusal=lambda job, precision: needs_graph(job, f"the {name} back end"),
            automatic=lambda job, precision: precision not in ("auto", "fp32") or not job.model.hooked,
            objection=functools.partial(_too_little_work, worth),
            precisions=_precisions,
            follows="eager",
            failure="{route} cannot give the gradients of {model}",
        )

    backends = (reference, on_graph("eager", False, _WORTH_FOLDING), on_graph("compile", True, _WORTH_COMPILING))
    return Table("PGD and CW", backends, tuple(_LEAST_COSINE))


def _plain(sample: Tensor, job: Job, precision: str) -> _Gradient:
    gradient = _Gradient(job, job.model.differentiable, tf32=False)
    gradient.probe(sample)
    return gradient


def _tuned(sample: Tensor, compiles: bool, job: Job, precision: str) -> _Gradient:
    truth = _Gradient(job, job.model.differentiable, tf32=False).probe(sample)

    def checked(precision: str, compiles: bool) -> _Gradient:
        tuned = prepared(job.model.gradient_graph, DTYPES[precision])
        gradient = _Gradient(job, compiled(tuned, freezing=False) if compiles else tuned, precision == "tf32", compiles)
        cosines = F.cosine_similarity(gradient.probe(sample).double(), truth.double(), dim=1, eps=1e-60)
        # The median: some photographs' gradients are so unstable that any rounding turns them.
        cosine = float(cosines[truth.any(1)].quantile(0.5))
        if not cosine >= _LEAST_COSINE[precision]:
            raise SpoofError(f"they have a cosine of only {cosine:.3f} with the plain model's")
        return gradient

    if compiles or precision != "fp32":
        checked("fp32", compiles=False)  # a graph leaves out custom backward passes, which rounding could hide
    return checked(precision, compiles)


def _plain_refusal(job: Job, precision: str) -> str | None:
    if precision not in ("auto", "fp32"):
        return "a plain callable, and the reference back end, run as they are, in fp32"
    return None


def _too_little_work(worth: dict[str, float], job: Job, rates: Rates) -> str | None:
    # A depthwise network has few multiply-adds for its time, which goes on moving its maps.
    cost = max(job.model.multiply_adds, 8_000 * math.prod(job.model.classifier.input_shape))
    return TOO_DEAR if cost * job.queries < worth[job.device.type] else None


def _precisions(job: Job) -> list[str]:
    has_bf16 = torch.cuda.get_device_capability(job.device) >= (8, 0) if job.device.type == "cuda" else has_fast_bf16()
    return ["bf16", "fp32"] if has_bf16 and job.model.multiply_adds >= _WORTH_BF16 else ["fp32"]


def _usual_batch(job: Job) -> int:
    """A backward pass keeps every activation, which is about ten times what a forward pass holds at once."""
    dense = job.model.usual_batch()
    return max(1, dense // 8) if job.device.type == "cuda" else max(8, dense)
