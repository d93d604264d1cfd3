"""ONNX's operators as ATen calls.

Each function takes the tracer, the operator's inputs in order, and its attributes by name, with ONNX's defaults. So an
attribute that it does not know is an error, and one that became an input in a later opset needs no second function.
"""

from collections.abc import Callable

from ..nodes import Argument

type Operator = Callable[..., Argument]  # gives a value, or a list with one for each output

OPERATORS: dict[str, Operator] = {}


def reads[Function: Operator](*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register
