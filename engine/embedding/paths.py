"""The two ways in which `Scorer` and `Incremental` score an image: the plain model, and differences in a box."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import SpoofError, cause_of
from ..evaluate.backend import needs_graph
from ..evaluate.delta.boxes import BoxEvaluator, BoxPlans, largest_box
from ..evaluate.delta.outlook import limit_of
from ..evaluate.delta.plan import Pair
from ..evaluate.delta.planner import make_plan
from ..evaluate.job import Job
from ..evaluate.placed import PlacedModel
from ..evaluate.waves import free_room
from ..kernels.dispatch import uses_triton
from ..models.classifier import Classifier
from ..models.modes import arithmetic, evaluating, isolated
from ..models.watch import Watch
from ..run.memory import available_memory

_BACKENDS = ("auto", "delta", "eager")
_PRECISIONS = ("fp32", "tf32", "fp16")
_MEMORY_SHARE = 0.4  # of what is free


class Settings(NamedTuple):
    backend: str
    precision: str
    memory: int | None


def make_settings(backend: str, precision: str, memory: float | None) -> Settings:
    for name, given, known in (("backend", backend, _BACKENDS), ("precision", precision, _PRECISIONS)):
        if given not in known:
            raise SpoofError(f"{name} must be one of {', '.join(known)}, not {given!r}")
    if memory is not None and not (isinstance(memory, int | float) and 1 <= memory < math.inf):
        raise SpoofError(f"memory must be a number of bytes, such as 2e9, not {memory!r}")
    return Settings(backend, precision, None if memory is None else int(memory))


class Paths:
    """For the model as it is now. The delta path is built when first wanted, with `rows` rows if they fit."""

    def __init__(self, classifier: Classifier, device: torch.device, settings: Settings, rows: int, depth: int) -> None:
        if settings.precision != "fp32" and not uses_triton(device):
            raise SpoofError(f"precision {settings.precision} needs a CUDA device")
        self.device, self.rows, self._settings = device, rows, settings
        self._job = Job(PlacedModel(classifier, device), rows, 1, speculation=depth)
        self._model = classifier.model
        self.watch = Watch(self._model)
        self.obstacle = ""  # why the delta path is not taken

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        on_device = torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
        with torch.inference_mode(False), torch.no_grad(), on_device, arithmetic(self.device):
            yield

    def plain_logits(self, images: Tensor) -> Tensor:
        with self._calling_the_model():
            return self._job.plain_logits(images).float()

    def delta_for(self, size: Pair, count: int) -> BoxEvaluator | None:
        """None if so many boxes of this size are cheaper as whole images."""
        height, width = largest_box(self._job.model.classifier.input_shape)
        fits = size[0] <= height and size[1] <= width
        return self._evaluator if fits and self._plans and self._plans.pays(size, count) else None

    @functools.cached_property
    def _plans(self) -> BoxPlans | None:
        job, forced = self._job, self._settings.backend == "delta"

        def make() -> BoxPlans:
            if refusal := needs_graph(job, "the delta path"):
                raise SpoofError(refusal)
            if job.model.hooked and not forced:
                raise SpoofError('the model has hooks; if they keep no state, backend="delta" may be faster')
            plans = BoxPlans(job.model.plan(make_plan), self.device, forced)
            if not plans.pays((1, 1), self.rows):
                raise SpoofError(f"differences would save too little ({limit_of(plans.plan) or 'the model is small'})")
            return plans

        return None if self._settings.backend == "eager" else self._attempt(make)

    @functools.cached_property
    def _evaluator(self) -> BoxEvaluator | None:
        assert self._plans
        free = free_room(self.device) if self.device.type == "cuda" else available_memory()
        memory = self._settings.memory or int(_MEMORY_SHARE * free)
        return self._attempt(functools.partial(BoxEvaluator, self._job, self._plans, self._settings.precision, memory))

    def _attempt[Built](self, build: Callable[[], Built]) -> Built | None:
        try:
            with isolated(), self._calling_the_model():
                return build()
        except Exception as error:
            self.obstacle = cause_of(error)
            if self._settings.backend == "delta":
                raise SpoofError(f"delta cannot run {self._job.model.classifier.name}: {self.obstacle}") from error
            return None

    @contextlib.contextmanager
    def _calling_the_model(self) -> Iterator[None]:
        try:
            with evaluating(self._model):
                yield
        finally:
            self.watch.accept_attributes()
