"""The flags of the three fooling attacks."""

import argparse
from typing import Any

from ..errors import SpoofError
from ..presets import PRESETS
from .options import Flags, target_list

_SPOOF_FLAGS = ("T", "init", "untargeted", "mask", "max_pixels", "levels", "speculation", "screen")
_EVOLUTION_FLAGS = ("preset", "population", "generations")
_SHARED_FLAGS = ("targets", "stop_at")


def add_attack_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--targets", type=target_list, help="such as 3,7,peacock,10-19 (default: every class)")
    parser.add_argument("--stop-at", type=stop, metavar="CONFIDENCE", help="such as 0.99, or success")
    group = parser.add_argument_group("--attack spoof")
    group.add_argument("-T", type=int, help="steps for each target (default: 50,000)")
    init = "black (default), white, random, a folder of photographs, or an image file, which may be repeated"
    group.add_argument("--init", action="append", help=init)
    add_untargeted_flag(group)
    group.add_argument("--mask", metavar="FILE", help="an image that is white where the attack may write")
    group.add_argument("--max-pixels", type=int, metavar="N", help="the most locations that may differ from the start")
    group.add_argument("--levels", type=levels, help="values that a pixel can take (default: 256), or none")
    group.add_argument("--speculation", type=int, metavar="N", help="proposals of one target scored at once")
    group.add_argument("--screen", action="store_const", const=True, help="faster, but uses gradients: not black-box")
    group.add_argument(
        "--screen-groups",
        dest="screen",
        action="store_const",
        const="groups",
        help="faster still on a ViT, but it may crawl",
    )
    group = parser.add_argument_group("--attack direct or cppn")
    group.add_argument("--preset", choices=PRESETS["direct"], help="the paper's sizes (default: original)")
    group.add_argument("--population", type=int, metavar="N", help="in place of the preset's")
    group.add_argument("--generations", type=int, metavar="N", help="in place of the preset's")


def levels(text: str) -> int | str:
    return "none" if text.lower() == "none" else int(text)


def given_flags(given: argparse.Namespace, attack: str | None) -> dict[str, Any]:
    """Those that were set. With no attack, none may be."""
    flags = {flag: getattr(given, flag) for flag in (*_SPOOF_FLAGS, *_EVOLUTION_FLAGS, *_SHARED_FLAGS)}
    flags = {flag: value for flag, value in flags.items() if value is not None}
    allowed = (*_SHARED_FLAGS, *(_SPOOF_FLAGS if attack == "spoof" else _EVOLUTION_FLAGS)) if attack else ()
    for flag in flags:
        if flag not in allowed:
            name = "-T" if flag == "T" else f"--{flag.replace('_', '-')}"
            raise SpoofError(f"{name} does not apply to {f'--attack {attack}' if attack else 'saved results'}")
    return flags


def attack_options(given: argparse.Namespace, attack: str | None) -> dict[str, Any]:
    own = given_flags(given, attack)
    if attack in PRESETS:
        return PRESETS[attack][own.pop("preset", "original")] | own
    if "init" in own:
        own["init"] = one_or_each(own["init"])
        if "targets" in own:
            own["targets"] = one_or_each(own["targets"])
    if "untargeted" in own:
        own["labels"] = labels_of(own.pop("untargeted"))
    return own | ({"levels": None} if given.levels == "none" else {})


def stop(text: str) -> float | str:
    return text if text == "success" else float(text)


def one_or_each[Item](items: list[Item]) -> Item | list[Item]:
    return items[0] if len(items) == 1 else items


def add_untargeted_flag(group: Flags) -> None:
    group.add_argument(
        "--untargeted", type=target_list, nargs="?", const=True, metavar="CLASSES",
        help="the classes to leave (default: by a folder's subfolders or by synset ids, or else the model's answers)",
    )  # fmt: skip


def labels_of(untargeted: Any) -> Any:
    return one_or_each(untargeted) if isinstance(untargeted, list) else untargeted
