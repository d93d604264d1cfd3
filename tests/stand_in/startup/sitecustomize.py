"""Python imports this as it starts, if this folder is on its path."""

import atexit
import contextlib
import json
import os
import tempfile
from pathlib import Path

import pytest
import stand_in
import stand_in.cupy

scope = contextlib.ExitStack()
machine = scope.enter_context(stand_in.cards())
folder = Path(scope.enter_context(tempfile.TemporaryDirectory()))
stand_in.cupy.install(scope.enter_context(pytest.MonkeyPatch.context()), folder)
atexit.register(scope.close)
if "STAND_IN_COUNTS" in os.environ:
    atexit.register(lambda: Path(os.environ["STAND_IN_COUNTS"]).write_text(json.dumps(machine.counts)))
