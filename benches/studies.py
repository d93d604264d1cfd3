"""How whole commands grow: python -m benches.studies report|transfer|retrain"""

import argparse
import dataclasses
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image

import engine
from engine.pixels import to_picture

from .measured import keep
from .scaling import RESNET18, timed_command


def keep_timing(job: str, in_python: float, *arguments: object) -> None:
    """Time the same job as a command."""
    seconds, peak = timed_command(["-m", "engine", *map(str, arguments)])
    keep("studies", [{"Job": job, "Python, s": in_python, "Command, s": seconds, "Its peak GB": peak / 1e9}])


def seconds_of(function: Callable[..., object], *arguments: object, **options: object) -> float:
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


def report(folder: Path) -> None:
    """Runs of 1,000 classes, each of another setting, so that each adds to every part of the page."""
    result = engine.spoof(RESNET18, 3, backend="delta")
    for number in range(20):
        config = result.config | {"id": str(number), "T": 3 + number}
        dataclasses.replace(result, config=config).save(folder / str(number))
    for count in (2, 20):
        runs, page = [folder / str(number) for number in range(count)], folder / "report.html"
        keep_timing(f"`report`, {count} runs", seconds_of(engine.report, runs, page), "report", *runs, "--out", page)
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
    for count in (500, 5_000):
        photos, out = write_digits(folder / str(count), count), folder / f"study-{count}"
        attack = ("--attacks", "pgd", "--pgd-steps", 5, "--pgd-epsilon", 0.5, "--backend", "eager")
        pgd = {"steps": 5, "epsilon": 0.5}
        seconds = seconds_of(engine.transfer, photos, ["lenet", "lenet"], attacks="pgd", pgd=pgd, backend="eager")
        job = f"`transfer`, two LeNets, {count:,} photographs"
        keep_timing(job, seconds, "transfer", photos, "--models", "lenet", "lenet", *attack, "--out", out)


def retrain(folder: Path) -> None:
    engine.spoof("lenet", 500, targets=torch.arange(400) % 10).save(folder / "run")
    for count in (5_000, 50_000):
        natural = write_digits(folder / str(count), count)
        options = ("--natural", natural, "--fooling", folder / "run", "--out", folder / f"model-{count}")
        seconds = seconds_of(engine.retrain, "lenet", folder / "run", natural)
        keep_timing(f"`retrain`, LeNet, {count:,} natural images", seconds, "retrain", "lenet", *options)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (report, transfer, retrain)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))
