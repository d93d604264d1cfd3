"""What moves the share of PGD's untargeted transfers that land in the victim's clean top 5?

python -m benches.landing_ranks PHOTOGRAPHS
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from engine.attacks.gradient.descent import Descent
from engine.attacks.gradient.pgd import PGD
from engine.display.share import share_of
from engine.evaluate.choose import choose
from engine.evaluate.gradient import gradient_backends
from engine.evaluate.job import Job
from engine.evaluate.placed import PlacedModel
from engine.models.modes import CPU, isolated
from engine.photos.given import open_given, read_all
from engine.run.options import with_defaults
from engine.studies.transfer.model_set import ModelSet, Scorers, rank_of

from .measured import Row, keep

SOURCE = "timm/resnet18.tv_in1k"
VICTIMS = ["timm/resnet50.tv_in1k", "timm/mobilenetv2_100.ra_in1k", "timm/mobilenetv3_large_100.ra_in1k"]
_STEPS = 50
_BATCH = 8


class Study:
    """Model 0 is the source. A transfer is a row of: photograph, victim, step, clean rank, and whether it is first."""

    def __init__(self, models: ModelSet, scorers: Scorers, images: Tensor, labels: Tensor, count: int) -> None:
        clean = torch.stack([scorers.logits(model, images) for model in range(len(models.names))])
        kept = (clean.argmax(2) == labels).all(0).nonzero()[:count, 0]
        self.images, self.labels, self.clean, self.scorers = images[kept], labels[kept], clean[:, kept], scorers
        self.job = Job(PlacedModel(models.classifiers[0], CPU), len(kept), _STEPS, _BATCH)
        self.gradient = choose(gradient_backends(self.images[:4]), self.job, "auto", "fp32").evaluator

    def transfers(self, targets: Tensor, levels: float, every_iterate: bool = False) -> Tensor:
        found = []
        for rows in torch.arange(len(targets)).split(_BATCH):
            descent = Descent(self.images[rows], targets[rows], True, self.gradient, self.job.plain_logits, [])
            waiting = torch.ones(len(self.clean), len(rows), dtype=torch.bool)
            for step, (_, images, logits) in enumerate(PGD(steps=_STEPS, step_size=levels / 255).iterate(descent), 1):
                for victim in range(1, len(self.clean)):
                    asked = (logits.argmax(1) == targets[rows]) & (waiting[victim] | every_iterate)
                    if not asked.any():
                        continue
                    own, said = rows[asked], self.scorers.logits(victim, images[asked]).argmax(1)
                    wrong, first = said != self.labels[own], waiting[victim, asked]
                    rank = rank_of(said, self.clean[victim, own])
                    columns = [own, torch.full_like(own, victim), torch.full_like(own, step), rank, first]
                    found.append(torch.stack(columns, 1)[wrong & (said != targets[own])])
                    waiting[victim, asked] = first & ~wrong
                if not (every_iterate or waiting[1:].any()):
                    break
        return torch.cat(found)


def counted(case: str, transfers: Tensor) -> Row:
    photographs, _, steps, ranks, _ = transfers.T
    share = share_of((ranks <= 5).numpy(), photographs.numpy())
    return {
        "Case": case,
        "Transfers": share.total,
        "In the clean top 5": str(share),
        "Median step": int(steps.median()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path)
    parser.add_argument("--count", type=int, default=64, help="of photographs that every model gets right")
    given = parser.parse_args()
    models = ModelSet([SOURCE, *VICTIMS])
    levels, _, labels = read_all(open_given(given.photographs, models.classifiers[0], labelled=True))
    assert labels is not None
    with isolated(), models.scorers(with_defaults({"device": CPU}, "transfer"), 10_000) as scorers:
        study = Study(models, scorers, levels / 255, labels, given.count)
        torch.manual_seed(0)
        even = (study.labels + torch.randint(1, 1000, study.labels.shape)) % 1000
        every = study.transfers(even, 2, every_iterate=True)
        first = every[every[:, 4] == 1]
        confidence = study.clean.softmax(2).amax(2)[first[:, 1], first[:, 0]]
        cases = {"The defaults": first, "Every iterate counts": every}
        cases |= {f"To {name}": first[first[:, 1] == victim] for victim, name in enumerate(VICTIMS, 1)}
        cases["The victim was under 90% sure"] = first[confidence < 0.9]
        cases["It was 90% sure, or more"] = first[confidence >= 0.9]
        keep("landing-ranks", [counted(case, transfers) for case, transfers in cases.items()])
        ranked = study.clean[0].argsort(1, descending=True)
        for case, targets, step in (
            ("Steps of 8 levels", even, 8),
            ("Steps of 0.5 levels", even, 0.5),
            ("The target is the source's least likely class", ranked[:, -1], 2),
            ("The target is its tenth", ranked[:, 9], 2),
        ):
            keep("landing-ranks", [counted(case, study.transfers(targets, step))])


if __name__ == "__main__":
    main()
