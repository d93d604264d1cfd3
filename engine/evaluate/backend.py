"""What a back end tells the chooser: which jobs it takes, and what it costs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..kernels.dispatch import uses_triton
from ..models.modes import tensors_of
from .job import Job
from .protocol import Evaluator

_PAYBACK = 1.5  # a path is tried if it might save this many times what it takes to set up
TOO_DEAR = "would not repay its set-up"


class Route(NamedTuple):
    backend: str
    precision: str

    def __str__(self) -> str:
        return f"{self.backend} {self.precision}"


Rates = Mapping[Route, float]  # queries a second of the routes that serve so far, in the order of their trials


def _only_fp32(job: Job, precision: str) -> str | None:
    return None if precision in ("auto", "fp32") else f"this back end runs in fp32, not {precision}"


@dataclass(frozen=True)
class Backend[E: Evaluator]:
    name: str
    build: Callable[[Job, str], E]
    refusal: Callable[[Job, str], str | None] = _only_fp32  # why it cannot take them
    automatic: Callable[[Job, str], bool] = lambda job, precision: not job.model.hooked  # whether `auto` considers it
    objection: Callable[[Job, Rates], str | None] = lambda job, rates: None  # why it is then not worth trying
    precisions: Callable[[Job], list[str]] = lambda job: ["fp32"]  # for precision="auto", the cheapest first
    follows: str | None = None  # a back end whose precision, once that has passed its trial, this one starts from
    why_alone: Callable[[Job], str] = lambda job: "the only fast path for this job"
    failure: str = "{route} cannot run {model}"


@dataclass(frozen=True)
class Table[E: Evaluator]:
    """The back ends for one purpose, in the order in which `auto` tries them."""

    purpose: str
    backends: tuple[Backend[E], ...]
    precisions: tuple[str, ...]


class Cost(NamedTuple):
    """Rough seconds of set-up, and the most that a path is likely to gain over the first that was timed."""

    headroom: float
    fixed: float
    per_module: float
    per_gigabyte: float

    def seconds(self, job: Job) -> float:
        modules = sum(1 for _ in job.model.network.modules())
        gigabytes = sum(4 * tensor.numel() for tensor in tensors_of(job.model.network)) / 1e9
        return self.fixed + self.per_module * modules + self.per_gigabyte * gigabytes

    def objection(self, job: Job, rates: Rates, ceiling: float = float("inf")) -> str | None:
        hoped = min(self.headroom * best_rate(rates, next(iter(rates)).backend), ceiling)
        saved = job.queries / max(rates.values()) - job.queries / hoped
        return None if saved >= _PAYBACK * self.seconds(job) else TOO_DEAR


def best_rate(rates: Rates, backend: str) -> float:
    return max((rate for route, rate in rates.items() if route.backend == backend), default=0)


def half_on_a_gpu(job: Job) -> list[str]:
    return ["fp16"] if uses_triton(job.device) and job.model.is_module and not job.model.hooked else ["fp32"]


def needs_module(job: Job, who: str) -> str | None:
    if job.model.is_module:
        return None
    kind = "a plain callable" if job.model.classifier.opaque else "an ONNX file"
    return f"{who} needs a torch module, and {job.model.classifier.name} is {kind}"
