"""Running a graph, or a part of one."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from .nodes import Argument, Graph, Node, multiplied_out


class Interpreter:
    """Some nodes as a function of `inputs`, which are other nodes, or constants to be given anew at each call."""

    def __init__(self, nodes: Sequence[Node], inputs: Sequence[Argument], output: Node) -> None:
        # Every value has a slot in one list, so that a call only looks up numbers.
        self._initial: list[Argument] = [None] * len(inputs)
        # An operation, then the slots of its arguments, of its result, and of the values that it is the last to read.
        self._steps: list[tuple[Callable[..., Any], list[int], dict[str, int], int, list[int]]] = []
        slots = {id(given): slot for slot, given in enumerate(inputs)}
        for node in nodes:
            if id(node) not in slots:
                slots[id(node)] = self._add_step(node, slots)
        self._output = slots[id(output)]
        spent_lists = {slot: spent for _, args, kwargs, _, spent in self._steps for slot in (*args, *kwargs.values())}
        for slot in spent_lists.keys() - {self._output}:
            spent_lists[slot].append(slot)

    def __call__(self, *inputs: Argument) -> Tensor:
        values = [*inputs, *self._initial[len(inputs) :]]
        for operation, args, kwargs, result, spent in self._steps:
            named = {name: values[slot] for name, slot in kwargs.items()} if kwargs else {}
            values[result] = operation(*[values[slot] for slot in args], **named)
            for slot in spent:
                values[slot] = None
        output: Tensor = values[self._output]
        return output

    def _add_step(self, node: Node, slots: dict[int, int]) -> int:
        args = [self._slot_of(value, slots) for value in node.args]
        kwargs = {name: self._slot_of(value, slots) for name, value in node.kwargs.items()}
        self._steps.append((node.operation, args, kwargs, len(self._initial), []))
        return self._slot_of(None, slots)  # a new one, for the result

    def _slot_of(self, value: Argument, slots: dict[int, int]) -> int:
        if id(value) in slots:
            return slots[id(value)]
        if isinstance(value, list | tuple) and not all(isinstance(part, int) for part in value):
            return self._add_step(Node(lambda *parts: list(parts), tuple(value)), slots)
        # torch.compile cannot follow a subclass of list.
        self._initial.append(list(value) if isinstance(value, list) else multiplied_out(value))
        return len(self._initial) - 1


class Tail:
    """What follows the `head` of a graph, as a function of the values of `inputs`: the head's nodes that it reads."""

    def __init__(self, graph: Graph, head: Collection[Node]) -> None:
        # In the head, only the batch size varies.
        self._sizes = [node for node in graph.nodes if node.name == "sym_size" and node.args[0] in head]
        needed = graph.ancestors(graph.output, known={*head, *self._sizes})
        self.inputs = [node for node in needed if node in head]
        self.start = next((node for node in needed if node not in head and node.dtype), graph.output)
        self._run = Interpreter(needed, [*self.inputs, *self._sizes], graph.output)

    def __call__(self, *values: Tensor) -> Tensor:
        shaped = [value.reshape(node.shape).contiguous() for value, node in zip(values, self.inputs, strict=True)]
        return self._run(*shaped, *(values[0].shape[0] for _ in self._sizes))
