"""A model's other outputs and inner layers, laid after its logits in one wide row, which every back end can carry."""

import contextlib
import difflib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import SpoofError
from .outputs import rows_in
from .published import BlueFirst


class Features(NamedTuple):
    layers: tuple[str, ...]  # the names among `shapes` that are modules, and not outputs
    shapes: dict[str, tuple[int, ...]]  # for one image

    @property
    def width(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def joined(self, logits: Tensor, output: Any, seen: dict[str, list[Any]]) -> Tensor:
        values = _values_of(list(self.shapes), output, seen, logits.shape[0])
        return torch.cat([logits, *(value.reshape(logits.shape[0], -1).to(logits) for value in values)], 1)

    def split(self, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        logits, *parts = rows.split([rows.shape[1] - self.width, *map(math.prod, self.shapes.values())], 1)
        named = zip(self.shapes.items(), parts, strict=True)
        return logits.contiguous(), {name: part.reshape(len(rows), *shape) for (name, shape), part in named}


def find_features(model: Any, names: Sequence[str], images: Tensor) -> Features:
    """By one call. A name that is both an output's and a layer's means the output."""
    layers = _layers_of(model)
    with watching(model, [name for name in names if name in layers]) as seen:
        output = model(images)
    outputs = [str(key) for key in rows_in(output, len(images)) if key is not None]
    seen = {name: calls for name, calls in seen.items() if name not in outputs}
    for name in names:
        if name not in outputs and name not in seen:
            known = [*outputs, *layers]
            hints = difflib.get_close_matches(name, known) or known[-6:]
            advice = f"it has {', '.join(hints)}" if hints else "it returns only its class scores"
            advice += "" if layers else "; a callable, an ONNX file, or any model under max_queries shows no layers"
            raise SpoofError(f"the model has no output or layer named {name!r}: {advice}")
        if name in seen and len(seen[name]) != 1:
            raise SpoofError(f"the layer {name} runs {len(seen[name])} times in a pass: name one that runs once")
    values = dict(zip(names, _values_of(names, output, seen, len(images)), strict=True))
    for name, value in values.items():
        if not (isinstance(value, Tensor) and value.shape[:1] == images.shape[:1]):
            raise SpoofError(f"the layer {name} does not give a tensor whose first axis is the batch")
    return Features(tuple(seen), {name: tuple(value.shape[1:]) for name, value in values.items()})


@contextlib.contextmanager
def watching(model: Any, names: Sequence[str]) -> Iterator[dict[str, list[Any]]]:
    """What each of these layers gives at each of its calls. No hook outlasts the block."""
    seen: dict[str, list[Any]] = {name: [] for name in names}
    with contextlib.ExitStack() as hooks:
        for name, calls in seen.items():

            def keep(_layer: nn.Module, _inputs: Any, output: Any, calls: list[Any] = calls) -> None:
                first = output[0] if isinstance(output, tuple | list) else output
                calls.append(first.clone() if isinstance(first, Tensor) else first)  # the next layer may be in place

            hooks.enter_context(_own(model).get_submodule(name).register_forward_hook(keep))
        yield seen


def _own(model: Any) -> Any:
    return model.model if isinstance(model, BlueFirst) else model


def _layers_of(model: Any) -> list[str]:
    parts = _own(model).named_modules(remove_duplicate=False) if isinstance(model, nn.Module) else ()
    return [name for name, part in parts if name and not isinstance(part, torch.jit.ScriptModule)]


def _values_of(names: Sequence[str], output: Any, seen: dict[str, list[Any]], count: int) -> list[Any]:
    outputs = rows_in(output, count) if len(seen) < len(names) else {}
    return [seen[name][0] if name in seen else outputs[name] for name in names]
