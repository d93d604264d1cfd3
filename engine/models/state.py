"""Modules that change as they run, as observers do. The user's own must come back bit for bit."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import reported_as
from .modes import shared_by_copies


def has_observers(module: nn.Module) -> bool:
    """Quantisation's observers learn even in eval mode, though only from an image that widens their range."""
    return any(hasattr(part, "calculate_qparams") for part in module.modules())


def detached(module: nn.Module) -> nn.Module:
    """A copy that shares no tensor with the module, and that quantises with the ranges that it has now."""
    with reported_as("the model changes as it runs, and cannot be copied"):
        twin = copy.deepcopy(module, shared_by_copies(module))
    for part in twin.modules():
        if callable(disable := getattr(part, "disable_observer", None)):
            disable()
    return twin


class _Snapshot:
    """Of one module, without its children."""

    def __init__(self, module: nn.Module, parameters: bool) -> None:
        self._module = module
        self._attributes = dict(vars(module))
        self._tensors: list[tuple[Any, str, Tensor, Tensor, Tensor]] = []
        for table in (module._buffers, module._parameters) if parameters else (module._buffers,):
            for name, tensor in table.items():
                if tensor is not None and _is_plain(tensor):
                    self._tensors.append((table, name, tensor, tensor.data, tensor.detach().to("cpu", copy=True)))

    def restore(self) -> bool:
        """Whether anything had changed."""
        changed = False
        for table, name, tensor, memory, values in self._tensors:
            if table[name] is tensor and _same_bits(tensor, values):
                continue
            changed = True
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = memory.copy_(values)
            table[name] = tensor
        if changed:  # such as the length of a cache that is kept in a buffer
            vars(self._module).update(self._attributes)
        return changed


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_quantized


def _same_bits(tensor: Tensor, values: Tensor) -> bool:
    if tensor.shape != values.shape or tensor.dtype != values.dtype:
        return False
    now = tensor.detach().cpu()
    return now.equal(values) or now.flatten().view(torch.uint8).equal(values.flatten().view(torch.uint8))  # NaN


@contextlib.contextmanager
def preserved(model: object, parameters: bool = False) -> Iterator[list[nn.Module]]:
    """Put the buffers back afterwards, and if asked, the parameters. The list then has the parts that had changed."""
    parts = list(model.modules()) if isinstance(model, nn.Module) else []
    snapshots = [_Snapshot(part, parameters) for part in parts]
    changed: list[nn.Module] = []
    try:
        yield changed
    finally:
        changed += [part for part, snapshot in zip(parts, snapshots, strict=True) if snapshot.restore()]
