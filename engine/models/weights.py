"""A user's own checkpoint: the model's tensors are found in it under any key or prefix, and must fit exactly."""

import collections
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import SpoofError, reported_as
from .unpickling import read_checkpoint

# What DataParallel, torch.compile, FSDP and activation checkpointing add to names, at any depth.
_WRAPPERS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_STEP_COUNT = "num_batches_tracked"  # old files lack it, and no score depends on it
_TOP = "."


@dataclass
class _Candidate:
    """The entries of one dictionary that share a prefix."""

    place: str  # the keys that lead to the dictionary, and the prefix
    saved: Mapping[Any, Any]
    prefix: str
    keys: dict[str, str]  # from the model's names to the file's


def load_weights(model: nn.Module, given: Path) -> None:
    """`given` is a file, or `file:place` for one of several sets of weights in it."""
    path, place = _split_place(given)
    wanted = model.state_dict()
    dictionaries = _dictionaries(read_checkpoint(path), (), set())
    candidates = [found for keys, saved in dictionaries for found in _candidates_in(saved, keys, wanted)]
    if not candidates:
        raise SpoofError(
            f"{path} holds no state dict of this model: no name in it ends in one of the model's, "
            f"such as {next(iter(wanted), 'any')}; check the architecture"
        )
    most = max(_fitting(candidate, wanted) for candidate in candidates)
    best = [candidate for candidate in candidates if _fitting(candidate, wanted) == most]
    chosen = _choose(best, path, place)
    _load(model, wanted, _state_of(chosen, best), path)


def _split_place(given: Path) -> tuple[Path, str | None]:
    file, colon, place = str(given).rpartition(":")
    if colon and not given.exists() and Path(file).is_file():
        return Path(file), place
    return given, None


def _dictionaries(value: Any, keys: tuple[str, ...], above: set[int]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every dictionary at any depth, with the keys that lead to it."""
    if not isinstance(value, Mapping | list | tuple) or id(value) in above:  # a pickle may contain itself
        return
    if isinstance(value, Mapping):
        yield keys, value
    for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _dictionaries(inner, (*keys, str(key)), above | {id(value)})


def _candidates_in(saved: Mapping[Any, Any], keys: tuple[str, ...], wanted: Mapping[str, Any]) -> list[_Candidate]:
    wrappers = _WRAPPERS
    if len({_without(wrappers, name.split(".")) for name in wanted}) < len(wanted):
        wrappers = frozenset()  # here they are the model's own names, and tell its tensors apart
    names = {_without(wrappers, name.split(".")): name for name in wanted}
    by_prefix: dict[tuple[str, ...], dict[str, str]] = collections.defaultdict(dict)
    for key, value in saved.items():
        parts = key.split(".") if isinstance(key, str) else []
        for start, part in enumerate(parts):
            name = names.get(_without(wrappers, parts[start:]))
            if name and part not in wrappers and isinstance(value, Tensor) == isinstance(wanted[name], Tensor):
                by_prefix[tuple(parts[:start])][name] = key
    return [
        _Candidate(".".join([*keys, *prefix]) or _TOP, saved, "".join(f"{part}." for part in prefix), found)
        for prefix, found in by_prefix.items()
    ]


def _without(wrappers: frozenset[str], parts: list[str]) -> str:
    return ".".join(part for part in parts if part not in wrappers)


def _fitting(candidate: _Candidate, wanted: Mapping[str, Any]) -> tuple[int, int]:
    """How many of the model's tensors it has by name, and how many of those in the right shape."""
    keys = {name: key for name, key in candidate.keys.items() if not name.endswith(_STEP_COUNT)}
    return len(keys), sum(_shape(candidate.saved[key]) == _shape(wanted[name]) for name, key in keys.items())


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) else None


def _choose(candidates: list[_Candidate], path: Path, place: str | None) -> _Candidate:
    chosen = [candidate for candidate in candidates if place in (None, candidate.place)]
    if len(chosen) == 1:
        return chosen[0]
    places = ", ".join(repr(candidate.place) for candidate in candidates[:8])
    if not chosen:
        raise SpoofError(f"{path} has the model's weights under {places}, not under {place!r}")
    raise SpoofError(
        f"{path} holds {len(chosen)} sets of weights for the model, under {places}: "
        f"name one after the file, as in weights={f'{path}:{chosen[0].place}'!r}"
    )


def _state_of(chosen: _Candidate, candidates: list[_Candidate]) -> dict[str, Any]:
    """Other tensors under its prefix stay in, to be refused: a ResNet-34's file has all of a ResNet-18's too."""
    claimed = {key for other in candidates if other.saved is chosen.saved for key in other.keys.values()}
    state = {name: chosen.saved[key] for name, key in chosen.keys.items()}
    for key, value in chosen.saved.items():
        if isinstance(value, Tensor) and str(key).startswith(chosen.prefix) and key not in claimed:
            state[str(key).removeprefix(chosen.prefix)] = value
    return state


def _load(model: nn.Module, wanted: dict[str, Any], state: dict[str, Any], path: Path) -> None:
    misfits = [name for name in wanted if name in state and _shape(state[name]) != _shape(wanted[name])]
    if misfits:
        name = misfits[-1]
        raise SpoofError(
            f"{path} does not fit the model: {name} is {_shape(state[name])} there and "
            f"{_shape(wanted[name])} here; check the architecture and num_classes"
        )
    if all(name in state or name.endswith(_STEP_COUNT) for name in wanted):
        # The model's own dictionary carries its layers' versions, which MNASNet requires.
        # Without them, layers take the names for an older version's, and translate those.
        wanted.update(state)
        state = wanted
    with reported_as(f"{path} does not fit the model", RuntimeError, ValueError):
        model.load_state_dict(state, strict=True)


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
