"""Self-attention in a graph, fused or written out, as one function of its queries, keys and values."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.interpreter import Interpreter
from ...graph.nodes import Graph, Node

_PRODUCTS = ("matmul", "bmm")
_SOFTMAXES = ("softmax", "_softmax", "_safe_softmax")
_KEEP_ORDER = ("view", "reshape", "_unsafe_view", "expand", "clone", "contiguous", "to", "_to_copy", "type_as")
_AFFINE = ("add", "sub", "mul", "div", "masked_fill")
_LARGE = 1024  # beside which a bias is rounded away


class Attention(NamedTuple):
    inputs: tuple[Node, ...]  # queries, keys and values
    output: Node
    products: Node | None = None  # if it is written out: of the queries and the keys, which are then transposed
    scores: Node | None = None  # those, scaled and biased

    def upright(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """Each with a token to a row."""
        return [q, k.mT if self.products else k, v]


class Heads(NamedTuple):
    """A head is one set of tokens that attend to each other: there is one for each image and window, too."""

    scale: Tensor  # (heads, 1, 1)
    bias: Tensor | None  # (heads, tokens, tokens)

    def attend(self, heads: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.index_select(0, heads)[None]
        return F.scaled_dot_product_attention((q * self.scale[heads])[None], k[None], v[None], bias, scale=1)[0]


def attention_ending_in(output: Node, varying: Collection[Node]) -> Attention | None:
    """`varying` are the nodes that depend on the images' values."""

    def back_from(node: Node, passing: Collection[str]) -> Node:
        while node.name in passing and len(sources := [source for source in node.sources if source in varying]) == 1:
            node = sources[0]
        return node

    def is_product(node: Node) -> bool:
        return node.name in _PRODUCTS and all(argument in varying for argument in node.args)

    if output.name == "scaled_dot_product_attention":
        given = output.arguments
        is_plain = not given["is_causal"] and given["attn_mask"] not in varying
        return Attention(output.args[:3], output) if is_plain else None
    if not is_product(output):
        return None
    softmax = back_from(output.args[0], _KEEP_ORDER)
    if softmax.name not in _SOFTMAXES or softmax.args[1] not in (-1, len(softmax.shape) - 1):
        return None
    products = back_from(softmax.args[0], _KEEP_ORDER + _AFFINE)
    if not is_product(products):
        return None
    return Attention((*products.args, output.args[1]), output, products, softmax.args[0])


def heads_of(attention: Attention, graph: Graph, samples: Mapping[Node, Any], varying: Collection[Node]) -> Heads:
    """`samples` have the value of each node that does not vary, and the shape of each that does."""
    queries = samples[attention.inputs[0]]
    *leading, tokens, width = queries.shape
    zeros = queries.new_zeros((*leading, tokens, tokens))
    if attention.products and attention.scores:
        needed = graph.ancestors(attention.scores, known={attention.products, *(samples.keys() - varying)})
        known = [node for node in needed if node not in varying]
        run = Interpreter(needed, [attention.products, *known], attention.scores)
        bias, raised = (run(products, *(samples[node] for node in known)) for products in (zeros, zeros + _LARGE))
        scale = (raised - bias).nan_to_num(0).reshape(math.prod(leading), -1).amax(1) / _LARGE
    else:
        given = attention.output.arguments
        mask = samples.get(given["attn_mask"], given["attn_mask"])
        if mask is not None and mask.dtype is torch.bool:
            mask = zeros.masked_fill(~mask, -math.inf)
        bias = zeros if mask is None else zeros + mask
        scale = zeros.new_full((math.prod(leading),), given["scale"] or width**-0.5)
    return Heads(scale[:, None, None], bias.reshape(-1, tokens, tokens) if bias.any() else None)
