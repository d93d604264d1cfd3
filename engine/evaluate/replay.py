"""Run one step many times: on a GPU, as a CUDA graph."""

import functools
import warnings
from collections.abc import Callable

import torch

from ..errors import cause_of
from ..logs import logger
from .protocol import EditEvaluator

_WARM_UP = 3  # steps that compile kernels and let cuDNN plan, which a capture cannot do


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch's own is made once, on the first device that captures."""
    return torch.cuda.Stream(device)


class Replay[Output]:
    """`step` must keep its state in tensors that it updates in place. Its Python code runs only the first few times."""

    def __init__(self, step: Callable[[], Output], evaluator: EditEvaluator) -> None:
        self._step, self._evaluator = step, evaluator
        self._graph: torch.cuda.CUDAGraph | None = None
        self._calls = 0

    def __call__(self) -> Output:
        """The step's output, which the next call may overwrite."""
        self._calls += 1
        if self._calls == _WARM_UP + 1 and self._evaluator.capturable:
            self._graph = self._capture()
        if self._graph is not None:
            self._graph.replay()
        elif self._calls == _WARM_UP and self._evaluator.capturable:
            self._evaluator.capturable = not self._step_waits()
        else:
            self._output = self._step()
        return self._output

    def warm_up(self) -> int:
        """Run until steps take their final form, and return how many that took."""
        for _ in range(_WARM_UP + 1 if self._evaluator.capturable else 0):
            self()
        return self._calls

    def _step_waits(self) -> bool:
        """Take a step, and tell whether it waited for the device. A capture that met that would harm the process."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as heard:
            try:
                torch.cuda.set_sync_debug_mode("warn")
                self._output = self._step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return any("called a synchronizing" in str(warning.message) for warning in heard or ())

    def _capture(self) -> torch.cuda.CUDAGraph | None:
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, stream=_capture_stream(stream.device), capture_error_mode="thread_local"):
                self._output = self._step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # A capture runs nothing, so the climb is as it was.
            torch.cuda.set_stream(stream)
            self._evaluator.capturable = False
            logger.info("Steps cannot be replayed as a CUDA graph: %s", cause_of(error))
            return None
        return graph
