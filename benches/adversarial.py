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
from engine.display.table import Table
from engine.evaluate.probe import clock
from engine.models.modes import resolve_device
from engine.photos import open_photos
from engine.pixels import unpack
from engine.run.record import environment

from .figures import record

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
        yield "plain loop", lambda images, targets: plain_pgd(model, images, targets, **options)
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


def speed(classifier: engine.Classifier, images: Tensor, targets: Tensor, ours: list[str]) -> Table:
    device, rows = images.device, []
    for name, options in (
        ("pgd", {"epsilon": 38 / 255, "step_size": 2 / 255, "steps": 50}),
        ("cw", cw_options(20, 50)),
    ):
        rates: dict[str, float] = {}
        for layout in (torch.contiguous_format, torch.channels_last):
            model = Counted(classifier, device, layout)
            for (peer, warm_up), (_, attack) in zip(
                *(peers(model, name, options | {"steps": n}) for n in (1, 5)), strict=True
            ):
                warm_up(images, targets)
                model.iterations, began = 0, clock(device)
                attack(images, targets)
                rates[peer] = max(rates.get(peer, 0), model.iterations / (clock(device) - began))
        rows += [{"attack": name, "by": peer, "iterations/s": rate} for peer, rate in rates.items()]
        for route in ours:
            backend, precision = route.split()
            found = getattr(engine, name)(
                classifier, images, targets=targets, backend=backend, precision=precision, **options
            )
            config, seconds = found.config, found.config["timings"]
            rate = config["iterations"] / seconds["search"]
            row = {"attack": name, "by": f"ours: {route} ({config['backend']} {config['precision']})"}
            ratio = f"{rate / max(rates.values()):.2f}×" if rates else ""
            rows.append(row | {"iterations/s": rate, "to the best peer": ratio, "set-up, s": seconds["setup"]})
            record(f"{name} {classifier.name}", **rates, **{f"ours: {route}": rate})
    return Table(f"{classifier.name}, {len(images)} images", rows)


def quality(classifier: engine.Classifier, images: Tensor, targets: Tensor, ours: list[str]) -> Table:
    model, rows = Counted(classifier, images.device, torch.channels_last), []
    cases = [
        ("pgd", f"ε = {e}/255", {"epsilon": e / 255, "step_size": 1 / 255, "steps": n}) for e, n in ((1, 5), (4, 10))
    ]
    for name, setting, options in [*cases, *(("cw", f"κ = {kappa}", cw_options(kappa, 100)) for kappa in (0, 20))]:
        made = {}
        for route in ours:
            backend, precision = route.split()
            found = getattr(engine, name)(
                classifier, images, targets=targets, backend=backend, precision=precision, **options
            )
            made[f"ours: {found.config['backend']} {found.config['precision']}"] = found.images.to(images.device)
        made |= {peer: to_levels(attack(images, targets).detach()) for peer, attack in peers(model, name, options)}
        own = next(iter(made.values())) - images
        for by, result in made.items():
            success, change = classifier(result).argmax(1) == targets, result - images
            l2, our_l2 = (f"{part[success].flatten(1).norm(dim=1).mean():.3f}" for part in (change, own))
            row = {"attack": f"{name}, {setting}", "by": by, "successes": int(success.sum()), "their mean L2": l2}
            rows.append(row | {"ours on the same": our_l2, "L∞ in levels": round(255 * float(change.abs().max()))})
    return Table(f"{classifier.name}, {len(images)} images", rows)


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
    print(environment(device)["hardware"])
    print(
        (speed if given.measure == "speed" else quality)(classifier, images.to(device), targets.to(device), given.ours)
    )


if __name__ == "__main__":
    main()
