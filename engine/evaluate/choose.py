"""Build the back end that was asked for, or find the fastest right one for `auto`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ..errors import SpoofError, cause_of
from ..kernels.dispatch import uses_triton
from ..logs import logger
from ..models.confidence import SOFTMAX
from ..models.modes import arithmetic
from ..models.onnx import OnnxModel
from .delta.evaluator import DeltaEvaluator, likely_speedup
from .delta.gpu_memory import STORAGE
from .delta.planner import make_plan
from .dense import DenseEvaluator
from .job import Job
from .probe import check, measure_rate
from .protocol import Evaluator
from .rescoring import RescoringEvaluator
from .screens import start_screen
from .vit.exact import DeltaTokenEvaluator, DenseTokenEvaluator
from .vit.gpu import HalfTokenEvaluator, fits_half_kernels
from .vit.products import has_fast_bf16

BACKENDS = ("auto", "reference", "eager", "compile", "onnx", "delta")
PRECISIONS = ("auto", "fp32", "tf32", "fp16", "bf16", "fp8", "fp16+fp32", "tf32+fp32")

_RESCORED = {"fp16+fp32": "fp16", "tf32+fp32": "tf32"}  # with the precision that decides the clear cases

TRIAL_PROPOSALS = 1024
_LOST_GAIN_LIMIT = 0.001  # for a precision that the user did not ask for
_WHOLE_IMAGE_LIMIT = 0.002  # the trial changes single values, which is harsher than such a job
_HEADROOM = {"eager": 4, "onnx": 2.5, "compile": 2.5, "delta": 8}  # over the eager path timed so far
_PAYBACK = 1.5  # a path is tried if it might save this many times what it takes to set up
_PROMISING = 1.3  # the likely speed-up at which a delta plan is worth building and timing
_PROBING_SHARE = 0.02  # of a run that already has a delta path, to spend on trying a rival
_SHORT_RUN = 30  # batches: timing anything would cost too much of such a run


class _Unpromising(SpoofError):
    pass


class _LosesGain(SpoofError):
    """Its scores are near the truth, but not near enough to decide close cases."""


class Route(NamedTuple):
    backend: str
    precision: str

    def __str__(self) -> str:
        return f"{self.backend} {self.precision}"


@dataclass
class Choice:
    evaluator: Any  # an Evaluator, or under screening, a Screen
    route: Route
    reason: str

    def explain(self) -> str:
        return "; ".join(filter(None, [self.evaluator.note, self.reason]))


def check_request(job: Job, backend: str, precision: str) -> None:
    """Refuse a back end or precision that cannot serve this model on this device."""
    for name, given, known in (("backend", backend, BACKENDS), ("precision", precision, PRECISIONS)):
        if given not in known:
            raise SpoofError(f"{name} must be one of {', '.join(known)}, not {given!r}")
    model = job.classifier.model
    if job.screened and not isinstance(model, nn.Module):
        raise SpoofError("screening reads the model's gradients, so it needs a torch module, not an opaque model")
    if job.screened and (backend not in ("auto", "delta") or precision in ("bf16", "fp8") or job.speculation):
        raise SpoofError("screening is a path of its own: leave out the back end, speculation, bf16 and fp8")
    if precision == "fp8" and backend not in ("auto", "delta"):
        raise SpoofError("only the delta back end has fp8")
    if precision in ("tf32", "fp8", *_RESCORED) and not uses_triton(job.device):
        raise SpoofError(f"precision {precision} needs a CUDA device")
    if precision in _RESCORED and not _can_rescore(job):
        raise SpoofError(
            f"precision {precision} is for SPOOF on a softmax: not for sigmoids, an objective, screening or MAP-Elites"
        )
    if precision == "fp8" and job.device.type == "cuda" and torch.cuda.get_device_capability(job.device) < (8, 9):
        raise SpoofError(
            f"fp8 needs compute capability 8.9 or more, which {torch.cuda.get_device_name(job.device)} lacks"
        )
    if backend == "reference" and precision not in ("auto", "fp32"):
        raise SpoofError(f"the reference back end runs in fp32, not {precision}")
    if isinstance(model, nn.Module):
        return
    kind, own = ("an ONNX file", "onnx") if isinstance(model, OnnxModel) else ("a plain callable", "eager")
    if backend not in ("auto", "reference", own):
        raise SpoofError(f"the {backend} back end needs a torch module; {kind} runs on {own}")
    if precision not in ("auto", "fp32", "tf32"):
        raise SpoofError(f"precision {precision} needs a torch module; {kind} runs in its own precision")


def choose(job: Job, backend: str, precision: str) -> Choice:
    check_request(job, backend, precision)
    exact = "fp32" if precision == "auto" else precision
    if not isinstance(job.classifier.model, nn.Module):
        route = Route("eager" if job.classifier.opaque else "onnx", exact)
        return Choice(_start(job, route), route, "the only fast path for this kind of model")
    tries_half = precision == "auto" and uses_triton(job.device) and not job.hooked
    if job.screened:
        return Choice(start_screen(job, exact), Route("delta", exact), "screening was asked for")
    backend = "delta" if precision == "fp8" else backend
    if backend == "auto" and job.hooked:
        reason = 'the model has hooks, which only eager calls; if they keep no state, backend="delta" may be faster'
        return Choice(_start(job, Route("eager", exact)), Route("eager", exact), reason)
    if backend == "auto":
        return _fastest(job, exact, tries_half, precision == "auto")
    notes = ["asked for"]
    try:
        if tries_half and backend != "onnx":
            return Choice(*_start_below_fp32(job, Route(backend, "fp16"), notes), "; ".join(notes))
        if precision == "auto" and backend == "delta" and _takes_bf16_delta(job):
            return Choice(_start(job, Route("delta", "bf16")), Route("delta", "bf16"), notes[0])
    except SpoofError as error:
        notes.append(str(error))
    return Choice(_start(job, Route(backend, exact)), Route(backend, exact), "; ".join(notes))


def _can_rescore(job: Job) -> bool:
    return job.classifier.activation == SOFTMAX and not (job.has_objective or job.screened or job.whole_images)


def _start_below_fp32(job: Job, route: Route, notes: list[str], if_promising: bool = False) -> tuple[Evaluator, Route]:
    """The first precision, from this route's on, that passes its trial. Why others failed is added to `notes`."""
    precisions = ["fp16", *_RESCORED] if _can_rescore(job) else ["fp16"]
    del precisions[: precisions.index(route.precision)]
    while True:
        route = Route(route.backend, precisions.pop(0))
        try:
            return _start(job, route, on_trial=True, if_promising=if_promising), route
        except _Unpromising:
            raise
        except SpoofError as error:
            if not isinstance(error, _LosesGain) and "fp16+fp32" in precisions:
                precisions.remove("fp16+fp32")
            if not precisions:
                raise
            notes.append(cause_of(error))


def _start(job: Job, route: Route, on_trial: bool = False, if_promising: bool = False) -> Evaluator:
    """Build and check a path. One `on_trial` must also show that its precision decides well."""
    refusal, lost = f"{route} cannot run {job.classifier.name}", 0.0
    try:
        evaluator = _build(job, route, if_promising)
        if route != ("eager", "fp32") and not job.classifier.opaque:
            held_to = "bf16 differences" if isinstance(evaluator, DeltaTokenEvaluator) else route.precision
            lost = check(job, evaluator, held_to, proposals=TRIAL_PROPOSALS if on_trial else 4)
    except (torch.OutOfMemoryError, _Unpromising):
        raise
    except Exception as error:
        raise SpoofError(f"{refusal}: {cause_of(error)}") from error
    if on_trial and lost > (_WHOLE_IMAGE_LIMIT if job.whole_images else _LOST_GAIN_LIMIT):
        raise _LosesGain(f"{refusal}: its rounding loses {lost:.1%} of the gain")
    return evaluator


def _build(job: Job, route: Route, if_promising: bool) -> Evaluator:
    if cheap := _RESCORED.get(route.precision):
        with arithmetic(job.device, tf32=cheap == "tf32"):
            return RescoringEvaluator(job, _build(job, Route(route.backend, cheap), if_promising), cheap == "tf32")
    return _delta(job, route.precision, if_promising) if route.backend == "delta" else DenseEvaluator(job, *route)


def _takes_bf16_delta(job: Job) -> bool:
    try:
        return not uses_triton(job.device) and has_fast_bf16() and job.token_plan is not None
    except Exception:  # it cannot be exported, which starting the path will report
        return False


def _delta(job: Job, precision: str, if_promising: bool) -> Evaluator:
    if job.token_plan and precision != "fp8":
        if precision == "fp16" and uses_triton(job.device) and fits_half_kernels(job.token_plan):
            return HalfTokenEvaluator(job, job.token_plan)
        if precision == "bf16" and not uses_triton(job.device):
            return DeltaTokenEvaluator(job, job.token_plan)
        return DenseTokenEvaluator(job, job.token_plan, precision)
    if precision not in (offered := tuple(STORAGE) if uses_triton(job.device) else ("fp32",)):
        raise SpoofError(f"on {job.device}, it runs in {', '.join(offered)} for a model that is no transformer")
    plan = make_plan(job.graph, job.classifier.mean, job.classifier.std)
    if if_promising and likely_speedup(plan, skips_zeros=not uses_triton(job.device)) < _PROMISING:
        raise _Unpromising(f"delta would save too little work ({plan.tail_reason or 'changes spread fast'})")
    return DeltaEvaluator(job, plan, precision)


def _fastest(job: Job, exact: str, tries_half: bool, precision_is_free: bool) -> Choice:
    best = Choice(_start(job, Route("eager", exact)), Route("eager", exact), "the run is too short to tune")
    if job.rows * job.steps < _SHORT_RUN * job.in_flight:
        return best
    rates = {best.route: _time(job, best.evaluator, best.route)}
    notes: list[str] = []
    for backend in _candidates(job, exact, tries_half):
        # A compiled model takes the precision that eager has shown to serve.
        precision = [known for known in rates if known.backend == "eager"][-1].precision
        on_trial = tries_half and (backend != "compile" or precision != exact)
        route = Route(backend, "fp16" if on_trial and backend != "compile" else precision)
        if not _worth_trying(route, best.route, rates, job):
            notes.append(f"{route} would not repay its set-up")
            continue
        in_flight = job.in_flight
        if route.backend == "delta" and precision_is_free and _takes_bf16_delta(job):
            route = Route("delta", "bf16")
        try:
            if on_trial:
                evaluator, route = _start_below_fp32(job, route, notes, if_promising=True)
            else:
                evaluator = _start(job, route, if_promising=True)
            rates[route] = _time(job, evaluator, route)
        except (SpoofError, torch.OutOfMemoryError) as error:
            notes.append(cause_of(error))
            logger.info("%s", notes[-1])
        else:
            if rates[route] > 1.03 * rates[best.route]:  # a margin, so that noise seldom decides
                best, in_flight = Choice(evaluator, route, ""), job.in_flight
        evaluator, job.in_flight = best.evaluator, in_flight  # frees a loser's memory
    timed = ", ".join(f"{route} {rate:,.0f}" for route, rate in rates.items())
    best.reason = "; ".join([f"queries/s when probed: {timed}", *notes])
    return best


def _time(job: Job, evaluator: Evaluator, route: Route) -> float:
    # A heavy model runs as fast on one image a thread, which takes less of a short run to find out.
    heavy = job.device.type == "cpu" and route.backend in ("eager", "onnx") and job.overhead < 0.05
    return measure_rate(job, evaluator, torch.get_num_threads() if heavy else None)


def _candidates(job: Job, exact: str, tries_half: bool) -> list[str]:
    if tries_half:
        backends = ["eager", "delta"]
    elif uses_triton(job.device):
        backends = ["delta"] if _RESCORED.get(exact, exact) in STORAGE else []
    else:
        backends = ["delta", "onnx"] if exact == "fp32" else []
    return [backend for backend in (*backends, "compile") if not (job.whole_images and backend == "delta")]


def _worth_trying(route: Route, best: Route, rates: dict[Route, float], job: Job) -> bool:
    queries, setup = job.rows * job.steps, _setup_seconds(route, job)
    seconds = queries / rates[best]
    if best.backend == "delta" and route.backend == "compile" and setup > _PROBING_SHARE * seconds:
        return False
    # The most that it is likely to reach, going by those that were timed.
    hoped = _HEADROOM[route.backend] * max(rate for known, rate in rates.items() if known.backend == "eager")
    if route.backend == "compile":
        hoped = min([hoped, *(1.2 * rate for known, rate in rates.items() if known.backend == "onnx")])
    return seconds - queries / hoped >= _PAYBACK * setup


def _setup_seconds(route: Route, job: Job) -> float:
    """Rough costs, from the number of modules and the size of the weights."""
    costs = {"eager": (0.2, 0, 1), "delta": (0.1, 0.005, 2), "onnx": (1, 0.015, 8), "compile": (12, 0.1, 10)}
    if uses_triton(job.device):  # kernels must be compiled
        costs |= {"delta": (10, 0.05, 2), "compile": (20, 0.2, 10)}
    fixed, per_module, per_gigabyte = costs[route.backend]
    return fixed + per_module * sum(1 for _ in job.network.modules()) + per_gigabyte * job.weight_bytes / 1e9
