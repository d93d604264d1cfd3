"""A model as the back ends see it: normalised images in, logits out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .modes import hushed
from .outputs import Reading


class Network(nn.Module):
    def __init__(self, model: Callable[..., Any], reading: Reading, edits_input: bool) -> None:
        super().__init__()
        self.model, self.reading, self.edits_input = model, reading, edits_input
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        logits = self.reading.logits(self.model(images.clone() if self.edits_input else images), images.shape[0])
        return logits if logits.device == images.device else logits.to(images.device)


def export(network: Network, example: Tensor) -> torch.export.ExportedProgram:
    """The network's graph, for any batch size. The example has two images: export specialises on one."""
    with hushed():
        return torch.export.export(network, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
