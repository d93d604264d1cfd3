"""`make gpu-check`: time and test every GPU path in under ten minutes, with no network, the main questions first.

Each check is a process with a time limit, and a failure stops nothing. figures.json and checks.log go to $OUT, or to
runs/gpu-check.
"""

import argparse
import contextlib
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from .figures import record

ROOT = Path(__file__).parent.parent
BUDGET_SECONDS = 540
_REHEARSAL_LIMIT = 600
PYTHON = sys.executable
_OUT_OF_TIME = "out of time: name it to run it alone"


class Size(NamedTuple):
    cnns: list[str]  # the main one first
    vit: str
    targets: int
    seconds: float  # timed for each figure
    batch: list[str]
    matrix_side: int
    tests: str  # a pytest -k expression
    processes: int
    most_lost: float = 0.001
    screen_warm_up: int = 4096  # steps


FULL = Size(["resnet50:random", "alexnet:random"], "vit_b_16:random", 1000, 2, [], 8192, "", 8)
SMALL = Size(
    ["benches/small_models.py:cnn"],
    "benches/small_models.py:vit",
    targets=2,
    seconds=0.1,
    batch=["--batch-size", "2"],
    matrix_side=16,
    tests="every_rule and fp16 or token_kernels and 0.0001",
    processes=0,
    screen_warm_up=16,
    most_lost=math.inf,  # the stand-in cuts `auto`'s trial too short to tell a precision that loses gain
)


class Check(NamedTuple):
    name: str
    command: list[str]
    limit: float  # seconds


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    summary: str


def script(name: str, *arguments: object) -> list[str]:
    return [PYTHON, "-m", name, *map(str, arguments)]


def checks_in_order(size: Size, scratch: Path) -> list[list[Check]]:
    """Checks in one group share the card, so each timed one is alone."""
    main, models, targets = size.cnns[0], [*size.cnns, size.vit], ["--targets", size.targets]
    timed = [*targets, "--seconds", size.seconds]

    def headline(model: str, *options: str) -> Check:
        command = script("benches.gpu_headline", model, *targets, *size.batch, "--seconds", 7 * size.seconds)
        return Check(f"spoof {model}", [*command, "--most-lost", str(size.most_lost), "--options", *options], 220)

    def bench(model: str, rows: str, precision: str) -> Check:
        report = tempfile.mkdtemp(dir=scratch) + "/bench.json"
        options = ["--rows", rows, "--precision", precision, "--json", report]
        return Check(f"{rows} {precision} {model}", script("engine", "bench", model, *timed, *size.batch, *options), 90)

    def layers(model: str) -> Check:
        return Check(f"layers {model}", script("benches.gpu_layers", model, *targets, "--side", size.matrix_side), 90)

    def elites(model: str) -> Check:
        return Check(f"MAP-Elites {model}", script("benches.elites", model, *timed, "--population", size.targets), 90)

    pytest = script("pytest", "-q", "--tb=short", "-m", "gpu and not hub")
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--target-processes", "all"]
    sanitizer += ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *pytest, "-k", "every_rule and not fp32"]
    tests = [
        Check("tests", [*pytest, "-k", size.tests, "-n", str(size.processes)], 150),
        Check("compute-sanitizer", sanitizer, 150),
    ]
    gradients = script("benches.adversarial", "speed", main, "--images", min(size.targets, 128))
    screened = [
        *size.batch,
        "--targets",
        max(size.targets // 2, 2),
        "--seconds",
        7 * size.seconds,
        "--most-lost",
        200 * size.most_lost,
    ]
    screened += ["--options", "screened", "--warm-up", size.screen_warm_up]
    own = ["--count", min(size.targets, 256), "--queries", math.ceil(size.seconds * 10) ** 2]
    details = [
        Check(f"screened {main}", script("benches.gpu_headline", main, *screened), 150),
        *map(layers, size.cnns),
        *(bench(model, "bare-compile", "fp16") for model in models),
        bench(main, "delta", "fp8"),
        bench(size.vit, "groups", "fp16"),
        Check(f"PGD and CW {main}", gradients, 60),
        *map(elites, size.cnns),
        Check(f"Scorer {main}", script("benches.embedding", "own", main, *own, "--rounds", 1), 120),
    ]
    headlines = [headline(main, "untuned", "default"), *(headline(model, "default") for model in models[1:])]
    return [*([check] for check in headlines), tests, *([check] for check in details)]


def perform(check: Check, log: Path, deadline: float) -> Outcome:
    began = time.monotonic()
    limit = min(check.limit, deadline - began)
    if not shutil.which(check.command[0]):
        return Outcome("NOT RUN", 0, f"{check.command[0]} is not installed")
    if limit <= 0:
        return Outcome("NOT RUN", 0, _OUT_OF_TIME)
    verdict, text = run_for(check.command, limit)
    entry = f"\n== {check.name}\n{text}\n"
    print(entry[-6000:], end="", flush=True)
    with log.open("a") as file:
        file.write(entry)
    summary = text.splitlines()[-1][:150] if text else ""
    if verdict == "TIMEOUT" and limit < check.limit:
        verdict, summary = "NOT RUN", _OUT_OF_TIME
    if "Device not supported" in text:
        verdict, summary = "NOT RUN", "compute-sanitizer does not support this machine"
    if verdict == "ok" and "--json" in check.command:
        (row,) = json.loads(Path(check.command[-1]).read_text())["rows"]
        record(check.name, **row)
        verdict = "FAILED" if "skipped" in row else "ok"
        summary = row.get("skipped") or f"{row['early']['rate']:,.0f} queries/s"
    return Outcome(verdict, time.monotonic() - began, summary)


def run_for(command: list[str], seconds: float) -> tuple[str, str]:
    """The verdict and the output. At the limit, the command's own children are ended too."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True) as process,
    ):
        try:
            verdict = "FAILED" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            verdict = "TIMEOUT"
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return verdict, output.read().strip()


def main() -> int:
    deadline = time.monotonic() + BUDGET_SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="run only the checks with one of these in their names")
    parser.add_argument("--small", action="store_true", help="tiny models, to rehearse the script")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        print("gpu-check needs a CUDA device, and torch sees none.", file=sys.stderr)
        return 1
    out = Path(os.environ.get("OUT", ROOT / "runs" / "gpu-check")).absolute()
    out.mkdir(parents=True, exist_ok=True)
    os.environ |= {"HF_HUB_OFFLINE": "1", "OUT": str(out), "FIGURES": str(out / "figures.json")}
    os.environ["PATH"] += f"{os.pathsep}{Path(os.environ.get('CUDA_HOME', '/usr/local/cuda'), 'bin')}"
    record("machine", card=torch.cuda.get_device_name(), torch=torch.__version__)
    log = out / "checks.log"
    outcomes: dict[str, Outcome] = {}

    def perform_and_record(check: Check) -> None:
        if given.small:  # the interpreter's pace says nothing
            outcomes[check.name] = perform(check._replace(limit=_REHEARSAL_LIMIT), log, math.inf)
        else:
            outcomes[check.name] = perform(check, log, deadline)
        record("checks", **{check.name: outcomes[check.name]._asdict()})

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        for group in checks_in_order(SMALL if given.small else FULL, Path(scratch)):
            wanted = [check for check in group if any(word in check.name for word in given.words)]
            list(pool.map(perform_and_record, wanted))
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, (verdict, seconds, summary) in outcomes.items():
        print(f"{name:46} {verdict:8} {seconds:3.0f} s  {summary}")
    return int(any(outcome.verdict in ("FAILED", "TIMEOUT") for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
