"""The fast paths beside the dense runtimes: python -m benches.cpu [--transformer]"""

import argparse
from typing import Any

from engine.studies.bench import Setup, bench

from .measured import keep

# AlexNet's trained weights are not on the Hugging Face hub.
CNNS = {
    "ResNet-50": "timm/resnet50.tv_in1k",
    "ResNet-18": "timm/resnet18.tv_in1k",
    "AlexNet": "alexnet:random",
    "VGG-16": "timm/vgg16.tv_in1k",
    "DenseNet-121": "timm/densenet121.tv_in1k",
}
VIT = "google/vit-base-patch16-224"
_PEERS = {"Plain loop": "loop", "Bare `torch.compile`": "bare-compile", "Bare ONNX Runtime": "bare-onnx"}
_PAPER_QUERIES = 1000 * 50_000


def rows_of(setup: Setup, names: list[str]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = bench(setup, names)["rows"]
    if failed := [f"{row['row']}: {row['skipped']}" for row in rows if "skipped" in row]:
        raise SystemExit("\n".join(failed))
    return rows


def time_cnn(name: str, precision: str, targets: int) -> None:
    setup = Setup({"model": CNNS.get(name, name)}, "cpu", precision, targets=targets, after=1500)
    *peers, ours = rows_of(setup, [*_PEERS.values(), "delta"])
    rates = {title: peer["early"]["rate"] for title, peer in zip(_PEERS, peers, strict=True)}
    best, early, late = max(rates.values()), ours["early"]["rate"], ours["late"]["rate"]
    row = {"Model": name, "Precision": ours["path"].split()[1], **rates, "Early": early, "Late": late}
    row["Late, × the best peer"] = late / best
    keep("cnns", [row | {"Hours for the paper's job": _PAPER_QUERIES / late / 3600}], keys=2)


def time_transformer() -> None:
    for path, precision in (("delta", "auto"), ("delta", "fp32"), ("groups", "auto")):
        bare, ours = rows_of(Setup({"model": VIT}, "cpu", precision), ["bare-onnx", path])
        rate, theirs = ours["early"]["rate"], bare["early"]["rate"]
        name = "The grouped search" if path == "groups" else f"`{ours['path']}`"
        keep("transformer", [{"Path": name, "A second": rate, "Bare ONNX Runtime": theirs, "× that": rate / theirs}])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CNNS))
    parser.add_argument("--transformer", action="store_true", help="time ViT-B/16 instead")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--targets", type=int, default=16)
    given = parser.parse_args()
    if given.transformer:
        time_transformer()
    else:
        for model in given.models:
            time_cnn(model, given.precision, given.targets)


if __name__ == "__main__":
    main()
