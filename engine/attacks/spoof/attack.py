"""`engine.spoof`: which climbs advance next, on which worker. The climb itself is in algorithm.py."""

import bisect
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from ...errors import SpoofError
from ...evaluate.backend import Table, needs_graph
from ...evaluate.job import Job
from ...evaluate.placed import PlacedModel
from ...evaluate.protocol import EditEvaluator, GroupScreen, PlainModel
from ...evaluate.screen.estimators import LEAST_WORK, first_screened_step, make_estimator
from ...evaluate.tables import EDITS, GROUPED
from ...evaluate.waves import MAX_DEPTH
from ...integers import ceil_div, whole_number
from ...kernels.climb.draw import make_streams
from ...models.classifier import Model
from ...models.labels import Targets
from ...photos import PhotoSource
from ...results.result import Result
from ...run.attack import Attack
from ...run.checkpoint import Saved
from ...run.memory import check_memory
from ...run.monitor import Status
from ...run.options import FoolingOptions, with_defaults
from ...run.runner import Run, open_run
from ...run.workers import Message
from ...store import digest_of
from ..goal import Objective, make_goal
from .algorithm import algorithm_1, climb
from .grouped import grouped_climb
from .sieve import Sieve, sieved_climb
from .start import start_images
from .state import SLICE, SpoofState
from .task import make_task, read_mask
from .trading import trading_climb
from .wave import Wave

_EXCHANGE_SECONDS = 2.0
_OPTIONAL = ("sieve", "untargeted", "max_pixels", "mask")  # in a config only if they are set

Climber = PlainModel | EditEvaluator | GroupScreen


def spoof(
    model: Model,
    T: int = 50_000,
    *,
    targets: Targets = None,
    labels: Targets | bool = None,
    seed: int = 0,
    init: PhotoSource = "black",
    mask: Any = None,
    max_pixels: int | None = None,
    levels: int | None = 256,
    stop_at: float | str | None = None,
    objective: Objective | None = None,
    stop_at_objective: float | None = None,
    success: Objective | None = None,
    features: Sequence[str] | str | None = None,
    speculation: int | None = None,
    screen: bool | str = False,
    **options: Unpack[FoolingOptions],
) -> Result:
    """Fool a model by changing one value of an image at a time, and keeping each change that gains.

    Args:
        model: A name, a path, an `nn.Module`, a function on N×C×H×W tensors, or a `Classifier`.
        T: Steps for each target.
        targets: Class indices or names to reach. By default, every class.
        labels: Classes to leave instead, one for each photograph. `True` takes their own.
        seed: With the target and the step, it decides each proposal.
        init: "black", "white", "random", an array in [0, 1], or photographs: files, a folder or a Dataset.
        mask: Booleans or an image file, true where the attack may write.
        max_pixels: The most locations that may differ from the start.
        levels: How many values a step can write. `None` is continuous.
        stop_at: A confidence at which a target rests, or "success".
        objective: `f(logits, targets)`, a score for each row to climb in place of the confidence.
        stop_at_objective: A value of that at which a target rests.
        success: `f(logits, targets)`, a boolean for each row in place of top-1.
        features: Names of outputs or layers, which those two functions get in a dict, as a third argument.
        speculation: Proposals of one target that are scored at once. It changes only the speed.
        screen: `True` skips proposals that the gradient says will lose, and "groups" is for ViTs. Neither is black-box.
        **options: `device`, `batch_size`, `progress`; `backend` and `precision`, which are "auto"; a `checkpoint`
            folder to resume from; `callback` and `callback_every`; and `distributed`. Also `max_queries`.

    Returns:
        A row for each target, with figures from the plain model. See docs/spoof.md.
    """
    budget = whole_number("T", T, 1)
    labels = None if labels is False else labels
    goal = make_goal(objective, stop_at, success, features, stop_at_objective)._replace(untargeted=labels is not None)
    shared = with_defaults(options, "spoof", FoolingOptions)
    if screen not in (None, False, True, "sieve", "groups"):
        raise SpoofError(f'screen must be False, True or "groups", not {screen!r}')
    sieved = screen in (True, "sieve")
    max_pixels = None if max_pixels is None else whole_number("max_pixels", max_pixels, 1)
    if screen and max_pixels:
        raise SpoofError("a screen cannot estimate the trades that max_pixels makes: leave out one of them")
    if speculation is not None:
        speculation = whole_number("speculation", speculation, 1, MAX_DEPTH)
        if speculation > (shared["batch_size"] or MAX_DEPTH):
            raise SpoofError(f"speculation={speculation} needs a batch_size at least as large")
    with open_run(model, shared) as run:
        classifier, shape = run.classifier, run.classifier.input_shape
        is_limited = bool(max_pixels) or goal.stops_at_success or mask is not None
        task = make_task(classifier, init, targets, labels, is_limited)
        classifier = classifier.with_features(goal.feature_names)
        check_memory(len(task.classes), shape, classifier.width)
        mask = read_mask(mask, shape, len(task.classes))
        streams = make_streams(shape, task.classes, seed, levels).within(mask)
        goal = goal.on(classifier)
        state = SpoofState(streams, start_images(task.init, shape, streams), goal, run.device, sieved, max_pixels)
        rows = ceil_div(len(streams.targets), run.workers.count)
        placed = PlacedModel(classifier, run.device)
        is_unusual = bool(goal.calls_the_user or goal.untargeted or max_pixels)
        job = Job(placed, rows, budget, shared["batch_size"], speculation, has_objective=is_unusual)
        config = {"attack": "spoof", "T": budget, "screened": bool(screen), **state.settings(task.init)}
        limits = {
            "untargeted": goal.untargeted,
            "max_pixels": max_pixels,
            "mask": mask is not None and digest_of({"": mask}),
        }
        config |= {name: value for name, value in limits.items() if value}
        if sieved:
            check_sieve(job, shared["backend"])
            config["sieve"] = True
            job = dataclasses.replace(job, shares_cores=placed.multiply_adds >= LEAST_WORK)
        table = GROUPED if screen == "groups" else EDITS
        return run.perform(SpoofAttack(run, table, job, config, state, task.names, mask))


def check_sieve(job: Job, backend: str) -> None:
    if refusal := needs_graph(job, "screening reads the model's gradients, so it"):
        raise SpoofError(refusal)
    if backend == "reference":
        raise SpoofError("the reference back end is Algorithm 1 alone, so it takes no screen")


class SpoofAttack(Attack[Climber, Result]):
    budget_name = "T"

    def __init__(
        self, run: Run, table: Table[Climber], job: Job, config: dict[str, Any], state: SpoofState,
        names: list[str] | None, mask: Tensor | None,
    ) -> None:  # fmt: skip
        start = {"the start images' hash": digest_of({"": state.start})} | {
            name: config.get(name) for name in _OPTIONAL
        }
        super().__init__(run, table, job, config, state.goal.identity(run, state.streams.targets) | start)
        self._state, self._names, self._mask = state, names, mask
        self.rows = len(state.steps)
        self._wave: Wave | None = None
        self._wave_size = 0
        self._sieved = "sieve" in config
        self._sieve: Sieve | None = None
        self._mine = torch.zeros_like(state.steps, dtype=torch.bool)
        self._settled = run.workers.count == 1
        self._others: list[Message] = []  # their waves, as last heard of
        self._next_exchange = time.monotonic() + _EXCHANGE_SECONDS

    def resume(self, saved: Saved) -> None:
        super().resume(saved)
        self._mine[self.run.workers.share_of(self._state.unfinished(self.budget).nonzero()[:, 0])] = True

    def advance(self) -> Iterator[None]:
        evaluator = self.scoring.evaluator()
        self._wave_size = evaluator.wave_size
        if self._sieved and isinstance(evaluator, EditEvaluator):
            self._sieve = self._sieve_for(evaluator)
        while wave := self._state.next_wave(self._affordable_step(), evaluator.wave_size, self._mine):
            for count in _climb(wave, evaluator, self._sieve):
                self._wave = wave
                self._state.count_calls(count)
                yield
            self._wave = None
            self._state.record(wave)
            del wave  # before the next takes as much memory
        # All workers leave after the same exchange: the one at which none had anything left.
        while not self._settled:
            self._next_exchange = 0
            yield

    def recover(self) -> bool:
        self._wave = self._sieve = None
        return super().recover()

    def agree(self, stop: bool) -> bool:
        return time.monotonic() >= self._next_exchange and self._exchange(stop)

    def status(self) -> Status:
        steps, odds = self._state.steps.clone(), self._state.odds.clone()
        for live in (*self._others, self._live()):
            if "wave_rows" in live:
                steps[live["wave_rows"]] = live["wave_steps"]
                odds[live["wave_rows"]] = live["wave_odds"]
        goal = self._state.goal
        remaining = (self.budget - steps)[~(odds >= goal.stop_odds)]
        return Status(int(steps.sum()), int(remaining.sum()), None if goal.hides_odds else goal.confidence(odds))

    def state(self) -> tuple[dict[str, Tensor], int]:
        # A half-done slice is done again on resuming, which keeps every rounding. Paid queries are kept.
        return self._state.tensors(self._wave if self.classifier.opaque else None)

    def restore(self, saved: Saved) -> None:
        self._state.restore(saved.state, self.budget, rewind=not self.classifier.opaque)

    def outcome(self, config: dict[str, Any], alone: bool) -> Result:
        state = self._state
        if self._wave:
            state.record(self._wave)
            self._wave = None
        if not alone and self.run.workers.count > 1:
            self._exchange(stop=True)
        images = state.current_images()
        waiting = (state.steps == 0) & (len(state.start) == 1)
        if waiting.any():  # an early stop need not score one start image a thousand times
            stand_ins = torch.arange(len(images), device="cpu").where(~waiting, waiting.byte().argmax())
            rows, places = stand_ins.unique(return_inverse=True)
            logits = self.final_logits(images[rows], alone)[places]
        else:
            logits = self.final_logits(images, alone)
        config |= {"wave_size": self._wave_size, "model_calls": state.model_calls}
        result = state.result(logits, self.classifier.labels, config)
        if self._names:
            result.config["photographs"] = self._names
        if self._mask is not None:
            result.extras["mask"] = self._mask
        return result

    def rescored(self) -> int:
        """The start of each slice, of which a meter remembers all but the first."""
        steps = self._state.steps[self._state.unfinished(self.budget)]
        return int((steps == 0).sum() if self.run.meter else (ceil_div(self.budget, SLICE) - steps // SLICE).sum())

    def _affordable_step(self) -> int:
        """Under a cap, all climbs go as far as half of what is left takes them, since failures may cost the rest."""
        steps = self._state.steps[self._state.unfinished(self.budget)]
        if not (self.run.meter and len(steps)):
            return self.budget
        room = (self.run.meter.room - self.rescored()) / 2
        ends = range(int(steps.min()) + 1, self.budget + 1)
        affordable = bisect.bisect_right(ends, room, key=lambda end: int((end - steps).clamp(min=0).sum()))
        return ends[max(affordable - 1, 0)]

    def _sieve_for(self, evaluator: EditEvaluator) -> Sieve | None:
        job = self.scoring.job
        first_step = first_screened_step(job, evaluator, len(self._state.steps))
        if first_step is None:
            return None
        return Sieve(first_step, make_estimator(job, evaluator) if first_step < self.budget else None)

    def _live(self) -> Message:
        if not (wave := self._wave):
            return {}
        return {"wave_rows": wave.rows, "wave_steps": wave.climbs.step.cpu(), "wave_odds": wave.climbs.odds.cpu()}

    def _exchange(self, stop: bool) -> bool:
        workers = self.run.workers
        busy = (self._state.unfinished(self.budget) & self._mine).any()
        flags = {"stop": torch.tensor(stop, device="cpu"), "busy": busy}
        messages = workers.exchange(self._state.news(self._mine) | self._live() | flags)
        self._others = [message for rank, message in enumerate(messages) if rank != workers.rank]
        for message in self._others:
            self._state.merge(message)
        self._next_exchange = time.monotonic() + _EXCHANGE_SECONDS
        self._settled = not any(message["busy"] for message in messages)
        return any(message["stop"] for message in messages)


def _climb(wave: Wave, evaluator: Climber, sieve: Sieve | None) -> Iterator[int]:
    """Take a wave through its slice, yielding how many images the model has scored since."""
    if isinstance(evaluator, PlainModel):
        return algorithm_1(wave, evaluator)
    if isinstance(evaluator, GroupScreen):
        return grouped_climb(wave, evaluator)
    if wave.budget:
        return trading_climb(wave, evaluator, wave.budget)
    return sieved_climb(wave, evaluator, sieve) if sieve else climb(wave, evaluator)
