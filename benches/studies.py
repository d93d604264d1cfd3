"""How whole commands grow: python -m benches.studies report|transfer|retrain"""

import argparse
import dataclasses
import random
import tempfile
from pathlib import Path

import torch
from PIL import Image

import engine
from engine.pixels import to_picture

from .scaling import RESNET18, timed_command


def show(what: str, *arguments: object) -> None:
    seconds, peak = timed_command(["-m", "engine", *map(str, arguments)])
    print(f"{what}: {seconds:.1f} s, peak {peak / 1e9:.2f} GB", flush=True)


def report(folder: Path) -> None:
    """Runs of 1,000 classes, each of another setting, so that each adds to every part of the page."""
    result = engine.spoof(RESNET18, 20, backend="delta")
    for number in range(20):
        config = result.config | {"id": str(number), "T": 20 + number}
        dataclasses.replace(result, config=config).save(folder / str(number))
    for count in (1, 2, 20):
        page = folder / "report.html"
        show(f"{count} runs", "report", *(folder / str(number) for number in range(count)), "--out", page)
        print(f"  the page has {page.stat().st_size / 1e6:.1f} MB")


def write_digits(folder: Path, count: int) -> Path:
    """Files that LeNet is sure of, in a folder for each class."""
    random.seed(0)
    result = engine.cppn_fool("lenet", 100, 50)
    pictures = [to_picture(image) for image in result.images]
    for number in range(count):
        (folder / str(number % 10)).mkdir(parents=True, exist_ok=True)
        picture = pictures[number % 10].resize((112, 112))
        picture.rotate(random.uniform(-9, 9), Image.Resampling.BILINEAR, translate=(random.randint(-4, 4), 0)).save(
            folder / str(number % 10) / f"{number}.jpg"
        )
    return folder


def transfer(folder: Path) -> None:
    for count in (500, 5_000, 50_000):
        photos, out = write_digits(folder / str(count), count), folder / f"study-{count}"
        attack = ("--attacks", "pgd", "--pgd-steps", 5, "--pgd-epsilon", 0.5, "--backend", "eager")
        show(f"{count:,} photographs", "transfer", photos, "--models", "lenet", "lenet", *attack, "--out", out)
        print(f"  {len(engine.Transfer.load(out).records['events']):,} transfers")


def retrain(folder: Path) -> None:
    engine.spoof("lenet", 500, targets=torch.arange(400) % 10).save(folder / "run")
    for count in (5_000, 50_000):
        natural = write_digits(folder / str(count), count)
        options = ("--natural", natural, "--fooling", folder / "run", "--out", folder / f"model-{count}")
        show(f"{count:,} natural images", "retrain", "lenet", *options)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (report, transfer, retrain)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))
