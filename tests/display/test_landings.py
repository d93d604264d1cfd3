"""The counting, on cases small enough to work out by hand."""

import csv
import types

import pytest
import torch
import torch.nn.functional as F

import engine
from engine.attacks.gradient.descent import Descent, Iterate
from engine.models.labels import imagenet_labels
from engine.studies.transfer.first_transfers import FirstTransfers

PUG, BEAGLE, WOLF, LION, GOLDFISH, CANOE, GONDOLA = 254, 162, 269, 291, 1, 472, 576


def test_each_victim_counts_once_and_only_while_the_source_is_fooled():
    # What the source and two victims say at steps 0 to 4. The label is 0, and the target 1.
    said = torch.tensor([
        [[0, 0, 0], [0, 2, 0], [1, 3, 0], [1, 1, 1], [1, 2, 2]],  # step 1 does not count; both have gone by step 3
        [[0, 0, 0], [1, 0, 0], [2, 2, 2], [1, 0, 0], [1, 0, 2]],  # the source lapses at step 2
        [[0, 0, 0], [0, 2, 2], [3, 1, 1], [3, 1, 1], [3, 1, 1]],  # the source never says the target
    ])  # fmt: skip
    clean_order = torch.tensor([[0.9, 0.1, 0.2, 0.3], [0.9, 0.1, 0.2, 0.3], [0.9, 0.1, 0.3, 0.2]])

    def images_at(step):
        return torch.stack([torch.arange(3), torch.full((3,), step)], 1).float().view(3, 2, 1, 1)

    def logits(model, images):
        row, step = images.flatten(1).long().T
        return 5 * F.one_hot(said[row, step, model], 4) + clean_order[model]

    def iterate(descent):
        for step in range(1, 5):
            rows = torch.arange(3)
            flattering = 5.0 * F.one_hot(torch.ones_like(rows), 4)  # a low-precision pass must not decide
            yield Iterate(rows, images_at(step)[rows], flattering)

    descent = Descent(images_at(0), torch.ones(3, dtype=torch.int64), True, None, None, range(3))
    scorers = types.SimpleNamespace(names="abc", logits=logits, fooling_class=4)
    transfers = FirstTransfers(descent, torch.zeros(3, dtype=torch.int64), 0, scorers)
    for step in iterate(descent):
        transfers.observe(step)
    assert transfers.fooled_at.tolist() == [2, 1, -1]
    # row, victim, step, landed, clean rank
    assert transfers.events.tolist() == [[0, 1, 2, 3, 2], [0, 2, 3, 1, 4], [1, 2, 4, 2, 2]]
    assert transfers.last.equal(images_at(4))


def sheets_of(study, folder):
    study.save(folder)
    return {file.stem: list(csv.DictReader(file.read_text().splitlines())) for file in folder.glob("*.csv")}


def counts(row, name):
    return int(row[f"{name} hits"]), int(row[f"{name} total"])


def test_the_tables_of_four_photographs(tmp_path):
    events = [  # photograph, attack, source, victim, step, landed, rank
        [0, 0, 0, 1, 3, BEAGLE, 2],
        [0, 1, 0, 1, 9, WOLF, 5],
        [0, 0, 1, 0, 2, GOLDFISH, 700],  # the target
        [1, 0, 0, 1, 4, LION, 6],
        [2, 0, 1, 0, 5, GONDOLA, 3],
        [2, 1, 1, 0, 5, PUG, 90],
    ]
    fooled_at = [[[1, 2], [5, -1]], [[2, -1], [-1, -1]], [[-1, 3], [-1, 4]], [[-2, -2], [-2, -2]]]
    records = {"events": events, "fooled_at": fooled_at, "kept": [True, True, True, False]}
    records |= {"label": [PUG, BEAGLE, CANOE, PUG], "target": [GOLDFISH, WOLF, LION, LION]}
    config = {"images": "photographs", "labelled": True, "attacks": {"pgd": {}, "cw": {}}, "sources": [0, 1]}
    config |= {"model_names": ["=a", "b"], "models": [], "resized": []}
    study = engine.Transfer({k: torch.tensor(v) for k, v in records.items()}, list("wxyz"), imagenet_labels(), config)
    sheets = sheets_of(study, tmp_path)

    pgd = [(counts(row, "targeted"), counts(row, "untargeted")) for row in sheets["matrix"][:4]]
    assert pgd == [((2, 3), (0, 3)), ((0, 3), (2, 3)), ((1, 3), (1, 3)), ((2, 3), (0, 3))]
    assert sheets["matrix"][0]["source"] == "'=a"

    ranks = {row["split"]: (counts(row, "top 3"), counts(row, "top 5"), row["median rank"]) for row in sheets["ranks"]}
    assert ranks["all"] == ((2, 5), (3, 5), "5.0")
    assert ranks["CW"] == ((0, 2), (1, 2), "47.5")
    assert ranks["from b"] == ranks["to =a"] == ((1, 2), (1, 2), "46.5")

    inside = {row["collection"]: row for row in sheets["collections"] if row["split"] == "all"}
    assert [counts(inside[name], "inside") for name in ("dog", "canine", "carnivore", "artifact", "bird")] == [
        (1, 3), (2, 3), (3, 3), (1, 2), (0, 0),
    ]  # fmt: skip
    # 129 other canines among the 998 that are neither label nor target; 128 where the target is a wolf.
    assert float(inside["canine"]["by chance"]) == pytest.approx((129 + 129 + 128) / 3 / 998)
    assert [(row["branch"], counts(row, "in the branch")) for row in sheets["branches"][:2]] == [
        ("organism", (3, 3)), ("artifact", (1, 2)),
    ]  # fmt: skip
    assert [counts(row, "in the close collection") for row in sheets["branches"][:2]] == [(1, 3), (1, 2)]
    assert "3 of 4 photographs are kept" in study.summary()


def test_the_table_of_four_fooling_images(tmp_path):
    records = {"run": [0] * 4, "target": [PUG, LION, CANOE, WOLF], "fooled": [True, True, True, False]}
    records |= {"landed": [[PUG], [PUG], [GONDOLA], [WOLF]], "rank": [[1], [5], [6], [1]]}
    config = {"images": "fooling images", "model_names": ["b"], "models": [], "resized": []}
    study = engine.Transfer({k: torch.tensor(v) for k, v in records.items()}, ["run"], imagenet_labels(), config)
    (row,) = sheets_of(study, tmp_path)["fooling"]
    assert [counts(row, name) for name in ("same class", "top 5", "close collection")] == [(1, 3), (2, 3), (2, 3)]
    assert float(row["by chance"]) == pytest.approx((118 + 13 + 15) / 3 / 1000)  # dog, feline, vessel
