"""torch.save's format before 1.6, which torch 2.16 reads only by unpickling freely. Many public weights are in it.

The file is five pickles (a magic number, a version, the system, the contents and the storages' keys), and then each
storage as a count and its little-endian values.
"""

import collections
import pickle
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_KNOWN = {
    "collections.OrderedDict": collections.OrderedDict,
    **{str(dtype): dtype for dtype in _STORAGE_TYPES.values()},
    **{f"{home}.{name}Storage": dtype for home in ("torch", "torch.cuda") for name, dtype in _STORAGE_TYPES.items()},
}
_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")


class _Unpickler(pickle.Unpickler):
    """It imports nothing. A tensor is None until its storage is among `storages`."""

    def __init__(self, file: BinaryIO, stand_ins: Mapping[str, Any], storages: Mapping[str, Tensor]) -> None:
        super().__init__(file, encoding="utf-8")
        self._known = {**stand_ins, **_KNOWN}
        self._storages = storages
        self.types: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name in _TENSORS:
            storages = self._storages  # the memo keeps what is returned, and a cycle would keep the weights
            return lambda *fields: _view(storages, *fields[:4]) if storages else None
        if full_name == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        if full_name == "torch.nn.parameter.Parameter" and self._storages:  # before 0.4, made empty and then filled
            return nn.Parameter
        if full_name not in self._known:
            raise pickle.UnpicklingError(f"GLOBAL {full_name} is not allowed")
        return self._known[full_name]

    def persistent_load(self, record: Any) -> tuple[str, int]:
        if record[0] != "storage":  # the class of a whole pickled module
            raise pickle.UnpicklingError("only storages are allowed")
        _, dtype, key, _, _, view = record
        self.types[key] = dtype
        return key, view[1] if view else 0


def _view(storages: Mapping[str, Tensor], storage: tuple[str, int], offset: int, shape: Any, strides: Any) -> Tensor:
    key, start = storage
    return storages[key].as_strided(shape, strides, start + offset)


def read_legacy_checkpoint(file: BinaryIO, stand_ins: Mapping[str, Any]) -> Any:
    """`stand_ins` has what to put for each further name that the file may use."""

    def next_value() -> Any:
        return _Unpickler(file, stand_ins, {}).load()

    if next_value() != _MAGIC_NUMBER:
        raise pickle.UnpicklingError("not a file of torch.save")
    next_value()
    next_value()
    # A first pass, with None for each tensor, fails on a file that would alter one.
    contents_begin = file.tell()
    first_pass = _Unpickler(file, stand_ins, {})
    first_pass.load()
    storages = {key: _read_storage(file, first_pass.types[key]) for key in next_value()}
    if storages.keys() != first_pass.types.keys():
        raise ValueError("a tensor's values are missing")
    file.seek(contents_begin)
    return _Unpickler(file, stand_ins, storages).load()


def _read_storage(file: Any, dtype: torch.dtype) -> Tensor:
    (count,) = struct.unpack("<q", file.read(8))
    storage = torch.empty(count, dtype=dtype, device="cpu")
    if file.readinto(storage.view(torch.uint8).numpy()) < storage.nbytes:
        raise ValueError("the file is cut short")
    return storage
