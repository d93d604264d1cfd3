"""MAP-Elites (Nguyen, Yosinski and Clune): one cell per target, each holding the best image so far."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ...errors import SpoofError
from ...evaluate.job import Job
from ...evaluate.placed import PlacedModel
from ...evaluate.protocol import ImageEvaluator
from ...evaluate.tables import IMAGES
from ...integers import MAX_SEED, ceil_div, whole_number
from ...kernels.climb.draw import Streams, draw
from ...kernels.climb.odds import target_odds
from ...kernels.philox import PARENT_STREAM
from ...models.classifier import Classifier, Model
from ...models.confidence import EXP, SIGMOID, SOFTMAX, stated_odds
from ...models.labels import Targets
from ...pixels import cast_values, changed_share, changed_values, unpack
from ...results.result import Result
from ...run.attack import Attack
from ...run.checkpoint import Saved
from ...run.memory import check_memory
from ...run.monitor import Status
from ...run.options import FoolingOptions, with_defaults
from ...run.runner import Run, open_run
from ..goal import Objective, make_goal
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


class EvolutionOptions(FoolingOptions, total=False):
    targets: Targets
    seed: int
    stop_at: float | str | None
    objective: Objective | None
    stop_at_objective: float | None
    success: Objective | None
    features: Sequence[str] | str | None


def evolve(
    attack: str, make_encoding: Callable[[Sizes], Encoding], model: Model, population: int, generations: int,
    options: EvolutionOptions,
) -> Result:  # fmt: skip
    shared = with_defaults(options, f"{attack}_fool", EvolutionOptions)
    population = whole_number("population", population, 1, MAX_POPULATION)
    budget = whole_number("generations", generations, 1)
    seed = whole_number("seed", options.get("seed", 0), 0, MAX_SEED)
    goal = make_goal(
        options.get("objective"), options.get("stop_at"), options.get("success"), options.get("features"),
        options.get("stop_at_objective"),
    )  # fmt: skip
    with open_run(model, shared) as run:
        classifier = run.classifier.with_features(goal.feature_names)
        cells = classifier.targets(options.get("targets"))
        if len(cells.unique()) < len(cells):
            raise SpoofError("a target is repeated, but MAP-Elites has one cell for each")
        check_memory(len(cells), classifier.input_shape, classifier.width, population)
        sizes = Sizes(classifier.input_shape, len(cells), population, seed, run.device)
        config = {"attack": attack, "population": population, "generations": budget, "seed": seed} | goal.settings()
        archive = Archive(cells.to(run.device), classifier.width, goal.on(classifier))
        return run.perform(Evolution(run, classifier, make_encoding(sizes), archive, sizes, config))


class Evolution(Attack[ImageEvaluator, Result]):
    budget_name = "generations"

    def __init__(
        self, run: Run, classifier: Classifier, encoding: Encoding, archive: Archive, sizes: Sizes,
        config: dict[str, Any],
    ) -> None:  # fmt: skip
        share = ceil_div(sizes.population, run.workers.count)
        model = PlacedModel(classifier, run.device)
        job = Job(model, share, config["generations"], run.options["batch_size"], speculation=1, whole_images=True)
        super().__init__(run, IMAGES, job, config, archive.goal.identity(run, archive.targets))
        self._encoding, self._archive, self._sizes = encoding, archive, sizes
        children = torch.arange(sizes.population, device=sizes.device)
        self._parents = Streams(sizes.seed, sizes.cells, None, children, torch.full_like(children, PARENT_STREAM))
        self._own = range(sizes.population)[run.workers.rank * share :][:share]
        self._logits = archive.logits.new_zeros(share, archive.logits.shape[1])
        self._scored = 0  # children of the generation under way
        self._selecting = False
        self.rows, self.first_round = sizes.cells, sizes.population

    def advance(self) -> Iterator[None]:
        archive, own, population = self._archive, self._own, self._sizes.population
        evaluator = self.scoring.evaluator()
        levels = unpack(torch.arange(256, dtype=torch.uint8, device=self._sizes.device))
        colours = self.classifier.normalise(levels.expand(self._sizes.shape[0], 1, 256))
        palette = cast_values(colours[:, 0], evaluator.inputs.dtype).contiguous()
        while archive.generation < self.budget and not archive.all_reached():
            step = torch.full_like(self._parents.targets, archive.generation)
            self._encoding.conceive(archive.generation, draw(self._parents, step, step + 1, depth=1)[0][0])
            while children := own[self._scored :][: evaluator.batch_size]:
                self._encoding.develop(children, evaluator.inputs[: len(children)], palette)
                self._logits[self._scored :][: len(children)] = evaluator.score_inputs(len(children))
                self._scored += len(children)
                yield
            for others in filter(None, (range(min(own.start, population)), range(own.stop, population))):
                self._encoding.develop(others, None, palette)
            self._selecting = True
            logits = torch.cat(self.run.workers.gather(self._logits))[:population]
            archive.record_generation(self._encoding.select_(self._fitness(logits), archive.best), logits)
            self._selecting = False
            self._scored = 0
            yield

    def recover(self) -> bool:
        return not self._selecting and super().recover()  # a selection that is half made cannot be made again

    def agree(self, stop: bool) -> bool:
        return not self._scored and self.run.workers.any(stop)

    def status(self) -> Status:
        archive, population = self._archive, self._sizes.population
        done = archive.generation * population + min(self._scored * self.run.workers.count, population - 1)
        remaining = 0 if archive.all_reached() else self.budget * population - done
        return Status(done, remaining, archive.confidence().cpu())

    def state(self) -> tuple[dict[str, Tensor], int]:
        return self._archive.state() | self._encoding.state(), self._archive.generation

    def restore(self, saved: Saved) -> None:
        archive = self._archive
        archive.restore(saved.state)
        self._encoding.restore(saved.state)
        # 0.2.0, which kept no signature, divided any model's probabilities by their sum.
        is_old = "the model's scores" not in saved.notes["settings"]
        if is_old and archive.generation and archive.goal.activation != SOFTMAX:
            archive.logits.copy_(self.scoring.job.plain_logits(unpack(self._encoding.levels())))
            archive.best.copy_(self._fitness(archive.logits).diagonal().where(archive.best.isfinite(), archive.best))

    def outcome(self, config: dict[str, Any], alone: bool) -> Result:
        archive, cells = self._archive, self._sizes.cells
        images = unpack(self._encoding.levels())
        founders = archive.founders.cpu()
        final = archive.goal.verdicts(self.final_logits(images, alone), archive.targets.cpu(), self._sizes.device)
        first = self._encoding.founder_levels(founders.clamp(min=0))
        pcr, value_pcr = (changed(images, first).where(founders >= 0, 0) for changed in (changed_share, changed_values))
        total = archive.generation * self._sizes.population
        queries = total // cells + (torch.arange(cells, device="cpu") < total % cells)
        history, objective = archive.history(final)
        figures = (archive.first_success.cpu(), pcr, archive.accepted.cpu(), queries, history)
        extras = self._encoding.extras() | final.extras | {"value_pcr": value_pcr}
        extras |= {"objective_history": objective} if archive.goal.objective else {}
        return Result(images, archive.targets.cpu(), final.logits, *figures, self.classifier.labels, config, extras)

    def _fitness(self, outputs: Tensor) -> Tensor:
        """Each child's score for each cell."""
        targets, goal = self._archive.targets, self._archive.goal
        if goal.objective:
            return torch.stack([goal.objective_of(outputs, target.expand(len(outputs))) for target in targets], 1)
        logits = goal.logits_in(outputs)
        # The log-confidence. The top class's comes from its log-odds, so that it does not saturate.
        own = logits[:, targets].double()
        activation = goal.activation
        if activation == SIGMOID:
            return logsigmoid(own).contiguous()
        peak, top = logits.max(1)
        top_share = logsigmoid(stated_odds(logits, top, *target_odds(logits, top), activation)[0])[:, None]
        if activation == EXP:
            return top_share.where(targets == top[:, None], own).contiguous()
        return (own - peak[:, None] + top_share).contiguous()
