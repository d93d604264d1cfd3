"""ONNX models, run by ONNX Runtime on torch's memory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import SpoofError, cause_of, require
from ..kernels.pixel import cast_values
from .modes import CPU

_TYPES: dict[str, tuple[torch.dtype, Any]] = {
    "tensor(float)": (torch.float32, np.float32),
    "tensor(double)": (torch.float64, np.float64),
    "tensor(float16)": (torch.float16, np.float16),
    "tensor(uint8)": (torch.uint8, np.uint8),
}
_NUMPY_TYPES = dict(_TYPES.values())
_MAX_CHANNELS = 4  # in telling NHWC from NCHW


class OnnxModel:
    """Takes N×C×H×W floats, whatever batch size, layout and type the file asks for."""

    def __init__(self, path: Path, device: torch.device = CPU, tf32: bool = False, shares_cores: bool = False) -> None:
        """`shares_cores` is for a caller whose own threads work between runs."""
        self.path, self.device = path, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._session = _open_session(path, device, self._stream, tf32, shares_cores)
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _TYPES:
            found = ", ".join(f"{entry.type} {entry.shape}" for entry in inputs)
            raise SpoofError(f"{path.name} must take one 4-D float or uint8 batch of images, not {found}")
        self._input = inputs[0].name
        self.dtype = _TYPES[inputs[0].type][0]
        sizes = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]
        self.fixed_batch, first, _, last = sizes
        self.channels_last = bool(last and (first is None or last < first) and last <= _MAX_CHANNELS)
        self.sizes = (sizes[3], sizes[1], sizes[2]) if self.channels_last else tuple(sizes[1:])
        self._outputs = [entry.name for entry in self._session.get_outputs()]
        self._options = require("onnxruntime", "onnx").RunOptions()
        if self._stream:  # streams are ordered by events, so the host need not wait
            self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def allocate(self, count: int, shape: tuple[int, ...]) -> Tensor:
        """An N×C×H×W batch in the file's layout and type, with room for whole fixed-size batches."""
        count += -count % (self.fixed_batch or 1)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return torch.empty((count, *shape), dtype=self.dtype, device=self.device, memory_format=layout).zero_()

    def bind(self, batch: Tensor, output: str, scores: Tensor) -> Callable[[], None]:
        """A call that runs the model on a batch from `allocate` and writes that output into `scores`."""
        size = self.fixed_batch or len(batch)
        place = (self.device.type, self.device.index or 0)
        parts = list(zip(self._as_stored(batch).split(size), scores.split(size), strict=True))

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
        parts = self._as_stored(batch).split(self.fixed_batch or len(batch))
        answers = [self._session.run(None, {self._input: part.contiguous().numpy()}) for part in parts]
        return {
            name: torch.from_numpy(np.concatenate(pieces))[: len(images)]
            for name, pieces in zip(self._outputs, zip(*answers, strict=True), strict=True)
            if isinstance(pieces[0], np.ndarray) and pieces[0].dtype.kind in "fiu" and pieces[0].ndim
        }

    def graph(self) -> Any:
        return require("onnx", "onnx").load(self.path, load_external_data=False).graph

    def files(self) -> list[Path]:
        """The model's file and those of its external weights."""
        entries = (entry for weight in self.graph().initializer for entry in weight.external_data)
        return [self.path, *sorted({self.path.parent / e.value for e in entries if e.key == "location"})]

    def ends_in_sigmoid(self, output: str) -> bool | None:
        makers = {name: node for node in self.graph().node for name in node.output}
        node = makers.get(output)
        while node and node.op_type in ("Reshape", "Squeeze", "Flatten", "Identity", "Cast"):
            node = makers.get(node.input[0])
        known = {"Sigmoid": True, "Gemm": False, "MatMul": False, "Add": False, "Conv": False}
        return known.get(node.op_type) if node else None

    def _as_stored(self, batch: Tensor) -> Tensor:
        return batch.permute(0, 2, 3, 1) if self.channels_last else batch


def has_cuda_provider() -> bool:
    return "CUDAExecutionProvider" in require("onnxruntime", "onnx").get_available_providers()


def _open_session(
    path: Path, device: torch.device, stream: torch.cuda.Stream | None, tf32: bool, shares_cores: bool
) -> Any:
    runtime = require("onnxruntime", "onnx-gpu" if stream else "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors come back as exceptions
    options.add_session_config_entry("session.force_spinning_stop", str(int(shares_cores)))
    providers: list[Any] = ["CPUExecutionProvider"]
    if stream:
        if not has_cuda_provider():
            raise SpoofError('ONNX Runtime has no CUDA provider: install the onnx-gpu extra, or use device="cpu"')
        cuda = {"device_id": device.index, "user_compute_stream": stream.cuda_stream, "use_tf32": int(tf32)}
        providers.insert(0, ("CUDAExecutionProvider", {name: str(value) for name, value in cuda.items()}))
    try:
        session = runtime.InferenceSession(str(path), options, providers, enable_fallback=False)
    except Exception as error:
        raise SpoofError(f"ONNX Runtime cannot load {path}: {cause_of(error)}") from error
    if stream and "CUDAExecutionProvider" not in session.get_providers():
        raise SpoofError("ONNX Runtime could not start its CUDA provider: check its CUDA and cuDNN versions")
    return session
