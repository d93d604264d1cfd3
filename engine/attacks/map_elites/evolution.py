"""MAP-Elites (Nguyen, Yosinski and Clune): one cell per target, each holding the best image so far."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypedDict

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ...errors import SpoofError
from ...evaluate.dense import DenseEvaluator
from ...evaluate.job import Job
from ...integers import MAX_SEED, ceil_div, whole_number
from ...kernels.climb.draw import Streams, draw
from ...kernels.climb.odds import target_odds
from ...kernels.philox import PARENT_STREAM
from ...models.classifier import Model
from ...models.confidence import EXP, SIGMOID, stated_odds
from ...models.labels import Targets
from ...pixels import cast_values, changed_share, unpack
from ...results.result import Result
from ...run.monitor import Callback, Status
from ...run.record import name_of
from ...run.runner import CheckpointLike, Options, Run, open_run
from ..spoof.start import check_memory
from ..spoof.state import make_goal
from ..spoof.wave import Goal, Objective
from .archive import Archive

MAX_POPULATION = 100_000


class Encoding(Protocol):
    """The genes of the elites, and of one generation's children."""

    def conceive(self, generation: int, parents: Tensor) -> None:
        """Begin a generation. In generation 0 the children are random."""

    def develop(self, children: range, images: Tensor | None, palette: Tensor) -> None:
        """Make these children and paint them into `images`; with None, another worker scores them."""

    def select_(self, fitness: Tensor, best: Tensor) -> Tensor:
        """Put each cell's best child in its place if it beats `best`. Returns the winners, or −1."""

    def levels(self) -> Tensor:
        """The elites' images, as uint8 on the CPU."""

    def founder_levels(self, children: Tensor) -> Tensor:
        """The images of these children of generation 0."""

    def state(self) -> dict[str, Tensor]: ...

    def restore(self, state: dict[str, Tensor]) -> None: ...

    def extras(self) -> dict[str, Tensor]:
        """What the result keeps beside the images."""


class Sizes(NamedTuple):
    shape: tuple[int, ...]
    cells: int
    population: int
    seed: int
    device: torch.device


class Evolution:
    def __init__(self, run: Run, encoding: Encoding, archive: Archive, sizes: Sizes, budget: int, goal: Goal) -> None:
        self._run, self._encoding, self._archive, self._sizes = run, encoding, archive, sizes
        self._budget, self._goal, self._workers = budget, goal, run.workers
        children = torch.arange(sizes.population, device=sizes.device)
        self._parents = Streams(sizes.seed, sizes.cells, None, children, torch.full_like(children, PARENT_STREAM))
        self._scored = 0  # children of the generation under way
        self._use(run.choose().evaluator)
        if run.resumes_other_scores and archive.generation:
            self._rescore()

    def advance(self) -> Iterator[None]:
        archive, population = self._archive, self._sizes.population
        share = ceil_div(population, self._workers.count)
        own = range(population)[self._workers.rank * share :][:share]
        while archive.generation < self._budget and not archive.all_reached():
            step = torch.full_like(self._parents.targets, archive.generation)
            self._encoding.conceive(archive.generation, draw(self._parents, step, step + 1, depth=1)[0][0])
            logits = archive.logits.new_zeros(share, archive.logits.shape[1])
            while children := own[self._scored :][: self._evaluator.wave_size]:
                if (scores := self._score(children)) is not None:
                    logits[self._scored :][: len(children)] = scores
                    self._scored += len(children)
                    yield
            for others in filter(None, (range(min(own.start, population)), range(own.stop, population))):
                self._encoding.develop(others, None, self._palette)
            logits = torch.cat(self._workers.gather(logits))[:population]
            archive.admit(self._encoding.select_(self._fitness(logits), archive.best), logits)
            self._scored = 0
            yield

    def agree(self, stop: bool) -> bool:
        return stop if self._workers.count == 1 else not self._scored and self._workers.any(stop)

    def status(self) -> Status:
        archive, population = self._archive, self._sizes.population
        done = archive.generation * population + min(self._scored * self._workers.count, population - 1)
        return Status(
            done, 0 if archive.all_reached() else self._budget * population - done, archive.confidence().cpu()
        )

    def state(self) -> tuple[dict[str, Tensor], int]:
        return self._archive.state() | self._encoding.state(), self._archive.generation

    def result(self, config: dict[str, Any], alone: bool) -> Result:
        archive, (_, cells, population, *_) = self._archive, self._sizes
        images, founders = unpack(self._encoding.levels()), archive.founders.cpu()
        logits = self._run.final_logits(images, alone)
        pcr = changed_share(images, self._encoding.founder_levels(founders.clamp(min=0))) * (founders >= 0)
        total = archive.generation * population
        queries = total // cells + (torch.arange(cells, device="cpu") < total % cells)
        figures = (archive.first_success.cpu(), pcr, archive.accepted.cpu(), queries, archive.history(logits))
        labels = self._run.classifier.labels
        return Result(images, archive.targets.cpu(), logits, *figures, labels, config, self._encoding.extras())

    def _use(self, evaluator: Any) -> None:
        self._evaluator: DenseEvaluator = evaluator
        levels = unpack(torch.arange(256, dtype=torch.uint8, device=self._sizes.device))
        palette = self._run.classifier.normalise(levels.expand(self._sizes.shape[0], 1, 256))
        self._palette = cast_values(palette[:, 0], evaluator.runtime.batch.dtype).contiguous()

    def _rescore(self) -> None:
        archive = self._archive
        archive.logits.copy_(self._run.job.plain_logits(unpack(self._encoding.levels())))
        archive.best.copy_(self._fitness(archive.logits).diagonal().where(archive.best.isfinite(), archive.best))

    def _score(self, children: range) -> Tensor | None:
        """None if the batch had to shrink."""
        try:
            self._encoding.develop(children, self._evaluator.runtime.batch[: len(children)], self._palette)
            return self._evaluator.runtime(len(children))
        except torch.OutOfMemoryError:
            self._run.job.shrink()
            del self._evaluator
        self._use(self._run.build(*self._run.route).evaluator)
        return None

    def _fitness(self, logits: Tensor) -> Tensor:
        """Each child's score for each cell."""
        targets = self._archive.targets
        if objective := self._goal.objective:
            scores = [torch.as_tensor(objective(logits, target.expand(len(logits)))) for target in targets]
            if scores[0].shape != (len(logits),):
                raise SpoofError(f"objective must give one score an image, not {tuple(scores[0].shape)}")
            return torch.stack(scores, 1).to(logits.device, torch.float64)
        # The log-confidence. The top class's comes from its log-odds, so that it does not saturate.
        own, activation = logits[:, targets].double(), self._goal.activation
        if activation == SIGMOID:
            return logsigmoid(own).contiguous()
        peak, top = logits.max(1)
        top_share = logsigmoid(stated_odds(logits, top, *target_odds(logits, top), activation)[0])[:, None]
        if activation == EXP:
            return top_share.where(targets == top[:, None], own).contiguous()
        return (own - peak[:, None] + top_share).contiguous()


class EvolutionOptions(TypedDict, total=False):
    targets: Targets
    seed: int
    stop_at: float | None
    objective: Objective | None
    batch_size: int | None
    backend: str
    precision: str
    device: str | torch.device | None
    checkpoint: CheckpointLike
    callback: Callback | None
    callback_every: float
    progress: bool | None
    distributed: bool


def evolve(
    attack: str, make_encoding: Callable[[Sizes], Encoding], model: Model, population: int, generations: int, *,
    targets: Targets = None, seed: int = 0, stop_at: float | None = None, objective: Objective | None = None,
    batch_size: int | None = None, **shared: Any,
) -> Result:  # fmt: skip
    if unknown := shared.keys() - EvolutionOptions.__optional_keys__:
        raise SpoofError(f"{attack}_fool has no option {', '.join(sorted(unknown))}")
    options = Options(**shared)
    population = whole_number("population", population, 1, MAX_POPULATION)
    budget, seed = whole_number("generations", generations, 1), whole_number("seed", seed, 0, MAX_SEED)
    goal = make_goal(objective, stop_at)
    if options.backend in ("reference", "delta") or options.precision == "fp8":
        raise SpoofError(f"{attack} changes whole images, so it takes the eager, compile or onnx back end, without fp8")
    with open_run(model, options) as run:
        classifier = run.classifier
        goal = goal._replace(activation=classifier.activation)
        cells = classifier.targets(targets)
        if len(cells.unique()) < len(cells):
            raise SpoofError("a target is repeated, but MAP-Elites has one cell for each")
        check_memory(len(cells), classifier.input_shape, classifier.num_classes, population)
        sizes = Sizes(classifier.input_shape, len(cells), population, seed, run.device)
        rows = ceil_div(population, run.workers.count)
        job = Job(classifier, run.device, rows, budget, batch_size, speculation=1, whole_images=True)
        config = {"attack": attack, "population": population, "generations": budget, "seed": seed}
        config |= {"stop_at": stop_at and float(stop_at), "objective": name_of(objective)}
        encoding = make_encoding(sizes)
        archive = Archive(cells.to(run.device), classifier.num_classes, goal)
        if state := run.resume(job, config, run.identify(cells, objective), budget):
            archive.restore(state)
            encoding.restore(state)
        return run.supervise(Evolution(run, encoding, archive, sizes, budget, goal))
