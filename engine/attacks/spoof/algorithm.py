"""SPOOF (Gupta, Adami and Dolson): change one value of a blank image, and keep it if the target gained."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...evaluate.job import Job
from ...evaluate.protocol import USUAL_ACCEPTANCE, Evaluator
from ...evaluate.replay import Replay
from ...integers import ceil_div, whole_number
from ...kernels.climb.advance import ACCEPTED, ACCEPTED_ON_TOP
from ...kernels.climb.draw import draw_reference, make_streams
from ...kernels.climb.odds import odds_reference
from ...models.classifier import Model
from ...models.labels import Targets
from ...results.result import Result
from ...run.monitor import Callback
from ...run.runner import CheckpointLike, Options, open_run
from ...store import digest_of
from .schedule import Schedule
from .screened import screened_climb
from .start import check_memory, start_images
from .state import SpoofState, make_goal
from .wave import Objective, Wave


class PlainModel(NamedTuple):
    classify: Callable[[Tensor], Tensor]
    wave_size: int = 1


def algorithm_1(wave: Wave, model: PlainModel) -> Iterator[int]:
    """The paper's loop for one target, with no kernels: the `reference` back end."""
    state = wave.climbs
    x = state.images
    wave.begin(*wave.score(model.classify(x), odds_reference))
    indices, values = draw_reference(wave.streams, state.step, state.end, len(wave.steps))
    for t, (index, value) in enumerate(zip(indices, values, strict=True)):
        if state.odds >= wave.goal.stop_odds:
            return
        candidate = x.clone()
        candidate.view(-1)[index] = value
        score, odds, top = wave.score(model.classify(candidate), odds_reference)
        if score > state.best and not torch.equal(candidate, x):
            x[:], state.best[:] = candidate, score
            state.odds[:] = state.trace_odds[:, t] = odds
            state.trace_mark[:, t] = ACCEPTED_ON_TOP if top else ACCEPTED
        state.step.add_(1)
        yield 1


def make_step(wave: Wave, evaluator: Evaluator, depth: int) -> Callable[[], object]:
    """One step of the same loop for a whole wave, in place, with `depth` proposals a target."""

    def score() -> tuple[Tensor, Tensor, Tensor]:
        index, value = wave.propose(depth)
        return index, value, evaluator.query(index, value)

    if wave.goal.objective is None:
        return Replay(lambda: evaluator.commit(wave.judge(*score())), evaluator)
    # An objective may keep state in Python, so it stays outside the graph and is called at every step.
    scored = Replay(score, evaluator)
    return lambda: evaluator.commit(wave.judge(*(tensor.clone() for tensor in scored())))


def climb(wave: Wave, evaluator: Evaluator) -> Iterator[int]:
    """Take a wave through its slice. After each burst of steps, yields how many proposals it scored."""
    state = wave.climbs
    wave.begin(*wave.score(evaluator.begin(state.images, wave.streams.targets)))
    yield 0
    step_at = functools.cache(functools.partial(make_step, wave, evaluator))
    acceptance, decided, accepted = USUAL_ACCEPTANCE if wave.steps.start else 0.5, int(state.step.sum()), 0
    while (left := (state.end - state.step).cpu()).any():
        depth = evaluator.depth(left > 0, acceptance)
        passes = min(evaluator.burst, ceil_div(int(left.max()), depth))
        for _ in range(passes):
            step_at(depth)()
        yield passes * int(left.clamp(max=depth).sum())
        # The rate over about the last hundred decisions.
        before, decided, accepted = (
            (decided, accepted),
            int(state.step.sum()),
            int(state.trace_mark.count_nonzero()),
        )
        acceptance = max((100 * acceptance + accepted - before[1]) / (100 + decided - before[0]), 1e-3)


def spoof(
    model: Model,
    T: int = 50_000,
    *,
    targets: Targets = None,
    seed: int = 0,
    init: str | Tensor = "black",
    levels: int | None = 256,
    stop_at: float | None = None,
    backend: str = "auto",
    precision: str = "auto",
    objective: Objective | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    speculation: int | None = None,
    screen: bool = False,
    checkpoint: CheckpointLike = None,
    callback: Callback | None = None,
    callback_every: float = 1.0,
    progress: bool | None = None,
    distributed: bool = False,
) -> Result:
    """Climb `T` steps for each target, by default for every class. docs/spoof.md describes the options."""
    budget, goal = whole_number("T", T, 1), make_goal(objective, stop_at)
    options = Options(backend, precision, device, checkpoint, callback, callback_every, progress, distributed)
    with open_run(model, options) as run:
        classifier, shape = run.classifier, run.classifier.input_shape
        streams = make_streams(shape, classifier.targets(targets), seed, levels)
        check_memory(len(streams.targets), shape, classifier.num_classes)
        goal = goal._replace(activation=classifier.activation)
        ledger = SpoofState(streams, start_images(init, shape, streams), goal, run.device)
        rows = ceil_div(len(streams.targets), run.workers.count)
        job = Job(
            classifier, run.device, rows, budget, batch_size, speculation, bool(screen), has_objective=bool(objective)
        )
        config = {"attack": "spoof", "T": budget, "screened": job.screened, **ledger.settings(init, stop_at)}
        identity = run.identify(streams.targets, objective) | {"the start images' hash": digest_of({"": ledger.start})}
        if state := run.resume(job, config, identity, budget):
            ledger.restore(state, budget, rewind=not classifier.opaque)
        if backend == "reference":
            return run.supervise(Schedule(run, ledger, budget, algorithm_1, PlainModel(job.plain_logits)))
        return run.supervise(Schedule(run, ledger, budget, screened_climb if screen else climb, run.choose().evaluator))
