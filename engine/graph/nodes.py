"""A network as a list of tensor operations, whatever it was read from."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

type Argument = Any  # a Node, a constant (a tensor, a ScaledWeight, a number, a dtype and so on), or a list of these

VARIES = -1  # in a shape: a size that depends on the batch
CONVOLUTION, LINEAR = torch.ops.aten.conv2d.default, torch.ops.aten.linear.default


@dataclasses.dataclass(eq=False)
class ScaledWeight:
    """A weight with a batch norm folded in. Its factors are kept apart, so that a graph holds no copy of it."""

    weight: Tensor
    scale: Tensor  # for each output channel, shaped to broadcast


def multiplied_out(constant: Argument) -> Argument:
    return constant.weight * constant.scale if isinstance(constant, ScaledWeight) else constant


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """A call of an ATen operation or, on sizes and tuples, of a Python operator. A graph's input has no operation."""

    operation: Any = None
    args: tuple[Argument, ...] = ()
    kwargs: dict[str, Argument] = dataclasses.field(default_factory=dict)
    shape: tuple[int, ...] = ()  # of the tensor that it gives, or of the first of several
    dtype: torch.dtype | None = None
    origin: str = ""

    @property
    def name(self) -> str:
        """The operation's, the same for its overloads and its in-place form."""
        return str(getattr(self.operation, "__name__", "input")).split(".")[0].removesuffix("_")

    @property
    def title(self) -> str:
        """With the user's own name for its layer, if that is known."""
        return f"{self.origin} ({self.name})" if self.origin else self.name

    @property
    def schema(self) -> torch.FunctionSchema | None:
        return getattr(self.operation, "_schema", None)

    @property
    def arguments(self) -> dict[str, Argument]:
        """By their names in the operation's schema and in its order, with defaults filled in."""
        if self.schema is None:
            return {str(position): value for position, value in enumerate(self.args)}
        defaults = {entry.name: entry.default_value for entry in self.schema.arguments}
        return defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs

    @functools.cached_property
    def sources(self) -> list["Node"]:
        return list(dict.fromkeys(leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Node)))


@dataclasses.dataclass(eq=False)
class Graph:
    input: Node
    nodes: list[Node]  # in the order in which they run
    output: Node
    device: torch.device

    @functools.cached_property
    def readers(self) -> dict[Node, list[Node]]:
        """For each node, those that read its values, and not only its size."""
        readers: dict[Node, list[Node]] = {node: [] for node in (self.input, *self.nodes)}
        for node in self.nodes:
            for source in () if node.name == "sym_size" else node.sources:
                readers[source].append(node)
        return readers

    def uses(self) -> collections.Counter[int]:
        """How often each constant is an argument, by its id."""
        return collections.Counter(map(id, tree_leaves([(node.args, node.kwargs) for node in self.nodes])))

    def ancestors(self, last: Node, known: Collection[Node] = ()) -> list[Node]:
        """That node and those it needs, in order. What only the `known` ones need is left out."""
        needed = {last}
        for node in reversed(self.nodes):
            if node in needed and node not in known:
                needed.update(node.sources)
        return [node for node in (self.input, *self.nodes) if node in needed]

    def gives_several(self, node: Node) -> bool:
        return any(reader.name == "getitem" for reader in self.readers[node])

    def passes_through(self, node: Node) -> bool:
        """Whether the output depends on the input's values by no other way."""
        sizes = [other for other in self.nodes if other.name == "sym_size" and other.args[0] is self.input]
        return self.input not in self.ancestors(self.output, known={node, *sizes})

    def rewritten(self, change: Callable[[Node, Node], Argument]) -> "Graph":
        """`change(node, copy)` gives what stands for the node: its copy, which it may edit, a source, or a constant."""
        new = {self.input: self.input}
        for node in self.ancestors(self.output)[1:]:
            args, kwargs = tree_map_only(Node, new.__getitem__, (node.args, node.kwargs))
            new[node] = change(node, dataclasses.replace(node, args=args, kwargs=kwargs))
        _, *nodes = dict.fromkeys(node for node in new.values() if isinstance(node, Node))
        return Graph(self.input, nodes, new[self.output], self.device)
