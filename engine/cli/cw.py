"""Attack photographs with Carlini and Wagner's L2 attack, and save them."""

import argparse

from .gradient import add_arguments_of
from .gradient import execute as execute


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_arguments_of("cw", parser)
