"""How far a fast path's decisions and scores are from the truth: python -m benches.fidelity lost-gain|drift MODEL"""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor

from engine import Classifier, spoof
from engine.attacks.ledger import Ledger, make_goal
from engine.attacks.spoof import climb
from engine.attacks.start import start_images
from engine.evaluate.choose import choose
from engine.evaluate.job import Job
from engine.evaluate.probe import lost_gain, nothing_kept
from engine.evaluate.protocol import Evaluator
from engine.kernels.draw import draw
from engine.kernels.odds import target_odds
from engine.kernels.pixel import make_streams
from engine.kernels.swap import swap_
from engine.models.modes import arithmetic, isolated, resolve_device

TARGETS = (84, 327, 489, 640)


def measure_lost_gain(
    classifier: Classifier, device: torch.device, route: tuple[str, str], images: Tensor, proposals: int
) -> float:
    """Score proposals on these images, one for each of TARGETS, and compare with the fp64 model."""
    rows, images = len(images), images.to(device)
    depth = 4
    evaluator = choose(Job(classifier, device, rows, 1, rows * depth, depth), *route).evaluator
    waves = zip(
        images.split(evaluator.wave_size), torch.tensor(TARGETS, device=device).split(evaluator.wave_size), strict=True
    )
    gains = [pair for wave in waves for pair in _gains(classifier, evaluator, *wave, proposals // rows, depth)]
    return lost_gain(*(torch.cat([gain.flatten() for gain in column]) for column in zip(*gains, strict=True)))


def _gains(
    classifier: Classifier, evaluator: Evaluator, images: Tensor, targets: Tensor, steps: int, depth: int
) -> Iterator[tuple[Tensor, Tensor]]:
    rows, device = len(images), images.device
    exact = classifier.network(device, torch.float64)

    def true_odds(batch: Tensor) -> Tensor:
        return target_odds(exact(classifier.normalise(batch.double())), targets)[0].view(-1, rows)

    base, true_base = target_odds(evaluator.begin(images), targets)[0], true_odds(images)
    start = torch.zeros_like(targets)
    streams = make_streams(classifier.input_shape, targets, seed=7, levels=256)
    for first in range(0, steps, depth):
        index, value = draw(streams, start + first, start + first + depth, depth)
        gain = target_odds(evaluator.query(index, value), targets)[0].view(-1, rows) - base
        evaluator.commit(nothing_kept(rows, device))
        changed = images.repeat(depth, 1, 1, 1)
        swap_(changed, index.flatten(), value.flatten())
        yield gain, true_odds(changed) - true_base


def slice_drifts(classifier: Classifier, device: torch.device, route: tuple[str, str], steps: int) -> Iterator[float]:
    """At the end of each slice of one climb, the gap between its tracked log-odds and the plain model's."""
    job = Job(classifier, device, 1, steps)
    evaluator = choose(job, *route).evaluator
    streams = make_streams(classifier.input_shape, torch.tensor(TARGETS[:1]), seed=0, levels=256)
    ledger = Ledger(streams, start_images("black", classifier.input_shape, streams), make_goal(None, None), device)
    while wave := ledger.next_wave(steps, 1):
        for _ in climb(wave, evaluator):
            pass
        ledger.record(wave)
        yield float((wave.score(job.plain_logits(wave.climbs.images))[0] - wave.climbs.best).abs())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("lost-gain", "drift"))
    parser.add_argument("model")
    parser.add_argument("--backend", default="delta")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--device")
    parser.add_argument("--proposals", type=int, default=2048, help="half early in a climb, half late")
    parser.add_argument("--steps", type=int, help="where late is (1,500), or the drift's climb (50,000)")
    parser.add_argument("--screen", action="store_true", help="reach the late images by screening, which is quicker")
    given = parser.parse_args()
    classifier, device, route = (
        Classifier(given.model),
        resolve_device(given.device),
        (given.backend, given.precision),
    )
    with isolated(), arithmetic(device):
        if given.measure == "drift":
            drifts = list(slice_drifts(classifier, device, route, given.steps or 50_000))
            print(f"{given.model}: the largest gap over {len(drifts)} slices is {max(drifts):.2g}")
            return
        late = given.steps or 1500
        result = spoof(classifier, late, targets=TARGETS, device=device, screen=given.screen)
        for step in (late // 50, late):
            lost = measure_lost_gain(classifier, device, route, result.images_at(step), given.proposals // 2)
            print(
                f"{given.model}: lost gain {lost:.5%} over {given.proposals // 2} proposals at step {step}", flush=True
            )


if __name__ == "__main__":
    main()
