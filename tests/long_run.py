"""Runs for the checkpoint tests, and one that gets killed."""

import os
import signal

import torch
from networks import small_classifier

import engine
from engine import store
from engine.attacks.spoof import state as spoof_state

SLICE = 32
ATTACKS = {
    "eager": lambda model, size=200, **options: engine.spoof(model, size, backend="eager", batch_size=4, **options),
    "delta": lambda model, size=200, **options: engine.spoof(model, size, backend="delta", batch_size=4, **options),
    "direct": lambda model, size=200, **options: engine.direct_fool(model, 9, size // 5, batch_size=4, **options),
    "cppn": lambda model, size=200, **options: engine.cppn_fool(model, 9, size // 5, batch_size=4, **options),
}


def doomed(attack, folder, how, count):
    """Send this process a signal at its `count`th look, or SIGKILL halfway through its `count`th write."""
    calls, save_file = iter(range(1, 10**9)), store.save_file

    def half_written(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if next(calls) == count:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    def look(_):
        if how != "write" and next(calls) == count:
            os.kill(os.getpid(), getattr(signal, how))

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    spoof_state.SLICE = SLICE
    torch.set_num_threads(1)
    if how == "write":
        store.save_file = half_written
    checkpoint = engine.Checkpoint(folder, every=0 if how in ("write", "SIGKILL") else 1000)
    ATTACKS[attack](small_classifier(), device="cpu", checkpoint=checkpoint, callback=look, callback_every=0)
