"""A model as the back ends see it: normalised images in, logits out."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import SpoofError
from .ending import EndingLog, recording
from .features import Features, watching
from .modes import converted, is_scripted
from .outputs import Reading
from .state import detached


@dataclasses.dataclass(frozen=True)
class Calling:
    """What a model needs of its caller."""

    edits_input: bool = False
    edits_itself: bool = False
    input_type: torch.dtype | None = None  # for a module that runs only in its own precision
    least_batch: int = 1
    most_batch: int | None = None

    def prepare(
        self, model: Callable[..., Any], device: torch.device, dtype: torch.dtype, private: bool = False
    ) -> Callable[..., Any]:
        """The model itself if it can be run as it is, and else a copy."""
        if not isinstance(model, nn.Module):
            return model
        if self.input_type and dtype is not torch.float32:
            raise SpoofError("it runs only in its own precision")
        module = detached(model) if self.edits_itself else model
        return converted(module, device, None if self.input_type else dtype, private)

    def parts(self, images: Tensor) -> list[Tensor]:
        return [images] if self.most_batch is None else list(images.split(self.most_batch))

    def handed(self, part: Tensor) -> Tensor:
        """The batch that the model gets for one of the `parts`. A short one is filled up with its last image."""
        if self.least_batch > 1 and part.shape[0] < self.least_batch:
            part = torch.cat([part, part[-1:].expand(self.least_batch - part.shape[0], -1, -1, -1)])
        if self.input_type:
            part = part.to(self.input_type)
        return part.clone() if self.edits_input else part


class Network(nn.Module):
    def __init__(
        self, model: Callable[..., Any], reading: Reading, calling: Calling, features: Features | None = None
    ) -> None:
        super().__init__()
        self.model, self.reading, self.calling, self.features = model, reading, calling, features
        self.scripted = is_scripted(model)
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        parts = self.calling.parts(images)
        if len(parts) == 1:
            return self._score(images)
        return torch.cat([self._score(part).clone() for part in parts])  # a model may use one buffer for every answer

    def _score(self, images: Tensor) -> Tensor:
        batch = self.calling.handed(images)
        if self.features:
            with watching(self.model, self.features.layers) as seen:
                logits = self.features.joined(*self._call(batch), seen)
        else:
            logits = self._call(batch)[0]
        if self.calling.least_batch > 1:
            logits = logits[: images.shape[0]]
        return logits if logits.device == images.device else logits.to(images.device)

    def _call(self, batch: Tensor) -> tuple[Tensor, Any]:
        """The logits, and all that the model returned."""
        if not self.reading.skipped:
            output = self.model(batch)
            return self.reading.logits(output, batch.shape[0]), output
        endings = EndingLog()
        with recording(endings, self.scripted):
            output = self.model(batch)
        return self.reading.logits(output, batch.shape[0], endings), output
