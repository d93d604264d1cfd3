"""Whether a model draws random numbers, and how many repeats it takes to rule that out."""

import random
from typing import Any

import numpy as np
import torch
from torch import nn

from .modes import own_hooks
from .onnx import OnnxModel

REPEATS = 16  # with the other probes, a fair coin passes less than once in 100,000 times
REPEATS_IF_DRAWING = 256  # for a model that is seen to draw random numbers, which it may not use

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_LIBRARIES = ("torch.", "torchvision.models.", "torchvision.ops.", "timm.", "transformers.", f"{__package__}.")


class Draws:
    """Watches the global generators, and those that the model keeps, from now on."""

    def __init__(self, model: object) -> None:
        self._model = model
        self._before = _generator_states(model)

    def seen(self) -> bool:
        if isinstance(self._model, OnnxModel):
            return self._model.graph.draws
        now = _generator_states(self._model)  # CUDA's may be new, if the model started it
        return any(now.get(name) != state for name, state in self._before.items())


def is_stock(model: object) -> bool:
    """Whether it runs only libraries' code, which draws from no generator that `Draws` cannot see."""
    if not isinstance(model, nn.Module):
        return isinstance(model, OnnxModel)
    parts = list(model.modules())
    patched = any("forward" in vars(part) for part in parts if not isinstance(part, torch.jit.ScriptModule))
    return all(type(part).__module__.startswith(_LIBRARIES) for part in parts) and not patched and not own_hooks(model)


def repeats_for(model: object, draws: bool) -> int:
    if draws:
        return REPEATS_IF_DRAWING
    return 0 if is_stock(model) else REPEATS


def _generator_states(model: object) -> dict[object, Any]:
    states: dict[object, Any] = {
        "python": random.getstate(),
        "torch": torch.get_rng_state().tolist(),
        "numpy": repr(np.random.get_state(legacy=False)),
    }
    if torch.cuda.is_initialized():
        states["cuda"] = [state.tolist() for state in torch.cuda.get_rng_state_all()]
    owners = model.modules() if isinstance(model, nn.Module) else [getattr(model, "__self__", model)]
    kept = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
    return states | {id(value): _state_of(value) for value in kept if isinstance(value, _GENERATORS)}


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return object()  # it has no state, and so is never the same
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if isinstance(generator, np.random.RandomState):
        return repr(generator.get_state(legacy=False))
    return repr(getattr(generator, "bit_generator", generator).state)
