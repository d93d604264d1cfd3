"""A checkpoint's contents, read by a restricted unpickler, so that no code from the file is run."""

import collections
import contextlib
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ..errors import SpoofError, cause_of
from .archives import refuse_model_archive
from .legacy_checkpoints import read_legacy_checkpoint

# What training scripts keep beside the weights. None of these is imported or called: each name gets a stand-in.
_VALUES = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in ("Path", "PosixPath", "WindowsPath")),
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
    *(f"builtins.{name}" for name in ("dict", "float", "frozenset", "int", "list", "range", "slice")),
    "torch.torch_version.TorchVersion",
)
_DICTIONARIES = (
    "easydict.EasyDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
    "yacs.config.CfgNode",
)


class _Skipped:
    """Takes whatever a value was to be built from, and keeps none of it."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _plain_dict(*_: object) -> dict[Any, Any]:
    return {}


_STAND_INS: dict[str, Any] = {
    **dict.fromkeys(_VALUES, _Skipped),
    **dict.fromkeys(_DICTIONARIES, collections.OrderedDict),
    "collections.defaultdict": _plain_dict,
}
# torch's own unpickler knows these.
_LEGACY_STAND_INS = {
    **_STAND_INS,
    **dict.fromkeys(("_codecs.encode", "torch.Size", "torch.device", "torch.nn.parameter.Parameter"), _Skipped),
    **{f"builtins.{name}": _Skipped for name in ("bytearray", "bytes", "complex", "long", "set", "xrange")},
    "collections.Counter": _plain_dict,
}


def read_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise SpoofError(f"the weights file {path} does not exist")
    refuse_model_archive(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with path.open("rb") as file:
            if not file.peek(2).startswith(b"PK"):  # no zip archive
                return read_legacy_checkpoint(file, _LEGACY_STAND_INS)
        with _standing_in():
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        problem = f"holds pickled objects ({named[1]})" if named else "is damaged, or holds pickled objects"
        raise SpoofError(
            f"{path} {problem}, which could run code: save only model.state_dict(), with torch.save or safetensors"
        ) from error
    except Exception as error:
        raise SpoofError(f"cannot read the weights in {path}: {cause_of(error)}") from error


@contextlib.contextmanager
def _standing_in() -> Iterator[None]:
    """torch has one list of allowed names for the process, where the caller's entries could displace ours."""
    before = torch.serialization.get_safe_globals()
    others = [entry for entry in before if _pickled_name(entry) not in _STAND_INS]
    try:
        _allow_only([*others, *((stand_in, name) for name, stand_in in _STAND_INS.items())])
        yield
    finally:
        _allow_only(before)


def _pickled_name(entry: Any) -> str:
    return str(entry[1]) if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"


def _allow_only(entries: list[Any]) -> None:
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(entries)
