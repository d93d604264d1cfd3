"""A classifier on one device: its plain logits, and what back ends need to know of it, each worked out once."""

import functools
import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ..errors import SpoofError
from ..graph.from_torch import export, simplified_graph
from ..graph.interpreter import Interpreter
from ..graph.nodes import Graph
from ..logs import logger
from ..models.classifier import Classifier
from ..models.modes import arithmetic, own_hooks, tensors_of
from ..models.network import Network
from ..models.onnx import OnnxModel
from ..models.onnx_network import CHECKED_IMAGES, read_network
from ..models.onnx_work import Work, count_work

PerChannel = tuple[float, ...] | None


class PlacedModel:
    """Use it inside `evaluating(classifier.model)`."""

    def __init__(self, classifier: Classifier, device: torch.device) -> None:
        self.classifier, self.device = classifier, device
        self.is_module = isinstance(classifier.model, nn.Module)
        self.is_file = isinstance(classifier.model, OnnxModel)
        self.probe_queries = 0  # images scored to check and time back ends
        self._plain_batch: int | None = None  # set once a plain pass has run out of memory
        self._plans: dict[object, object] = {}

    @functools.cached_property
    def network(self) -> Network:
        """The user's model in fp32."""
        return self.classifier.network(self.device)

    @functools.cached_property
    def hooked(self) -> bool:
        """Whether the user's Python code must run at each pass, which no traced or replayed graph would do."""
        return isinstance(self.classifier.model, nn.Module) and bool(own_hooks(self.classifier.model))

    @functools.cached_property
    def program(self) -> torch.export.ExportedProgram:
        return export(self.network, self.blank(2))

    @functools.cached_property
    def graph(self) -> Graph:
        return self._read_file(for_gradients=False) if self.is_file else simplified_graph(self.program)

    @functools.cached_property
    def gradient_graph(self) -> Graph:
        return self._read_file(for_gradients=True) if self.is_file else self.graph

    @functools.cached_property
    def differentiable(self) -> Callable[[Tensor], Tensor]:
        """The network or, since ONNX Runtime gives no gradients, a file's graph."""
        if not self.is_file:
            return self.network
        graph = self.gradient_graph
        return Interpreter(graph.nodes, [graph.input], graph.output)

    def _read_file(self, for_gradients: bool) -> Graph:
        self.probe_queries += 2 * CHECKED_IMAGES
        return read_network(self.classifier, self.device, for_gradients)

    @property
    def extent(self) -> tuple[int, int]:
        """Its modules, and the bytes of its weights: what the time to set up a path grows with."""
        if isinstance(model := self.classifier.model, OnnxModel):
            return model.graph.count_layers(), sum(path.stat().st_size for path in model.files())
        return sum(1 for _ in self.network.modules()), sum(4 * tensor.numel() for tensor in tensors_of(self.network))

    def plan[Plan](self, planner: Callable[[Graph, PerChannel, PerChannel], Plan]) -> Plan:
        """What this planner makes of the graph and the normalisation."""
        if planner not in self._plans:
            self._plans[planner] = planner(self.graph, self.classifier.mean, self.classifier.std)
        return cast(Plan, self._plans[planner])

    def blank(self, count: int) -> Tensor:
        return torch.zeros((count, *self.classifier.input_shape), dtype=torch.float32, device=self.device)

    def logits(self, images: Tensor, batch_size: int) -> Tensor:
        while True:
            size = min(batch_size, self._plain_batch or batch_size)
            try:
                with arithmetic(self.device):
                    parts = (self.classifier.normalise(part.to(self.device)) for part in images.split(size))
                    return torch.cat([self.network(part).clone() for part in parts])
            except torch.OutOfMemoryError:
                self._plain_batch = self.halved(min(size, len(images)))

    def halved(self, batch_size: int, least: int = 1) -> int:
        """The batch to go on with, after this one ran out of memory."""
        if batch_size // 2 < least:
            raise SpoofError(f"{self.device} has too little free memory to run {self.classifier.name} at all")
        logger.warning("Out of memory on %s: going on with batches of %d.", self.device, batch_size // 2)
        return batch_size // 2

    @functools.cached_property
    def _work(self) -> Work:
        if isinstance(model := self.classifier.model, OnnxModel):
            return count_work(model, self.classifier.input_shape)
        if not self.is_module:
            return Work(0, 0)
        with FlopCounterMode(display=False) as counter:
            counter.mod_tracker.__exit__()  # its hooks fail on a view of a weight, such as a pool's learned query
            self.network(self.blank(1))
        self.probe_queries += 1
        linear_weights = sum(part.weight.numel() for part in self.network.modules() if type(part) is nn.Linear)
        return Work(counter.get_total_flops() // 2, linear_weights)

    @property
    def multiply_adds(self) -> int:
        """Of one image's forward pass. If we cannot count them, LeNet's ratio to the image is taken."""
        return self._work.multiply_adds or 3_000 * math.prod(self.classifier.input_shape)

    @functools.cached_property
    def overhead(self) -> float:
        """The fixed cost of a dense pass, in images.

        It is counted and not timed, so that one call always takes the same batch sizes and so rounds alike.
        """
        if self.device.type == "cuda":
            return 2e11 / self.multiply_adds
        # A linear layer reads each weight from memory for one use an image.
        return (2e7 + 16 * self._work.linear_weights) / self.multiply_adds

    @property
    def is_heavy(self) -> bool:
        """Whether it runs about as fast on one image a thread as on a whole batch."""
        return self.overhead < 0.05

    def burst(self, batch: int) -> int:
        """Dense passes between two looks from the host: enough to hide a look, and no more."""
        passes = 100 * self.overhead / batch if self.device.type == "cuda" else self.overhead
        return max(1, min(round(passes), 32))

    def usual_batch(self, dtype: torch.dtype = torch.float32) -> int:
        """One that hides the overhead of a dense pass, and no larger: on a CPU, small batches stay in the cache."""
        per_image = 64 * dtype.itemsize * math.prod(self.classifier.input_shape)  # VGG-16 peaks at 43
        if self.device.type == "cuda":
            room = torch.cuda.get_device_properties(self.device).total_memory // 2
            return max(1, min(1024, room // per_image))
        wanted = max(2 * torch.get_num_threads(), 2 ** round(math.log2(min(32 * self.overhead, 256))))
        if isinstance(self.classifier.model, OnnxModel):
            wanted = max(wanted, self.classifier.model.fixed_batch or 1)
        return max(1, min(int(wanted), 2**32 // per_image))
