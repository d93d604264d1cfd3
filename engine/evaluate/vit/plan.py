"""A vision transformer as a patch embedding, a list of blocks and a head, read from its graph."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.interpreter import Tail
from ...graph.nodes import VARIES, Graph, Node, multiplied_out
from ...graph.simplify import out_of_place, with_constants_computed
from .blocks import Block, Norm, Product
from .matching import ATTENTION, BLOCK, Steps, Unmatched, read_norm

PerChannel = tuple[float, ...] | None


@dataclass
class TokenPlan:
    shape: tuple[int, ...]
    patch_weight: Tensor  # (width, C, patch height, patch width), for the canvas in [0, 1]
    black_tokens: Tensor  # (tokens, width): the embedding of a black canvas
    entry_norm: Norm | None  # between the embedding and the first block, as in CLIP
    blocks: list[Block]
    head: Callable[[Tensor], Tensor]
    read: int  # the head reads only this many leading tokens

    def embed(self, images: Tensor) -> Tensor:
        patches = F.conv2d(images, self.patch_weight, stride=self.patch_weight.shape[2:]).flatten(2).mT
        return self.black_tokens + F.pad(patches, (0, 0, len(self.black_tokens) - patches.shape[1], 0))

    def enter(self, tokens: Tensor) -> Tensor:
        """What the first block gets for these embedded tokens."""
        return self.entry_norm(tokens) if self.entry_norm else tokens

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
        """The tokens that the head reads, from the first block's input and its queries, keys and values."""
        for number, block in enumerate(self.blocks):
            q, k, v = block.split(product(block.qkv, block.norm(x)) if number else qkv)
            if number == len(self.blocks) - 1:
                x, q = x[:, : self.read], q[:, :, : self.read]
            x = block.after_attention(x, attend(block, q, k, v), product)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.head(F.pad(x.float(), (0, 0, 0, len(self.black_tokens) - self.read)))


def make_token_plan(graph: Graph, mean: PerChannel, std: PerChannel) -> TokenPlan | None:
    """None unless the graph is a patch embedding and then, mostly, pre-norm attention blocks."""
    if not re.search(ATTENTION, Steps(graph).letters):
        return None
    try:
        return _read_plan(Steps(with_constants_computed(out_of_place(graph))), mean, std)
    except Unmatched:
        return None


def _read_plan(steps: Steps, mean: PerChannel, std: PerChannel) -> TokenPlan:
    whole = re.match(f"[^C]*(?P<patches>C)A*(?P<entry>N)?(?P<blocks>(?:{BLOCK})+)", steps.letters)
    if not whole:
        raise Unmatched
    patches = steps.nodes[whole.start("patches")]
    embedding = patches.arguments
    is_padded = embedding["padding"] != "valid" and any(embedding["padding"])
    if len(patches.sources) != 1 or is_padded or embedding["groups"] != 1:
        raise Unmatched
    weight = multiplied_out(embedding["weight"])
    if tuple(embedding["stride"]) != weight.shape[2:]:
        raise Unmatched
    shape = steps.graph.input.shape[1:]
    means, stds = (weight.new_tensor(values or usual).view(-1, 1, 1) for values, usual in ((mean, 0), (std, 1)))

    def value_on(node: Node, canvas: Tensor) -> Tensor:
        return steps.value_of(node, {steps.graph.input: (canvas - means) / stds})

    mixing = _channel_mixing(lambda canvas: value_on(patches.args[0], canvas), shape, weight.device)
    weight = (weight[:, :, None] * mixing[:, :, None, None]).sum(1)
    first_norm = steps.nodes[whole.start("entry" if whole["entry"] else "blocks")]
    if len(first_norm.shape) != 3:
        raise Unmatched
    black = value_on(first_norm.args[0], weight.new_zeros((1, *shape))).flatten(0, 1).contiguous()
    entry_norm = read_norm(first_norm) if whole["entry"] else None
    matches, head = _split_off_head(steps, list(re.compile(BLOCK).finditer(steps.letters, *whole.span("blocks"))))
    blocks = [steps.block(match) for match in matches]
    return TokenPlan(shape, weight, black, entry_norm, blocks, head, _tokens_read(head, black))


def _channel_mixing(front: Callable[[Tensor], Tensor], shape: tuple[int, ...], device: torch.device) -> Tensor:
    """The matrix by which the steps before the patches, such as a normalisation, map each pixel's channels."""
    canvas = torch.zeros((1, *shape), device=device)
    black = front(canvas)
    if black.shape[2:] != shape[1:]:
        raise Unmatched
    colours = torch.eye(shape[0], device=device)[:, :, None, None]
    mixing = torch.stack([(front(canvas + colour) - black)[0, :, 0, 0] for colour in colours], 1)
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    expected = black + (mixing[:, :, None, None] * noise).sum(1)
    # Sorted, since where values go is left to the start-up check, like all reshaping.
    ours, true = (values.flatten(2).sort().values for values in (expected, front(noise[None])))
    if not (ours - true).abs().max() <= 2e-6 * true.abs().max():
        raise Unmatched
    return mixing


def _split_off_head(
    steps: Steps, matches: list[re.Match[str]]
) -> tuple[list[re.Match[str]], Callable[[Tensor], Tensor]]:
    """The blocks up to the first whose output the head reads, and all that follows them as a function of it."""
    attentions = len(re.findall(ATTENTION, steps.letters))
    for count in range(len(matches), (attentions - 1) // 2, -1):  # the head may have at most half of them
        last = steps.nodes[matches[count - 1].end() - 1]
        tail = Tail(steps.graph, steps.varying.intersection(steps.graph.ancestors(last)))
        if tail.inputs == [last]:
            break
    else:
        raise Unmatched
    if last.shape[1] == VARIES:  # tokens first, as nn.MultiheadAttention has them by default
        return matches[:count], lambda tokens: tail(tokens.transpose(0, 1))
    return matches[:count], tail


def _tokens_read(head: Callable[[Tensor], Tensor], tokens: Tensor) -> int:
    """Those whose NaN reaches the logits: one for a class token, all for an average."""
    for count in (1, 2):
        if not head(F.pad(tokens[:count], (0, 0, 0, len(tokens) - count), value=torch.nan)[None]).isnan().any():
            return count
    return len(tokens)
