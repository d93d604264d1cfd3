"""Build the back end that was asked for, or find the fastest right one for `auto`."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..errors import SpoofError, cause_of
from ..kernels.dispatch import uses_triton
from ..logs import logger
from .backend import Backend, Rates, Route, Table, needs_module
from .job import Job
from .probe import check, measure_rate
from .protocol import EditEvaluator, Evaluator

TRIAL_PROPOSALS = 1024
_LOST_GAIN_LIMIT = 0.001  # for a precision that the user did not ask for
_WHOLE_IMAGE_LIMIT = 0.002  # the trial changes single values, which is harsher than such a job
_SHORT_RUN = 30  # batches: timing anything would cost too much of such a run


class _LosesGain(SpoofError):
    """Its scores are near the truth, but not near enough to decide close cases."""


@dataclass(frozen=True)
class Choice[E: Evaluator]:
    evaluator: E
    route: Route
    reason: str


def candidates[E: Evaluator](table: Table[E], job: Job, backend: str, precision: str) -> list[Backend[E]]:
    """Those that may serve this request. If none can, the error says why."""
    names = [entry.name for entry in table.backends]
    for option, given, known in (("backend", backend, names), ("precision", precision, table.precisions)):
        if given != "auto" and given not in known:
            raise SpoofError(f"for {table.purpose}, {option} must be one of auto, {', '.join(known)}, not {given!r}")
    if ("tf32" in precision or precision in ("fp8", "fp16+fp32")) and not uses_triton(job.device):
        raise SpoofError(f"precision {precision} needs a CUDA device")
    if precision not in ("auto", "fp32", "tf32") and (refusal := needs_module(job, f"precision {precision}")):
        raise SpoofError(refusal)
    if backend == "auto":
        asked = [entry for entry in table.backends if entry.automatic(job, precision)]
    else:
        asked = [table.backends[names.index(backend)]]
    if able := [entry for entry in asked if not entry.refusal(job, precision)]:
        return able
    others = " or ".join(entry.name for entry in table.backends if not entry.refusal(job, precision))
    raise SpoofError(f"{asked[0].refusal(job, precision)}{f': it runs on {others}' if others else ''}")


def choose[E: Evaluator](table: Table[E], job: Job, backend: str, precision: str) -> Choice[E]:
    first, *rivals = candidates(table, job, backend, precision)
    if rivals:
        evaluator, route, notes = _fastest(job, [first, *rivals], precision)
    else:
        notes = [first.why_alone(job) if backend == "auto" else "asked for"]
        with _naming_failure(job, first, _exact(precision)):
            precisions = [*_precisions(job, first, precision, {}), _exact(precision)]
        evaluator, route = _first_that_serves(job, first, precisions, precision, notes)
    return Choice(evaluator, route, "; ".join(filter(None, [evaluator.note, *notes])))


def _fastest[E: Evaluator](job: Job, backends: list[Backend[E]], asked: str) -> tuple[E, Route, list[str]]:
    notes: list[str] = []
    best, best_route = _first_that_serves(job, backends[0], [_exact(asked)], asked, notes)
    if isinstance(best, EditEvaluator) and job.queries < _SHORT_RUN * best.batch_size:
        return best, best_route, ["the run is too short to tune"]
    rates = {best_route: _rate(job, best)}
    for backend in backends:
        try:
            if not (precisions := _worth_trying(job, backend, asked, rates, notes)):
                continue
            evaluator, route = _first_that_serves(job, backend, precisions, asked, notes)
            rates[route] = _rate(job, evaluator)
        except (SpoofError, torch.OutOfMemoryError) as error:
            notes.append(cause_of(error))
            logger.info("%s", notes[-1])
        else:
            if not rates[route] or rates[route] > 1.03 * rates[best_route]:  # a margin, so that noise seldom decides
                best, best_route = evaluator, route
        evaluator = best  # frees a loser's memory
    timed = ", ".join(f"{route} {rate:,.0f}" for route, rate in rates.items() if rate)
    return best, best_route, [f"queries/s when probed: {timed}" if timed else "by its counted work", *notes]


def _rate(job: Job, evaluator: Evaluator) -> float:
    """Only edits are timed. Of other back ends, the last that has no objection is taken, so that runs repeat."""
    return measure_rate(job, evaluator) if isinstance(evaluator, EditEvaluator) else 0


def _worth_trying(job: Job, backend: Backend[Evaluator], asked: str, rates: Rates, notes: list[str]) -> list[str]:
    """The precisions in which it might beat those that serve already."""
    with _naming_failure(job, backend, _exact(asked)):
        serves = any(route.backend == backend.name for route in rates)
        if serves and _precisions(job, backend, asked, rates) == [_exact(asked)]:
            return []
        if objection := backend.objection(job, rates):
            notes.append(f"{backend.name} {objection}")
            return []
        return _precisions(job, backend, asked, rates)


def _exact(asked: str) -> str:
    return "fp32" if asked == "auto" else asked


def _precisions(job: Job, backend: Backend[Evaluator], asked: str, rates: Rates) -> list[str]:
    if asked != "auto":
        return [asked]
    own = backend.precisions(job)
    shown = [route.precision for route in rates if route.backend == backend.follows]
    if not shown:
        return own
    return own[own.index(shown[-1]) :] if shown[-1] in own else shown[-1:]


def _first_that_serves[E: Evaluator](
    job: Job, backend: Backend[E], precisions: list[str], asked: str, notes: list[str]
) -> tuple[E, Route]:
    """Why the earlier precisions failed is added to `notes`."""
    while True:
        precision = precisions[0]
        try:
            evaluator = _start(job, backend, precision, on_trial=precision != _exact(asked))
            return evaluator, Route(backend.name, precision)
        except SpoofError as error:
            # Scoring near-ties again mends only a precision that loses gain.
            hopeless = [precision] if isinstance(error, _LosesGain) else [precision, f"{precision}+fp32"]
            if not (precisions := [other for other in precisions if other not in hopeless]):
                raise
            notes.append(cause_of(error))


def _start[E: Evaluator](job: Job, backend: Backend[E], precision: str, on_trial: bool) -> E:
    """Build and check a path. On a GPU, one `on_trial` must also show that its precision decides well."""
    on_trial = on_trial and uses_triton(job.device)
    with _naming_failure(job, backend, precision):
        evaluator = backend.build(job, precision)
        if isinstance(evaluator, EditEvaluator) and not evaluator.is_plain:
            lost = check(job, evaluator, precision, proposals=TRIAL_PROPOSALS if on_trial else 4)
            if on_trial and lost > (_WHOLE_IMAGE_LIMIT if job.whole_images else _LOST_GAIN_LIMIT):
                raise _LosesGain(f"its rounding loses {lost:.1%} of the gain")
    return evaluator


@contextlib.contextmanager
def _naming_failure(job: Job, backend: Backend[Evaluator], precision: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        failure = backend.failure.format(route=Route(backend.name, precision), model=job.model.classifier.name)
        kind = _LosesGain if isinstance(error, _LosesGain) else SpoofError
        raise kind(f"{failure}: {cause_of(error)}") from error
