"""The flags of the three fooling attacks."""

import argparse
from typing import Any

from ..errors import SpoofError, cause_of
from ..presets import PRESETS
from .options import target_list

_SPOOF_FLAGS = ("T", "init", "levels", "speculation", "screen")
_EVOLUTION_FLAGS = ("preset", "population", "generations")
_SHARED_FLAGS = ("targets", "stop_at")


def add_attack_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--targets", type=target_list, help="such as 3,7,peacock,10-19 (default: every class)")
    parser.add_argument("--stop-at", type=float, metavar="CONFIDENCE", help="leave a target here, such as 0.99")
    group = parser.add_argument_group("--attack spoof")
    group.add_argument("-T", type=int, help="steps for each target (default: 50,000)")
    group.add_argument("--init", help="black (default), white, random, or an image file")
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


def attack_options(given: argparse.Namespace, attack: str | None, channels: int) -> dict[str, Any]:
    own = given_flags(given, attack)
    if attack in PRESETS:
        return PRESETS[attack][own.pop("preset", "original")] | own
    if "init" in own:
        own["init"] = _read_start(own["init"], channels)
    return own | ({"levels": None} if given.levels == "none" else {})


def _read_start(init: str, channels: int) -> Any:
    from PIL import Image, ImageOps

    from ..attacks.spoof.start import INITS
    from ..pixels import from_picture

    if init in INITS:
        return init
    try:
        with Image.open(init) as file:
            if file.mode.startswith(("I", "F")):
                raise SpoofError(f"{init} has more than 8 bits a value, which would be clipped: save it with 8")
            if file.has_transparency_data and file.convert("RGBA").getchannel("A").getextrema() != (255, 255):
                raise SpoofError(f"{init} is partly transparent, so its colours are ambiguous: flatten it first")
            picture = ImageOps.exif_transpose(file).convert("L" if channels == 1 else "RGB")
    except OSError as error:
        raise SpoofError(f"--init must be {', '.join(INITS)} or an image file: {cause_of(error)}") from error
    return from_picture(picture) / 255
