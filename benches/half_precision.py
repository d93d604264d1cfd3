"""Would a search that compares confidences in half precision change as few pixels as the paper's?

The network runs in fp32. Its logits and their softmax are rounded, and a change must raise the rounded confidence.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import engine
from engine.pixels import changed_share, changed_values

from .measured import keep
from .trace import load_trace

MODEL = "timm/resnet50.tv_in1k"
STEPS = 50_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=6, help="of the classes whose fp32 climbs are kept")
    parser.add_argument("--checkpoint")
    given = parser.parse_args()
    classifier = engine.Classifier(MODEL)
    trace = load_trace(next((Path(__file__).parent / "traces").glob(f"timm-resnet50.tv_in1k-{STEPS}-*")))
    targets = trace.targets[: given.count]

    def rounded_confidence(logits: Tensor, targets: Tensor) -> Tensor:
        return logits.half().softmax(1).gather(1, targets[:, None])[:, 0]

    half = engine.spoof(classifier, STEPS, targets=targets, objective=rounded_confidence, checkpoint=given.checkpoint)
    plain = trace.images_at(STEPS, classifier.input_shape)[: given.count]
    for name, images in (("fp32", plain), ("fp16", half.images)):
        black = torch.zeros_like(images)
        figures = {
            "Confidence, %": classifier(images).softmax(1).gather(1, targets[:, None])[:, 0],
            "PCR, % of locations": changed_share(images, black),
            "% of values": changed_values(images, black),
        }
        for row, target in enumerate(targets.tolist()):
            cells = {column: f"{100 * shares[row]:.2f}" for column, shares in figures.items()}
            keep("half-precision", [{"Compared in": name, "Class": target, **cells}], keys=2)


if __name__ == "__main__":
    main()
