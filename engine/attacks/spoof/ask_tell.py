"""SPOOF for a scorer that we cannot call ourselves: `ask` for images, `tell` their scores."""

import importlib
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...arrays import adopt
from ...errors import SpoofError, cause_of, require
from ...integers import MAX_STEPS, whole_number
from ...kernels.climb.draw import make_streams
from ...kernels.climb.swap import swap_
from ...models.confidence import EXP
from ...models.labels import Labels, Targets, as_list, default_labels, imagenet_labels, read_labels, resolve_targets
from ...models.modes import isolated, resolve_device
from ...models.outputs import KINDS, Reading, are_probabilities, find_scores, infer_kind, tables_of
from ...pixels import unpack
from ...results.result import Result
from ...run.memory import check_memory
from ...run.record import environment
from ...store import read_store, write_store
from ..goal import make_goal
from .start import start_images
from .state import SpoofState
from .wave import Wave

LIBRARIES = ("torch", "numpy", "cupy")


class SpoofSearch:
    """SPOOF for a scorer that you call yourself. It makes the images that `spoof` would. See docs/embedding.md.

    The first `ask` gives the start images.

    Args:
        input_shape: (C, H, W).
        targets: Class indices or names.
        seed: As for `spoof`.
        init: "black", "white", "random", or an array in [0, 1].
        levels: How many values a step can write. `None` is continuous.
        stop_at: A confidence at which a target drops out, or "success".
        outputs: What the scores are: "logits", "probabilities" or "log_probabilities".
        labels: Class names. By default, ImageNet's.
        device: Where the images are kept.
        library: The kind of array that `ask` returns: "torch", "numpy" or "cupy". `tell` takes any.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        targets: Targets,
        seed: int = 0,
        *,
        init: str | Tensor = "black",
        levels: int | None = 256,
        stop_at: float | str | None = None,
        outputs: str = "auto",
        labels: Labels | None = None,
        device: str | torch.device | None = None,
        library: str = "torch",
    ) -> None:
        for name, given, known in (("outputs", outputs, KINDS), ("library", library, LIBRARIES)):
            if given not in known:
                raise SpoofError(f"{name} must be one of {', '.join(known)}, not {given!r}")
        place = resolve_device(device or ("cuda" if library == "cupy" else "cpu"))
        if library != "torch" and (place.type == "cuda") != (library == "cupy"):
            raise SpoofError(f"{library} arrays cannot be on {place}")
        self._library = require("cupy", "cupy") if library == "cupy" else importlib.import_module(library)
        with isolated():
            shape = tuple(whole_number("each size in input_shape", size, 1) for size in as_list(input_shape))
            indices, labels = _resolve(targets, labels)
            streams = make_streams(shape, indices, seed, levels)
            check_memory(len(indices), shape, len(labels or ()))
            self._state = SpoofState(streams, start_images(init, shape, streams), make_goal(None, stop_at), place)
            self._notes: dict[str, Any] = {"outputs": outputs, "labels": labels, "told": None, "seconds": 0.0}
            self._notes["inferred"] = outputs == "auto"
            self._notes["settings"] = self._state.settings(init)
            self._best = torch.empty(len(indices), dtype=torch.float64, device=place)
            self._logits = torch.empty(len(indices), 0, dtype=torch.float32, device=place)
            self._wave: Wave | None = None
            self._change: tuple[Tensor, ...] | None = None  # index, new and old values, while a tell is owed
            self._open_wave()

    @property
    def targets(self) -> Tensor:
        """The target of each image that `ask` gives. With `stop_at`, those that are done drop out."""
        return self._state.streams.targets[self._wave.rows if self._wave else slice(0)]

    @property
    def done(self) -> bool:
        """Whether every target has reached `stop_at`."""
        return self._wave is None

    def ask(self, copy: bool = True) -> Any:
        """The images to score. Asking again gives the same ones. Without `copy`, they are lent until `tell`."""
        if self._wave is None:
            raise SpoofError("every target has reached stop_at: there is nothing left to ask")
        with torch.inference_mode(False):
            self._propose(self._wave)
            images = self._wave.climbs.images.clone() if copy else self._wave.climbs.images
        self._asked_at = time.perf_counter()
        return images if self._library is torch else self._library.from_dlpack(images)

    def tell(self, scores: Any = None, *, objective: Any = None) -> None:
        """Class scores for the images that were asked, or one `objective` value each to climb, or both."""
        wave = self._wave
        if wave is None or self._change is None:
            raise SpoofError("tell must follow an ask, once")
        with torch.inference_mode(False), torch.no_grad():
            try:
                logits, climbed = self._read(wave, scores, objective)  # refuses before anything changes
            except SpoofError:
                raise
            except (TypeError, ValueError, RuntimeError) as error:
                raise SpoofError(f"tell takes numbers, a row for each image: {cause_of(error)}") from error
            if climbed is not None:
                wave.goal = wave.goal._replace(objective=lambda *_: climbed)
            self._undo(wave)
            if self._change:
                better = wave.judge(self._change[0][None], self._change[1][None], logits).depth >= 0
                self._logits[wave.rows] = logits.float().where(better[:, None], self._logits[wave.rows])
            else:
                self._logits = logits.float().clone()
                wave.begin(*wave.score(logits))
            self._change = None
            self._notes["seconds"] += time.perf_counter() - self._asked_at
            if (wave.climbs.step >= wave.climbs.end).any():
                self._settle()

    def result(self) -> Result:
        """The climbs so far, with the scores that were told. The search can go on."""
        if self._notes["told"] is None:
            raise SpoofError("there is no result before the first tell")
        self._settle()
        state, classes = self._state, self._logits.shape[1]
        shape = state.start.shape[1:]
        model = {"name": "ask/tell", "weights_sha256": None, "input_shape": list(shape), "mean": None, "std": None}
        config = {
            "attack": "spoof",
            "T": int(state.steps.max()),
            **self._notes["settings"],
            "stopped": None,
            "screened": False,
            "activation": state.goal.activation,
            "model": model | {"outputs": self._notes["outputs"], "classes": classes},
            "backend": "ask/tell",
            "precision": "as told",
            "backend_reason": "scores came from the caller",
            "timings": {"setup": 0.0, "search": self._notes["seconds"]},
            **environment(self._best.device),
        }
        labels = self._notes["labels"] or default_labels(classes, shape[0])
        told = self._best.cpu().clone() if self._notes["told"][1] else None
        result = state.result(self._logits.clone(), labels, config, told)
        result.images = result.images.clone()  # the search's own go on changing
        return result

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write the whole state, atomically. An ask that is still open will be asked again after `load`."""
        self._settle()
        state = self._state
        own = {"start": state.start, "targets": state.streams.targets, "best": self._best, "logits": self._logits}
        write_store(Path(file), "search", state.tensors()[0] | own, self._notes)

    @classmethod
    def load(cls, file: str | os.PathLike[str], device: str | None = None, library: str = "torch") -> "SpoofSearch":
        state, notes = read_store(Path(file), "search")
        kept = {name: notes["settings"][name] for name in ("seed", "levels", "stop_at")}
        start = unpack(state["start"])
        search = cls(start.shape[1:], state["targets"], init=start, device=device, library=library, **kept)
        with torch.inference_mode(False):
            search._notes, search._wave = notes, None
            search._best = state["best"].to(search._best.device, copy=True)
            search._logits = state["logits"].to(search._best.device, copy=True)
            search._take_activation()
            search._state.restore(state, MAX_STEPS, rewind=False)
            search._open_wave()
        return search

    def _take_activation(self) -> None:
        if self._notes["outputs"] != "auto":
            activation = Reading.as_given(None, self._notes["outputs"]).activation
            self._state.goal = self._state.goal._replace(activation=activation)

    def _open_wave(self) -> None:
        state = self._state
        self._wave = wave = state.next_wave(MAX_STEPS, len(state.steps))
        if wave and self._notes["told"]:
            score, odds, top = wave.score(self._logits[wave.rows])
            # 0.2.0 saved the odds of probabilities that it had divided by their sum.
            afresh = wave.goal.activation == EXP and not self._notes["told"][1]
            wave.begin(score if afresh else self._best[wave.rows], odds, top)
            if self._notes["told"][1]:
                wave.start_objective = self._best[wave.rows]

    def _settle(self) -> None:
        """Record the wave, and go on in a new wave. A lent buffer stays as it is."""
        wave = self._wave
        if wave is None or self._notes["told"] is None:
            return
        with torch.inference_mode(False):
            self._undo(wave)
            self._state.record(wave)
            self._best[wave.rows] = wave.climbs.best
            self._open_wave()
            if self._change and self._wave:
                for images in (wave.climbs.images, self._wave.climbs.images):
                    swap_(images, *self._change[:2])

    def _propose(self, wave: Wave) -> None:
        if self._change is None and self._notes["told"] is None:
            self._change = ()
        elif self._change is None:
            index, value = (row[0] for row in wave.propose(depth=1))
            self._change = index, value, swap_(wave.climbs.images, index, value)

    def _undo(self, wave: Wave) -> None:
        if self._change:
            swap_(wave.climbs.images, self._change[0], self._change[2])

    def _read(self, wave: Wave, scores: Any, objective: Any) -> tuple[Tensor, Tensor | None]:
        count = len(wave.rows)
        device = self._best.device
        notes = self._notes
        told = [scores is not None, objective is not None]
        if not any(told) or notes["told"] not in (None, told):
            raise SpoofError("every tell of a search takes the same: class scores, objective=, or both")
        climbed = None
        if objective is not None:
            climbed = torch.as_tensor(adopt(objective), dtype=torch.float64, device=device)
            if climbed.shape != (count,):
                raise SpoofError(f"objective must have one score an image, ({count},), not {tuple(climbed.shape)}")
        highest = int(self._state.streams.targets.max())
        kind = notes["outputs"]
        if scores is None:
            if not math.isnan(wave.goal.stop_odds):
                raise SpoofError("stop_at is a confidence, so it needs class scores")
            logits = torch.full((count, len(notes["labels"] or ()) or max(highest + 1, 2)), math.nan, device=device)
        else:
            output = adopt(scores)
            is_listed = isinstance(output, list) and len(output) == count
            if is_listed and all(getattr(row, "ndim", 0) == 1 for row in output):
                output = torch.stack([adopt(row) for row in output])  # one array an image
            tables = tables_of(output, count)
            key = find_scores(tables, len(notes["labels"] or ()) or None, set(), "tell only the class scores")
            table = tables[key]
            if notes["told"] is None:
                kind = infer_kind(table, kind, operation=None)
            if kind == "probabilities" and not are_probabilities(table):
                raise SpoofError("these scores lie outside [0, 1], but the first were probabilities")
            if kind == "logits" and notes["inferred"] and table.min() >= 0 and (table.sum(1) - 1).abs().max() < 1e-6:
                raise SpoofError("these scores are probabilities, but the first were logits")
            logits = Reading.as_given(key, kind).logits(output, count).to(device)
        expected = self._logits.shape[1] or len(notes["labels"] or ())
        if logits.shape[1] <= highest or expected not in (0, logits.shape[1]):
            raise SpoofError(
                f"the scores have {logits.shape[1]} classes, where {expected or f'over {highest}'} are needed"
            )
        notes |= {"told": told, "outputs": kind}
        self._take_activation()
        wave.goal = wave.goal._replace(activation=self._state.goal.activation)
        notes["settings"]["objective"] = "told" if told[1] else None
        return logits, climbed


def _resolve(targets: Targets, labels: Labels | None) -> tuple[Tensor, list[str] | None]:
    """The targets' indices, and the class names if they are known before any scores are."""
    listed = None if targets is None else as_list(targets)
    if labels is None and listed is None:
        raise SpoofError("name the targets, or give labels for all the classes")
    if labels is None and any(isinstance(target, str) for target in listed or ()):
        labels = imagenet_labels()
    names = None if labels is None else read_labels(labels)
    return resolve_targets(listed, names or range(MAX_STEPS)), names  # type: ignore[arg-type]
