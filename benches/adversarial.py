"""PGD and CW beside their peers, with matched settings: python -m benches.adversarial speed|quality MODEL

The peers are torchattacks and Foolbox, if installed, and always a plain PGD loop. Each gets the model in fp32 with
frozen weights; for speed, in the better of two layouts. Quality is judged on images rounded to 8 bits.
"""

import argparse
import copy
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import engine
from engine.attacks.gradient.descent import to_levels
from engine.evaluate.probe import clock
from engine.models.modes import resolve_device
from engine.photos import open_photos
from engine.pixels import unpack

from .measured import keep

Attack = Callable[[Tensor, Tensor], Tensor]


class Counted(nn.Module):
    """The model on images in [0, 1], counting the iterations, since some peers stop early."""

    def __init__(self, classifier: engine.Classifier, device: torch.device, layout: torch.memory_format) -> None:
        super().__init__()
        self.network: Any = copy.deepcopy(classifier.network(device)).requires_grad_(False)
        self.network.to(memory_format=layout)
        self.normalise, self.layout, self.iterations = classifier.normalise, layout, 0
        self.eval()

    def forward(self, images: Tensor) -> Any:
        self.iterations += len(images) * images.requires_grad
        return self.network(self.normalise(images).contiguous(memory_format=self.layout))


def peers(model: Counted, name: str, options: dict[str, Any]) -> Iterator[tuple[str, Attack]]:
    steps, device = options["steps"], next(model.parameters()).device
    if name == "pgd":
        yield "A plain loop", lambda images, targets: plain_pgd(model, images, targets, **options)
    if importlib.util.find_spec("torchattacks"):
        import torchattacks

        if name == "pgd":
            theirs = torchattacks.PGD(model, options["epsilon"], options["step_size"], steps, random_start=False)
        else:
            theirs = torchattacks.CW(model, options["constant"], options["kappa"], steps, lr=0.01)
        theirs.set_mode_targeted_by_label(quiet=True)
        yield "torchattacks", theirs
    if importlib.util.find_spec("foolbox"):
        import foolbox

        box, aim = foolbox.PyTorchModel(model, (0, 1), device), foolbox.criteria.TargetedMisclassification
        if name == "pgd":
            attack = foolbox.attacks.LinfPGD(abs_stepsize=options["step_size"], steps=steps, random_start=False)
        else:
            attack = foolbox.attacks.L2CarliniWagnerAttack(1, steps, 0.01, options["kappa"], options["constant"], False)
        ball = {"epsilon": options["epsilon"]} if name == "pgd" else {}
        yield "Foolbox", lambda images, targets: attack.run(box, images, aim(targets), **ball)


def plain_pgd(model: Counted, images: Tensor, targets: Tensor, epsilon: float, step_size: float, steps: int) -> Tensor:
    x = images.clone()
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(x.requires_grad_()), targets), x)
        x = (x.detach() - step_size * gradient.sign()).clamp(images - epsilon, images + epsilon).clamp(0, 1)
    return x


def cw_options(kappa: float, steps: int) -> dict[str, Any]:
    return {"kappa": kappa, "steps": steps, "searches": 1, "constant": 1.0, "abort_early": False}


SPEED_OPTIONS = {"pgd": {"epsilon": 38 / 255, "step_size": 2 / 255, "steps": 50}, "cw": cw_options(20, 50)}


def peer_rates(classifier: engine.Classifier, name: str, images: Tensor, targets: Tensor) -> dict[str, float]:
    """Iterations a second."""
    device = images.device
    rates: dict[str, float] = {}
    for layout in (torch.contiguous_format, torch.channels_last):
        model = Counted(classifier, device, layout)
        warm_ups, attacks = (peers(model, name, SPEED_OPTIONS[name] | {"steps": n}) for n in (1, 5))
        for (peer, warm_up), (_, attack) in zip(warm_ups, attacks, strict=True):
            warm_up(images, targets)
            model.iterations, began = 0, clock(device)
            attack(images, targets)
            rates[peer] = max(rates.get(peer, 0), model.iterations / (clock(device) - began))
    return rates


def run_ours(
    name: str, route: str, classifier: engine.Classifier, images: Tensor, targets: Tensor, options: dict[str, Any]
) -> Any:
    backend, precision = route.split()
    return getattr(engine, name)(classifier, images, targets=targets, backend=backend, precision=precision, **options)


def speed(classifier: engine.Classifier, images: Tensor, targets: Tensor, ours: list[str]) -> None:
    for name, options in SPEED_OPTIONS.items():
        best = max(peer_rates(classifier, name, images, targets).values(), default=None)
        for route in ours:
            config = run_ours(name, route, classifier, images, targets, options).config
            rate = config["iterations"] / config["timings"]["search"]
            row = {
                "Model": classifier.name,
                "Attack": name.upper(),
                "Path": f"`{config['backend']} {config['precision']}`",
            }
            figures = {"A second": rate, "Best peer": best, "× that": rate / best if best else None}
            keep("gradient-speed", [row | figures], keys=3, device=images.device)


def quality(classifier: engine.Classifier, images: Tensor, targets: Tensor, ours: list[str]) -> None:
    model = Counted(classifier, images.device, torch.channels_last)
    cases = [
        ("pgd", f"ε = {e}/255, {n} steps", {"epsilon": e / 255, "step_size": 1 / 255, "steps": n})
        for e, n in ((1, 5), (4, 10))
    ]
    cases += [("cw", f"κ = {kappa}, 100 steps", cw_options(kappa, 100)) for kappa in (0, 20)]
    for name, setting, options in cases:
        own = run_ours(name, ours[0], classifier, images, targets, options).images.to(images.device)
        row = {"Attack": f"{name.upper()}, {setting}", "Ours": int((classifier(own).argmax(1) == targets).sum())}
        for peer, attack in peers(model, name, options):
            theirs = to_levels(attack(images, targets).detach())
            success = classifier(theirs).argmax(1) == targets
            l2, our_l2 = ((made - images)[success].flatten(1).norm(dim=1).mean() for made in (theirs, own))
            row[peer] = f"{int(success.sum())} ({l2:.2f}, {our_l2:.2f})"
        keep("gradient-quality", [row], device=images.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("speed", "quality"))
    parser.add_argument("model")
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--photos", help="a folder of photographs (default: noise, which will do for speed)")
    parser.add_argument("--ours", nargs="+", default=["auto auto"], metavar='"BACKEND PRECISION"')
    given, device = parser.parse_args(), resolve_device(None)
    classifier = engine.Classifier(given.model)
    torch.manual_seed(0)
    images = to_levels(torch.rand(given.images, *classifier.input_shape))
    if given.photos:
        photos = open_photos(given.photos, classifier.input_shape, None)
        images = unpack(photos.read(torch.randperm(photos.count or 0)[: given.images].tolist()).images)
    shift = torch.randint(1, classifier.num_classes, (len(images),))
    targets = (classifier(images).argmax(1) + shift) % classifier.num_classes
    measure = speed if given.measure == "speed" else quality
    measure(classifier, images.to(device), targets.to(device), given.ours)


if __name__ == "__main__":
    main()
