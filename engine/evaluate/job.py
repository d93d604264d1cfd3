"""What a back end needs to know about the run that it will serve."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ..errors import SpoofError
from ..graph.from_torch import export, simplified_graph
from ..graph.nodes import Graph
from ..integers import whole_number
from ..logs import logger
from ..models.classifier import Classifier
from ..models.modes import arithmetic, own_hooks, tensors_of
from ..models.network import Network
from ..models.onnx import OnnxModel
from .protocol import MAX_DEPTH
from .vit.plan import TokenPlan, make_token_plan


@dataclass
class Job:
    """Use it inside `evaluating(classifier.model)`."""

    classifier: Classifier
    device: torch.device
    rows: int
    steps: int
    batch_size: int | None = None
    speculation: int | None = None
    screened: bool = False
    whole_images: bool = False  # each query is a new image, not a change of one value
    has_objective: bool = False  # something other than the target's log-odds is climbed
    probe_queries: int = 0  # images scored to check and time back ends
    in_flight: int = 1  # the batch of the evaluator that was built last

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            self.batch_size = whole_number("batch_size", self.batch_size, 1, 2**20)
        if self.speculation is not None:
            self.speculation = whole_number("speculation", self.speculation, 1, MAX_DEPTH)
            if self.speculation > (self.batch_size or MAX_DEPTH):
                raise SpoofError(f"speculation={self.speculation} needs a batch_size at least as large")

    @functools.cached_property
    def network(self) -> Network:
        """The user's model in fp32, on the job's device."""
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
        return simplified_graph(self.program)

    @functools.cached_property
    def token_plan(self) -> TokenPlan | None:
        """If the model is a vision transformer."""
        return make_token_plan(self.graph, self.classifier.mean, self.classifier.std)

    def blank(self, count: int) -> Tensor:
        return torch.zeros((count, *self.classifier.input_shape), dtype=torch.float32, device=self.device)

    def plain_logits(self, images: Tensor) -> Tensor:
        """The truth that results report and that fast paths are checked against."""
        while True:
            size = self.batch_size or self.dense_batch(torch.float32)
            try:
                with arithmetic(self.device):
                    parts = (self.classifier.normalise(part.to(self.device)) for part in images.split(size))
                    return torch.cat([self.network(part).clone() for part in parts])
            except torch.OutOfMemoryError:
                self.in_flight = min(size, len(images))
                self.shrink()

    def shrink(self) -> None:
        """After running out of memory: halve the batch that did."""
        size = min(self.in_flight, self.batch_size or self.in_flight) // 2
        if size < (self.speculation or 1):
            raise SpoofError(f"{self.device} has too little free memory to run {self.classifier.name} at all")
        logger.warning("Out of memory on %s: going on with batches of %d.", self.device, size)
        self.batch_size = size

    @functools.cached_property
    def weight_bytes(self) -> int:
        return sum(4 * tensor.numel() for tensor in tensors_of(self.network))

    @functools.cached_property
    def multiply_adds(self) -> int:
        """Of one image's forward pass."""
        counted = 0
        if isinstance(self.classifier.model, nn.Module):
            with FlopCounterMode(display=False) as counter:
                self.network(self.blank(1))
            self.probe_queries += 1
            counted = counter.get_total_flops() // 2
        return counted or 3_000 * math.prod(self.classifier.input_shape)  # LeNet's ratio, if we cannot count

    @functools.cached_property
    def overhead(self) -> float:
        """The fixed cost of a dense pass, in images.

        It is counted and not timed, so that one call always takes the same batch sizes and so rounds alike.
        """
        if self.device.type == "cuda":
            return 2e11 / self.multiply_adds
        # A linear layer reads each weight from memory for one use an image.
        streamed = sum(part.weight.numel() for part in self.network.modules() if type(part) is nn.Linear)
        return (2e7 + 16 * streamed) / self.multiply_adds

    def burst(self, batch: int) -> int:
        """Dense passes between two looks from the host: enough to hide a look, and no more."""
        passes = 100 * self.overhead / batch if self.device.type == "cuda" else self.overhead
        return max(1, min(round(passes), 32))

    def dense_batch(self, dtype: torch.dtype) -> int:
        """A batch that hides the overhead, and no larger: on a CPU, small batches stay in the cache."""
        per_image = 64 * dtype.itemsize * math.prod(self.classifier.input_shape)  # VGG-16 peaks at 43
        if self.device.type == "cuda":
            room = torch.cuda.get_device_properties(self.device).total_memory // 2
            return max(1, min(1024, room // per_image))
        wanted = max(2 * torch.get_num_threads(), 2 ** round(math.log2(min(32 * self.overhead, 256))))
        if isinstance(self.classifier.model, OnnxModel):
            wanted = max(wanted, self.classifier.model.fixed_batch or 1)
        return max(1, min(int(wanted), 2**32 // per_image))
