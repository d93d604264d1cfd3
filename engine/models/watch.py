"""Notices, without reading all its weights, that a module is no longer what it was."""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from .modes import attribute_tensors, tensors_of


class Watch:
    """It sees parts, attributes and hooks that were replaced, and any tensor that torch knows to have changed.

    torch does not count edits through `.data`, so one value of each output channel is compared too, one of each
    input channel, and one whole kernel.
    """

    def __init__(self, model: object) -> None:
        self._tables: list[dict[Any, Any]] = []
        self._tensors: list[Tensor] = []
        if isinstance(model, nn.Module):
            self._tables = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
            for part in model.modules():
                self._tables += [vars(part), part._modules, part._parameters, part._buffers]
                self._tables += [part._forward_hooks, part._forward_pre_hooks]
            tensors = [*tensors_of(model), *attribute_tensors(model)]
            self._tensors = [t for t in tensors if t.layout is torch.strided and not t.is_quantized and t.numel()]
        self._samples: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for tensor in self._tensors:
            self._samples.setdefault((tensor.device, tensor.dtype), []).extend(_lines_of(tensor.detach()))
        self._versions, self._values = self._read_versions(), self._read_values()
        self.accept_attributes()

    def accept_attributes(self) -> None:
        """After a forward pass, in which a module may set some of its own."""
        self._members = self._read_members()

    def has_changed(self) -> bool:
        members = self._read_members()
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members)):
            return True
        return self._read_versions() != self._versions or not all(map(torch.equal, self._read_values(), self._values))

    def _read_members(self) -> list[object]:
        return list(itertools.chain.from_iterable(table.values() for table in self._tables))

    def _read_versions(self) -> list[tuple[int, int]]:
        return [(tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in self._tensors]

    def _read_values(self) -> list[Tensor]:
        return [torch.cat(lines).view(torch.uint8) for lines in self._samples.values()]  # as bytes, for NaN's sake


def _lines_of(tensor: Tensor) -> list[Tensor]:
    """Views along each of its first two axes, and of one whole kernel."""
    kernel = list(tensor[0, 0]) if tensor.ndim == 4 and tensor[0, 0].numel() > 1 else []
    while tensor.ndim > 2:
        tensor = tensor[..., tensor.shape[-1] // 2]
    return [tensor[:, 0], tensor[0], *kernel] if tensor.ndim == 2 else [torch.atleast_1d(tensor)]
