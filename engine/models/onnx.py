"""ONNX models, run by ONNX Runtime on torch's memory."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import SpoofError, reported_as, require
from ..pixels import cast_values
from .modes import CPU
from .onnx_graph import OnnxGraph
from .onnx_input import Layout, find_layout, is_blue_first

_TYPES: dict[str, tuple[torch.dtype, Any]] = {
    "tensor(float)": (torch.float32, np.float32),
    "tensor(double)": (torch.float64, np.float64),
    "tensor(float16)": (torch.float16, np.float16),
    "tensor(uint8)": (torch.uint8, np.uint8),
}
_NUMPY_TYPES = dict(_TYPES.values())
NO_CUDA_PROVIDER = 'ONNX Runtime has no CUDA provider: install the onnx-gpu extra, or use device="cpu"'


class OnnxModel:
    """Once it is arranged, it takes N×C×H×W floats in RGB, whatever batch size, layout and type the file asks for."""

    layout: Layout

    def __init__(self, path: Path, device: torch.device = CPU, tf32: bool = False, shares_cores: bool = False) -> None:
        """`shares_cores` is for a caller whose own threads work between runs."""
        self.path = path
        self.graph = OnnxGraph(path)
        self.class_labels = self.graph.class_labels()
        self.outputs = self.graph.output_names()
        self.graph.unzip_maps()
        self.operations, self.logits_of = self.graph.expose_logits()
        self._open(device, tf32, shares_cores)
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or not 1 <= len(inputs[0].shape) <= 4 or inputs[0].type not in _TYPES:
            found = ", ".join(f"{entry.type} {entry.shape}" for entry in inputs)
            raise SpoofError(f"{path.name} must take one float or uint8 batch of images, not {found}")
        self._input = inputs[0].name
        self.dtype = _TYPES[inputs[0].type][0]
        self._drops_batch: set[str] = set()  # the outputs that have no batch axis

    def arrange(self, shape: tuple[int, ...] | None, channels_last: bool | None = None) -> "OnnxModel":
        """Settle how an image of this shape, if one is given, goes into the file's input."""
        first_time = not hasattr(self, "layout")
        if not first_time and channels_last is None:
            channels_last = self.layout.channels_last
        self.layout = find_layout(self.graph, self.path.name, shape, channels_last)
        if first_time and is_blue_first(self.graph):
            if self.layout.axes != 3 or (channels := self.layout.shape[0] or 3) not in (3, 4):
                raise SpoofError(f"{self.path.name} states BGR pixels, but its input has no axis of such channels")
            channel_axis = (2 if self.layout.channels_last else 0) + self.layout.has_batch
            self.graph.swap_red_and_blue(channel_axis, channels)
            self._open(self.device, tf32=False, shares_cores=False)
        return self

    def reopened(self, device: torch.device, tf32: bool, shares_cores: bool) -> "OnnxModel":
        """The same model, in a session of its own."""
        twin = copy.copy(self)
        twin._open(device, tf32, shares_cores)
        return twin

    @property
    def fixed_batch(self) -> int | None:
        return self.layout.fixed_batch

    def limit_batch(self, size: int) -> None:
        """For a file that declares a free batch size, but cannot take one."""
        self.layout = self.layout._replace(fixed_batch=self.fixed_batch or size)

    def allocate(self, count: int, shape: tuple[int, ...]) -> Tensor:
        """An N×C×H×W batch in the file's layout and type, with room for whole fixed-size batches."""
        count += -count % (self.fixed_batch or 1)
        layout = torch.channels_last if self.layout.channels_last else torch.contiguous_format
        return torch.empty((count, *shape), dtype=self.dtype, device=self.device, memory_format=layout).zero_()

    def bind(self, batch: Tensor, output: str, scores: Tensor) -> Callable[[], None]:
        """A call that runs the model on a batch from `allocate` and writes that output into `scores`."""
        size = self.fixed_batch or len(batch)
        place = (self.device.type, self.device.index or 0)
        drops_batch = size == 1 and output in self._drops_batch
        answers = [rows[0] if drops_batch else rows for rows in scores.split(size)]
        parts = list(zip(map(self.as_stored, batch.split(size)), answers, strict=True))

        def bound(images: Tensor, rows: Tensor) -> Any:
            binding = self._session.io_binding()
            binding.bind_input(self._input, *place, _NUMPY_TYPES[images.dtype], images.shape, images.data_ptr())
            binding.bind_output(output, *place, _NUMPY_TYPES[rows.dtype], rows.shape, rows.data_ptr())
            return binding

        bindings = [bound(*part) for part in parts]

        def run() -> None:
            if self._stream:
                # An input that a node reads on the CPU is copied there when it is bound, and not by a run.
                torch.cuda.current_stream(self.device).synchronize()
                bindings[:] = [bound(*part) for part in parts]
            for binding in bindings:
                self._session.run_with_iobinding(binding, self._options)
            if self._stream:
                torch.cuda.current_stream(self.device).wait_stream(self._stream)

        return run

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        batch = self.allocate(len(images), images.shape[1:]).cpu()
        batch[: len(images)] = cast_values(images.detach(), self.dtype)
        size = self.fixed_batch or len(batch)
        names = [entry.name for entry in self._session.get_outputs()]
        feeds = [{self._input: self.as_stored(part).contiguous().numpy()} for part in batch.split(size)]
        answers = [self._session.run(None, feed) for feed in feeds]
        outputs = {}
        for name, pieces in zip(names, zip(*answers, strict=True), strict=True):
            if not (isinstance(pieces[0], np.ndarray) and pieces[0].dtype.kind in "fiu"):
                continue
            if pieces[0].shape[:1] == (size,):
                outputs[name] = torch.from_numpy(np.concatenate(pieces))[: len(images)]
            elif size == 1:
                self._drops_batch.add(name)
                outputs[name] = torch.from_numpy(np.stack(pieces))
        return outputs

    def as_stored(self, batch: Tensor) -> Tensor:
        """A view of one run's batch from `allocate`."""
        stored = batch.permute(0, 2, 3, 1) if self.layout.channels_last else batch
        if self.layout.axes < 3:
            stored = stored.flatten(1) if self.layout.axes == 1 else stored[:, 0]
        return stored if self.layout.has_batch else stored[0]

    def files(self) -> list[Path]:
        """The model's file and those of its external weights."""
        return [self.path, *sorted(self.path.parent / name for name in self.graph.external_files())]

    def _open(self, device: torch.device, tf32: bool, shares_cores: bool) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        runtime = require("onnxruntime", "onnx-gpu" if self._stream else "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # errors come back as exceptions
        options.add_session_config_entry("session.force_spinning_stop", str(int(shares_cores)))
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self.path.parent))
        self._options = runtime.RunOptions()
        providers: list[Any] = ["CPUExecutionProvider"]
        if self._stream:
            if not has_cuda_provider():
                raise SpoofError(NO_CUDA_PROVIDER)
            cuda = {"device_id": device.index, "user_compute_stream": self._stream.cuda_stream, "use_tf32": int(tf32)}
            providers.insert(0, ("CUDAExecutionProvider", {name: str(value) for name, value in cuda.items()}))
            # Streams are ordered by events, so the host need not wait.
            self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        source = self.graph.edited_bytes() or str(self.path)
        with reported_as(f"ONNX Runtime cannot load {self.path}"):
            self._session = runtime.InferenceSession(source, options, providers, enable_fallback=False)
        if self._stream and "CUDAExecutionProvider" not in self._session.get_providers():
            raise SpoofError("ONNX Runtime could not start its CUDA provider: check its CUDA and cuDNN versions")


def has_cuda_provider() -> bool:
    return "CUDAExecutionProvider" in require("onnxruntime", "onnx").get_available_providers()
