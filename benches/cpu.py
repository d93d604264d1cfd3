"""The delta back end beside the dense runtimes, early and late in a climb: python -m benches.cpu"""

import argparse
import json
from pathlib import Path

from engine.studies.bench import Setup, bench, format_report

# AlexNet's trained weights are not on the Hugging Face hub.
MODELS = (
    "timm/resnet50.tv_in1k",
    "timm/resnet18.tv_in1k",
    "alexnet:random",
    "timm/vgg16.tv_in1k",
    "timm/densenet121.tv_in1k",
)
ROWS = ("loop", "bare-compile", "bare-onnx", "delta")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--json", type=Path, default=Path("runs/cpu.json"))
    parser.add_argument("--precision", default="fp32")
    given = parser.parse_args()
    given.json.parent.mkdir(parents=True, exist_ok=True)
    reports = []
    for model in given.models:
        reports.append(bench(Setup({"model": model}, "cpu", precision=given.precision, after=1500), ROWS))
        print(format_report(reports[-1]), end="\n\n", flush=True)
        given.json.write_text(json.dumps(reports, indent=1) + "\n")


if __name__ == "__main__":
    main()
