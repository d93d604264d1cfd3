"""Dense runtimes. Each owns a batch in the model's own layout and type, and runs the model on it."""

import contextlib
import tempfile
import types
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import SpoofError, require
from ..graph.from_torch import export
from ..logs import suppressed_logs
from ..models.network import Network
from ..models.onnx import OnnxModel
from ..models.outputs import Reading
from .job import Job

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Runtime(ABC):
    batch: Tensor  # N×C×H×W by shape, whatever its layout in memory
    capturable = False
    one_shape = False  # it runs its whole batch, however few images are asked for

    @abstractmethod
    def __init__(self, job: Job, precision: str, capacity: int) -> None: ...

    @abstractmethod
    def __call__(self, count: int) -> Tensor:
        """The logits of the batch's first `count` images, valid until the next call."""


class EagerRuntime(Runtime):
    def __init__(self, job: Job, precision: str, capacity: int) -> None:
        self.network: Callable[[Tensor], Tensor] = _network_for(job, DTYPES[precision])
        self.batch = job.model.blank(capacity).to(DTYPES[precision])
        self.capturable = job.model.is_module and not job.model.hooked
        if job.model.is_module:
            with contextlib.suppress(RuntimeError):  # a model that calls `view` needs the usual layout
                self.network(self.batch[:2].contiguous(memory_format=torch.channels_last))
                self.batch = self.batch.contiguous(memory_format=torch.channels_last)
            job.model.probe_queries += min(capacity, 2)

    def __call__(self, count: int) -> Tensor:
        return self.network(self.batch[:count])


class CompiledRuntime(EagerRuntime):
    one_shape = True

    def __init__(self, job: Job, precision: str, capacity: int) -> None:
        super().__init__(job, precision, capacity)
        self.network = compiled(self.network, freezing=True)
        self(capacity)

    def __call__(self, count: int) -> Tensor:
        return self.network(self.batch)[:count]


class OnnxRuntime(Runtime):
    def __init__(self, job: Job, precision: str, capacity: int) -> None:
        given = job.model.classifier.model
        tf32 = precision == "tf32"
        if isinstance(given, OnnxModel):
            as_loaded = job.device.type == "cpu" and not _shares_cores(job)
            self._model = given if as_loaded else given.reopened(job.device, tf32, _shares_cores(job))
            self._reading = job.model.classifier.reading
        else:
            self._model = _export_to_onnx(job, DTYPES[precision], tf32)
            self._reading = Reading("logits", "logits")
        self.batch = self._model.allocate(capacity, job.model.classifier.input_shape)
        self._output = str(self._reading.key)
        sample = self._model(job.model.blank(1))[self._output]
        self._scores = sample.new_empty((len(self.batch), *sample.shape[1:]), device=job.device)
        self._runs: dict[int, Callable[[], None]] = {}

    def __call__(self, count: int) -> Tensor:
        if count not in self._runs:
            padded = count + -count % (self._model.fixed_batch or 1)
            self._runs[count] = self._model.bind(self.batch[:padded], self._output, self._scores[:padded])
        self._runs[count]()
        return self._reading.logits({self._output: self._scores[:count]}, count)


def compiled(function: Callable[..., Tensor], freezing: bool) -> Callable[..., Tensor]:
    """`torch.compile` for one shape, with its global settings held only while it compiles."""
    from torch._inductor import config

    # Dynamo caches by code object and gives up after eight variants, so each use gets its own.
    call = torch.compile(types.FunctionType(_call.__code__.replace(), _call.__globals__), dynamic=False)
    shapes = set()

    def run(*tensors: Tensor) -> Tensor:
        with contextlib.ExitStack() as scope:
            if tensors[0].shape not in shapes:
                shapes.add(tensors[0].shape)
                scope.enter_context(config.patch(freezing=freezing))
                scope.enter_context(suppressed_logs())
            output: Tensor = call(function, *tensors)
        return output

    return run


def _call(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    return function(*tensors)


def _network_for(job: Job, dtype: torch.dtype) -> Network:
    if dtype is torch.float32:
        return job.model.network
    network = job.model.classifier.network(job.device, dtype, private=True)
    # Logits in half precision would move in steps of 0.008, more than most late gains: keep the head in fp32.
    heads = [name for name, part in network.named_modules() if type(part) is nn.Linear][-1:]
    for name in heads:
        head: Any = network.get_submodule(name).float()
        head.load_state_dict(job.model.network.get_submodule(name).state_dict(), assign=True)
        head.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(),))
    with contextlib.suppress(RuntimeError):  # 3-D convolutions have no such layout
        network.to(memory_format=torch.channels_last)
    try:
        network(job.model.blank(1).to(dtype))
    except RuntimeError:  # the last linear layer feeds others
        return job.model.classifier.network(job.device, dtype)
    return network


def _shares_cores(job: Job) -> bool:
    return job.whole_images or job.shares_cores


def _export_to_onnx(job: Job, dtype: torch.dtype, tf32: bool) -> OnnxModel:
    if dtype is torch.bfloat16:
        raise SpoofError("the onnx back end has no bf16")
    for package in ("onnxruntime", "onnxscript"):
        require(package, "onnx-gpu" if job.device.type == "cuda" else "onnx")
    exact = dtype is torch.float32
    program = job.model.program if exact else export(_network_for(job, dtype), job.model.blank(2).to(dtype))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, suppressed_logs():
        path = Path(folder) / "model.onnx"
        torch.onnx.export(program, f=path, output_names=["logits"], dynamo=True, verbose=False)
        return OnnxModel(path, job.device, tf32, _shares_cores(job)).arrange(job.model.classifier.input_shape, False)
