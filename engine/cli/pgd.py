"""Attack photographs with projected gradient descent, and save them."""

import argparse

from .gradient import add_arguments_of
from .gradient import execute as execute


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="of the random start")
    add_arguments_of("pgd", parser)
