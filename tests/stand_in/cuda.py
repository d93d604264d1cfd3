"""`torch.cuda` as this project sees it. Libraries, torch among them, still see that there is no GPU."""

import contextlib
import sys
import types
from pathlib import Path

import torch

from .machine import card_named, card_of, machine, unwatched

_ROOT = str(Path(__file__).parents[2])


class Graph:
    def replay(self):
        machine.counts["replays"] += 1
        with unwatched(), torch.no_grad():
            for work in self.work:
                work()


@contextlib.contextmanager
def _capture(graph, stream=None, **_):
    graph.card, graph.work = (stream or Stream()).device.index, []
    machine.counts["captures"] += 1
    with machine.having(capture=graph):
        yield


class Stream:
    cuda_stream = 1

    def __init__(self, device="cuda"):
        self.device = torch.device("cuda", card_named(device))

    def wait_stream(self, other):
        pass

    def synchronize(self):
        machine.wait("synchronize")


def _on_card(card):
    return contextlib.nullcontext() if card is None else machine.having(current=card)


_FUNCTIONS = {
    "is_available": lambda: True,
    "is_initialized": lambda: False,  # so that no generator of a card is asked for
    "device_count": lambda: len(machine.allocated),
    "current_device": lambda: machine.current,
    "set_device": lambda device: setattr(machine, "current", card_named(device)),
    "device": lambda device: _on_card(card_named(device)),
    "device_of": lambda tensor: _on_card(card_of(tensor)),
    "get_device_name": lambda device=None: "stand-in",
    "get_device_capability": lambda device=None: machine.capability,
    "get_device_properties": lambda device: types.SimpleNamespace(total_memory=machine.memory),
    "mem_get_info": lambda device: (machine.memory - machine.allocated[card_named(device)], machine.memory),
    "memory_allocated": lambda device: machine.allocated[card_named(device)],
    "memory_reserved": lambda device: machine.allocated[card_named(device)],
    "max_memory_allocated": lambda device: machine.peak[card_named(device)],
    "empty_cache": lambda: None,
    "synchronize": lambda device=None: machine.wait("synchronize"),
    "get_sync_debug_mode": lambda: machine.warns_of_waits,
    "set_sync_debug_mode": lambda mode: setattr(machine, "warns_of_waits", mode),
    "Stream": Stream,
    "current_stream": Stream,
    "ExternalStream": lambda pointer, device: Stream(device),
    "stream": lambda stream: _on_card(stream.device.index),
    "set_stream": lambda stream: None,
    "CUDAGraph": Graph,
    "graph": _capture,
}


class Cuda(types.ModuleType):
    def __init__(self, real):
        super().__init__(real.__name__)
        self._real = real

    def __getattr__(self, name):
        caller = sys._getframe(1).f_code.co_filename
        ours = caller.startswith(_ROOT) and "site-packages" not in caller
        return _FUNCTIONS[name] if ours and name in _FUNCTIONS else getattr(self._real, name)
