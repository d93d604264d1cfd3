"""Follow a proposal's own token through any graph, and estimate its gain by the identity in slopes.py.

The token goes through patch embeddings, rearrangements, self-attention and whatever acts on the last axis alone. Any
other operation gives it no Δ, and counts as linear.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...graph.interpreter import Interpreter
from ...graph.nodes import Graph, Node, multiplied_out
from ...graph.simplify import out_of_place, with_constants_computed
from ..delta.layouts import MOVES
from .attention import Attention, Heads, attention_ending_in, heads_of
from .rows import Numbering, Route, Rows, aligned

_MOVES = MOVES | {"roll", "expand", "pad", "constant_pad_nd", "cat", "concat", "stack"}
_SHAPE_ONLY = ("sym_size", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like")
_CASTS = ("to", "_to_copy", "type_as")
_NORMS = ("layer_norm", "rms_norm")
_ALONG_AN_AXIS = ("mean", "sum", "var", "linalg_vector_norm")


class Cache(NamedTuple):
    values: dict[Node, Tensor]
    gradients: dict[Node, Tensor]


_VALUES_AT_ONCE = {
    "cpu": 2**18,
    "cuda": 2**26,
}  # of the heads that are attended together: on a CPU they stay in the cache
Bend = tuple[Tensor, Tensor]  # some proposals, and what each gains beyond the linear term
Step = Callable[[dict[Hashable, Rows], Cache], tuple[Rows, Bend | None]]  # from the Δ so far to a node's own


class Follower:
    """For exactly as many images at a time as the sample has."""

    def __init__(self, graph: Graph, sample: Tensor, tokens: int) -> None:
        self._graph = graph = out_of_place(with_constants_computed(graph))
        self._tokens = tokens
        self._steps: dict[Node, Step] = {}
        self._read: dict[Node, None] = {}  # the values that the steps need
        self._weighed = [graph.input]  # and the gradients
        self._numbering = Numbering(graph.device)
        self._numbers: dict[Node, Any] = {graph.input: self._numbering.add(graph.input, (*sample.shape, 1))[..., 0]}
        self._samples: dict[Node, Any] = {graph.input: sample}
        self._varying = {graph.input}
        self._plan()
        listed = Node(lambda *values: values, (graph.output, *self._read, *self._weighed))
        self._run = Interpreter([*graph.nodes, listed], [graph.input], listed)

    def look(self, images: Tensor, score: Callable[[Tensor], Tensor]) -> Cache:
        with torch.enable_grad():
            logits, *values = self._run(images.detach().requires_grad_())
            gradients = torch.autograd.grad(score(logits).sum(), values[len(self._read) :], materialize_grads=True)
        read = dict(zip(self._read, tree_map_only(Tensor, Tensor.detach, values), strict=False))
        return Cache(read, dict(zip(self._weighed, gradients, strict=True)))

    def gains(self, cache: Cache, place: Tensor, change: Tensor) -> Tensor:
        """`place` counts through all the images."""
        first = self._graph.input
        gains = cache.gradients[first].flatten()[place] * change
        proposals = torch.arange(len(place), device=place.device)
        deltas: dict[Hashable, Rows] = {first: Rows(proposals, place, change[:, None])}
        for node, step in self._steps.items():
            deltas[node], bend = step(deltas, cache)
            if bend is not None:
                gains.index_put_(bend[:1], bend[1], accumulate=True)
        return gains

    def _plan(self) -> None:
        nodes = self._graph.nodes
        for node in nodes:
            if node.name not in _SHAPE_ONLY and any(source in self._varying for source in node.sources):
                self._varying.add(node)
        attentions = {node: found for node in nodes if (found := attention_ending_in(node, self._varying))}
        last_read = {source: node for node in nodes for source in node.sources}
        last_read |= {source: node for node, found in attentions.items() for source in found.inputs}
        spent: dict[Node, list[Node]] = {}
        for source, reader in last_read.items():
            spent.setdefault(reader, []).append(source)
        for node in nodes:
            self._samples[node] = _call(node, self._samples)
            if node in attentions:
                self._attention(attentions[node])
            elif node in self._varying and any(source in self._numbers for source in node.sources):
                self._take(node)
            for source in spent.get(node, ()):
                self._numbers.pop(source, None)
                if source in self._varying:  # only its shape is still needed
                    self._samples[source] = tree_map_only(Tensor, _without_values, self._samples[source])
        del self._samples, self._numbers

    def _take(self, node: Node) -> None:
        first, given = node.args[0], node.arguments
        if node.dtype is not torch.float32:
            return
        if node.name in _CASTS and first in self._numbers:
            self._numbers[node] = self._numbers[first]
        elif node.name in _MOVES and not given.get("value"):
            self._move(node)
        elif node.name == "linear" and node.sources == [first]:
            self._linear(node, self._numbers[first], given["weight"])
        elif node.name == "conv2d" and node.sources == [first]:
            self._patches(node)
        elif _is_row_wise(node):
            self._row_wise(node)

    def _add(self, node: Node, step: Step, shape: tuple[int, ...] | None = None) -> None:
        self._steps[node] = step
        self._numbers[node] = self._numbering.add(node, shape or self._samples[node].shape)

    def _move(self, node: Node) -> None:
        def numbers_of(argument: Node | Tensor) -> Any:
            if isinstance(argument, Node) and argument in self._numbers:
                return self._numbers[argument]
            value = self._samples[argument] if isinstance(argument, Node) else argument
            is_data = isinstance(value, Tensor) and value.is_floating_point()
            return torch.zeros_like(value, dtype=torch.float64) if is_data else value

        if all(source.dtype is torch.float32 for source in node.sources if source in self._varying):
            args, kwargs = tree_map_only((Node, Tensor), numbers_of, (node.args, node.kwargs))
            self._numbers[node] = node.operation(*args, **kwargs)

    def _linear(self, node: Node, numbers: Tensor, weight: Tensor) -> None:
        def step(deltas: dict[Hashable, Rows], _: Cache) -> tuple[Rows, None]:
            rows = route(deltas).largest(self._tokens)
            return rows._replace(values=F.linear(rows.values, weight)), None

        if route := Route(self._numbering, numbers):
            self._add(node, step, (*numbers.shape[:-1], len(weight)))

    def _patches(self, node: Node) -> None:
        given = node.arguments
        weight = multiplied_out(given["weight"])
        kernel = weight.shape[2:]
        is_padded = given["padding"] != "valid" and any(given["padding"])
        if is_padded or tuple(given["stride"]) != kernel or given["groups"] != 1 or max(given["dilation"]) > 1:
            return
        patches = F.unfold(self._numbers[node.args[0]], kernel, stride=kernel).mT
        self._linear(node, patches, weight.flatten(1))
        if node in self._numbers:
            self._numbers[node] = self._numbers[node].mT.reshape(self._samples[node].shape)

    def _row_wise(self, node: Node) -> None:
        shape = self._samples[node].shape
        sized = [source for source in node.sources if source in self._numbers and len(source.shape) == len(shape) > 1]
        found = {
            s: Route(self._numbering, self._numbers[s]) for s in sized if self._samples[s].shape[:-1] == shape[:-1]
        }
        if not (routes := {source: route for source, route in found.items() if route}):
            return
        count = math.prod(shape[:-1])

        def add(deltas: dict[Hashable, Rows], _: Cache) -> tuple[Rows, None]:
            proposal, row, parts = aligned([route(deltas) for route in routes.values()], count)
            return Rows(proposal, row, sum(parts[1:], parts[0]).expand(-1, shape[-1])), None

        def bend(deltas: dict[Hashable, Rows], cache: Cache) -> tuple[Rows, Bend]:
            proposal, row, parts = aligned([route(deltas) for route in routes.values()], count)
            place = tuple(row // math.prod(shape[axis + 1 : -1]) % size for axis, size in enumerate(shape[:-1]))

            def rows_of(value: Any) -> Any:
                if not isinstance(value, Tensor) or value.ndim < 2:
                    return value
                return value.expand(*shape[:-1], -1)[place].view(*[1] * (len(shape) - 2), len(row), value.shape[-1])

            def result(given: dict[Node, Any]) -> Tensor:
                args, kwargs = tree_map_only(Tensor, rows_of, (node.args, node.kwargs))
                args, kwargs = tree_map_only(Node, given.__getitem__, (args, kwargs))
                output: Tensor = node.operation(*args, **kwargs).flatten(0, -2)
                return output

            bases = {source: rows_of(cache.values[source]) for source in node.sources}
            gradient = rows_of(cache.gradients[node]).flatten(0, -2)
            after = result(bases | {source: bases[source] + part for source, part in zip(routes, parts, strict=True)})
            with torch.enable_grad():
                inputs = [bases[source].requires_grad_() for source in routes]
                before = result(bases)
                slopes = torch.autograd.grad(before, inputs, gradient, materialize_grads=True)
            delta = after - before.detach()
            linear = sum((slope.flatten(0, -2) * part).sum(1) for slope, part in zip(slopes, parts, strict=True))
            return Rows(proposal, row, delta), (proposal, (gradient * delta).sum(1) - linear)

        if node.name == "add" and node.arguments.get("alpha", 1) == 1 and node.args[0] is not node.args[1]:
            self._add(node, add)
        else:
            self._add(node, bend)
            self._read |= dict.fromkeys(node.sources)
            self._weighed.append(node)

    def _attention(self, attention: Attention) -> None:
        node, inputs = attention.output, attention.inputs
        if len(self._numbers.keys() & set(inputs)) < 3 or any(len(self._graph.readers[part]) > 1 for part in inputs):
            return
        numbers = attention.upright(*(self._numbers[part] for part in inputs))
        routes = [Route(self._numbering, part) for part in numbers]
        if not all(routes) or len({part.shape[:-1] for part in numbers}) > 1:
            return
        heads = heads_of(attention, self._graph, self._samples, self._varying)
        count, tokens = len(heads.scale), numbers[0].shape[-2]

        def by_head(known: dict[Node, Tensor]) -> list[Tensor]:
            tensors = [*attention.upright(*(known[part] for part in inputs)), known[node]]
            return [tensor.reshape(count, tokens, -1).contiguous() for tensor in tensors]

        def step(deltas: dict[Hashable, Rows], cache: Cache) -> tuple[Rows, Bend]:
            proposal, row, parts = aligned([route(deltas) for route in routes], count * tokens)
            bases, gradients = by_head(cache.values), by_head(cache.gradients)
            bases.append(heads.log_totals(bases[0], bases[1]))
            return _through_heads(heads, bases, gradients, proposal, row, parts, self._tokens)

        self._add(node, step)
        self._read |= dict.fromkeys((*inputs, node))
        self._weighed += [*inputs, node]


def _through_heads(
    heads: Heads,
    bases: list[Tensor],
    gradients: list[Tensor],
    proposal: Tensor,
    row: Tensor,
    deltas: list[Tensor],
    most: int,
) -> tuple[Rows, Bend]:
    """From the changed rows of the queries, keys and values, in order, to the `most` moved rows of each head."""
    count, tokens, _ = bases[0].shape
    pairs, pair = (proposal * count + row // tokens).unique(return_inverse=True)
    rank = torch.arange(len(pair), device=pair.device) - torch.searchsorted(pair, pair)
    widest = int(rank.max()) + 1 if len(rank) else 1
    token = pair.new_full((len(pairs), widest), -1).index_put_((pair, rank), row % tokens)
    padded = [part.new_zeros((*token.shape, part.shape[1])).index_put_((pair, rank), part) for part in deltas]
    whose, head = pairs // count, pairs % count
    size = max(_VALUES_AT_ONCE[row.device.type] // bases[0][0].numel(), 1)
    gains, rows, values = [], [], []
    for first in range(0, max(len(pairs), 1), size):
        own = slice(first, first + size)
        delta = heads.change(bases, head[own], token[own], [part[own] for part in padded])
        gains.append(gradients[3].index_select(0, head[own]).mul_(delta).sum((1, 2)))
        moved = delta.norm(dim=2).topk(min(most, tokens)).indices
        rows.append((head[own, None] * tokens + moved).flatten())
        values.append(delta[torch.arange(len(delta), device=delta.device)[:, None], moved].flatten(0, 1))
    gain = torch.cat(gains)
    for slope, part in zip(gradients[:3], deltas, strict=True):
        gain.index_put_((pair,), -(slope.flatten(0, 1)[row] * part).sum(1), accumulate=True)
    return Rows(whose.repeat_interleave(min(most, tokens)), torch.cat(rows), torch.cat(values)), (whose, gain)


def _call(node: Node, values: dict[Node, Any]) -> Any:
    return Interpreter([node], node.sources, node)(*(values[source] for source in node.sources))


def _without_values(value: Tensor) -> Tensor:
    return value.new_zeros(()).expand(value.shape)


def _is_row_wise(node: Node) -> bool:
    given = node.arguments
    if node.name in _NORMS:
        return len(given["normalized_shape"]) == 1
    if node.name in _ALONG_AN_AXIS:
        return bool(given.get("keepdim")) and list(given.get("dim") or ()) in ([-1], [len(node.shape) - 1])
    return torch.Tag.pointwise in getattr(node.operation, "tags", ())
