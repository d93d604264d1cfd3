"""`make gpu-rehearsal`: the whole of `make gpu-check`, at a small size, on the stand-in device."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import stand_in

with tempfile.TemporaryDirectory() as out:
    environment = stand_in.environment() | {"OUT": out, "SPOOF_CACHE": out}
    subprocess.run([sys.executable, "-m", "benches.gpu_check", "--small"], env=environment, check=True)
    figures = json.loads(Path(out, "figures.json").read_text())

assert [name for name, check in figures["checks"].items() if check["verdict"] != "ok"] == ["compute-sanitizer"]
first = figures["benches/small_models.py:cnn, untuned"]
assert first["path"] == "delta fp16"
assert first["queries_per_second"] > 0
assert first["proposals_checked"] > 0
assert first["lost_gain"] < 0.001
