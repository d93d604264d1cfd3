"""Derive the names of the ImageNet-1k classes from WordNet 3.0 (Debian's wordnet-base).

python scripts/derive_imagenet_classes.py /usr/share/wordnet
"""

import argparse
from pathlib import Path

from timm.data import ImageNetInfo

from engine.models.labels import IMAGENET_CLASSES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", type=Path, help="the folder that holds data.noun")
    notice, names = [], {}
    for line in (parser.parse_args().wordnet / "data.noun").read_text().splitlines():
        if line.startswith(" "):  # the licence, on numbered lines
            notice.append(" ".join(line.split()[1:]))
            continue
        offset, _, _, count, *fields = line.split()
        names[f"n{offset}"] = ", ".join(fields[: 2 * int(count, 16) : 2]).replace("_", " ")
    IMAGENET_CLASSES.write_text("".join(f"{id_}\t{names[id_]}\n" for id_ in ImageNetInfo().label_names()))
    IMAGENET_CLASSES.with_name("WORDNET-LICENSE").write_text("\n".join(notice) + "\n")


if __name__ == "__main__":
    main()
