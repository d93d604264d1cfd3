"""A model's logits with their gradient by the image, and never by the weights."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import SpoofError, cause_of
from ..graph.nodes import Graph
from ..graph.simplify import prepared
from ..logs import logger
from ..models.classifier import Classifier
from ..models.modes import arithmetic
from ..models.onnx import OnnxModel
from .choose import Route
from .job import Job
from .runtimes import DTYPES, compiled
from .vit.products import has_fast_bf16

BACKENDS = ("auto", "reference", "eager", "compile")
PRECISIONS = ("auto", "fp32", "tf32", "bf16")

# A run's forward multiply-adds from which each step repays its set-up. Counted, not timed, so runs repeat.
_WORTH_FOLDING = {"cpu": 1.5e11, "cuda": 3e13}
_WORTH_COMPILING = {"cpu": torch.inf, "cuda": 4e15}  # on a CPU, the compiled pass is no faster
_WORTH_BF16 = 5e7  # multiply-adds an image
_LEAST_COSINE = {"fp32": 0.999, "tf32": 0.9, "bf16": 0.85}  # with the plain model's gradient

SAMPLE_SIZE = 4

Pull = Callable[[Tensor], Tensor]
Forward = Callable[[Tensor], Tensor]


class Gradient:
    """Use it inside `isolated()` and `evaluating(classifier.model)`. `job.rows × job.steps` is the work ahead."""

    def __init__(self, job: Job, sample: Tensor, backend: str = "auto", precision: str = "auto") -> None:
        """`sample` has a few images like those to come, on which a fast path is checked."""
        check_request(job.classifier, job.device, backend, precision)
        self._job, self._sample = job, sample[:SAMPLE_SIZE].to(job.device)
        self.batch_size = min(job.rows, job.batch_size or _usual_batch(job))
        self._use(Route("reference", "fp32"), job.network)
        self._truth = self._plain_gradient()
        graph = None
        for route in _routes(job, backend, precision):
            try:
                if route.backend != "reference":
                    graph = graph or self._checked_graph()
                    self._start(route, graph)
                return
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                failure = f"{route} cannot give the gradients of {job.classifier.name}: {cause_of(error)}"
                logger.info("%s", failure)
                self._use(Route("reference", "fp32"), job.network)
                if graph is None and backend == "auto" and precision in ("auto", "fp32"):
                    return
        raise SpoofError(failure)

    def __call__(self, images: Tensor) -> tuple[Tensor, Pull]:
        """The logits, and a function, for one call, from a gradient by them to the gradient by the images."""
        count, tf32 = len(images), self.route.precision == "tf32"
        spare = self.batch_size - count if self.route.backend == "compile" else 0  # it serves one shape
        with torch.enable_grad(), arithmetic(images.device, tf32):
            given = (F.pad(images, (0, 0, 0, 0, 0, 0, 0, spare)) if spare else images).detach().requires_grad_()
            logits = self._forward(self._job.classifier.normalise(given).clone())[:count]

        def pull(by_logits: Tensor) -> Tensor:
            with arithmetic(images.device, tf32):
                return torch.autograd.grad(logits, given, by_logits.to(logits.dtype))[0][:count].nan_to_num_()

        return logits.detach().float(), pull

    def shrink(self) -> None:
        """After running out of memory: halve the batch."""
        self._job.in_flight = self.batch_size
        self._job.shrink()
        self.batch_size //= 2

    def _use(self, route: Route, forward: Forward) -> None:
        self.route, self._forward = route, forward

    def _probe(self) -> Tensor:
        logits, pull = self(self._sample[: self.batch_size])
        weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return pull((weights - weights.mean(1, keepdim=True)).to(logits.device)).flatten(1)

    def _plain_gradient(self) -> Tensor:
        refusal = f"PGD and CW need gradients, and {self._job.classifier.name} gives none"
        try:
            gradient = self._probe()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            raise SpoofError(f"{refusal}; engine.spoof needs only its scores. {cause_of(error, 160)}") from error
        if not gradient.any():
            raise SpoofError(f"{refusal}: they are zero or NaN everywhere. engine.spoof needs only its scores")
        return gradient

    def _checked_graph(self) -> Graph:
        """Checked in fp32, since a graph leaves out custom backward passes and hooks on them."""
        graph = self._job.graph
        self._start(Route("eager", "fp32"), graph)
        return graph

    def _start(self, route: Route, graph: Graph) -> None:
        forward = prepared(graph, DTYPES[route.precision])
        self._use(route, compiled(forward, freezing=False) if route.backend == "compile" else forward)
        gradient = None
        while gradient is None:
            try:
                gradient = self._probe()
            except torch.OutOfMemoryError:  # a compiled probe takes a whole batch
                if self.batch_size // 2 < len(self._sample):
                    raise
                self.shrink()
        # The median: some photographs' gradients are so unstable that any rounding turns them.
        cosines = F.cosine_similarity(gradient.double(), self._truth.double(), dim=1, eps=1e-60)
        cosine = float(cosines[self._truth.any(1)].quantile(0.5))
        if not cosine >= _LEAST_COSINE[route.precision]:
            raise SpoofError(f"they have a cosine of only {cosine:.3f} with the plain model's")


def check_request(classifier: Classifier, device: torch.device, backend: str, precision: str) -> None:
    for name, given, known in (("backend", backend, BACKENDS), ("precision", precision, PRECISIONS)):
        if given not in known:
            raise SpoofError(f"for PGD and CW, {name} must be one of {', '.join(known)}, not {given!r}")
    if isinstance(classifier.model, OnnxModel):
        raise SpoofError(f"PGD and CW need gradients, and an ONNX file such as {classifier.name} gives none")
    if precision == "tf32" and device.type != "cuda":
        raise SpoofError("precision tf32 needs a CUDA device")
    plain = backend in ("auto", "reference") and precision in ("auto", "fp32")
    if not plain and (classifier.opaque or backend == "reference"):
        raise SpoofError("a plain callable, and the reference back end, run as they are, in fp32")


def _routes(job: Job, backend: str, precision: str) -> list[Route]:
    """Those to try, the fastest first."""
    # A depthwise network has few multiply-adds for its time, which goes on moving its maps.
    cost = max(job.multiply_adds, 5_000 * math.prod(job.classifier.input_shape))
    plain, work, kind = Route("reference", "fp32"), cost * job.rows * job.steps, job.device.type
    free = backend == "auto" and precision in ("auto", "fp32")
    if backend == "reference" or job.classifier.opaque or (free and (job.hooked or work < _WORTH_FOLDING[kind])):
        return [plain]
    has_bf16 = torch.cuda.get_device_capability(job.device) >= (8, 0) if kind == "cuda" else has_fast_bf16()
    usual = ["bf16"] * (has_bf16 and job.multiply_adds >= _WORTH_BF16) + ["fp32"]
    backends = ["compile"] * (work >= _WORTH_COMPILING[kind]) + ["eager"] if backend == "auto" else [backend]
    routes = [Route(name, kept) for kept in (usual if precision == "auto" else [precision]) for name in backends]
    return routes + [plain] * free


def _usual_batch(job: Job) -> int:
    """A backward pass keeps every activation, which is about ten times what a forward pass holds at once."""
    dense = job.dense_batch(torch.float32)
    return max(1, dense // 8) if job.device.type == "cuda" else max(8, dense)
