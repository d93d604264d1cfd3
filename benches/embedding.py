"""Other libraries' attacks on `Incremental`, SPOOF on `Scorer`, and SPOOF on photographs beside a sparse attack.

It needs ART, torchattacks and Foolbox, and a folder of labelled photographs.
"""

import argparse
import runpy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import engine
from engine.models.modes import resolve_device
from engine.photos.given import open_given, read_all

from .measured import keep

Attack = Callable[[nn.Module, Tensor, Tensor, int], Any]


def art_simba(model: nn.Module, images: Tensor, labels: Tensor, queries: int) -> Any:
    from art.attacks.evasion import SimBA
    from art.estimators.classification import PyTorchClassifier

    probabilities = nn.Sequential(model, nn.Softmax(1))
    estimator = PyTorchClassifier(probabilities, nn.NLLLoss(), images.shape[1:], 1000, clip_values=(0, 1))
    attack = SimBA(estimator, "px", max_iter=queries // 2, epsilon=0.2, verbose=False)
    return np.concatenate([attack.generate(image[None].numpy()) for image in images])


def square(epsilon: float) -> Attack:
    def run(model: nn.Module, images: Tensor, labels: Tensor, queries: int) -> Any:
        import torchattacks

        return torchattacks.Square(model, eps=epsilon, n_queries=queries, seed=0)(images, labels)

    return run


def torchattacks_pgd(model: nn.Module, images: Tensor, labels: Tensor, queries: int) -> Any:
    import torchattacks

    return torchattacks.PGD(model, steps=queries)(images, labels)


def foolbox_pgd(model: nn.Module, images: Tensor, labels: Tensor, queries: int) -> Any:
    import foolbox

    attack = foolbox.attacks.LinfPGD(steps=queries)
    return attack(foolbox.PyTorchModel(model, (0, 1)), images, labels, epsilons=8 / 255)[1]


ATTACKS: dict[str, Attack] = {
    "simba": art_simba,
    "square": square(8 / 255),
    "weak-square": square(0.25 / 255),  # which lasts for its whole budget
    "torchattacks-pgd": torchattacks_pgd,
    "foolbox-pgd": foolbox_pgd,
}


class Plain(nn.Module):
    """The bare network behind its normalisation, as a user would write it."""

    def __init__(self, classifier: engine.Classifier) -> None:
        super().__init__()
        self.network, self.normalise, self.training = classifier.model, classifier.normalise, False
        self.images_scored = 0

    def forward(self, images: Tensor) -> Any:
        self.images_scored += len(images)
        return self.network(self.normalise(images))


class Shadowed(nn.Module):
    """Gives the plain model's answers, and puts every call without gradients to the fast one too."""

    def __init__(self, plain: Plain, fast: engine.Incremental) -> None:
        super().__init__()
        self.plain, self.fast, self.training = plain, fast, False
        self.seconds = np.zeros(2)
        self.error = 0.0

    def forward(self, images: Tensor) -> Any:
        began = time.perf_counter()
        truth = self.plain(images)
        if not truth.requires_grad:
            between = time.perf_counter()
            logits = self.fast(images)
            self.seconds += (between - began, time.perf_counter() - between)
            self.error = max(self.error, float((logits - truth).abs().max()))
        return truth


def timed(attack: Attack, model: nn.Module, *arguments: Any) -> tuple[Tensor, float]:
    torch.manual_seed(0)
    np.random.seed(0)
    began = time.perf_counter()
    return torch.as_tensor(attack(model, *arguments)), time.perf_counter() - began


def in_turns(name: str, plain: nn.Module, fast: nn.Module, images: Tensor, labels: Tensor, queries: int) -> None:
    """Calls with gradients cannot be shadowed, so short attacks alternate. The first pair is a warm-up."""
    turns = [
        [timed(ATTACKS[name], model, images, labels, 5) for model in (plain, fast)] for _ in range(queries // 5 + 1)
    ]
    seconds = np.array([[taken for _, taken in pair] for pair in turns[1:]]).sum(0)
    (theirs, _), (ours, _) = turns[0]
    same = float((theirs == ours).float().mean())
    print(f"{name}: {seconds[0] / seconds[1]:.3f}× plain; {same:.1%} of the values are the same", flush=True)


def others(classifier: engine.Classifier, images: Tensor, labels: Tensor, given: argparse.Namespace) -> None:
    """Each attack runs twice. In the plain run the fast model shadows each call, which a drifting host cannot skew."""
    for name in given.attacks:
        fast, both = engine.Incremental(classifier), Shadowed(Plain(classifier), engine.Incremental(classifier))
        if "pgd" in name:
            in_turns(name, both.plain, fast, images, labels, given.queries)
            continue
        theirs, seconds = timed(ATTACKS[name], both, images, labels, given.queries)
        ours, fast_seconds = timed(ATTACKS[name], fast, images, labels, given.queries)
        shadowing = (seconds - both.seconds[1]) / (seconds - both.seconds[0])
        fooled = [int((classifier(x).argmax(1) != labels).sum()) for x in (theirs, ours)]
        row = {
            "Model": classifier.name, "Attack": name, "Images scored": both.plain.images_scored,
            "Plain, a second": both.plain.images_scored / (seconds - both.seconds[1]),
            "× by call": shadowing, "× by run": (seconds - both.seconds[1]) / fast_seconds,
            "Incremental, %": 100 * both.fast.incremental_share, "Largest error in a logit": both.error,
            "Fooled, plain and fast": "{} and {} of {}".format(*fooled, len(labels)),
        }  # fmt: skip
        keep("incremental", [row], keys=2)


def own(classifier: engine.Classifier, given: argparse.Namespace) -> None:
    """Whole calls, with their set-up, in turns."""
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "own_attack.py"))["spoof"]
    targets = torch.arange(given.count) * 37 % classifier.num_classes
    runs: dict[str, Callable[[], object]] = {
        "`Scorer`": lambda: example(classifier, targets, given.queries),
        "`engine.spoof` in fp32": lambda: engine.spoof(classifier, given.queries, targets=targets, precision="fp32"),
        "`engine.spoof`": lambda: engine.spoof(classifier, given.queries, targets=targets),
    }
    for turn in range(1, given.rounds + 1):
        row = {"Model": classifier.name, "Targets × steps": f"{given.count} × {given.queries}", "Round": turn}
        for name, run in runs.items():
            began = time.perf_counter()
            run()
            row[name] = given.count * given.queries / (time.perf_counter() - began)
        keep("scorer", [row], keys=3, device=resolve_device(None))


def sparse(classifier: engine.Classifier, images: Tensor, labels: Tensor, given: argparse.Namespace) -> None:
    """Pixle (Pomponi et al.) moves one pixel in each of 150 rounds. It asks each query twice, which counts once."""
    import torchattacks

    for levels in given.levels:
        options: dict[str, Any] = {"labels": labels, "max_pixels": 150, "levels": levels, "stop_at": "success"}
        result = engine.spoof(classifier, given.queries, init=images, **options)
        print(f"SPOOF, levels={levels}: {result!r}", flush=True)
    queries, pixels = [], []
    fast = engine.Incremental(classifier)
    pixle = torchattacks.Pixle(fast, 1, 1, restarts=150, max_iterations=given.queries // 150)
    for image, label in zip(images[:, None], labels[:, None], strict=True):
        before = fast.images_scored
        changed = timed(lambda _, *photograph: pixle(*photograph), fast, image, label)[0]
        if classifier(changed).argmax() != label:
            queries.append((fast.images_scored - before) // 2)
            pixels.append(int((changed != image).any(1).sum()))
    medians = [statistics.median(values or [0]) for values in (queries, pixels)]
    print(f"Pixle: fooled {len(queries)} of {len(images)}; median queries and pixels {medians}; {fast.extra_repr()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("others", "own", "sparse"))
    parser.add_argument("model")
    parser.add_argument("--photographs", type=Path)
    parser.add_argument("--count", type=int, default=1, help="of photographs that the model gets right, or of targets")
    parser.add_argument("--queries", type=int, default=1000, help="for each")
    parser.add_argument("--rounds", type=int, default=2, help="of SPOOF on Scorer and by itself")
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=list(ATTACKS))
    parser.add_argument("--levels", type=int, nargs="+", default=[256, 2], help="of SPOOF, beside the sparse attack")
    given = parser.parse_args()
    classifier = engine.Classifier(given.model)
    if given.what == "own":
        return own(classifier, given)
    levels, _, labels = read_all(open_given(given.photographs, classifier, labelled=True))
    assert labels is not None
    right = torch.cat([classifier(part / 255).argmax(1) for part in levels.split(8)]) == labels
    run = others if given.what == "others" else sparse
    return run(classifier, levels[right][: given.count] / 255, labels[right][: given.count], given)


if __name__ == "__main__":
    main()
