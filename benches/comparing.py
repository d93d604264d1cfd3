"""How often `compare`'s intervals cover a known truth, and how its time and memory grow with the runs."""

import argparse
import dataclasses
import math
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from scipy import stats

import engine
from engine.results.files import RESULT_FILE
from engine.results.result import History
from engine.store import write_store
from engine.studies.compare import intervals
from engine.studies.compare.intervals import Cells

from .measured import keep
from .studies import keep_timing

Spreads = tuple[float, float, float]  # of the log-cost: by target, by seed and by climb

_BUDGET = 2.0
_SHIFT = 0.2  # of the first model's log-cost
_NAMES = ("share", "median", "mean", "share gap", "median gap", "mean gap", "itself differs")


def simulated(random: np.random.Generator, targets: int, seeds: int, spreads: Spreads) -> list[Cells]:
    """Two tables of censored log-normal costs. Targets and seeds each shift both models, and each model by itself."""

    def effects() -> Cells:
        shapes = zip(spreads, ((targets, 1), (1, seeds), (targets, seeds)), strict=True)
        return sum((spread * random.normal(size=shape) for spread, shape in shapes), np.zeros(()))

    common = 0.8 * effects()
    costs = [np.exp(shift + common + 0.6 * effects()) for shift in (_SHIFT, 0)]
    return [np.where(cost <= _BUDGET, cost, math.inf) for cost in costs]


def coverage(targets: int, seeds: int, spreads: Spreads, trials: int, seed: int) -> dict[str, float]:
    laws = [stats.lognorm(math.hypot(*spreads), scale=math.exp(shift)) for shift in (_SHIFT, 0)]
    truths = np.array([[law.cdf(1), law.median(), law.expect(ub=_BUDGET) + _BUDGET * law.sf(_BUDGET)] for law in laws])
    random, outcomes = np.random.default_rng(seed), []
    for _ in range(trials):
        wide = simulated(random, targets, 2 * seeds, spreads)
        first, second = (cells[:, :seeds] for cells in wide)
        hits = [(cells <= 1).astype(np.float64) for cells in (first, second)]
        capped = [cells.clip(max=_BUDGET) for cells in (first, second, wide[0][:, seeds:])]
        found = [
            intervals.share(hits[0]), intervals.median(first, math.inf), intervals.mean(capped[0], _BUDGET),
            intervals.share_difference(hits[0], hits[1], True), intervals.median_difference(first, second, True),
            intervals.mean_difference(capped[0], capped[1], True),
        ]  # fmt: skip
        pairs = zip(found, [*truths[0], *(truths[0] - truths[1])], strict=True)
        differs = intervals.mean_difference(capped[0], capped[2], False).excludes_zero
        outcomes.append([*(own.low <= truth <= own.high for own, truth in pairs), differs])
    return dict(zip(_NAMES, np.mean(outcomes, 0).tolist(), strict=True))


def full_size_result() -> engine.Result:
    """As ResNet-50's after 50,000 steps: 1,000 images, each with 2,600 changes, of which about 1,000 lead to top-1."""
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 1000))
    result = engine.spoof(engine.Classifier(model, (3, 224, 224)), 1, backend="eager", device="cpu")
    steps = (torch.linspace(0, 1, 2600) ** 2 * 47_000).int() + torch.arange(1, 2601, dtype=torch.int32)
    log = {"log_steps": steps.repeat(1000), "log_offsets": torch.arange(1001) * 2600}
    log["log_odds"] = torch.linspace(-7, 8, 2600).repeat(1000)
    history = History(*(part[..., :1].repeat_interleave(251, -1) for part in result.history))
    return dataclasses.replace(
        result, extras=result.extras | log, config=result.config | {"T": 50_000}, history=history
    )


def speed(seed_counts: list[int]) -> None:
    result = full_size_result()
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, name) for name in "ab"]
        for count in sorted(seed_counts):
            for file in (folder / f"seed{seed}" / RESULT_FILE for folder in folders for seed in range(count)):
                if not file.exists():
                    result.first_success = torch.randint(2_000, 14_000, (1000,))
                    result.config |= {"seed": int(file.parent.name[4:]), "id": str(file)}
                    write_store(file, "result", *result._contents())
            began = time.perf_counter()
            engine.compare(folders)
            seconds = time.perf_counter() - began
            keep_timing(f"`compare`, 2 models × {count} seeds", seconds, "compare", *folders, "--out", f"{scratch}/out")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("coverage", "speed"))
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[5, 50], help="for the speed: each takes 0.4 GB of disk"
    )
    given = parser.parse_args()
    if given.what == "speed":
        speed(given.seeds)
        return
    for targets, seeds in ((1000, 5), (100, 5), (100, 3), (10, 5)):
        found = [coverage(targets, seeds, (0.5, by_seed, 0.4), 3000, seed=1) for by_seed in (0.1, 0.0)]
        covered = [100 * case[name] for case in found for name in _NAMES[:-1]]
        row = {"Targets × seeds": f"{targets:,} × {seeds}", "Least coverage, %": min(covered), "Most, %": max(covered)}
        keep("coverage", [row | {"A model differs from itself, at most, %": max(100 * c[_NAMES[-1]] for c in found)}])


if __name__ == "__main__":
    main()
