"""The `delta` back end: which of the evaluators of differences serves a model, and when it is worth building."""

import torch

from ...errors import SpoofError
from ...kernels.dispatch import uses_triton
from ..backend import Backend, Cost, Rates, half_on_a_gpu, needs_graph
from ..job import UNUSUAL_CLIMBS, Job
from ..protocol import EditEvaluator
from ..vit.exact import DeltaTokenEvaluator, DenseTokenEvaluator
from ..vit.gpu import HalfTokenEvaluator, fits_half_kernels
from ..vit.plan import make_token_plan
from ..vit.products import has_fast_bf16
from .evaluator import DeltaEvaluator
from .gpu_memory import STORAGE
from .outlook import likely_speedup, limit_of
from .planner import make_plan
from .sifting import SIFTED, SiftingEvaluator, worth_sifting

_PROMISING = 1.2  # the likely speed-up at which a plan is worth building and timing
_CPU_COST = Cost(headroom=8, fixed=0.1, per_module=0.005, per_gigabyte=2)
_GPU_COST = Cost(headroom=8, fixed=10, per_module=0.05, per_gigabyte=2)  # kernels must be compiled


def _build(job: Job, precision: str) -> EditEvaluator:
    on_gpu = uses_triton(job.device)
    if precision == SIFTED:
        # A transformer's rough form would be 8-bit, and scoring its many near-ties again costs more than that saves.
        if job.model.plan(make_token_plan) or job.model.plan(make_plan).tail:
            raise SpoofError("it is for CNNs that the delta path covers to their end")
        return SiftingEvaluator(job, job.model.plan(make_plan))
    if (tokens := job.model.plan(make_token_plan)) and precision != "fp8":
        if precision == "fp16" and on_gpu and fits_half_kernels(tokens):
            return HalfTokenEvaluator(job, tokens)
        if precision == "bf16" and not on_gpu:
            return DeltaTokenEvaluator(job, tokens)
        return DenseTokenEvaluator(job, tokens, precision)
    if precision not in _offered(job):
        raise SpoofError(f"on {job.device}, it runs in {', '.join(_offered(job))} for a model that is no transformer")
    return DeltaEvaluator(job, job.model.plan(make_plan), precision)


def _offered(job: Job) -> list[str]:
    return list(STORAGE) if uses_triton(job.device) else ["fp32"]


def _refusal(job: Job, precision: str) -> str | None:
    if precision == "fp8" and torch.cuda.get_device_capability(job.device) < (8, 9):
        return f"fp8 needs compute capability 8.9 or more, which {torch.cuda.get_device_name(job.device)} lacks"
    if precision == SIFTED and (uses_triton(job.device) or not job.climbs_softmax):
        return f"precision {SIFTED} is for SPOOF on a CPU and a softmax: not for {UNUSUAL_CLIMBS}"
    return needs_graph(job, "the delta back end")


def _automatic(job: Job, precision: str) -> bool:
    return precision in ("fp8", SIFTED) or (precision in ("auto", *_offered(job)) and not job.model.hooked)


def _objection(job: Job, rates: Rates) -> str | None:
    on_gpu = uses_triton(job.device)
    objection = (_GPU_COST if on_gpu else _CPU_COST).objection(job, rates)
    if objection or job.model.plan(make_token_plan):
        return objection
    plan = job.model.plan(make_plan)
    if likely_speedup(plan, skips_zeros=not on_gpu) < _PROMISING:
        return f"would save too little work ({limit_of(plan) or 'its maps are small'})"
    return None


def _precisions(job: Job) -> list[str]:
    if uses_triton(job.device):
        return half_on_a_gpu(job)
    if job.model.plan(make_token_plan):
        return ["bf16" if has_fast_bf16() else "fp32"]
    plan = job.model.plan(make_plan)
    return [SIFTED if job.climbs_softmax and not plan.tail and worth_sifting(job, plan) else "fp32"]


DELTA = Backend("delta", _build, _refusal, _automatic, _objection, _precisions)
