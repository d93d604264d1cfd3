"""Estimate an experiment, run its unfinished cells, and write its tables and page."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...attacks.spoof.attack import check_sieve
from ...display.table import Seconds, Table, as_text, write_csv
from ...errors import SpoofError
from ...evaluate.choose import candidates
from ...evaluate.delta.sifting import SIFTED
from ...evaluate.job import Job
from ...evaluate.placed import PlacedModel
from ...evaluate.tables import EDITS, GROUPED
from ...logs import logger
from ...models.classifier import Classifier
from ...models.labels import printable
from ...models.modes import resolve_device
from ...models.saved import MODEL_FILE
from ...reporting.groups import each_result
from ...reporting.page import checked_report_path, report
from ...run.workers import Workers
from ...store import check_writable, digest_of
from ..kept_runs import folder_name, is_finished, keep_run, quiet_runs
from ..retrain.retrainer import Retrainer, check_retrainable, open_natural
from .estimate import seconds_left
from .grid import Line, Narrowing, Series, lay_out
from .paper import EXPERIMENTS
from .tables import Comparison

_EPOCHS = 10


class Reproduction:
    def __init__(
        self, name: str, classifiers: list[Classifier], narrowing: Narrowing, out: Path, *,
        natural: Path | None, validation: Path | float | None, backend: str, precision: str, **placing: Any,
    ) -> None:  # fmt: skip
        """`placing` is the attacks' device, batch_size, progress and distributed."""
        self._name, self._experiment, self._narrowing, self._out = name, EXPERIMENTS[name], narrowing, out
        self._natural, self._validation, self._placing = natural, validation, placing
        self._device = resolve_device(placing["device"])
        self._workers = Workers(placing["distributed"], self._device)
        check_writable(out)
        checked_report_path(out / f"{name}.html", overwrite=False)  # now, and not after the runs
        _check_table(out / f"{name}.csv", "model,attack,")
        if self._experiment.fooling_images:
            _check_table(out / f"{name}-retraining.csv", "model,retrained on,")
        self._reading_seconds = 0.0  # for one natural image
        self._models: list[tuple[list[Line], int]] = []
        for classifier in classifiers:
            count, mark = self._look_at_natural(classifier) if self._experiment.fooling_images else (0, None)
            lines = lay_out(
                self._experiment, classifier, narrowing, {"backend": backend, "precision": precision}, mark, out
            )
            self._models.append((lines, count))
            job = Job(PlacedModel(classifier, self._device), 1, 1)
            candidates(GROUPED if narrowing.screen == "groups" else EDITS, job, backend, precision)
            if narrowing.screen in (True, "sieve"):
                check_sieve(job, backend)
        if precision in ("fp8", SIFTED) and any(line.before.recipe.attack != "spoof" for line in self._lines):
            raise SpoofError(f"only SPOOF has {precision}: leave the other attacks out")
        self._cells = [
            f for line in self._lines for s in (line.before, line.fooling, line.after) if s for f in s.cells.values()
        ]
        seen = [*map(is_finished, self._cells), *(line.is_retrained for line in self._lines)]
        self._workers.require_same_job({"the runs": [str(cell.relative_to(out)) for cell in self._cells]})
        if self._workers.any(seen != self._workers.share({}, seen)[1]):
            raise SpoofError(f"every worker must see the same folder {out}")

    @property
    def _lines(self) -> list[Line]:
        return [line for lines, _ in self._models for line in lines]

    def estimate(self) -> str:
        left = sum(not is_finished(cell) for cell in self._cells)
        seconds = 0.0
        for lines, count in self._models:
            unread = 0 if all(line.is_retrained for line in lines) else count
            with quiet_runs():
                seconds += seconds_left(lines, unread, self._placing) + unread * self._reading_seconds
        rest = f"The other {left:,} will take about {as_text(Seconds(seconds))} here." if left else ""
        return f"{len(self._cells) - left:,} of {len(self._cells):,} runs are finished. {rest}".strip()

    def perform(self) -> tuple[list[Table], Path] | None:
        """The tables and the page, for the first worker."""
        comparison = Comparison(self._experiment, self._narrowing)
        for lines, _ in self._models:
            retrainer = functools.cache(functools.partial(self._retrainer, lines[0].classifier))
            if self._workers.leads and not all(line.is_retrained for line in lines):
                retrainer()  # a bad natural image should show before the long runs
            for line in lines:
                retrained = self._perform_line(line, retrainer)
                if self._workers.leads:
                    comparison.add(line, retrained)
        if not self._workers.leads:
            return None
        tables = comparison.tables()
        write_csv(self._out / f"{self._name}.csv", comparison.rows)
        if comparison.retrainings:
            write_csv(self._out / f"{self._name}-retraining.csv", comparison.retrainings)
        shown = [
            f for line in self._lines for series in (line.before, line.after) if series for f in series.cells.values()
        ]
        return tables, report(shown, self._out / f"{self._name}.html", title=self._experiment.title, tables=tables)

    def _perform_line(self, line: Line, retrainer: Callable[[], Retrainer]) -> Classifier | None:
        self._perform_series(line.classifier, line.before)
        if not (line.fooling and line.model_folder and line.after):
            return None
        if not self._workers.share({}, line.is_retrained)[1]:
            self._perform_series(line.classifier, line.fooling, " for retraining")
            if self._workers.leads:
                results = each_result(list(line.fooling.cells.values()))
                retrainer().fit(results, self._experiment.held_out, _EPOCHS).save(line.model_folder)
            self._workers.any(False)  # the others wait here
        retrained = Classifier(line.model_folder / MODEL_FILE)
        self._perform_series(retrained, line.after)
        return retrained

    def _perform_series(self, classifier: Classifier, series: Series, purpose: str = "") -> None:
        if self._workers.leads and (left := sum(not is_finished(cell) for cell in series.cells.values())):
            logger.info("%s on %s: %d runs%s.", series.recipe.title, printable(classifier.name), left, purpose)
        with quiet_runs():
            for seed, cell in series.cells.items():
                keep_run(
                    cell, series.recipe.attack, classifier, self._workers, seed=seed, **series.options, **self._placing
                )

    def _retrainer(self, classifier: Classifier) -> Retrainer:
        assert self._natural
        placing = {name: value for name, value in self._placing.items() if name != "distributed"}
        return Retrainer(classifier, self._natural, self._validation, **placing)

    def _look_at_natural(self, classifier: Classifier) -> tuple[int, Any]:
        """Their number, and a mark of them. Whatever cannot be retrained or saved is refused now."""
        if self._natural is None:
            raise SpoofError(f"{self._name} retrains, so it needs the models' natural images: give --natural")
        check_retrainable(classifier)
        sources, share = open_natural(classifier, self._natural, self._validation)
        counts = [photos.count or 0 for photos in sources]
        began = time.perf_counter()
        samples = [photos.read(range(0, count, count // 64 + 1)) for photos, count in zip(sources, counts, strict=True)]
        self._reading_seconds = (time.perf_counter() - began) / sum(len(sample.labels) for sample in samples)
        names = [[photos.name(index) for index in range(count)] for photos, count in zip(sources, counts, strict=True)]
        return sum(counts), folder_name("", names, share, [digest_of(sample._asdict()) for sample in samples])


def _check_table(path: Path, headings: str) -> None:
    """An earlier table of ours can be made again. Another file of that name cannot."""
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    if text and not text.startswith(headings):
        raise SpoofError(f"{path} exists, and is not this experiment's table: move it, or choose another folder")
