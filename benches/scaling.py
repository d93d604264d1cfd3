"""How whole commands grow with T, targets and workers, and what supervision costs: python -m benches.scaling"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import engine

from .measured import keep

_MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
RESNET18, RESNET50 = "timm/resnet18.tv_in1k", "timm/resnet50.tv_in1k"


def timed_command(arguments: list[str], environment: dict[str, str] | None = None) -> tuple[float, int]:
    """Python's seconds and peak bytes on these arguments."""
    began = time.perf_counter()
    # By way of a small process, since Linux counts a parent's peak in its child's.
    output = subprocess.check_output([sys.executable, "-c", _MEASURED, sys.executable, *arguments], env=environment)
    return time.perf_counter() - began, 1024 * int(output)


def command(model: str, steps: int, targets: int, backend: str = "auto", workers: int = 0) -> float:
    """Keep the figures of one `spoof run`, and return its queries a second. Workers get a thread each."""
    launcher, environment = [], dict(os.environ)
    if workers:
        launcher += ["-m", "torch.distributed.run", f"--nproc-per-node={workers}", "--rdzv-backend=c10d"]
        launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        environment |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        options = ["-T", str(steps), "--targets", f"0-{targets - 1}", "--backend", backend, "--out", folder]
        whole, peak = timed_command([*launcher, "-m", "engine", "run", model, *options], environment)
        config = engine.Result.load(folder).config
    search: float = config["timings"]["search"]
    row = {"Model": model, "Back end": config["backend"], "T": steps, "Targets": targets, "Workers": workers or None}
    keep("growth", [row | {"Search, s": search, "Command, s": whole, "Peak GB": peak / 1e9}], keys=len(row))
    return steps * targets / search


def growth() -> None:
    for steps, targets in ((100, 16), (1000, 16), (100, 160)):
        command(RESNET18, steps, targets, "delta")
    for steps in (15_000, 150_000):
        command("lenet", steps, 10, "delta")


def memory() -> None:
    for backend, steps in (("onnx", 1), ("delta", 2)):
        command(RESNET50, steps, 1000, backend)


def workers() -> None:
    one, two = (command(RESNET18, 400, 32, "delta", count) for count in (1, 2))
    print(f"two workers: {two / one:.2f}×")


def supervision() -> None:
    classifier, plain, watched = engine.Classifier(RESNET18), [], []
    for _ in range(3):
        plain.append(engine.spoof(classifier, 400, targets=range(16), backend="delta").config["timings"]["search"])
        with tempfile.TemporaryDirectory() as folder:
            # A write each two seconds: thirty times as often as by default.
            checkpoint = engine.Checkpoint(folder, every=2)
            result = engine.spoof(
                classifier, 400, targets=range(16), backend="delta", checkpoint=checkpoint, callback=len
            )
            watched.append(result.config["timings"]["search"])
    print(f"search, best of three: {min(plain):.2f} s plain, {min(watched):.2f} s with checkpoints and a callback")


PARTS = {part.__name__: part for part in (growth, memory, workers, supervision)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    for name in parser.parse_args().parts or PARTS:
        PARTS[name]()
