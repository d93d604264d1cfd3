"""Score proposals by running the whole model on a batch that is edited in place."""

import torch
from torch import Tensor

from ..kernels.climb.advance import Kept
from ..kernels.climb.swap import swap_
from ..pixels import cast_values
from .job import Job
from .protocol import MAX_DEPTH, USUAL_ACCEPTANCE, best_depth, even_wave_size
from .runtimes import DTYPES, RUNTIMES


class DenseEvaluator:
    """The batch holds normalised copies of the wave, one for each level of speculation."""

    note = ""

    def __init__(self, job: Job, backend: str, precision: str) -> None:
        classifier, on_gpu = job.classifier, job.device.type == "cuda"
        limit = job.batch_size or job.dense_batch(DTYPES[precision])
        self.wave_size = even_wave_size(job.rows, limit // (job.speculation or 1))
        self._overhead = job.overhead
        self._most_copies = 1 if classifier.opaque else MAX_DEPTH
        self._copies = job.speculation or min(limit // self.wave_size, self._most_copies)
        # A compiled model and a CUDA graph each serve one shape.
        self._adaptive = not job.speculation and (classifier.opaque or not (on_gpu or backend == "compile"))
        if not (self._adaptive or job.speculation):
            self._copies = best_depth(self.wave_size, USUAL_ACCEPTANCE, self._overhead, self._copies)
        # A compiled model runs its whole batch anyway, so a small wave speculates in the spare places.
        self._fills_batch = self._adaptive or (backend == "compile" and not job.speculation)
        self.capacity = job.in_flight = self._copies * self.wave_size
        self.runtime = RUNTIMES[backend](job, precision, self.capacity)
        self.capturable = on_gpu and self.runtime.capturable
        self.burst = 1 if classifier.opaque else job.burst(self.capacity)
        self._normalise = classifier.normalise
        self._plane = classifier.input_shape[1] * classifier.input_shape[2]
        self._scaling = classifier.mean and [
            torch.tensor(values, dtype=torch.float32, device=job.device) for values in (classifier.mean, classifier.std)
        ]

    def begin(self, images: Tensor, targets: Tensor) -> Tensor:
        self._images = images
        self._climbing: Tensor | None = None  # the rows that the batch holds, once it is not all of them
        self._fill(images)
        return self.runtime(len(images))

    def depth(self, climbing: Tensor, acceptance: float) -> int:
        if not self._adaptive:
            return len(self._wave) // self._rows
        rows = int(climbing.count_nonzero())
        if rows < self._rows:
            self._climbing = climbing.nonzero()[:, 0].to(self._images.device)
            self._fill(self._images[self._climbing])
        return best_depth(rows, acceptance, self._overhead, len(self._wave) // rows)

    def query(self, index: Tensor, value: Tensor) -> Tensor:
        shape = index.shape
        if self._climbing is not None:
            index, value = index[:, self._climbing], value[:, self._climbing]
        self._index = index = index.reshape(-1)
        self._slots = self._wave[: index.shape[0]]
        self._old = swap_(self._slots, index, self._encode(index, value.reshape(-1)))
        logits = self.runtime(index.shape[0])
        if self._climbing is None:
            return logits
        spread = logits.new_zeros((*shape, logits.shape[1]))
        return spread.index_copy_(1, self._climbing, logits.unflatten(0, (shape[0], -1))).flatten(0, 1)

    def commit(self, kept: Kept) -> None:
        swap_(self._slots, self._index, self._old)
        _, place, value = kept if self._climbing is None else (field[self._climbing] for field in kept)
        swap_(self._wave, place, self._encode(place, value))

    def _fill(self, images: Tensor) -> None:
        self._rows = rows = len(images)
        copies = min(self.capacity // rows, self._most_copies) if self._fills_batch else self._copies
        self._wave = self.runtime.batch[: copies * rows]
        self._wave.unflatten(0, (-1, rows)).copy_(cast_values(self._normalise(images), self._wave.dtype))

    def _encode(self, index: Tensor, value: Tensor) -> Tensor:
        """Only the changed values are normalised, by the same arithmetic as a whole image."""
        if self._scaling:
            channel = index // self._plane
            value = (value - self._scaling[0][channel]) / self._scaling[1][channel]
        return cast_values(value, self._wave.dtype)
