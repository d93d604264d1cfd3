"""Derive ImageNet-1k's class names and collections from WordNet 3.0 (Debian's wordnet-base).

python scripts/derive_imagenet_classes.py /usr/share/wordnet
"""

import argparse
from pathlib import Path

from timm.data import ImageNetInfo

from engine.models.hierarchy import HYPERNYMS
from engine.models.labels import IMAGENET_CLASSES

HYPERNYM_SYMBOLS = ("@", "@i")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", type=Path, help="the folder that holds data.noun")
    notice, names, parents = [], {}, {}
    for line in (parser.parse_args().wordnet / "data.noun").read_text().splitlines():
        if line.startswith(" "):  # the licence, on numbered lines
            notice.append(" ".join(line.split()[1:]))
            continue
        offset, _, _, count, *fields = line.split()
        names[f"n{offset}"] = ", ".join(fields[: 2 * int(count, 16) : 2]).replace("_", " ")
        links, *pointers = fields[2 * int(count, 16) :]  # each a symbol, an offset and two more fields
        starts = range(0, 4 * int(links), 4)
        parents[f"n{offset}"] = [f"n{pointers[at + 1]}" for at in starts if pointers[at] in HYPERNYM_SYMBOLS]
    classes = ImageNetInfo().label_names()
    IMAGENET_CLASSES.write_text("".join(f"{id_}\t{names[id_]}\n" for id_ in classes))
    reached = set(classes)
    while higher := {parent for id_ in reached for parent in parents[id_]} - reached:
        reached |= higher
    HYPERNYMS.write_text("".join(f"{id_}\t{names[id_]}\t{' '.join(parents[id_])}\n" for id_ in sorted(reached)))
    IMAGENET_CLASSES.with_name("WORDNET-LICENSE").write_text("\n".join(notice) + "\n")


if __name__ == "__main__":
    main()
