"""An ONNX file as a graph of what its `Network` computes: normalised N×C×H×W images in, logits out."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from ..errors import SpoofError
from ..graph.from_onnx.layout import TO_LAST
from ..graph.from_onnx.reader import REWRITES, Reader
from ..graph.from_onnx.tracer import Tracer, aten
from ..graph.interpreter import Interpreter
from ..graph.nodes import Graph, Node
from ..graph.simplify import folded
from .modes import CPU, arithmetic
from .onnx import OnnxModel
from .outputs import Reading

_ANY_BATCH = 11  # at which a file with a free batch size is read: a number that few other axes are a multiple of
# The error allowed in the logits, as a share of their size.
_TOLERANCE = 1e-4
_WIDENED_TOLERANCE = 2e-2
CHECKED_IMAGES = 3


class _Classifier(Protocol):
    """What is needed of `Classifier`, which is itself built on this module."""

    model: Callable[..., Any]
    input_shape: tuple[int, ...]

    @property
    def reading(self) -> Reading: ...

    def normalise(self, images: Tensor) -> Tensor: ...

    def network(self, device: torch.device) -> Callable[[Tensor], Tensor]: ...


def read_network(classifier: _Classifier, device: torch.device, for_gradients: bool) -> Graph:
    """It is checked against ONNX Runtime. `for_gradients`, nothing in it is rounded to 8 or 16 bits."""
    model = classifier.model
    assert isinstance(model, OnnxModel)
    tracer = Tracer(model.fixed_batch or _ANY_BATCH, classifier.input_shape, REWRITES)
    reader = Reader(model.graph.model, model.path.parent, tracer, widens=for_gradients)
    images = _as_stored(tracer, model, rounds=not for_gradients)
    scores = reader.read({model.graph.inputs[0].name: images}, str(classifier.reading.key))
    graph = folded(tracer.graph(_as_logits(tracer, scores, classifier.reading), device))
    _check(graph, classifier, _WIDENED_TOLERANCE if reader.widened or model.dtype is torch.float16 else _TOLERANCE)
    return graph


def _as_stored(tracer: Tracer, model: OnnxModel, rounds: bool) -> Node:
    """The images in the file's range and layout, as `OnnxModel` hands them over."""
    tracer.origin = model.graph.inputs[0].name
    x = tracer.input
    if model.dtype is torch.uint8:
        x = tracer.call(aten.mul.Tensor, x, 255.0)
        x = tracer.call(aten.round.default, x) if rounds else x
    elif model.dtype is torch.float16 and rounds:
        x = tracer.call(aten.to.dtype, tracer.call(aten.to.dtype, x, torch.float16), torch.float32)
    example = torch.empty(tracer.sizes(x), device="meta")
    x = tracer.permute(x, TO_LAST) if model.layout.channels_last else x
    return tracer.reshape(x, model.as_stored(example).shape)


def _as_logits(tracer: Tracer, scores: Node, reading: Reading) -> Node:
    def to_logits(rows: Tensor) -> Tensor:
        return reading.logits({reading.key: rows}, rows.shape[0])

    rows = tracer.reshape(scores, [tracer.batch, torch.Size(tracer.sizes(scores)).numel() // tracer.batch])
    return rows if reading.kind == "logits" and rows.shape[1] > 1 else tracer.call(to_logits, rows)


def _check(graph: Graph, classifier: _Classifier, tolerance: float) -> None:
    shape = (CHECKED_IMAGES, *classifier.input_shape)
    levels = torch.randint(256, shape, generator=torch.Generator().manual_seed(0), device=CPU)
    levels[0] //= 16  # a dark image, as a climb begins with
    images = classifier.normalise(levels.float() / 255)
    truth = classifier.network(CPU)(images).double().nan_to_num(0, 0, 0)
    with torch.no_grad(), arithmetic(graph.device):
        logits = Interpreter(graph.nodes, [graph.input], graph.output)(images.to(graph.device))
    error = float((logits.to(CPU).double().nan_to_num(0, 0, 0) - truth).norm() / truth.norm().clamp(min=1e-30))
    if not error <= tolerance:
        raise SpoofError(
            f"the graph that was read from it differs from ONNX Runtime by {error:.2g} of the logits' size"
        )
