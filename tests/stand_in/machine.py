"""The state of the stand-in devices. A tensor is on one if its storage holds an `Allocation`."""

import collections
import contextlib
import warnings

import torch


class Machine:
    def __init__(self):
        self.reset()

    def reset(self):
        self.memory, self.capability = 80 * 2**30, (9, 0)  # of each card
        self.current = 0
        self.allocated, self.peak = [0, 0], [0, 0]
        self.counts = collections.Counter()  # of waits, captures, replays, and the launches of each kernel
        self.capture = None  # the graph that is being recorded
        self.warns_of_waits = 0
        self.destination = None  # the card of tensors that are made from nothing
        self.moving = False  # whether an operation's result goes there too

    @contextlib.contextmanager
    def having(self, **values):
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    def wait(self, cause):
        self.counts["waits"] += 1
        if self.capture:
            raise RuntimeError(f"operation not permitted when stream is capturing: {cause}")
        if self.warns_of_waits:
            warnings.warn(f"called a synchronizing CUDA operation: {cause}", stacklevel=2)

    def enqueue(self, card, work):
        """Do it now or, during a capture, at each replay."""
        if not self.capture:
            return work()
        if card != self.capture.card:
            raise RuntimeError(f"work on cuda:{card} would be left out of a graph on cuda:{self.capture.card}")
        return self.capture.work.append(work)


machine = Machine()


class Allocation:
    def __init__(self, card, size):
        self.card, self.size, self.allocated = card, 0, machine.allocated
        if self.allocated[card] + size > machine.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes on cuda:{card}")
        self.size = size
        self.allocated[card] += size
        machine.peak[card] = max(machine.peak[card], self.allocated[card])

    def __del__(self):
        self.allocated[self.card] -= self.size


def _storage(tensor):
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage() if tensor.layout is torch.strided else None
    return None


def card_of(tensor):
    """None on the CPU."""
    allocation = getattr(_storage(tensor), "allocation", None)
    return allocation and allocation.card


def place(tensor, card):
    if card is not None and card_of(tensor) is None and (storage := _storage(tensor)) is not None:
        storage.allocation = Allocation(card, storage.nbytes())
    return tensor


def card_named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return None
    return machine.current if device.index is None else device.index


@contextlib.contextmanager
def unwatched():
    """Plain torch, on the CPU that really holds the tensors."""
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        yield
