"""Builds a graph for any batch size from operations that are written for one.

Whatever a file computes from its sizes is then a constant. Each node is run on meta tensors, at that batch size and at
the next, which shows the axis that the batch is in.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from ...errors import SpoofError
from ..nodes import VARIES, Argument, Graph, Node

aten = torch.ops.aten
type Rewrite = Callable[["Tracer", Node], Node | None]  # what stands for a new node, if anything does


def need(condition: object, problem: str) -> None:
    if not condition:
        raise SpoofError(problem)


def constant(value: Argument) -> Argument:
    need(not isinstance(value, Node), "a setting or weight of it depends on the image")
    return value


def numbers(value: Argument) -> list[Argument]:
    """Of a setting that older opsets give as an attribute, and newer ones as an input."""
    if isinstance(value, Tensor):
        return value.flatten().tolist()
    return [] if constant(value) is None else list(value) if isinstance(value, list | tuple) else [value]


class Tracer:
    def __init__(self, batch: int, shape: tuple[int, ...], rewrites: Sequence[Rewrite]) -> None:
        self.batch = batch
        self.input = Node(shape=(VARIES, *shape), dtype=torch.float32)
        self.origin = ""  # for the nodes to come
        self.opset = 0  # of the file
        self._rewrites = rewrites
        self._made: dict[str, Node] = {}
        self._examples: dict[Node, Argument] = {
            self.input: [torch.empty(count, *shape, dtype=torch.float32, device="meta") for count in (batch, batch + 1)]
        }

    def call(self, operation: Callable[..., Argument], *args: Argument, **kwargs: Argument) -> Node:
        """A call that was made before gives the same node, so that patterns can tell equal values."""
        key = repr((operation, tree_map_only((Node, Tensor), lambda value: f"#{id(value)}", (args, kwargs))))
        if key not in self._made:
            self._made[key] = self._add(Node(operation, args, kwargs, origin=self.origin))
        return self._made[key]

    def graph(self, output: Node, device: torch.device) -> Graph:
        def move(_: Node, node: Node) -> Node:
            node.args = tree_map_only(Tensor, lambda tensor: tensor.to(device), node.args)
            return node

        return Graph(self.input, list(self._examples)[1:], output, device).rewritten(move)

    def sizes(self, value: Node | Tensor) -> list[int]:
        """At the batch size that the operations are written for."""
        return list((self._examples[value][0] if isinstance(value, Node) else value).shape)

    def reshape(self, x: Node, sizes: Sequence[int]) -> Node:
        need(math.prod(sizes) == math.prod(self.sizes(x)), f"it cannot give {self.sizes(x)} the shape {list(sizes)}")
        axis = self._batch_axis_after_reshape(x, sizes)
        return self.call(aten.reshape.default, x, [VARIES if n == axis else size for n, size in enumerate(sizes)])

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        return self.call(aten.permute.default, x, list(order))

    def broadcast(self, operation: Callable[..., Argument], *operands: Argument, **options: Argument) -> Node:
        """An elementwise call. A constant that is written out for each image is cut down to one."""
        x = max((operand for operand in operands if isinstance(operand, Node)), key=lambda node: len(node.shape))
        axis = x.shape.index(VARIES) - len(x.shape)
        operands = tree_map_only(Tensor, lambda tensor: _for_one_image(tensor, axis), operands)
        return self.call(operation, *operands, **options)

    def for_each_image(self, tensor: Tensor, axis: int) -> Node:
        sizes: list[Argument] = list(tensor.shape)
        sizes[axis] = self.call(aten.sym_size.int, self.input, 0)
        return self.call(aten.expand.default, _for_one_image(tensor, axis - tensor.ndim), sizes)

    def _add(self, node: Node) -> Node:
        first, second = self._examples[node] = [self._run_on_meta(node, side) for side in (0, 1)]
        if isinstance(first, Tensor):
            sizes = zip(first.shape, second.shape, strict=True)
            node.shape = tuple(size if size == other else VARIES for size, other in sizes)
            node.dtype = first.dtype
            need(node.shape.count(VARIES) == 1, "it does not keep the images of a batch apart")
        for rewrite in self._rewrites:
            if simpler := rewrite(self, node):
                return simpler
        return node

    def _batch_axis_after_reshape(self, x: Node, sizes: Sequence[int]) -> int:
        """The batch keeps its place in memory: at an axis of its own if there is one, or else as part of one."""
        before = self.sizes(x)
        axis = x.shape.index(VARIES)
        earliest = math.prod(before[:axis])
        latest = earliest * before[axis] // self.batch
        for place, size in enumerate(sizes):
            if size == self.batch and earliest <= math.prod(sizes[:place]) <= latest:
                return place
        for place, size in enumerate(sizes):
            if size % self.batch == 0 and math.prod(sizes[: place + 1]) > earliest:
                # Rows for a product of matrices: the batch ends the first axis, and does not begin the second.
                return 0 if len(sizes) == 2 and sizes[0] == earliest * self.batch else place
        raise SpoofError("it does not keep the images of a batch apart")

    def _run_on_meta(self, node: Node, side: int) -> Argument:
        def example(value: Argument) -> Argument:
            if isinstance(value, Tensor):
                return torch.empty(value.shape, dtype=value.dtype, device="meta")
            return self._examples[value][side] if isinstance(value, Node) else value

        return node.operation(*tree_map(example, node.args), **node.kwargs)


def _for_one_image(tensor: Tensor, axis: int) -> Tensor:
    """`axis` counts from the last."""
    if tensor.ndim < -axis or tensor.shape[axis] == 1:
        return tensor
    first = tensor.narrow(axis, 0, 1).clone()
    need(first.expand_as(tensor).equal(tensor), "it has other constants for each image of a batch")
    return first
