"""Whatever stands before the network: it turns a change of one canvas value into a small box of changes."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...graph.interpreter import Interpreter
from ...graph.nodes import Graph, Node
from .no_rule import NoRule
from .steps import Call, Reach, Read, Step, step_for

_LARGEST_BOX = 2**14  # values
# For one proposal. Each way through a graph is read apart, so one that branches often is cheaper on whole images.
_MOST_READS, _MOST_VALUES_READ = 400, 2**18


class _TooManyReads(Exception):
    pass


class _Reader:
    """Gives a node's values at an index, from those of the `leaves`."""

    def __init__(self, steps: dict[Node, Step], leaves: Collection[Node], read_leaf: Read, slots: int) -> None:
        self._steps, self._leaves, self._read_leaf = steps, leaves, read_leaf
        self._values_left = slots * _MOST_VALUES_READ
        self._done: dict[tuple[Node, int], tuple[Tensor, Tensor]] = {}  # with the index, lest its id be used again

    def __call__(self, node: Node, index: Tensor) -> Tensor:
        if (node, id(index)) not in self._done:
            self._values_left -= len(index)
            if self._values_left < 0 or len(self._done) > _MOST_READS:
                raise _TooManyReads
            values = self._read_leaf(node, index) if node in self._leaves else self._steps[node].at(index, self)
            self._done[node, id(index)] = values, index
        return self._done[node, id(index)][0]


class Preprocessing:
    """`graph` takes the canvas and gives N×C×H×W. Raises `NoRule` unless a change stays in a small box."""

    def __init__(self, graph: Graph) -> None:
        self._canvas, self._output = graph.input, graph.output
        self.whole = Interpreter(graph.nodes, [graph.input], graph.output)
        self._steps: dict[Node, Step] = {}
        reaches = self._find_steps(graph)
        self.windows = _windows_of(reaches[graph.output], graph.output.shape[1:], graph.input.shape[2:])
        channels, height, width = graph.output.shape[1:]
        self.box = (channels, *(max(int(np.diff(window).max()), 1) for window in self.windows))
        if math.prod(self.box) > _LARGEST_BOX:
            raise NoRule
        channel, down, across = (torch.arange(size, device=graph.device) for size in self.box)
        tops, lefts = (torch.tensor(window[:, :1], device=graph.device) for window in self.windows)
        # For each canvas row, and for each column, its part of the box's indices.
        self._by_row = (channel[:, None] * height + (tops + down).clamp(max=height - 1)[:, None]) * width
        self._by_column = (lefts + across).clamp(max=width - 1)
        try:
            self._run_on_whole_images(graph, reaches, reaches.keys() - {graph.input, *self._steps})
        except _TooManyReads:
            self._run_on_whole_images(graph, reaches, [graph.output])

    def _run_on_whole_images(self, graph: Graph, tensors: Collection[Node], nodes: Collection[Node]) -> None:
        """These nodes, and all that they need. The leaves are those of them that the steps on a box read."""
        on_whole = {before for node in nodes for before in graph.ancestors(node)}
        read = {graph.output, *(source for node in self._steps.keys() - on_whole for source in Call(node, {}).sources)}
        self._leaves = [node for node in tensors if node in on_whole and node in read]
        self.runs_whole_images = bool(on_whole)
        listed = Node(lambda *leaves: leaves, tuple(self._leaves))
        self._whole_leaves = Interpreter([*(n for n in graph.nodes if n in on_whole), listed], [graph.input], listed)
        self._check(graph)

    def changes(self, canvases: Tensor, index: Tensor, value: Tensor) -> Tensor:
        """Shaped (depth, rows, *box). A box begins where its window does, and may run past it."""
        place = index.clamp(min=0)
        height, width = self._canvas.shape[2:]
        box = self._by_row[place // width % height, ..., None] + self._by_column[place % width, None, None]
        flat = canvases.flatten(1)
        rows = torch.arange(len(flat), device=flat.device)[:, None]
        old = flat.T.gather(0, place)
        value = value.where(index >= 0, old)

        # Both sides take the same path, so a change that the preprocessing absorbs gives exactly zero.
        def side(written: Tensor) -> Tensor:
            def canvas_at(node: Node, places: Tensor) -> Tensor:
                places = places.view(*index.shape, -1)
                return flat[rows, places].where(places != place[..., None], written[..., None]).flatten()

            return _Reader(self._steps, [self._canvas], canvas_at, index.numel())(self._output, box.flatten())

        if self.runs_whole_images:
            before = self._leaves_of(canvases)
            levels = zip(box, place, value, strict=True)
            return torch.stack([self._change_on_whole(canvases, before, *level) for level in levels]).view_as(box)
        return (side(value) - side(old)).view_as(box)

    def _change_on_whole(
        self, canvases: Tensor, before: dict[Node, Tensor], box: Tensor, place: Tensor, value: Tensor
    ) -> Tensor:
        def side(leaves: dict[Node, Tensor]) -> Tensor:
            def leaf_at(node: Node, places: Tensor) -> Tensor:
                return leaves[node].gather(1, places.view(len(canvases), -1)).flatten()

            return _Reader(self._steps, leaves, leaf_at, len(canvases))(self._output, box.flatten())

        changed = canvases.flatten(1).scatter(1, place[:, None], value[:, None]).view_as(canvases)
        return side(self._leaves_of(changed)) - side(before)

    def _leaves_of(self, canvases: Tensor) -> dict[Node, Tensor]:
        leaves = dict(zip(self._leaves, self._whole_leaves(canvases), strict=True)) | {self._canvas: canvases}
        return {node: value.reshape(len(canvases), -1) for node, value in leaves.items()}

    def _find_steps(self, graph: Graph) -> dict[Node, Reach]:
        """Keep those that can be computed on a box, and return the reach of every tensor."""
        generator = torch.Generator().manual_seed(0)
        channels, height, width = graph.input.shape[1:]
        values = {
            graph.input: torch.rand(1, channels, height, width, generator=generator, device="cpu").to(graph.device)
        }
        y, x = torch.meshgrid(*(torch.arange(n, device=graph.device).float() for n in (height, width)), indexing="ij")
        reaches = {graph.input: torch.stack([y, -y, x, -x])[:, None].expand(-1, channels, -1, -1).flatten(1)}
        known: dict[Node, Any] = {}  # sizes, and what is made of them alone
        for node in graph.nodes:
            if node.name == "sym_size":
                known[node] = values[node.args[0]].shape[node.args[1]]
            elif all(source in known for source in node.sources):
                known[node] = Interpreter([node], list(known), node)(*known.values())
            elif not graph.gives_several(node):
                call = Call(node, known)
                values[node] = call(values)
                step = step_for(call, values, generator)
                reaches[node] = step.reach(reaches)
                if isinstance(step, Step) and step.is_exact:
                    self._steps[node] = step
        if values[graph.output].shape[0] != 1:
            raise NoRule
        return reaches

    def _check(self, graph: Graph) -> None:
        """The steps were found on one image, so see that they hold for a batch."""
        generator = torch.Generator().manual_seed(1)
        canvases = torch.rand(3, *graph.input.shape[1:], generator=generator, device="cpu").to(graph.device)
        together = self._leaves_of(canvases)
        for node, alone in self._leaves_of(canvases[1:2]).items():
            if not torch.allclose(together[node][1:2].float(), alone.float(), 1e-4, 1e-5, equal_nan=True):
                raise NoRule(node)  # its first axis is not the batch
        index = torch.randint(canvases[0].numel(), (3,), generator=generator, device="cpu").to(graph.device)
        value = 1 - canvases.flatten(1).gather(1, index[:, None]).round()
        changed = canvases.flatten(1).scatter(1, index[:, None], value).view_as(canvases)
        expected = self.whole(changed) - self.whole(canvases)
        found = paste(self.changes(canvases, index[None], value.T)[0], index, self.windows, expected.shape[1:])
        if not torch.allclose(found, expected, 1e-4, 1e-5 * float(expected.abs().max().clamp(min=1))):
            raise NoRule


def paste(boxes: Tensor, index: Tensor, windows: list[np.ndarray], shape: tuple[int, ...]) -> Tensor:
    """Each proposal's box in a map of zeros. A box with fewer channels than the map begins at the index's channel."""
    height, width = map(len, windows)
    maps = boxes.new_zeros((len(boxes), *shape))
    for own, box, place in zip(maps, boxes, index.tolist(), strict=True):
        if place >= 0:
            channel = place // (height * width) if len(box) < len(own) else 0
            (top, bottom), (left, right) = windows[0][place // width % height], windows[1][place % width]
            own[channel : channel + len(box), top:bottom, left:right] = box[:, : bottom - top, : right - left]
    return maps


def _windows_of(reach: Reach, shape: tuple[int, ...], canvas: tuple[int, ...]) -> list[np.ndarray]:
    """For each axis and canvas coordinate, the range of the output that it can change."""
    reach = reach.view(2, 2, *shape).cpu()
    by_axis = (reach[0].amin((1, 3)).numpy(), reach[1].amin((1, 2)).numpy())
    lines = (np.arange(size)[:, None] for size in canvas)
    return [ranges_of((first <= p) & (minus_last <= -p)) for (first, minus_last), p in zip(by_axis, lines, strict=True)]


def ranges_of(touched: np.ndarray) -> np.ndarray:
    """For each row, [low, high) around its true values, or [0, 0)."""
    bounds = np.stack([touched.argmax(1), touched.shape[1] - touched[:, ::-1].argmax(1)], 1)
    return np.asarray(bounds * touched.any(1, keepdims=True), np.int32)
