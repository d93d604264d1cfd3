"""A user's own checkpoint, loaded strictly and without running any code from it."""

import hashlib
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ..errors import SpoofError, cause_of

# Where training scripts put the weights, and what their wrappers add to the names.
_CONTAINERS = ("state_dict", "model_state_dict", "model", "net", "model_state", "module")
_PREFIXES = ("module.", "_orig_mod.", "model.", "net.", "backbone.")


def read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise SpoofError(f"the weights file {path} does not exist")
    try:
        safe = path.suffix.lower() == ".safetensors"
        state: Any = load_file(path) if safe else torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SpoofError(
            f"{path} is damaged, or holds pickled objects, which could run code: "
            "save only model.state_dict(), with torch.save or safetensors"
        ) from error
    except Exception as error:
        raise SpoofError(f"cannot read the weights in {path}: {cause_of(error)}") from error
    while isinstance(state, Mapping) and (keys := [k for k in _CONTAINERS if isinstance(state.get(k), Mapping)]):
        state = state[keys[0]]
    if not (isinstance(state, Mapping) and state and all(isinstance(v, Tensor) for v in state.values())):
        raise SpoofError(f"{path} holds no state dict, at its top or under {', '.join(_CONTAINERS)}")
    return dict(state)


def load_weights(model: nn.Module, path: Path) -> None:
    state, wanted = read_weights(path), model.state_dict()
    while not state.keys() & wanted.keys():
        prefix = next((p for p in _PREFIXES if all(name.startswith(p) for name in state)), None)
        if prefix is None:
            break
        state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
    misfits = [name for name in wanted if name in state and state[name].shape != wanted[name].shape]
    if misfits:
        name = misfits[-1]
        raise SpoofError(
            f"{path} does not fit the model: {name} is {tuple(state[name].shape)} there and "
            f"{tuple(wanted[name].shape)} here; check the architecture and num_classes"
        )
    try:
        model.load_state_dict(state, strict=True)
    except RuntimeError as error:
        raise SpoofError(f"{path} does not fit the model: {cause_of(error)}") from error


def hash_weights(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        if isinstance(tensor, Tensor) and tensor.numel():
            plain = (tensor.dequantize() if tensor.is_quantized else tensor).detach().cpu()
            digest.update(plain.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def hash_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
