"""Two stand-in CUDA devices, for a machine that has none. docs/development.md says what they can show.

`with stand_in.cards() as machine:` serves one test. `stand_in.environment()` serves whole processes.
"""

import contextlib
import os
from pathlib import Path

import pytest
import torch

from . import libraries
from .cuda import Cuda
from .machine import machine
from .tensors import Calls, Operations


@contextlib.contextmanager
def cards():
    machine.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "cuda", Cuda(torch.cuda))
        libraries.adapt(patch)
        patch.setattr("engine.evaluate.choose.TRIAL_PROPOSALS", 12)  # each costs the interpreter a whole pass
        with Calls(), Operations():
            yield machine


def environment():
    """For a Python process, and those that it starts, to have the stand-in devices."""
    here = Path(__file__).parent
    paths = [here / "startup", here.parent, here.parent.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "TRITON_INTERPRET": "1"}
