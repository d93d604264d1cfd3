"""Which of torchvision's published weights a module has. It keeps no record of that, but the download is kept."""

import contextlib
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


def published_weights(model: nn.Module) -> Any:
    """The member of torchvision's enums whose downloaded file has this module's last layer, or None."""
    from torchvision import models  # takes a second or two

    count = sum(weight.numel() for weight in model.parameters())
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    for architecture in models.list_models(models):
        for weights in models.get_model_weights(architecture):
            file = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
            if weights.meta["num_params"] == count and _holds(file, matrices[-1].detach().cpu()):
                return weights
    return None


def _holds(file: Path, wanted: Tensor) -> bool:
    with contextlib.suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        state = torch.load(file, map_location="cpu", weights_only=True)
        return any(tensor.shape == wanted.shape and tensor.to(wanted.dtype).equal(wanted) for tensor in state.values())
    return False
