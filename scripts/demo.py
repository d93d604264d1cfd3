"""`make run`: fool a real ImageNet classifier on a few classes, or LeNet if there is no network."""

import sys
import time

from engine.cli import main
from engine.models.loading import DownloadError, load_model

MODEL = "timm/resnet18.tv_in1k"


def demo_arguments() -> list[str]:
    try:
        load_model(MODEL, weights=None, num_classes=None)
    except DownloadError:
        print(f"No network: {MODEL} cannot be downloaded, so this run uses the package's own LeNet.")
        return ["lenet", "-T", "500"]
    # Classes that fall early: most need over 5,000 steps.
    return [MODEL, "-T", "4000", "--targets", "jellyfish,spider web,bubble,fountain,volcano"]


if __name__ == "__main__":
    sys.exit(main(["run", *demo_arguments(), "--progress", "--out", time.strftime("runs/demo-%Y%m%d-%H%M%S")]))
