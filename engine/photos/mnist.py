"""MNIST (LeCun, Cortes and Burges), from its four IDX files."""

import contextlib
import gzip
import sys
import zlib
from pathlib import Path

import filelock
import numpy as np
import torch
from torch.utils.data import TensorDataset

from ..errors import SpoofError, cause_of, reported_as

_PLACES = ("", "raw", "MNIST/raw")


def _file(folder: Path, stem: str) -> Path | None:
    names = (stem, f"{stem}.gz", stem.replace("-idx", ".idx"))
    return next((file for place in _PLACES for name in names if (file := folder / place / name).is_file()), None)


def holds_mnist(folder: Path) -> bool:
    return any(_file(folder, f"{part}-images-idx3-ubyte") for part in ("train", "t10k"))


def read_mnist(folder: Path, train: bool) -> TensorDataset:
    part = "train" if train else "t10k"
    images, labels = (_read_idx(folder, f"{part}-{kind}-ubyte") for kind in ("images-idx3", "labels-idx1"))
    if len(images) != len(labels):
        raise SpoofError(f"{folder} has {len(images):,} {part} images and {len(labels):,} labels")
    return TensorDataset(images[:, None], labels.long())


def download_mnist(folder: Path) -> None:
    from torchvision.datasets import MNIST

    try:
        with filelock.FileLock(folder / ".lock"), contextlib.redirect_stdout(sys.stderr):  # for several workers
            MNIST(folder, download=True)
    except (RuntimeError, OSError) as error:
        raise SpoofError(
            f"cannot download MNIST; give the folder of its files as --natural: {cause_of(error, 160)}"
        ) from error


def _read_idx(folder: Path, stem: str) -> torch.Tensor:
    if not (file := _file(folder, stem)):
        raise SpoofError(f"{folder} lacks MNIST's file {stem}")
    with reported_as(f"{file} is damaged", OSError, EOFError, ValueError, IndexError, zlib.error):
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        sizes = np.frombuffer(data, ">i4", count=data[3], offset=4)
        return torch.tensor(np.frombuffer(data, np.uint8, offset=4 + sizes.nbytes).reshape(sizes))
