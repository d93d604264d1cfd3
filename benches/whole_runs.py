"""Whole `spoof run` commands, start-up and probing included: is `auto` ever behind a dense back end?

python -m benches.whole_runs
"""

import argparse
import subprocess
import sys
import tempfile
import time

from tabulate import tabulate

from engine import Result

# Models that nothing was tuned on, with steps for 8 targets that take ONNX Runtime about ten seconds.
RUNS = {
    "lenet": 30_000,
    "timm/mobilenetv2_100.ra_in1k": 700,
    "timm/mobilenetv3_large_100.ra_in1k": 700,
    "timm/efficientnet_b0.ra_in1k": 400,
    "regnet_y_400mf:random": 600,
    "timm/convnext_tiny.fb_in1k": 60,
}
RIVALS = ("onnx", "eager", "compile")


def time_command(model: str, steps: int, backend: str, limit: float | None) -> tuple[float, str] | None:
    """Its seconds and the path that ran, or None if it ran past the limit."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["-T", str(steps), "--targets", "0-7", "--backend", backend, "--out", folder]
        began = time.perf_counter()
        try:
            subprocess.run(
                [sys.executable, "-m", "engine", "run", model, *options],
                capture_output=True,
                check=True,
                timeout=limit,
            )
        except subprocess.TimeoutExpired:
            return None
        return time.perf_counter() - began, Result.load(folder).config["backend"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(RUNS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the steps")
    parser.add_argument("--rivals", nargs="+", default=RIVALS)
    given = parser.parse_args()
    table = []
    for model in given.models:
        steps = round(RUNS.get(model, 500) * given.scale)
        own = time_command(model, steps, "auto", None)
        assert own
        limit = 1.05 * own[0]  # a rival that is slower than this has lost
        rivals = [time_command(model, steps, backend, limit) for backend in given.rivals]
        cells = [f"{rival[0]:.1f}" if rival else f"over {limit:.1f}" for rival in rivals]
        table.append([model, 8 * steps, f"{own[0]:.1f} ({own[1]})", *cells])
    print(tabulate(table, ["seconds", "queries", "auto", *given.rivals], disable_numparse=True))


if __name__ == "__main__":
    main()
