"""Forms of a graph that do less at each pass. The given graph is never changed."""

from collections.abc import Callable

import torch
from torch import Tensor

from .interpreter import Interpreter
from .nodes import CONVOLUTION, LINEAR, Argument, Graph, Node, ScaledWeight, multiplied_out


def folded(graph: Graph) -> Graph:
    """Each batch norm that alone reads a convolution becomes part of it. It also runs in any memory layout."""

    def fold(node: Node, norm: Node) -> Argument:
        if node.name != "batch_norm" or len(graph.readers.get(node.args[0], ())) != 1:
            return norm
        convolution, gain, shift, mean, variance, training, _momentum, epsilon, _cudnn = norm.arguments.values()
        if training or convolution.operation is not CONVOLUTION or len(norm.sources) > 1:
            return norm
        source, weight, bias, *_ = convolution.arguments.values()
        if not (isinstance(weight, Tensor) and isinstance(bias, Tensor | None)):
            return norm
        ones = weight.new_ones(len(weight), 1, 1, 1)
        scale, bias = torch.nn.utils.fuse_conv_bn_weights(ones, bias, mean, variance, epsilon, gain, shift)
        convolution.args = (source, ScaledWeight(weight, scale.detach()), bias.detach(), *convolution.args[3:])
        return convolution

    return graph.rewritten(lambda node, copy: fold(node, _without_view(copy)))


def _without_view(node: Node) -> Node:
    if node.operation in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
        node.operation = torch.ops.aten.reshape.default
    return node


def with_constants_computed(graph: Graph) -> Graph:
    """Each node that does not depend on the images gives way to its value."""
    return graph.rewritten(lambda _, node: node if node.sources else Interpreter([node], [], node)())


def out_of_place(graph: Graph) -> Graph:
    """With no value overwritten, as a gradient through `embedding /= embedding.norm()` needs."""

    def plain(_: Node, node: Node) -> Node:
        if node.schema and node.schema.is_mutable:
            overloads = getattr(torch.ops.aten, node.name, None)
            node.operation = getattr(overloads, node.schema.overload_name or "default", node.operation)
        return node

    return graph.rewritten(plain)


def prepared(graph: Graph, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Its forward pass in channels last, in fp32 or under bf16 autocast. The weights of products are converted once."""
    uses = graph.uses()

    def converted(weight: Argument) -> Argument:
        if not isinstance(weight, Tensor | ScaledWeight) or uses[id(weight)] != 1:
            return weight
        weight = multiplied_out(weight).to(dtype)
        return weight.contiguous(memory_format=torch.channels_last) if weight.ndim == 4 else weight

    def prepare(_: Node, node: Node) -> Node:
        if node.operation in (CONVOLUTION, LINEAR):
            node.args = (node.args[0], *map(converted, node.args[1:]))
        return node

    ready = graph.rewritten(prepare)
    run = Interpreter(ready.nodes, [ready.input], ready.output)

    def forward(images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=dtype is torch.bfloat16):
            return run(images.contiguous(memory_format=torch.channels_last))

    return forward
