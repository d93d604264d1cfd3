"""SPOOF (Gupta, Adami and Dolson): change one value of a blank image, and keep it if the target gained."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...evaluate.protocol import EditEvaluator, PlainModel
from ...evaluate.replay import Replay
from ...evaluate.waves import USUAL_ACCEPTANCE
from ...integers import ceil_div
from ...kernels.climb.advance import ACCEPTED, ACCEPTED_ON_TOP
from ...kernels.climb.draw import draw_reference
from ...kernels.climb.odds import odds_reference
from .wave import Wave


def algorithm_1(wave: Wave, model: PlainModel) -> Iterator[int]:
    """The paper's loop for one target, with no kernels: the `reference` back end."""
    state = wave.climbs
    x = state.images
    wave.begin(*wave.score(model.classify(x), odds_reference))
    indices, values = draw_reference(wave.streams, state.step, state.end, len(wave.steps))
    for t, (index, value) in enumerate(zip(indices, values, strict=True)):
        if state.odds >= wave.goal.stop_odds:
            return
        base = x.clone()
        if wave.budget:
            restored, clean = wave.budget.offered(x, slice(None), state.step)
            base.view(-1)[restored[restored >= 0]] = clean[restored >= 0]
        candidate = base.clone()
        candidate.view(-1)[index] = value
        score, odds, top = wave.score(model.classify(candidate), odds_reference)
        if score > state.best and not torch.equal(candidate, base):
            x[:], state.best[:] = candidate, score
            state.odds[:] = state.trace_odds[:, t] = odds
            state.trace_mark[:, t] = ACCEPTED_ON_TOP if top else ACCEPTED
            if wave.goal.objective:
                wave.trace_objective[:, t] = score
        state.step.add_(1)
        yield 1


def make_step(wave: Wave, evaluator: EditEvaluator, depth: int) -> Callable[[], object]:
    """One step of the same loop for a whole wave, in place, with `depth` proposals a target."""

    def score() -> tuple[Tensor, Tensor, Tensor]:
        index, value = wave.propose(depth)
        return index, value, evaluator.sifted_query(index, value)

    if not wave.goal.calls_the_user:
        return Replay(lambda: evaluator.commit(wave.judge(*score())), evaluator)
    # The user's function may keep state in Python, so it stays outside the graph and is called at every step.
    scored = Replay(score, evaluator)
    return lambda: evaluator.commit(wave.judge(*(tensor.clone() for tensor in scored())))


def climb(wave: Wave, evaluator: EditEvaluator) -> Iterator[int]:
    """Take a wave through its slice. After each burst of steps, yields how many proposals it scored."""
    state = wave.climbs
    wave.begin(*wave.score(evaluator.begin(state.images, wave.streams.targets)))
    yield 0
    step_at = functools.cache(functools.partial(make_step, wave, evaluator))
    acceptance = USUAL_ACCEPTANCE if wave.steps.start else 0.5
    decided = int(state.step.sum())
    accepted = 0
    while (left := wave.left()).any():
        depth = evaluator.depth(left > 0, acceptance)
        passes = min(evaluator.burst, ceil_div(wave.horizon(left), depth))
        for _ in range(passes):
            step_at(depth)()
        yield passes * int(left.clamp(max=depth).sum())
        # The rate over about the last hundred decisions.
        decided_before, accepted_before = decided, accepted
        decided, accepted = int(state.step.sum()), int(state.trace_mark.count_nonzero())
        acceptance = max((100 * acceptance + accepted - accepted_before) / (100 + decided - decided_before), 1e-3)
