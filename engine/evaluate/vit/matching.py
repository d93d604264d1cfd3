"""Finding a transformer's blocks in a graph.

Each step of arithmetic on the images is a letter, and a block is a pattern of letters. Reshaping, which each library
does in its own way, has none and is taken to be the usual one: the start-up check against the plain model confirms
that. A step that the check could miss, such as a clamp that acts only on some images, fits no pattern.
"""

import math
import re

import torch
from torch import Tensor

from ...graph.interpreter import Interpreter
from ...graph.nodes import VARIES, Argument, Graph, Node
from ...kernels.delta.activation import Activation
from .blocks import Block, Linear, Norm

_RESHAPING = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "cat"}
_RESHAPING |= {"permute", "transpose", "t", "mT", "swapaxes", "movedim", "slice", "narrow", "select", "getitem"}
_RESHAPING |= {"unbind", "chunk", "split", "split_with_sizes", "concat", "contiguous", "clone", "alias", "detach"}
_CASTS = {"to", "_to_copy", "type_as"}
_LETTERS = {"conv2d": "C", "layer_norm": "N", "linear": "L", "add": "A", "scaled_dot_product_attention": "S"}
_LETTERS |= {"matmul": "B", "bmm": "B", "softmax": "X", "_softmax": "X"}
# F is a smooth function of each value, and M, which `_letter_of` tells from it, a product with a constant.
_LETTERS |= dict.fromkeys(("gelu", "silu", "sigmoid", "tanh", "erf", "pow", "mul", "div"), "F")

ATTENTION = "S|BM*A?XB"  # fused, or written out with its scale and its mask
BLOCK = (
    f"N(?P<qkv>(?:LM*){{1,3}})(?P<attention>{ATTENTION})(?P<project>LM*)A"
    "(?P<second_norm>N)(?P<expand>L)[FMA]+(?P<contract>LM*)A"
)


class Unmatched(Exception):
    """The letters fit, but their arguments do not."""


class Steps:
    """A graph's arithmetic on the images, in order."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.varying = {graph.input}  # with the images' values, and not only with their number
        for node in (graph.input, *graph.nodes):
            self.varying.update(graph.readers[node] if node in self.varying else ())
        self.nodes = [node for node in graph.nodes if node in self.varying and _letter_of(node)]
        self.letters = "".join(map(_letter_of, self.nodes))

    def value_of(self, node: Argument, given: dict[Node, Tensor]) -> Tensor:
        """For one image, from the given nodes' values alone."""
        if not isinstance(node, Node):
            return torch.as_tensor(node, device=self.graph.device)
        known = {size: 1 for size in self.graph.nodes if size.name == "sym_size"} | given
        needed = self.graph.ancestors(node, known)
        if self.graph.input in needed and self.graph.input not in given:
            raise Unmatched
        return Interpreter(needed, list(known), node)(*known.values())

    def block(self, match: re.Match[str]) -> Block:
        """From a match of BLOCK in the letters."""
        parts = {name: self.nodes[slice(*match.span(name))] for name in match.groupdict()}
        qkv, heads, scale = self._attention(parts["qkv"], parts["attention"])
        activation, stretch = self._activation(parts["expand"][0], parts["contract"][0].args[0])
        return Block(
            norm=read_norm(self.nodes[match.start()]),
            qkv=qkv,
            heads=heads,
            scale=scale,
            project=_linear(*parts["project"]),
            second_norm=read_norm(*parts["second_norm"]),
            expand=_stretched(_linear(*parts["expand"]), stretch, stretch),
            activation=activation,
            contract=_stretched(_linear(*parts["contract"]), 1 / stretch, 1),
        )

    def _attention(self, before: list[Node], attention: list[Node]) -> tuple[Linear, int, float]:
        """One layer for the queries, keys and values, the number of heads, and the scale of the scores."""
        first, last = attention[0], attention[-1]
        width = last.shape[-1]
        factors = [_factor(node) for node in (*before, *attention) if _letter_of(node) == "M"]
        masks = [self._addend(node) for node in attention if node.name == "add"]
        if first is last:
            inputs = first.args[:3]
            factors.append(torch.tensor(first.arguments["scale"] or width**-0.5, dtype=torch.float64))
            masks.append(first.arguments["attn_mask"])
            if first.arguments["is_causal"] or first.arguments["dropout_p"]:
                raise Unmatched
        else:
            inputs = (*first.args, last.args[1])
        if any(factor.numel() > 1 for factor in factors) or not all(map(self._hides_nothing, masks)):
            raise Unmatched
        # In the order of the attention's arguments. One layer may give several of them.
        layers = [node for node in before if node.name == "linear"]
        ordered = dict.fromkeys(node for source in inputs for node in self.graph.ancestors(source) if node in layers)
        parts = [_linear(layer) for layer in ordered]
        qkv = Linear(torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts]))
        if len(qkv.weight) % (3 * width):
            raise Unmatched
        return qkv, len(qkv.weight) // (3 * width), math.prod(map(float, factors))

    def _addend(self, node: Node) -> Argument:
        first, second = node.args[:2]
        return second if isinstance(first, Node) and first in self.varying else first

    def _hides_nothing(self, mask: Argument) -> bool:
        if mask is None:
            return True
        values = self.value_of(mask, {})
        return bool(values.all() if values.dtype is torch.bool else not values.any())

    def _activation(self, before: Node, after: Node) -> tuple[Activation, float]:
        """f and a, where the steps between these nodes give f(a·x) / a. It is known by its values, however written.

        QuickGELU, x·sigmoid(1.702·x), is so a SiLU between rescaled layers, which is one pass over memory.
        """
        shape = [1 if size == VARIES else size for size in before.shape]
        ramp = torch.linspace(-12, 12, math.prod(shape), device=self.graph.device).view(shape)
        values = self.value_of(after, {before: ramp})
        for name, stretch in (("gelu", 1), ("gelu_tanh", 1), ("silu", 1), ("silu", 1.702)):
            expected = Activation(name)(ramp * stretch) / stretch
            if values.shape == expected.shape and (values - expected).abs().max() < 1e-5:
                return Activation(name), stretch
        raise Unmatched


def read_norm(node: Node) -> Norm:
    if len(node.arguments["normalized_shape"]) != 1 or len(node.sources) != 1:
        raise Unmatched
    return Norm(*(node.arguments[name] for name in ("weight", "bias", "eps")))


def _letter_of(node: Node) -> str:
    if node.name in _RESHAPING or (node.name in _CASTS and node.dtype == node.sources[0].dtype):
        return ""
    if node.kwargs.get("rounding_mode"):
        return "?"
    is_node = [isinstance(argument, Node) for argument in node.args]
    if (node.name == "mul" and not all(is_node)) or (node.name == "div" and is_node == [True, False]):
        return "M"
    return _LETTERS.get(node.name, "?")


def _factor(node: Node) -> Tensor:
    constant = next(argument for argument in node.args if not isinstance(argument, Node))
    factor = torch.as_tensor(constant, dtype=torch.float64)
    return 1 / factor if node.name == "div" else factor


def _linear(layer: Node, *layer_scales: Node) -> Linear:
    _, weight, bias = layer.arguments.values()
    if len(layer.sources) != 1:
        raise Unmatched
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    for factor in map(_factor, layer_scales):
        if math.prod(factor.shape[:-1]) > 1:  # it differs between tokens
            raise Unmatched
        factor = factor.flatten().to(weight)
        weight = weight * factor[:, None]
        bias = bias * factor
    return Linear(weight, bias)


def _stretched(layer: Linear, weight_factor: float, bias_factor: float) -> Linear:
    return layer if weight_factor == 1 else Linear(layer.weight * weight_factor, layer.bias * bias_factor)
