"""TorchScript and torch.export files. Their loaders unpickle freely, so they are recognised and never opened."""

import zipfile
from pathlib import Path

from ..errors import SpoofError

_TORCHSCRIPT = ("a TorchScript model", "torch.jit.load({path!r}), which torch 2.16 no longer has,")
_EXPORTED = ("a torch.export program", "torch.export.load({path!r}).module()")
# The record that marks each kind. torch.export has had two layouts.
_KINDS = {"constants.pkl": _TORCHSCRIPT, "archive_format": _EXPORTED, "serialized_exported_program.json": _EXPORTED}


def refuse_model_archive(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            records = {name.split("/", 1)[-1] for name in archive.namelist()}
    except (OSError, zipfile.BadZipFile):
        return
    for record, (kind, call) in _KINDS.items():
        if record in records:
            raise SpoofError(
                f"{path} is {kind}, and loading one can run any code in it. If you trust it, pass "
                f"{call.format(path=str(path))} as the model, or return that from a file.py:factory"
            )
