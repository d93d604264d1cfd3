"""`Incremental`: a module that is quick on images that differ from a recent one in a small box."""

import os
import threading
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..evaluate.delta.boxes import BoxEvaluator, largest_box
from ..integers import whole_number
from ..models.classifier import Classifier, Model, as_classifier
from .paths import Paths, make_settings
from .recall import Box, Match, Recall, Remembered, Variant, box_between, profiles_of

_VARIANTS_AT_ONCE = 8  # of one image, in a pass
_LARGEST_VALUE = 256  # a difference from anything larger, or from NaN, would spoil the stored activations
_UNCHANGED = Box(0, 0, 1, 1)


class _Edit(NamedTuple):
    place: int  # in the call's batch
    remembered: Remembered
    box: Box


class Incremental(nn.Module):
    """Hand it to an attack in place of the model: it is quick on images that differ from a recent one in a small box.

    It takes images in [0, 1], and gives what `Classifier(model)` does: logits, in eval mode, behind any normalisation
    that the model publishes. When gradients are wanted, it is the plain model. See docs/embedding.md.

    Args:
        model: A name, a path, an `nn.Module`, a function on N×C×H×W tensors, or a `Classifier`.
        remember: Images whose activations are kept, or a whole batch if that is more.
        backend: "auto"; "delta" to take differences wherever the box allows; or "eager", never to.
        precision: Of the differences: "fp32" or, on a GPU, "tf32" or "fp16".
        memory: Bytes for stored activations. By default, 40% of what is free.
    """

    def __init__(
        self, model: Model, *, remember: int = 64, backend: str = "auto", precision: str = "fp32",
        memory: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.training = False
        self._settings = make_settings(backend, precision, memory)
        self._remember = whole_number("remember", remember, 1)
        # A bare model's input shape is that of the images that it gets.
        self._is_bare = not isinstance(model, Classifier | str | os.PathLike)
        self.model: Any = model if self._is_bare else as_classifier(model)
        self._state = _State()
        self.images_scored = self.images_incremental = 0

    @property
    def incremental_share(self) -> float:
        """Of the images so far, the share that needed no plain pass."""
        return self.images_incremental / max(self.images_scored, 1)

    @property
    def obstacle(self) -> str:
        """Why this model gets plain passes only, if that has been found."""
        return self._state.follower.paths.obstacle if self._state.follower else ""

    def train(self, mode: bool = True) -> Self:
        """The model's own mode is left alone: it is always run in eval mode."""
        return self

    def forward(self, images: Tensor) -> Tensor:
        with self._state.lock:
            classifier = self._classifier_for(images)
            classifier.check_batch(images)
            self.images_scored += len(images)
            if (images.requires_grad and torch.is_grad_enabled()) or not len(images):
                plain: Tensor = classifier(images)
                return plain
            follower = self._follower_for(classifier, images)
            self._state.follower = None  # after an error, what it remembers may be half updated
            with follower.paths.running():
                logits, count = follower.score(images.to(follower.paths.device, torch.float32).contiguous())
            self._state.follower = follower
            self.images_incremental += count
            return logits.to(images.device)

    def extra_repr(self) -> str:
        return f"{self.incremental_share:.1%} of {self.images_scored:,} images were incremental"

    def _classifier_for(self, images: Tensor) -> Classifier:
        state = self._state
        if not self._is_bare:
            classifier: Classifier = self.model
            return classifier
        if state.classifier is None or (images.ndim == 4 and state.classifier.input_shape != images.shape[1:]):
            state.classifier, state.follower = Classifier(self.model, images.shape[-3:]), None
        return state.classifier

    def _follower_for(self, classifier: Classifier, images: Tensor) -> "_Follower":
        follower, device = self._state.follower, classifier.device_for(images)
        if follower and follower.paths.watch.has_changed():
            classifier.refresh()
        elif follower and follower.paths.device == device and follower.paths.rows >= len(images):
            return follower
        rows = max(self._remember, len(images))
        return _Follower(Paths(classifier, device, self._settings, rows, _VARIANTS_AT_ONCE), classifier.num_classes)


class _State:
    """All that can be made again. A copy or a pickle of the module starts without it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.classifier: Classifier | None = None
        self.follower: _Follower | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _State, ()


class _Follower:
    """Keeps the delta path's rows at the images that the attack is editing."""

    def __init__(self, paths: Paths, classes: int) -> None:
        self.paths, self._classes = paths, classes
        self._recall = Recall(2 * paths.rows)
        self._delta: BoxEvaluator | None = None
        self._pass = 0  # counts all that ends the delta path's last `score`

    def score(self, images: Tensor) -> tuple[Tensor, int]:
        """The logits, and how many of them needed no plain pass."""
        if self.paths.obstacle:
            return self.paths.plain_logits(images), 0
        profiles = profiles_of(images)
        is_usual = (images.abs().amax((1, 2, 3)) <= _LARGEST_VALUE).tolist()
        nearest = self._recall.nearest(profiles, images.shape[2])
        matches = {place: match for place, match in enumerate(nearest) if match and is_usual[place]}
        edits, known = self._edits(images, matches)
        logits = images.new_empty((len(images), self._classes))
        if edits:
            self._score_edits(images, profiles, edits, logits)
        if rest := sorted(set(range(len(images))) - {edit.place for edit in edits}):
            logits[rest] = self.paths.plain_logits(images[rest])
        for place in rest:
            if is_usual[place] and place not in known:
                self._recall.add(images[place], profiles[place], largest_box(images.shape))
        return logits, len(edits)

    def _edits(self, images: Tensor, matches: dict[int, Match]) -> tuple[list[_Edit], set[int]]:
        """Those that the delta path is to score, and the places of images that are remembered already."""
        moves: dict[Remembered, Variant] = {}
        for place, (remembered, variant) in matches.items():
            # An image that builds on a variant shows that the attack kept it.
            if variant and remembered not in moves:
                box = box_between(images[place], remembered.edited(variant)) or _UNCHANGED
                if self.paths.delta_for(box.size, len(images)):
                    moves[remembered] = variant
        self._move(moves)
        edits, known = [], set()
        for place, (remembered, _) in matches.items():
            found = box_between(images[place], remembered.image)
            if found is None:
                known.add(place)
                self._recall.touch(remembered)
                if remembered.row is None:
                    continue
            if (delta := self.paths.delta_for((found or _UNCHANGED).size, len(images))) and self._seat(
                remembered, delta
            ):
                self._recall.touch(remembered)
                edits.append(_Edit(place, remembered, found or _UNCHANGED))
        return edits, known

    def _seat(self, remembered: Remembered, delta: BoxEvaluator) -> bool:
        """Whether it has a row. None is taken from another image, or two could take it in turns."""
        self._delta = delta
        if remembered.row is None:
            free = set(range(delta.rows)) - {other.row for other in self._recall.recent}
            if not free:
                return False
            remembered.row = min(free)
            delta.forget([remembered.row])
        return True

    def _move(self, moves: dict[Remembered, Variant]) -> None:
        delta = self._delta
        stored = {own: variant for own, variant in moves.items() if delta and not _needs_bases(own, delta)}
        at_hand = {own: at[1] for own, variant in stored.items() if (at := variant.scored_at) and at[0] == self._pass}
        for remembered, variant in moves.items():
            remembered.become(variant)
        if delta and at_hand:
            delta.keep(np.array(list(at_hand.values())))
            self._pass += 1
        if delta and (again := [own for own in stored if own not in at_hand]):
            self._run(delta, again, torch.stack([own.image for own in again]), [stored[own].box for own in again])
            delta.keep(np.arange(len(again)))
            self._pass += 1

    def _score_edits(self, images: Tensor, profiles: np.ndarray, edits: list[_Edit], logits: Tensor) -> None:
        delta = self._delta
        assert delta
        if stale := list(dict.fromkeys(edit.remembered for edit in edits if _needs_bases(edit.remembered, delta))):
            delta.store(_rows_of(stale), torch.stack([remembered.image for remembered in stale]))
        for group in delta.passes(_rows_of([edit.remembered for edit in edits]).tolist()):
            places, owners, boxes = (list(column) for column in zip(*(edits[i] for i in group), strict=True))
            logits[places] = self._run(delta, owners, images[places], boxes)
            for number, (place, remembered, box) in enumerate(edits[i] for i in group):
                if box is not _UNCHANGED:
                    values = images[place][box.slices].clone()
                    remembered.variants.append(Variant(box, values, profiles[place], (self._pass, number)))

    def _run(self, delta: BoxEvaluator, owners: list[Remembered], images: Tensor, boxes: list[Box]) -> Tensor:
        self._pass += 1
        size = (max(box.height for box in boxes), max(box.width for box in boxes))
        return delta.score(_rows_of(owners), images, np.array([(box.top, box.left) for box in boxes]), size)


def _needs_bases(remembered: Remembered, delta: BoxEvaluator) -> bool:
    return remembered.row is None or bool(delta.is_stale([remembered.row])[0])


def _rows_of(owners: list[Remembered]) -> np.ndarray:
    return np.array([remembered.row for remembered in owners])
