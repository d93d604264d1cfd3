"""A vision transformer as a patch embedding, a list of blocks and a head, read from its graph.

The graph's arithmetic is matched in order, and its reshaping, which each library does in its own way, is
taken to be the usual one. The start-up check against the plain model is what confirms that.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.interpreter import Interpreter, Tail
from ...graph.nodes import Graph, Node, multiplied_out
from ...graph.simplify import with_constants_computed

_LETTERS = {"conv2d": "C", "layer_norm": "N", "linear": "L", "scaled_dot_product_attention": "S", "gelu": "G"}
_LETTERS |= {"add": "A", "mul": "M"}
_BLOCK = "N(L|LLL)S(LM?)AN(L)G(LM?)A"


@dataclass(eq=False)
class Linear:
    weight: Tensor
    bias: Tensor


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.epsilon)


class Block(NamedTuple):
    norm: Norm
    qkv: Linear
    heads: int
    scale: float
    project: Linear
    second_norm: Norm
    expand: Linear
    approximate: str
    contract: Linear

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each (batch, heads, tokens, width)."""
        return tuple(qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind())

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, scale=self.scale)

    def after_attention(self, x: Tensor, attended: Tensor, product: "Product") -> Tensor:
        x = x + product(self.project, attended.transpose(1, 2).flatten(2))
        hidden = F.gelu(product(self.expand, self.second_norm(x)), approximate=self.approximate)
        return x + product(self.contract, hidden)


Product = Callable[[Linear, Tensor], Tensor]


@dataclass
class TokenPlan:
    shape: tuple[int, ...]
    patch_weight: Tensor  # (width, C, patch height, patch width), for the canvas in [0, 1]
    black_tokens: Tensor  # (tokens, width): the embedding of a black canvas
    blocks: list[Block]
    head: Callable[[Tensor], Tensor]
    read: int  # the head reads only this many leading tokens

    def embed(self, images: Tensor) -> Tensor:
        patches = F.conv2d(images, self.patch_weight, stride=self.patch_weight.shape[2:]).flatten(2).mT
        return self.black_tokens + F.pad(patches, (0, 0, len(self.black_tokens) - patches.shape[1], 0))

    def token_change(self, index: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        """The token that each proposal changes, and by how much."""
        (_, height, width), (tall, wide) = self.shape, self.patch_weight.shape[2:]
        channel = index // (height * width)
        y = index // width % height
        x = index % width
        down = height // tall
        across = width // wide
        covered = (index >= 0) & (y < down * tall) & (x < across * wide)
        token = len(self.black_tokens) - down * across + y // tall * across + x // wide
        columns = self.patch_weight.permute(1, 2, 3, 0)[channel, y % tall, x % wide]
        return token * covered, columns * (change * covered)[..., None]

    def run(self, x: Tensor, qkv: Tensor, product: Product, attend: Callable[..., Tensor] = Block.attend) -> Tensor:
        """The tokens that the head reads, from the embedded ones and the first block's queries, keys and values."""
        for number, block in enumerate(self.blocks):
            q, k, v = block.split(product(block.qkv, block.norm(x)) if number else qkv)
            if number == len(self.blocks) - 1:
                x, q = x[:, : self.read], q[:, :, : self.read]
            x = block.after_attention(x, attend(block, q, k, v), product)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.head(F.pad(x.float(), (0, 0, 0, len(self.black_tokens) - self.read)))


def make_token_plan(graph: Graph, mean: tuple[float, ...] | None, std: tuple[float, ...] | None) -> TokenPlan | None:
    """None unless the graph is a patch embedding and then pre-norm attention blocks."""
    if not any(node.name == "scaled_dot_product_attention" for node in graph.nodes):
        return None
    graph = with_constants_computed(graph)
    varying = {graph.input}  # with the images' values, and not only with their number
    for node in (graph.input, *graph.nodes):
        varying.update(graph.readers[node] if node in varying else ())
    nodes = [node for node in graph.nodes if node in varying and node.name in _LETTERS]
    letters = "".join(_LETTERS[node.name] for node in nodes)
    whole = re.match(f"CA*(?P<blocks>(?:{_BLOCK})+)[^S]*$", letters)
    if not whole:
        return None
    embedding = nodes[0].arguments
    weight = multiplied_out(embedding["weight"])
    if tuple(embedding["stride"]) != weight.shape[2:] or any(embedding["padding"]) or embedding["groups"] != 1:
        return None
    tokens, last = nodes[whole.start("blocks")].args[0], nodes[whole.end("blocks") - 1]
    head = Tail(graph, varying.intersection(graph.ancestors(last)))
    if head.inputs != [last] or not isinstance(tokens, Node):
        return None
    shape = graph.input.shape[1:]
    means, stds = (weight.new_tensor(values or usual).view(-1, 1, 1) for values, usual in ((mean, 0), (std, 1)))
    embed = Interpreter(graph.ancestors(tokens), [graph.input], tokens)
    black = embed((-means / stds).expand(2, *shape).contiguous())[0]
    blocks = [_read_block(match, nodes, graph) for match in re.compile(_BLOCK).finditer(letters, *whole.span("blocks"))]
    return TokenPlan(shape, weight / stds, black, blocks, head, _tokens_read(head, black))


def _tokens_read(head: Callable[[Tensor], Tensor], tokens: Tensor) -> int:
    """Those whose NaN reaches the logits: one for a class token, all for an average."""
    for count in (1, 2):
        if not head(F.pad(tokens[:count], (0, 0, 0, len(tokens) - count), value=torch.nan)[None]).isnan().any():
            return count
    return len(tokens)


def _read_block(match: re.Match[str], nodes: list[Node], graph: Graph) -> Block:
    projections, project, expand, contract = (nodes[slice(*match.span(group))] for group in (1, 2, 3, 4))
    attention = nodes[match.end(1)]
    if len(projections) == 3:  # in the order of the attention's arguments
        projections = [next(p for p in projections if p in graph.ancestors(arg)) for arg in attention.sources[:3]]
    parts = [_linear(projection) for projection in projections]
    qkv = Linear(torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts]))
    _, heads, _, width = attention.shape
    first = (_norm(nodes[match.start()]), qkv, heads, attention.arguments["scale"] or width**-0.5, _linear(*project))
    approximate = nodes[match.end(3)].arguments["approximate"]
    return Block(*first, _norm(nodes[match.start(3) - 1]), _linear(*expand), approximate, _linear(*contract))


def _linear(layer: Node, layer_scale: Node | None = None) -> Linear:
    _, weight, bias = layer.arguments.values()
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    for factor in layer_scale.args if layer_scale else ():
        if not isinstance(factor, Node):
            weight = weight * torch.as_tensor(factor).reshape(-1, 1)
            bias = bias * torch.as_tensor(factor).flatten()
    return Linear(weight, bias)


def _norm(node: Node) -> Norm:
    return Norm(*(node.arguments[name] for name in ("weight", "bias", "eps")))
