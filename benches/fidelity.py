"""How far a fast path's decisions and scores are from the truth.

python -m benches.fidelity lost-gain|drift|sifting MODEL
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from engine import Classifier, spoof
from engine.attacks.goal import make_goal
from engine.attacks.spoof.algorithm import climb
from engine.attacks.spoof.start import start_images
from engine.attacks.spoof.state import SpoofState
from engine.evaluate.choose import choose
from engine.evaluate.job import Job
from engine.evaluate.placed import PlacedModel
from engine.evaluate.probe import lost_gain, nothing_kept
from engine.evaluate.protocol import EditEvaluator
from engine.evaluate.tables import EDITS
from engine.kernels.climb.draw import draw, make_streams
from engine.kernels.climb.odds import target_odds
from engine.kernels.climb.swap import swap_
from engine.models.modes import arithmetic, isolated, resolve_device

from .files import exported
from .measured import keep

TARGETS = (84, 327, 489, 640)
_NEAR_TIE = 3e-5  # in log-odds; fp32 errs by about 1e-6


def measure_lost_gain(
    classifier: Classifier, device: torch.device, route: tuple[str, str], images: Tensor, proposals: int,
    sieve: str | None = None, file: Classifier | None = None,
) -> float:  # fmt: skip
    """Score proposals on these images, one for each of TARGETS, and compare with the fp64 model.

    fp64 is slow on a CPU. With an fp32 back end as `sieve`, it decides only disagreements and near-ties.
    `file` is the same model in ONNX, for the route to run in its place.
    """
    images, targets = images.to(device), torch.tensor(TARGETS, device=device)
    start, steps = torch.zeros_like(targets), proposals // len(images)
    index, value = draw(make_streams(classifier.input_shape, targets, seed=7, levels=256), start, start + steps, steps)

    def gains_on(model: Classifier, backend: str, precision: str) -> Tensor:
        job = Job(PlacedModel(model, device), len(images), 1, speculation=1)
        evaluator = choose(EDITS, job, backend, precision).evaluator
        assert isinstance(evaluator, EditEvaluator)
        columns = []
        for rows in torch.arange(len(images)).split(evaluator.wave_size):
            base, gains = target_odds(evaluator.begin(images[rows], targets[rows]), targets[rows])[0], []
            for place, new in zip(index[:, rows], value[:, rows], strict=True):
                gains.append(target_odds(evaluator.sifted_query(place[None], new[None]), targets[rows])[0] - base)
                evaluator.commit(nothing_kept(len(rows), device))
            columns.append(torch.stack(gains))
        return torch.cat(columns, 1)

    gain = gains_on(file or classifier, *route)
    truth = gains_on(classifier, sieve, "fp32") if sieve else torch.zeros_like(gain)
    exact = classifier.network(device, torch.float64)

    def true_odds(batch: Tensor, rows: Tensor | slice) -> Tensor:
        return target_odds(exact(classifier.normalise(batch.double())), targets[rows])[0]

    base = true_odds(images, slice(None))
    for doubtful in ((truth.abs() < _NEAR_TIE) | ((gain > 0) != (truth > 0))).nonzero().split(16):
        step, rows = doubtful.T.contiguous()
        if len(rows):
            swap_(changed := images[rows], index[step, rows], value[step, rows])
            truth[step, rows] = true_odds(changed, rows) - base[rows]
    return lost_gain(gain, truth)


def slice_drifts(classifier: Classifier, device: torch.device, route: tuple[str, str], steps: int) -> Iterator[float]:
    """At the end of each slice of one climb, the gap between its tracked log-odds and the plain model's."""
    job = Job(PlacedModel(classifier, device), 1, steps)
    evaluator = choose(EDITS, job, *route).evaluator
    assert isinstance(evaluator, EditEvaluator)
    streams = make_streams(classifier.input_shape, torch.tensor(TARGETS[:1]), seed=0, levels=256)
    state = SpoofState(streams, start_images("black", classifier.input_shape, streams), make_goal(None, None), device)
    while wave := state.next_wave(steps, 1):
        for _ in climb(wave, evaluator):
            pass
        state.record(wave)
        yield float((wave.score(job.plain_logits(wave.climbs.images))[0] - wave.climbs.best).abs())


def compare_sifting(classifier: Classifier, steps: int) -> None:
    """Whole climbs in fp32 and sifted, on classes that the margin was not chosen on."""
    plain, sifted = (
        spoof(classifier, steps, targets=range(7, 1000, 63), device="cpu", backend="delta", precision=precision)
        for precision in ("fp32", "int16+fp32")
    )
    rates = [steps * len(run.targets) / run.config["timings"]["search"] for run in (plain, sifted)]
    same = int((plain.images == sifted.images).flatten(1).all(1).sum())
    print(f"{classifier.name}: {rates[0]:,.0f} and {rates[1]:,.0f} queries/s; {same} of {len(plain)} images equal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("lost-gain", "drift", "sifting"))
    parser.add_argument("model")
    parser.add_argument("--backend", default="delta")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--device")
    parser.add_argument("--proposals", type=int, default=2048, help="half early in a climb, half late")
    parser.add_argument(
        "--steps", type=int, help="where late is, or a sifted climb (1,500); the drift's climb (50,000)"
    )
    parser.add_argument(
        "--screen", action="store_true", help="reach the late images by the grouped search, which is quicker"
    )
    parser.add_argument("--sieve", help="an fp32 back end that settles the clear cases, such as onnx")
    parser.add_argument("--as-file", action="store_true", help="measure the model's ONNX export")
    given = parser.parse_args()
    classifier, device, route = (
        Classifier(given.model),
        resolve_device(given.device),
        (given.backend, given.precision),
    )
    if given.measure == "sifting":
        compare_sifting(classifier, given.steps or 1500)
        return

    def show(measure: str, value: str) -> None:
        model = classifier.name + (", as an ONNX file" if given.as_file else "")
        row = {"Model": model, "Path": f"`{' '.join(route)}`", "Measure": measure, "Value": value}
        keep("fidelity", [row], keys=3, device=device)

    with isolated(), arithmetic(device), tempfile.TemporaryDirectory() as scratch:
        if given.measure == "drift":
            drifts = list(slice_drifts(classifier, device, route, given.steps or 50_000))
            show(f"Drift over {len(drifts)} slices", f"{max(drifts):.2g}")
            return
        file = exported(classifier, Path(scratch)) if given.as_file else None
        late = given.steps or 1500
        result = spoof(classifier, late, targets=TARGETS, device=device, screen=given.screen and "groups")
        for step in (late // 50, late):
            lost = measure_lost_gain(
                classifier, device, route, result.images_at(step), given.proposals // 2, given.sieve, file
            )
            show(f"Lost gain at step {step:,}", f"{lost:.5%}")


if __name__ == "__main__":
    main()
