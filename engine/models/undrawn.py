"""Building a pretrained model without drawing the random weights that its own will replace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .modes import tensors_of

_DRAWS = ("uniform_", "normal_", "kaiming_uniform_")  # the last is the only initialiser that hides its own draw


class _NanForDraws(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", None) in _DRAWS:
            tensor = args[0] if args else kwargs.get("tensor")
            if isinstance(tensor, nn.Parameter):
                tensor.detach().fill_(torch.nan)
                return tensor
        return function(*args, **kwargs)


def built_undrawn(build: Callable[[], nn.Module]) -> nn.Module:
    """Drawing takes a second for each 100 million weights. If the file leaves any out, it is built again as usual."""
    with torch.random.fork_rng(()), _NanForDraws():
        model = build()
    is_whole = not any(tensor.sum().isnan() for tensor in tensors_of(model))
    return model if is_whole else build()
