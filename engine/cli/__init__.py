"""The `spoof` command. Nothing heavy is imported until a subcommand runs."""

import argparse
import gc
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .. import __version__
from ..errors import SpoofError
from . import bench, compare, cw, pgd, report, reproduce, retrain, run, transfer

COMMANDS = (run, compare, pgd, cw, bench, retrain, reproduce, transfer, report)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SpoofError(f"{message} (see {self.prog} --help)")


def program() -> int:
    """`main` as a process of its own, which may therefore tune its memory."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's: page faults are a third of a pass of VGG-16
    try:
        return main()
    finally:
        gc.disable()  # spares a collection at exit. After `gc.freeze`, nanobind would report leaks


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="spoof", description="Measure how easily image classifiers are fooled.")
    parser.add_argument("--version", action="version", version=f"spoof-engine {__version__}")
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(execute=command.execute)
    logger = logging.getLogger("engine")
    handler = logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        given = parser.parse_args(arguments)
        given.execute(given)
    except SpoofError as error:
        print(f"spoof: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(
            "spoof: interrupted; the same command resumes from its checkpoint, if it keeps one",
            file=sys.stderr,
        )
        return 130
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return 0
