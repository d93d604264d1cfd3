"""Train the LeNet that ships in the package: python scripts/train_lenet.py MNIST_ROOT"""

import argparse

import torch
from safetensors.torch import save_file
from torchvision.datasets import MNIST

from engine.models.lenet import WEIGHTS, build_lenet

STEPS, BATCH = 8_000, 64
REQUIRED_ACCURACY = 0.99


def digits(root: str, train: bool) -> tuple[torch.Tensor, torch.Tensor]:
    dataset = MNIST(root, train=train, download=True)
    return dataset.data[:, None] / 255, dataset.targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="where torchvision keeps, or may download, MNIST")
    root = parser.parse_args().root
    torch.manual_seed(0)
    model = build_lenet()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    images, labels = digits(root, train=True)
    for batch in torch.randint(len(images), (STEPS, BATCH)):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
        schedule.step()

    images, labels = digits(root, train=False)
    with torch.no_grad():
        accuracy = (model(images).argmax(1) == labels).float().mean().item()
    print(f"test accuracy {accuracy:.2%}")
    if accuracy < REQUIRED_ACCURACY:
        raise SystemExit("too low: the shipped weights stay as they are")
    save_file(model.state_dict(), WEIGHTS, metadata={"test_accuracy": f"{accuracy:.4f}"})


if __name__ == "__main__":
    main()
