"""Tensors and their notes in one safetensors file: written whole or not at all, and checked when read."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .errors import SpoofError, cause_of, reported_as

FORMAT_VERSION = 1


def check_writable(path: Path) -> None:
    try:
        nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise SpoofError(f"cannot write to the folder {path}: {error.strerror}") from error


def refuse_foreign(path: Path) -> None:
    """Trainers use our file names too, as in checkpoint.safetensors. A damaged file may be replaced."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except (OSError, SafetensorError):
        return
    if not metadata.keys() >= {"kind", "notes"}:
        raise SpoofError(f"{path} holds tensors that spoof-engine did not write: move it, or save elsewhere")


def write_store(path: Path, kind: str, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
    refuse_foreign(path)
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in tensors.items()}.values()
    tensors = {name: t if name in owners else t.clone() for name, t in tensors.items()}  # none may share memory
    text = json.dumps(notes)
    metadata = {"kind": kind, "format": str(FORMAT_VERSION), "notes": text, "sha256": digest_of(tensors, text)}
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        mode = partial.stat().st_mode  # safetensors may write for the owner alone, whatever the umask
        save_file(tensors, partial, metadata)
        partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise SpoofError(f"cannot write {path}: {cause_of(error)}") from error
    finally:
        partial.unlink(missing_ok=True)


def read_store(path: Path, kind: str, hollow: Collection[str] = ()) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The `hollow` tensors are checked, but only their shapes are kept."""
    # safetensors opens the path twice, for the header and for the tensors, and a run may replace it in between.
    while True:
        before = _version_of(path)
        try:
            return _read_once(path, kind, hollow)
        except (SpoofError, RuntimeError):
            if _version_of(path) == before:
                raise


def _version_of(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _read_once(path: Path, kind: str, hollow: Collection[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with _opened(path) as file:
        metadata = file.metadata() or {}
        # Copied, since a mapped file would change under us if it were overwritten in place.
        mapped = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        tensors = {name: tensor if name in hollow else tensor.clone() for name, tensor in mapped.items()}
    if metadata.get("kind") != kind:
        raise SpoofError(f"{path} is not a spoof-engine {kind}")
    if metadata.get("format") != str(FORMAT_VERSION):
        raise SpoofError(f"{path} has format {metadata.get('format')}: upgrade spoof-engine to read it")
    if metadata.get("sha256") != digest_of(tensors, metadata.get("notes", "")):
        raise SpoofError(f"{path} is damaged or was edited: its checksum does not match")
    tensors |= {name: tensors[name].to("meta") for name in tensors.keys() & hollow}
    return tensors, json.loads(metadata["notes"])


def checksum_of(path: Path) -> str:
    """The one that the file states, without reading its tensors."""
    with _opened(path) as file:
        return str((file.metadata() or {}).get("sha256"))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with reported_as(f"{path} is damaged or unreadable", OSError, SafetensorError), safe_open(path, "pt") as file:
        yield file


def digest_of(tensors: dict[str, Tensor], notes: str = "") -> str:
    digest = hashlib.sha256(notes.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
