"""An experiment's figures beside the paper's, with all that makes them unlike."""

from ...display.table import Percent, Row, Seconds, Table
from ...models.classifier import Classifier, summarise_model
from ...models.loading import RANDOM
from ...reporting.groups import POOLING_NOTE, Group, Pool
from ..retrain.retrainer import WHOLE_LAYER
from .grid import Line, Narrowing, Series
from .paper import SEEDS, Experiment, architecture_of, published

_MEDIANS = (
    "runtime", "paper runtime", "median confidence", "paper confidence", "Fooling-ASR", "paper ASR",
    "median PCR", "paper PCR", "queries",
)  # fmt: skip
_MEANS = ("mean confidence", "paper mean confidence", "mean PCR", "paper mean PCR")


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
            row = {
                "model": line.classifier.name,
                "retrained on": line.before.recipe.title,
                "trained": record["trained"],
            }
            row |= {
                name.replace("_", " "): record[name]
                for name in ("natural_images", "fooling_images", "validation_images")
            }
            row |= {name.replace("_", " "): Percent(record[name]) for name in ("accuracy_before", "accuracy_after")}
            self.retrainings.append(
                row | {"held-out fooling": record["held_out_images"], "caught": Percent(record["recall"])}
            )

    def tables(self) -> list[Table]:
        def columns(names: tuple[str, ...]) -> list[Row]:
            filled = [
                n for n in ("model", "attack", *names, "marks") if any(row[n] not in (None, "") for row in self.rows)
            ]
            return [{name: row[name] for name in filled} for row in self.rows]

        title, notes = self._experiment.title, [POOLING_NOTE, "Runtime is for one run, and queries for one class."]
        tables = [Table(f"{title}, medians", columns(_MEDIANS), notes), Table(f"{title}, means", columns(_MEANS))]
        tables += [Table("Retraining", self.retrainings)] * bool(self.retrainings)
        return [*tables, Table("Where the settings differ from the paper's", [{"difference": n} for n in self._notes])]

    def _add_row(self, classifier: Classifier, series: Series, retraining: Row | None) -> None:
        (group,) = Pool(list(series.cells.values())).groups()
        architecture = architecture_of(classifier.name, classifier.num_classes)
        paper = published(architecture, series.recipe, bool(retraining))
        shares = {"confidence": paper.median_confidence, "ASR": paper.success, "PCR": paper.median_pcr}
        shares |= {"mean confidence": paper.mean_confidence, "mean PCR": paper.mean_pcr}
        row: Row = {
            "model": classifier.name + ", retrained" * bool(retraining),
            "attack": series.recipe.title,
        }
        row |= group.metrics() | {"paper runtime": paper.hours and Seconds(3600 * paper.hours)}
        row |= {f"paper {name}": share and Percent(share / 100) for name, share in shares.items()}
        self.rows.append(row | {"marks": "; ".join([*self._narrowed(group, retraining), *group.marks()])})
        self._notes |= dict.fromkeys(self._differences(classifier, architecture, group))

    def _narrowed(self, group: Group, retraining: Row | None) -> list[str]:
        experiment, narrowing, classes = self._experiment, self._narrowing, len(group.classes)
        marks = [f"{classes:,} of {experiment.classes:,} classes"] * (classes != experiment.classes)
        marks += [f"{narrowing.seeds} of {SEEDS} seeds"] * (narrowing.seeds != SEEDS)
        marks += [f"{100 * narrowing.budget:g}% of the budget"] * (narrowing.budget != 1)
        marks += ["random weights"] * (f":{RANDOM}" in group.model)
        if retraining:
            count = retraining["fooling_images"] + retraining["held_out_images"]
            unlike = not 0.9 < count / experiment.fooling_images < 1.1
            marks += [f"{count:,} of {experiment.fooling_images:,} fooling images"] * unlike
            marks += [f"only {retraining['trained']} trained"] * (retraining["trained"] != WHOLE_LAYER)
        return marks

    def _differences(self, classifier: Classifier, architecture: str | None, group: Group) -> list[str]:
        name, config = classifier.name, group.config
        hardware = " and ".join(sorted({f"{run.config['workers']} × {run.config['hardware']}" for run in group.runs}))
        notes = [f"Runtimes are from {hardware}; the paper's, from an H200."]
        if architecture is None:
            notes.append(f"The paper has no figures for {name}.")
        elif architecture == "lenet":
            notes.append(f"{name} is not the paper's own LeNet, which it does not retrain. Its T = 500 is inferred.")
        else:
            notes.append(f"{summarise_model(classifier.describe())}.")
            notes.append("The paper does not say which of torchvision's weights it took, or whether it normalised.")
        if config["attack"] == "spoof":
            notes.append("SPOOF's values are 8-bit here, and continuous in the paper.")
            notes += ["The paper gives no figures for white and random starts."] * (config["init"] != "black")
            return notes + ["Screening uses gradients, and counts proposals as queries."] * config["screened"]
        notes.append("MAP-Elites' PCR is measured here; the paper takes it as 100%.")
        if len(group.classes) != self._experiment.classes or self._narrowing.budget != 1:
            notes.append(f"{group.attack} is scaled to the same queries for each class, times the budget.")
        if len(group.classes) < self._experiment.classes:
            notes.append("With fewer classes, MAP-Elites has fewer elites to draw on, which changes its results.")
        return notes
