"""A rewrite that finds the activations which exporters spell out in arithmetic.

GELU alone is written in a dozen orders. So a chain is known by its values, and not by its form.
"""

import functools

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..nodes import Argument, Node
from .tracer import Tracer, aten

_KNOWN: list[tuple[Argument, dict[str, str]]] = [
    (aten.gelu.default, {}), (aten.gelu.default, {"approximate": "tanh"}), (aten.silu.default, {}),
    (aten.hardswish.default, {}), (aten.hardsigmoid.default, {}), (aten.mish.default, {}),
]  # fmt: skip
# Only continuous operations, so that a chain cannot hide a step between two of the points.
_STEPS = frozenset(
    {"add", "sub", "mul", "div", "pow", "erf", "tanh", "sigmoid", "softplus", "exp", "log", "relu", "clamp"}
    | {"hardsigmoid"}
)
_LONGEST = 12  # steps in a chain
_ROUNDING = 1e-6  # of constants such as √2 in a file. The two forms of GELU differ by hundreds of times this


@functools.cache
def _points() -> Tensor:
    near = torch.linspace(0, 10, 128, dtype=torch.float64, device="cpu")
    far = torch.logspace(1, 9, 16, dtype=torch.float64, device="cpu")
    return torch.cat([near, far, -near, -far])


def fuse_activation(tracer: Tracer, node: Node) -> Node | None:
    if node.name not in ("mul", "div", "clamp") or node.dtype is not torch.float32:
        return None
    for start, values in _curves(node, _LONGEST).items():
        for operation, options in _KNOWN if start is not node else ():
            if torch.allclose(values, operation(_points(), **options), rtol=_ROUNDING, atol=_ROUNDING):
                return tracer.call(operation, start, **options)
    return _fuse_past_gain(tracer, node)


def _fuse_past_gain(tracer: Tracer, node: Node) -> Node | None:
    """TensorFlow moves the gain of a batch norm that follows into one factor of the activation."""
    for first, second in (node.sources, node.sources[::-1]) if node.name == "mul" and len(node.sources) == 2 else ():
        if second.name == "mul" and isinstance(second.args[1], Tensor):
            product = tracer.call(aten.mul.Tensor, first, second.args[0])
            if any(product.operation is operation for operation, _ in _KNOWN):
                return tracer.call(aten.mul.Tensor, product, second.args[1])
    return None


def _curves(node: Node, depth: int) -> dict[Node, Tensor]:
    """For each earlier node of which this one is a function alone, its values at the points."""
    curves = {node: _points()}
    if not depth or node.name not in _STEPS or any(isinstance(value, Tensor) for value in node.args):
        return curves
    earlier = {source: _curves(source, depth - 1) for source in node.sources}
    for start in earlier[node.sources[0]]:
        if all(start in known for known in earlier.values()):
            values = {source: known[start] for source, known in earlier.items()}
            curves[start] = node.operation(*tree_map_only(Node, values.__getitem__, node.args), **node.kwargs)
    return curves
