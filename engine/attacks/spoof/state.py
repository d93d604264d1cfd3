"""Every target's climb between slices: its image, its step, and the log of what it accepted."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...integers import MAX_STEPS
from ...kernels.climb.advance import ACCEPTED_ON_TOP
from ...kernels.climb.draw import Streams
from ...pixel_budget import PixelBudget
from ...pixels import changed_share, unpack
from ...results.climb_log import ClimbLog
from ...results.result import History, Result
from ..goal import HISTORY_POINTS, Goal
from .audit import Audit, findings
from .wave import Wave

SLICE = 1024  # steps between fresh scores of the current image

# An accepted proposal: the step that drew it, and the step from which it holds. Step 0 is the start image.
ENTRY = np.dtype([("row", "i4"), ("drawn", "i4"), ("step", "i4"), ("odds", "f4"), ("top", "?"), ("objective", "f4")])
Entries = np.ndarray[Any, Any]


def history_steps(last: int) -> Tensor:
    return torch.tensor([*range(0, last, math.ceil(last / HISTORY_POINTS) or 1), last], device="cpu")


class SpoofState:
    def __init__(
        self, streams: Streams, start: Tensor, goal: Goal, device: torch.device, sieved: bool = False,
        max_pixels: int | None = None,
    ) -> None:  # fmt: skip
        self.streams, self.start, self.goal = streams, start, goal
        count = len(streams.targets)
        self._budget = PixelBudget(max_pixels, start.expand(count, -1, -1, -1)) if max_pixels else None
        self._images = unpack(start).to(device).expand(count, -1, -1, -1).clone(memory_format=torch.contiguous_format)
        self.steps = torch.zeros(count, dtype=torch.int64, device="cpu")
        self.odds = torch.full((count,), math.nan, dtype=torch.float32, device="cpu")
        self._log = [np.empty(0, ENTRY)]
        # Each row's `Audit`: at the end of its last whole slice, to which a resumed run goes back, and now.
        self._audits = np.tile(np.array(dataclasses.astuple(Audit()) if sieved else (), np.float64), (count, 2, 1))
        self.model_calls = self._untold_calls = 0  # images scored in the search, speculation included
        self._told = 1  # parts of the log that the other workers have
        self._unapplied: list[Entries] = []  # parts that the images do not show yet

    def settings(self, init: object) -> dict[str, Any]:
        start = init if isinstance(init, str) else "given"
        return {"seed": self.streams.seed, "init": start, "levels": self.streams.levels} | self.goal.settings()

    def count_calls(self, count: int) -> None:
        self.model_calls += count
        self._untold_calls += count

    def unfinished(self, budget: int) -> Tensor:
        return (self.steps < budget) & ~(self.odds >= self.goal.stop_odds)

    def next_wave(self, budget: int, size: int, among: Tensor | bool = True) -> Wave | None:
        """The climbs that are furthest behind, up to the end of their slice."""
        unfinished = self.unfinished(budget) & among
        if not unfinished.any():
            return None
        first = int(self.steps[unfinished].min())
        rows = (unfinished & (self.steps == first)).nonzero()[:size, 0]
        slice_end = first - first % SLICE + SLICE
        steps = range(first, min(budget, slice_end))
        wave = Wave(rows, self.streams.of(rows, self._images.device), self._images[rows], steps, self.goal)
        wave.slice_end, wave.audits = slice_end, self._audits[rows.numpy(), 1]
        if self._budget:
            wave.budget = self._budget._replace(start=self._budget.start[rows].to(self._images.device))
        return wave

    def record(self, wave: Wave) -> None:
        entries = _entries_of(wave)
        self._images[wave.rows] = wave.climbs.images
        self._log.append(entries)  # after all that can run out of memory
        self.steps[wave.rows], self.odds[wave.rows] = wave.climbs.step.cpu(), wave.climbs.odds.cpu()
        rows = wave.rows.numpy()
        whole = self.steps.numpy()[rows] % SLICE == 0
        self._audits[rows[whole], 0], self._audits[rows, 1] = wave.audits[whole], wave.audits

    def current_images(self) -> Tensor:
        if self._unapplied:
            log, _ = _climb_log(np.concatenate(self._unapplied), len(self.steps))
            self._unapplied = []
            images = log.replay_(self._images.cpu(), self.streams, MAX_STEPS, budget=self._budget)
            self._images = images.to(self._images.device)
        return self._images

    def tensors(self, wave: Wave | None = None) -> tuple[dict[str, Tensor], int]:
        """What a checkpoint holds, with this wave's work so far. Images follow from the log."""
        steps = self.steps.clone()
        odds = self.odds.clone()
        log = [*self._log]
        if wave:
            steps[wave.rows], odds[wave.rows] = wave.climbs.step.cpu(), wave.climbs.odds.cpu()
            log.append(_entries_of(wave))
        message = _message(torch.arange(len(steps), device="cpu"), steps, odds, log, self.model_calls)
        return message | self._audits_of(message["rows"]), int(steps.max())

    def restore(self, state: dict[str, Tensor], budget: int, rewind: bool) -> None:
        """With `rewind`, a run that ended inside a slice does it again, as a longer run would have."""
        self.merge(state)
        if rewind:
            self.steps -= self.steps % SLICE * self.unfinished(budget)
            unfinished = self.unfinished(budget).numpy()
            self._audits[unfinished, 1] = self._audits[unfinished, 0]
            entries = self._log[0]
            reached = self.steps.numpy()[entries["row"]]
            kept = (entries["step"] <= reached) & ~((reached == 0) & unfinished[entries["row"]])
            self._log[0] = self._unapplied[0] = entries[kept]
        self.current_images()

    def news(self, rows: Tensor) -> dict[str, Tensor]:
        """What these rows have done since the last call, for other workers to `merge`."""
        fresh = self._log[self._told :]
        news = _message(rows.nonzero()[:, 0], self.steps[rows], self.odds[rows], fresh, self._untold_calls)
        self._told = len(self._log)
        self._untold_calls = 0
        return news | self._audits_of(news["rows"])

    def merge(self, message: dict[str, Tensor]) -> None:
        self.steps[message["rows"]], self.odds[message["rows"]] = message["steps"], message["odds"]
        self.model_calls += int(message["calls"])
        if "audits" in message:
            self._audits[message["rows"].numpy()] = message["audits"].numpy()
        if len(message["log_row"]) or not self._unapplied:
            given = {"log_objective": torch.tensor(math.nan, device="cpu")} | message
            entries = _entries(*(given[f"log_{name}"].numpy() for name in ENTRY.names or ()))
            self._log.insert(0, entries)
            self._told += 1
            self._unapplied.append(entries)

    def result(self, outputs: Tensor, labels: list[str], config: dict[str, Any], told: Tensor | None = None) -> Result:
        """`outputs` are those of the final images, and `told` their objective, if the caller worked that out."""
        log = np.concatenate(self._log)
        targets = self.streams.targets
        log = log[np.lexsort((log["step"], log["row"]))]
        images = self.current_images().cpu()
        logits, confidence, success, extras = self.goal.verdicts(outputs.float().cpu(), targets, self._images.device)
        extras |= {} if told is None else {"objective": told}
        steps = history_steps(int(self.steps.max()))
        history = History(steps, confidence[:, None].repeat(1, len(steps)), success[:, None].repeat(1, len(steps)))
        objective = (
            extras.get("objective", torch.full_like(confidence, math.nan)).float()[:, None].repeat(1, len(steps))
        )
        first_success = torch.where(success, self.steps, -1)
        for row, climb in enumerate(np.split(log, np.searchsorted(log["row"], np.arange(1, len(targets))))):
            # From its last change on, a climb's image is the final one, whose true scores are in place.
            unscored = len(climb) and confidence[row].isnan()
            known = steps if unscored else steps[steps < climb["step"].max(initial=0)]
            past = climb[np.searchsorted(climb["step"], known.numpy(), "right") - 1]
            history.confidence[row, : len(past)] = self.goal.confidence(torch.tensor(past["odds"].copy()))
            history.success[row, : len(past)] = torch.tensor(past["top"].copy())
            objective[row, : len(past)] = torch.tensor(past["objective"].copy())
            if climb["top"].any():
                first_success[row] = int(climb["step"][climb["top"].argmax()])
        changes, odds = _climb_log(log, len(targets))
        extras |= {"start": self.start, "log_steps": changes.steps, "log_offsets": changes.offsets}
        if not self.goal.hides_odds:
            extras["log_odds"] = odds
        if config["objective"]:
            extras["objective_history"] = objective
        if self._audits.size:
            config["screening"] = findings(self._audits[:, 1], max(int(self.steps.sum()), 1))
        elif config["screened"]:
            extras["log_effective_steps"] = changes.effective_steps
        figures = (first_success, changed_share(images, self.start), changes.offsets.diff(), self.steps.clone())
        return Result(images, targets, logits, *figures, history, labels, config, extras)

    def _audits_of(self, rows: Tensor) -> dict[str, Tensor]:
        return {"audits": torch.from_numpy(self._audits[rows.numpy()])} if self._audits.size else {}


def _entries(*columns: Any) -> Entries:
    entries = np.empty(len(columns[0]), ENTRY)
    for name, column in zip(ENTRY.names or (), columns, strict=True):
        entries[name] = column
    return entries


def _entries_of(wave: Wave) -> Entries:
    rows, marks = wave.rows.numpy(), wave.climbs.trace_mark.cpu().numpy()
    row, moment = marks.nonzero()
    odds, objective = (trace.cpu().numpy()[row, moment] for trace in (wave.climbs.trace_odds, wave.trace_objective))
    drawn = wave.steps.start + moment + 1
    step = drawn if wave.effective_steps is None else wave.effective_steps.cpu().numpy()[row, moment]
    entries = _entries(rows[row], drawn, step, odds, marks[row, moment] == ACCEPTED_ON_TOP, objective)
    if wave.steps.start:
        return entries
    start = (column.cpu().numpy() for column in (wave.start_odds, wave.start_top, wave.start_objective))
    return np.concatenate([_entries(rows, 0, 0, *start), entries])


def _message(rows: Tensor, steps: Tensor, odds: Tensor, log: list[Entries], calls: int) -> dict[str, Tensor]:
    entries = np.concatenate([np.empty(0, ENTRY), *log])
    columns = {f"log_{name}": torch.from_numpy(entries[name].copy()) for name in ENTRY.names or ()}
    if columns["log_objective"].isnan().all():
        del columns["log_objective"]
    return {"rows": rows, "steps": steps, "odds": odds, "calls": torch.tensor(calls, device="cpu"), **columns}


def _climb_log(entries: Entries, rows: int) -> tuple[ClimbLog, Tensor]:
    """With the log-odds after each of its changes."""
    changes = entries[entries["step"] > 0]
    changes = changes[np.lexsort((changes["drawn"], changes["row"]))]
    offsets = np.searchsorted(changes["row"], np.arange(rows + 1))
    log = ClimbLog(*(torch.from_numpy(array.copy()) for array in (changes["drawn"], offsets, changes["step"])))
    return log, torch.from_numpy(changes["odds"].copy())
