"""`make gpu-check`: test, tune and time every GPU path in under eight minutes, with no network.

Each check is a process with a time limit, and a failure stops nothing. Logs go to $OUT, or runs/gpu-check.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
BUDGET_SECONDS = 465
PAPER = {"resnet50:random": 23_900, "alexnet:random": 69_400, "vit_b_16:random": 8_400}  # queries/s on an H200
PYTHON = sys.executable


class Check(NamedTuple):
    name: str
    command: list[str]
    limit: float


def spoof_bench(model: str, rows: str, precision: str, *more: str) -> list[str]:
    return [PYTHON, "-m", "engine", "bench", model, "--rows", rows, "--precision", precision, "--seconds", "1.5", *more]


def untimed_checks() -> list[Check]:
    """These share the card. The short runs fill the compilers' caches for the timed ones."""
    pytest = [PYTHON, "-m", "pytest", "-q", "--tb=short", "-m", "(gpu or triton) and not hub"]
    files: tuple[str, ...] = (
        "kernels",
        "spoof",
        "delta_triton",
        "elite_kernels",
        "map_elites",
        "ask_tell",
        "transformers",
    )
    files += ("gradient_attacks", "retrain", "transfer")
    checks = [
        Check(f"tests of {name}", [*pytest, "-n", "4" if name == "delta_triton" else "0", f"tests/test_{name}.py"], 130)
        for name in files
    ]
    sanitizer = [
        "compute-sanitizer",
        "--error-exitcode",
        "1",
        *pytest,
        "tests/test_delta_triton.py",
        "-k",
        "every_rule and not fp32",
    ]
    checks.append(Check("compute-sanitizer", ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *sanitizer], 130))
    for precision in ("fp16", "fp8"):
        options = ["--precision", precision, "--steps", "300"]
        checks.append(
            Check(
                f"lost gain {precision}",
                [PYTHON, "-m", "benches.fidelity", "lost-gain", "resnet50:random", *options],
                130,
            )
        )
    warm = ["--backend", "compile", "--precision", "fp16", "-T", "1", "--overwrite", "--out"]
    checks += [
        Check(f"compile {model}", [PYTHON, "-m", "engine", "run", model, *warm, f"runs/warm-{n}"], 130)
        for n, model in enumerate(PAPER)
    ]
    return checks


def timed_checks(out: Path) -> list[Check]:
    def bench(model: str, rows: str, precision: str, limit: float) -> Check:
        report = out / f"{model.split(':')[0]}-{precision}.json"
        return Check(
            f"{model} {precision}", spoof_bench(model, rows, precision, "--json", str(report), "--overwrite"), limit
        )

    resnet, alexnet, vit = PAPER
    elites = ["--population", "1000", "--seconds", "1"]
    return [
        Check(f"tune {resnet}", [PYTHON, "-m", "benches.gpu_layers", resnet], 60),
        bench(resnet, "delta,compile,bare-compile", "fp16", 70),
        Check(f"tune {alexnet}", [PYTHON, "-m", "benches.gpu_layers", alexnet], 30),
        bench(alexnet, "delta,compile,bare-compile", "fp16", 50),
        bench(vit, "delta,compile,bare-compile", "fp16", 90),
        bench(resnet, "delta", "fp8", 25),
        Check(f"screened {vit}", spoof_bench(vit, "screened", "fp16"), 40),
        Check(f"PGD and CW {resnet}", [PYTHON, "-m", "benches.adversarial", "speed", resnet, "--images", "128"], 60),
        *(Check(f"MAP-Elites {model}", [PYTHON, "-m", "benches.elites", model, *elites], 90) for model in PAPER),
        *(bench(model, "eager", "fp32", 40) for model in PAPER),
    ]


def perform(check: Check, out: Path, deadline: float) -> str:
    """Run it, and return its line of the closing table."""
    began, log = time.monotonic(), out / f"{check.name.replace(':', '-').replace(' ', '-')}.log"
    limit = min(check.limit, deadline - began)
    if limit < 5:
        return f"{check.name:28} NOT RUN  out of time: name it to run it alone"
    with (
        log.open("w") as file,
        subprocess.Popen(check.command, cwd=ROOT, stdout=file, stderr=file, start_new_session=True) as process,
    ):
        try:
            verdict = "FAILED" if process.wait(limit) else "ok"
        except subprocess.TimeoutExpired:
            verdict = "TIMEOUT"
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    text = log.read_text(errors="replace").strip()
    print(f"\n== {check.name}\n{text[-6000:]}", flush=True)
    summary = text.splitlines()[-1][:150] if text else ""
    if "Device not supported" in text:
        verdict, summary = "NOT RUN", "compute-sanitizer does not support this machine"
    if verdict == "ok" and "--json" in check.command:
        rows = json.loads(Path(check.command[check.command.index("--json") + 1]).read_text())["rows"]
        rates = [
            f"{row['row']} {row['early']['rate']:,.0f}" if "early" in row else f"{row['row']} failed" for row in rows
        ]
        verdict = "FAILED" if any("skipped" in row for row in rows) else verdict
        summary = f"queries/s: {', '.join(rates)}; the paper {PAPER[check.name.split()[0]]:,}"
    return f"{check.name:28} {verdict:8} {time.monotonic() - began:3.0f} s  {summary}"


def main() -> int:
    deadline = time.monotonic() + BUDGET_SECONDS
    import torch

    if not torch.cuda.is_available():
        print("gpu-check needs a CUDA device, and torch sees none.", file=sys.stderr)
        return 1
    out = Path(os.environ.get("OUT", ROOT / "runs" / "gpu-check")).absolute()
    out.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    cuda_tools = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    os.environ["PATH"] += f"{os.pathsep}{cuda_tools}"
    subprocess.run([PYTHON, "setup.py", "-q", "build_ext", "--inplace"], cwd=ROOT, check=True)

    def wanted(checks: list[Check]) -> list[Check]:
        return [check for check in checks if any(word in check.name for word in sys.argv[1:] or [""])]

    with ThreadPoolExecutor(16) as pool:
        lines = list(pool.map(lambda check: perform(check, out, deadline), wanted(untimed_checks())))
    lines += [perform(check, out, deadline) for check in wanted(timed_checks(out))]
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}", *lines, sep="\n")
    return int(not all(line[29:].startswith("ok") for line in lines))


if __name__ == "__main__":
    sys.exit(main())
