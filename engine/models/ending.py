"""Which operation made a torch model's scores, and what went into it. It is seen as the model runs."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .confidence import SIGMOID, SOFTMAX

LINEAR, RANKING, LOG_SOFTMAX, LOG_SIGMOID = "linear", "ranking", "log_softmax", "log_sigmoid"
_EXP = "exp"
_GUARD = 1e-6  # the most that is added to probabilities, or cut off them, to keep their logarithms finite

_OPERATIONS = {
    **dict.fromkeys(("softmax", "special_softmax"), SOFTMAX),
    **dict.fromkeys(("sigmoid", "special_expit"), SIGMOID),
    **dict.fromkeys(("linear", "addmm", "mm", "matmul", "conv2d", "convolution"), LINEAR),
    **dict.fromkeys(("topk", "sort"), RANKING),
    "log_softmax": LOG_SOFTMAX,
    "log_sigmoid": LOG_SIGMOID,
    "exp": _EXP,
}
_KEEP_VALUES = frozenset(
    {"view", "unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "alias", "detach"}
    | {"to", "to_copy", "type_as", "float", "double", "half", "bfloat16", "cpu", "getitem", "select", "slice"}
)
_DIVISIONS = ("div", "truediv", "true_divide")
_IN_PLACE = ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow")


class Ending(NamedTuple):
    result: Tensor
    operation: str
    source: Tensor | None  # what went into the operation, if the result is all that came out


class EndingLog(TorchFunctionMode):
    """The endings of every tensor that is shaped like class scores. It reads no values, so it can be traced."""

    def __init__(self) -> None:
        super().__init__()
        self._endings: list[Ending] = []
        self.sorts = False  # whether anything at all was put in order

    def ending_of(self, tensor: Any) -> Ending | None:
        for ending in reversed(self._endings):
            if ending.result is tensor:
                return ending
        return None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._note(func, args, kwargs or {}, result)
        return result

    def _note(self, function: object, arguments: tuple[Any, ...], options: dict[str, Any], result: Any) -> None:
        full_name = getattr(function, "__name__", "").split(".")[0]
        name = full_name.strip("_")
        if not arguments or not isinstance(arguments[0], Tensor):
            return
        given = arguments[0]
        self.sorts |= name in ("topk", "sort", "argsort")
        if name in _IN_PLACE or full_name == f"{name}_":
            self._endings = [ending for ending in self._endings if ending.result is not given]
            return
        if _OPERATIONS.get(name) == RANKING:
            result = result[0]
        if not isinstance(result, Tensor) or result is given or sum(size != 1 for size in result.shape[1:]) > 1:
            return
        earlier = self.ending_of(given)
        if earlier is not None and name in _KEEP_VALUES:
            is_whole = result.numel() == given.numel() and not (name == "getitem" and _reorders(arguments[1]))
            self._endings.append(Ending(result, earlier.operation, earlier.source if is_whole else None))
        elif earlier is not None and _only_guards(earlier.operation, name, [*arguments[1:], *options.values()]):
            self._endings.append(earlier._replace(result=result))
        elif earlier is not None and earlier.operation == SOFTMAX and _OPERATIONS.get(name) == LINEAR:
            return  # it sums probabilities, as into superclasses, and makes no logits
        elif earlier is not None and (operation := _combined(earlier.operation, name)):
            self._endings.append(Ending(result, operation, earlier.source))
        elif name in _OPERATIONS:
            self._endings.append(Ending(result, _OPERATIONS[name], given))


def _combined(first: str, second: str) -> str | None:
    """An ending that is written in two steps. The probe confirms it by its values."""
    if (first == LOG_SOFTMAX and second == "exp") or (first == _EXP and second in _DIVISIONS):
        return SOFTMAX
    return {SOFTMAX: LOG_SOFTMAX, SIGMOID: LOG_SIGMOID}.get(first) if second == "log" else None


def _only_guards(first: str, second: str, operands: list[Any]) -> bool:
    """As `softmax + 1e-12` or `softmax.clamp(1e-7, 1)` do."""
    if first not in (SOFTMAX, SIGMOID) or second not in ("add", "radd", "clamp", "clamp_min", "clip"):
        return False
    numbers = [operand for operand in operands if operand is not None]
    if not all(isinstance(number, int | float) for number in numbers):
        return False
    return all(0 <= number <= _GUARD or ("add" not in second and number >= 1 - _GUARD) for number in numbers)


def _reorders(index: Any) -> bool:
    return any(isinstance(part, Tensor | list) for part in (index if isinstance(index, tuple) else (index,)))


class _Operators(TorchDispatchMode):
    def __init__(self, endings: EndingLog) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.endings = endings

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.endings.__torch_function__(func, types, args, kwargs)


def recording(endings: EndingLog, scripted: bool) -> contextlib.AbstractContextManager[Any]:
    """TorchScript calls no Python functions, so it is recorded at the dispatcher, which cannot be compiled."""
    return _recording_operators(endings) if scripted else endings


@contextlib.contextmanager
def _recording_operators(endings: EndingLog) -> Iterator[None]:
    # A fused graph would hide its steps.
    with torch.jit.optimized_execution(False), _Operators(endings):  # type: ignore[attr-defined]
        yield
