"""`Scorer`: edit a box in each of some images, see the logits, and keep the edits that you like."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arrays import adopt, library_of, stream_of
from ..errors import SpoofError, reported_as
from ..evaluate.delta.boxes import BoxEvaluator
from ..models.classifier import Model, as_classifier, classifier_for
from ..photos.given import as_batch, check_images, check_range
from ..pixels import unit_floats
from ..run.runner import device_for
from .paths import Paths, make_settings

_AT_ONCE = 256  # whole images that are made for the plain model


class _Edits(NamedTuple):
    corners: Tensor  # (N, 2)
    values: Tensor

    def write_(self, images: Tensor, places: Tensor, rows: Tensor) -> Tensor:
        """Write the edits of `rows` into the images at these places."""
        down, across = (
            self.corners[rows, axis, None] + torch.arange(self.values.shape[2 + axis], device=rows.device)
            for axis in (0, 1)
        )
        images[places[:, None, None], :, down[:, :, None], across[:, None]] = self.values[rows].permute(0, 2, 3, 1)
        return images


class _Query(NamedTuple):
    edits: _Edits
    logits: Tensor
    delta: BoxEvaluator | None  # which scored the first rows


class Scorer:
    """Scores edits of images exactly, by carrying only the difference through the model. See docs/embedding.md.

    Images that do not fit in memory, large boxes and models that would not gain get a plain pass.

    Args:
        model: A name, a path, an `nn.Module`, a function on N×C×H×W tensors, or a `Classifier`.
        images: N×C×H×W in [0, 1], from torch, NumPy or CuPy. Answers are of the same kind.
        device: By default, CUDA if there is one.
        backend: "auto"; "delta" to take differences wherever the box allows; or "eager", never to.
        precision: Of the differences: "fp32" or, on a GPU, "tf32" or "fp16".
        memory: Bytes for stored activations. By default, 40% of what is free.
    """

    def __init__(
        self, model: Model, images: Any, *, device: str | torch.device | None = None, backend: str = "auto",
        precision: str = "fp32", memory: float | None = None,
    ) -> None:  # fmt: skip
        self._settings = make_settings(backend, precision, memory)
        self._library = library_of(images)
        with torch.inference_mode(False), stream_of(images):
            given = as_batch(images)
            self._classifier = as_classifier(classifier_for(model, given.shape[1:]))
            check_images(given, self._classifier)
            self._home = given.device
            self._images = unit_floats(given, device_for(self._classifier, device))
            self._origin = images[:0].copy() if self._library else None  # names the caller's stream
            self._query: _Query | None = None
            self._begin()
        self._scored = self._incremental = 0

    @property
    def images(self) -> Any:
        """A copy of the images, with the edits that were kept."""
        with stream_of(self._origin):
            return self._in_kind(self._images)

    @property
    def logits(self) -> Any:
        """Of those images."""
        with self._running():
            return self._in_kind(self._logits)

    @property
    def incremental_share(self) -> float:
        """Of the edits so far, the share that needed no plain pass."""
        return self._incremental / max(self._scored, 1)

    @property
    def obstacle(self) -> str:
        """Why this model gets plain passes only, if it does."""
        return self._paths.obstacle

    def query(self, top: Any, left: Any, values: Any) -> Any:
        """The logits of each image with the box at (`top`, `left`) set to its `values`, N×C×h×w.

        `top` and `left` are each N integers, or one for all. A query that gets no `commit` is forgotten by the next.
        """
        with self._running():
            edits = self._checked(top, left, values)
            self._query = None
            size = (edits.values.shape[2], edits.values.shape[3])
            delta = self._paths.delta_for(size, len(self._images))
            rows = self._rows()
            parts = []
            if delta:
                own = np.arange(delta.rows)
                if len(stale := own[delta.is_stale(own)]):
                    delta.store(stale, self._images[stale.tolist()])
                changed = self._edited(edits, rows[: delta.rows])
                parts.append(delta.score(own, changed, edits.corners[: delta.rows].cpu().numpy(), size))
                rows = rows[delta.rows :]
            parts += [self._paths.plain_logits(self._edited(edits, part)) for part in rows.split(_AT_ONCE) if len(part)]
            self._query = _Query(edits, torch.cat(parts), delta)
            self._scored += len(self._images)
            self._incremental += len(self._images) - len(rows)
            return self._in_kind(self._query.logits)

    def commit(self, keep: Any) -> None:
        """Keep those of the last query's edits for which `keep`, N booleans or one for all, is true."""
        if self._query is None:
            raise SpoofError("commit must follow a query, once")
        with stream_of(self._origin), self._paths.running():
            chosen = self._one_each("keep", keep)
            if chosen.dtype is not torch.bool:
                raise SpoofError(f"keep must be booleans, not {chosen.dtype}")
            (edits, logits, delta), self._query = self._query, None
            rows = chosen.nonzero()[:, 0]
            kept = rows.cpu().numpy()
            edits.write_(self._images, rows, rows)
            self._logits[rows] = logits[rows]
            if delta:
                delta.keep(kept[kept < delta.rows])
            elif stored := self._paths.delta_for((1, 1), len(self._images)):
                stored.forget(kept[kept < stored.rows])

    def _begin(self) -> None:
        images = self._images
        paths = Paths(self._classifier, images.device, self._settings, len(images), depth=1)
        with paths.running():
            delta = paths.delta_for((1, 1), len(images))
            parts = [delta.store(np.arange(delta.rows), images[: delta.rows])] if delta else []
            if len(rest := images[delta.rows if delta else 0 :]):
                parts.append(paths.plain_logits(rest))
            self._paths, self._logits = paths, torch.cat(parts)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with stream_of(self._origin), self._paths.running():
            if self._paths.watch.has_changed():
                self._query = None
                self._classifier.refresh()
                self._begin()
            yield

    def _rows(self) -> Tensor:
        return torch.arange(len(self._images), device=self._images.device)

    def _edited(self, edits: _Edits, rows: Tensor) -> Tensor:
        return edits.write_(self._images[rows], rows - rows[0], rows)

    def _checked(self, top: Any, left: Any, values: Any) -> _Edits:
        count, channels, height, width = self._images.shape
        with reported_as("values must be one N×C×h×w array", TypeError, ValueError, RuntimeError):
            given = torch.as_tensor(adopt(values))
        if given.ndim != 4 or given.shape[:2] != (count, channels) or not given.numel():
            raise SpoofError(f"values must be shaped ({count}, {channels}, h, w), not {tuple(given.shape)}")
        check_range(given, "values")
        sides = [self._one_each(name, side) for name, side in (("top", top), ("left", left))]
        if any(side.is_floating_point() or side.dtype is torch.bool for side in sides):
            raise SpoofError("top and left must be integers")
        corners = torch.stack([side.long() for side in sides], 1)
        room = corners.new_tensor([height - given.shape[2], width - given.shape[3]])
        if len(outside := ((corners < 0) | (corners > room)).any(1).nonzero()):
            row = int(outside[0])
            raise SpoofError(
                f"image {row}'s box of {given.shape[2]}×{given.shape[3]} at {tuple(corners[row].tolist())} "
                f"does not lie inside its {height}×{width} pixels"
            )
        return _Edits(corners, unit_floats(given, self._images.device))

    def _one_each(self, name: str, given: Any) -> Tensor:
        count = len(self._images)
        with reported_as(f"{name} must be an array or a list of numbers", TypeError, ValueError, RuntimeError):
            values = torch.as_tensor(adopt(given)).to(self._images.device)
        if values.shape not in ((), (count,)):
            raise SpoofError(f"{name} must be one value or {count:,}, not shaped {tuple(values.shape)}")
        return values.expand(count)

    def _in_kind(self, values: Tensor) -> Any:
        copy = values.to(self._home, copy=True)
        return self._library.from_dlpack(copy) if self._library else copy
