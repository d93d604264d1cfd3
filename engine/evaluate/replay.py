"""Run one step many times: on a GPU, as a CUDA graph."""

import logging
from collections.abc import Callable

import torch

from ..errors import cause_of
from .protocol import Evaluator

logger = logging.getLogger("engine")

_WARM_UP = 3  # steps that compile kernels and let cuDNN plan, which a capture cannot do


class Replay:
    """`step` must keep its state in tensors that it updates in place."""

    def __init__(self, step: Callable[[], object], evaluator: Evaluator) -> None:
        self._step, self._evaluator = step, evaluator
        self._graph: torch.cuda.CUDAGraph | None = None
        self._calls = 0

    def __call__(self) -> None:
        self._calls += 1
        if self._calls == _WARM_UP + 1 and self._evaluator.capturable:
            self._graph = self._capture()
        if self._graph is None:
            self._step()
        else:
            self._graph.replay()

    def warm_up(self) -> int:
        """Run until steps take their final form, and return how many that took."""
        for _ in range(_WARM_UP + 1 if self._evaluator.capturable else 1):
            self()
        return self._calls

    def _capture(self) -> torch.cuda.CUDAGraph | None:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # A capture runs nothing, so the climb is as it was.
            torch.cuda.set_stream(stream)
            self._evaluator.capturable = False
            logger.info("Steps cannot be replayed as a CUDA graph: %s", cause_of(error))
            return None
        return graph
