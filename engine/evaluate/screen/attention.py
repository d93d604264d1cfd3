"""Self-attention in a graph, fused or written out, as one function of its queries, keys and values."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...graph.interpreter import Interpreter
from ...graph.nodes import Graph, Node

_PRODUCTS = ("matmul", "bmm")
_SOFTMAXES = ("softmax", "_softmax", "_safe_softmax")
_KEEP_ORDER = ("view", "reshape", "_unsafe_view", "expand", "clone", "contiguous", "to", "_to_copy", "type_as")
_AFFINE = ("add", "sub", "mul", "div", "masked_fill")
_MOST_LOG_WEIGHT = 60  # so that a sum of them is finite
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

    def log_totals(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Of each query's softmax."""
        scores = (queries * self.scale) @ keys.mT
        return (scores if self.bias is None else scores + self.bias).logsumexp(2)

    def change(self, base: list[Tensor], head: Tensor, token: Tensor, deltas: list[Tensor]) -> Tensor:
        """The Δ of these heads' outputs, if the queries, keys and values of a few tokens of each change.

        `base` has all heads' queries, keys, values, outputs and `log_totals`. A place in `token` may be -1, for none.
        """
        queries, keys, values, outputs, log_totals = (part.index_select(0, head) for part in base)
        unused, token = token < 0, token.clamp(min=0)
        own = (torch.arange(len(head), device=head.device)[:, None], token)
        scale = self.scale[head]
        q, k, v = queries[own], keys[own], values[own]
        dq, dk, dv = deltas
        # Another query's output o becomes (o - Σ p·v + Σ p'·v') / (1 - Σ p + Σ p'), for its weights on those tokens.
        scores = ((torch.cat([k, k + dk], 1) * scale) @ queries.mT).sub_(log_totals[:, None])
        if self.bias is not None:
            scores += self.bias.mT[head[:, None], token].repeat(1, 2, 1)
        signs = torch.cat([-1.0 * ~unused, 1.0 * ~unused], 1)
        weights = scores.clamp_(max=_MOST_LOG_WEIGHT).exp_().mul_(signs[..., None])
        growth = weights.sum(1, keepdim=True)
        total = (1 + growth).clamp_(min=1e-6)
        delta = torch.baddbmm(outputs * (-growth / total).mT, (weights / total).mT, torch.cat([v, v + dv], 1))
        # The changed queries attend afresh.
        keys.index_put_(own, dk, accumulate=True)
        values.index_put_(own, dv, accumulate=True)
        scores = ((q + dq) * scale) @ keys.mT
        if self.bias is not None:
            scores += self.bias[head[:, None], token]
        fresh = scores.softmax(2) @ values - outputs[own]
        return delta.index_put_(own, (fresh - delta[own]) * ~unused[..., None], accumulate=True)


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
