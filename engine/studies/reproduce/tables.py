"""An experiment's figures beside the paper's, with all that makes them unlike."""

from ...display.table import Percent, Row, Seconds, Table
from ...models.classifier import Classifier
from ...models.description import summarise_model
from ...models.loading import RANDOM
from ...reporting.groups import POOLING_NOTE, Group, Pool
from ..retrain.retrainer import WHOLE_LAYER
from .grid import Line, Narrowing, Series
from .paper import SEEDS, Experiment, architecture_of, published

_MEDIANS = (
    "runtime", "paper runtime", "median confidence", "paper confidence", "Fooling-ASR", "paper ASR",
    "median PCR", "median PCR of values", "paper PCR", "queries",
)  # fmt: skip
_MEANS = ("mean confidence", "paper mean confidence", "mean PCR", "paper mean PCR")
_RETRAINING = ("trained", "natural_images", "fooling_images", "validation_images")


class Comparison:
    def __init__(self, experiment: Experiment, narrowing: Narrowing) -> None:
        self._experiment, self._narrowing = experiment, narrowing
        self.rows: list[Row] = []
        self.retrainings: list[Row] = []
        self._notes: dict[str, None] = {}

    def add(self, line: Line, retrained: Classifier | None) -> None:
        self._add_row(line.classifier, line.before, None)
        if line.after and retrained and (record := retrained.retraining):
            self._add_row(line.classifier, line.after, record)
            self.retrainings.append(
                {"model": line.classifier.name, "retrained on": line.before.recipe.title}
                | {name.replace("_", " "): record[name] for name in _RETRAINING}
                | {name.replace("_", " "): Percent(record[name]) for name in ("accuracy_before", "accuracy_after")}
                | {"held-out fooling": record["held_out_images"], "caught": Percent(record["recall"])}
            )

    def tables(self) -> list[Table]:
        def columns(names: tuple[str, ...]) -> list[Row]:
            names = ("model", "attack", *names, "marks")
            filled = [name for name in names if any(row[name] not in (None, "") for row in self.rows)]
            return [{name: row[name] for name in filled} for row in self.rows]

        title = self._experiment.title
        notes = [POOLING_NOTE, "Runtime is for one run, and queries for one class."]
        tables = [Table(f"{title}, medians", columns(_MEDIANS), notes), Table(f"{title}, means", columns(_MEANS))]
        if self.retrainings:
            tables.append(Table("Retraining", self.retrainings))
        return [*tables, Table("Where the settings differ from the paper's", [{"difference": n} for n in self._notes])]

    def _add_row(self, classifier: Classifier, series: Series, retraining: Row | None) -> None:
        (group,) = Pool(list(series.cells.values())).groups()
        architecture = architecture_of(classifier.name, classifier.num_classes)
        paper = published(architecture, series.recipe, bool(retraining))
        shares = {"confidence": paper.median_confidence, "ASR": paper.success, "PCR": paper.median_pcr}
        shares |= {"mean confidence": paper.mean_confidence, "mean PCR": paper.mean_pcr}
        model = f"{classifier.name}, retrained" if retraining else classifier.name
        row: Row = {"model": model, "attack": series.recipe.title}
        row |= group.metrics() | {"paper runtime": paper.hours and Seconds(3600 * paper.hours)}
        row |= {f"paper {name}": share and Percent(share / 100) for name, share in shares.items()}
        self.rows.append(row | {"marks": "; ".join([*self._narrowed(group, retraining), *group.marks()])})
        self._notes |= dict.fromkeys(self._differences(classifier, architecture, group))

    def _narrowed(self, group: Group, retraining: Row | None) -> list[str]:
        experiment, narrowing = self._experiment, self._narrowing
        marks = []
        if len(group.classes) != experiment.classes:
            marks.append(f"{len(group.classes):,} of {experiment.classes:,} classes")
        if narrowing.seeds != SEEDS:
            marks.append(f"{narrowing.seeds} of {SEEDS} seeds")
        if narrowing.budget != 1:
            marks.append(f"{100 * narrowing.budget:g}% of the budget")
        if f":{RANDOM}" in group.model:
            marks.append("random weights")
        if retraining:
            count = retraining["fooling_images"] + retraining["held_out_images"]
            if not 0.9 < count / experiment.fooling_images < 1.1:
                marks.append(f"{count:,} of {experiment.fooling_images:,} fooling images")
            if retraining["trained"] != WHOLE_LAYER:
                marks.append(f"only {retraining['trained']} trained")
        return marks

    def _differences(self, classifier: Classifier, architecture: str | None, group: Group) -> list[str]:
        name = classifier.name
        hardware = " and ".join(sorted({f"{run.config['workers']} × {run.config['hardware']}" for run in group.runs}))
        notes = [f"Runtimes are from {hardware}; the paper's, from an H200."]
        if architecture is None:
            notes.append(f"The paper has no figures for {name}.")
        elif architecture == "lenet":
            notes.append(f"{name} is not the paper's own LeNet, which it does not retrain. Its T = 500 is inferred.")
        else:
            notes.append(f"{summarise_model(classifier.describe())}.")
            notes.append("The paper does not say which of torchvision's weights it took, or whether it normalised.")
        if group.config["attack"] == "spoof":
            notes.append("SPOOF's values are 8-bit here, and continuous in the paper.")
            if group.config["init"] != "black":
                notes.append("The paper gives no figures for white and random starts.")
            if group.config["screened"]:
                notes.append("Screening uses gradients, and counts proposals as queries.")
            return notes
        notes.append("MAP-Elites' PCR is measured here; the paper takes it as 100%.")
        if len(group.classes) != self._experiment.classes or self._narrowing.budget != 1:
            notes.append(f"{group.attack} is scaled to the same queries for each class, times the budget.")
        if len(group.classes) < self._experiment.classes:
            notes.append("With fewer classes, MAP-Elites has fewer elites to draw on, which changes its results.")
        return notes
