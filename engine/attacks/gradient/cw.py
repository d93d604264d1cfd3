"""Carlini and Wagner's L2 attack, on 8-bit images: minimise ‖x − clean‖² + c · max(κ − margin, 0)."""

from collections.abc import Iterator
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor

from ...integers import whole_number
from ...models.classifier import Model
from ...models.labels import Targets
from ...results.adversarial import Adversarial
from ...run.options import RunOptions
from .attack import attack_images
from .descent import Descent, Iterate, positive, to_levels

_CONFIRM_EVERY = 10  # iterations
_LEAST_PATIENCE = 20
_HALVINGS = 5


class CW:
    name: ClassVar[str] = "cw"
    ends_at_last_iterate: ClassVar[bool] = False

    def __init__(
        self, kappa: float = 20, steps: int = 1_000, searches: int = 9, constant: float = 1,
        learning_rate: float = 0.01, abort_early: bool = True,
    ) -> None:  # fmt: skip
        self.kappa, self.constant = positive("kappa", kappa, or_zero=True), positive("constant", constant)
        self.steps, self.searches = whole_number("steps", steps, 1), whole_number("searches", searches, 1, 30)
        self.learning_rate = positive("learning_rate", learning_rate)
        self.abort_early = bool(abort_early)

    @property
    def iterations(self) -> int:
        return self.steps * self.searches

    def settings(self) -> dict[str, Any]:
        return dict(vars(self))

    def iterate(self, descent: Descent) -> Iterator[Iterate]:
        """Each image's constant grows tenfold until it succeeds, and is then bisected."""
        nearest = _Nearest(descent, self.kappa)
        constant = descent.clean.new_full((len(descent.clean),), self.constant)
        low = torch.zeros_like(constant)
        high = torch.full_like(constant, torch.inf)
        for _ in range(self.searches):
            nearest.succeeded.zero_()
            yield from self._minimise(descent, constant, nearest)
            nearest.confirm()
            low, high = low.where(nearest.succeeded, constant), constant.where(nearest.succeeded, high)
            constant = torch.where(high.isinf(), 10 * constant, (low + high) / 2)
        nearest.draw_in()
        found = nearest.distance.isfinite().view(-1, 1, 1, 1)
        descent.best = nearest.images.where(found, descent.best)

    def _minimise(self, descent: Descent, constant: Tensor, nearest: "_Nearest") -> Iterator[Iterate]:
        w = ((2 * descent.clean - 1) * (1 - 1e-6)).atanh_()
        w.grad = torch.zeros_like(w)
        adam = torch.optim.Adam([w], self.learning_rate, fused=True)
        improving = torch.ones(len(w), dtype=torch.bool, device="cpu")
        patience = max(self.steps // 10, _LEAST_PATIENCE)
        least, least_before = torch.full((2, len(w)), torch.inf, dtype=w.dtype, device=w.device)
        for step in range(self.steps + 1):
            if not (active := improving.clone()).any():
                return
            rows = descent.places(active)
            tanh = w[rows].tanh()
            x = (tanh + 1) / 2
            images = to_levels(x)  # the model sees what would be saved, and the gradient passes through the rounding
            logits, pull = descent.gradient(images)
            margin, by_logits = descent.margin(logits, rows)
            shortfall = nearest.needed[rows] - margin
            change = x.sub_(descent.clean[rows])
            loss = change.square().sum((1, 2, 3)) + constant[rows] * shortfall.clamp(min=0)
            least[rows] = least[rows].minimum(loss)
            if step < self.steps:
                by_image = pull(by_logits * (shortfall >= 0)[:, None]) * -constant[rows].view(-1, 1, 1, 1)
                w.grad[rows] = by_image.add_(change, alpha=2).mul_(1 - tanh.square_()).div_(2)
                adam.step()
            del pull  # it holds every activation
            descent.keep_furthest(images, margin, rows)
            nearest.offer(images, margin, rows)
            if not step:
                continue
            yield Iterate(active.nonzero()[:, 0], images, logits)
            if step % _CONFIRM_EVERY == 0:
                nearest.confirm()
            if self.abort_early and step % patience == 0:
                improving &= (least < 0.9999 * least_before).cpu()
                least_before = least.clone()


class _Nearest:
    """Each image's nearest iterate that the plain model puts κ past the boundary."""

    def __init__(self, descent: Descent, kappa: float) -> None:
        self._descent, self._kappa = descent, kappa
        count = len(descent.clean)
        self.images, self._offered = descent.best.clone(), descent.best.clone()
        self.distance, self._offered_distance, self._offered_margin = descent.clean.new_full((3, count), torch.inf)
        self.succeeded = torch.zeros_like(self.distance, dtype=torch.bool)  # under the present constant
        self.needed = torch.full_like(self.distance, kappa)  # in the gradient's precision, which the attack flatters

    def offer(self, images: Tensor, margin: Tensor, rows: Tensor | slice) -> None:
        distance = (images - self._descent.clean[rows]).square_().sum((1, 2, 3))
        past = (margin >= self.needed[rows]) & (margin > 0)
        self.succeeded[rows] |= past & (distance >= self.distance[rows])
        nearer = past & (distance < self._offered_distance[rows].minimum(self.distance[rows]))
        self._offered[rows] = images.where(nearer.view(-1, 1, 1, 1), self._offered[rows])
        self._offered_distance[rows] = distance.where(nearer, self._offered_distance[rows])
        self._offered_margin[rows] = margin.where(nearer, self._offered_margin[rows])

    def draw_in(self) -> None:
        """Adam's steps overshoot, so bisect the line from each clean image to its nearest iterate."""
        rows = self.distance.isfinite().nonzero()[:, 0]
        if not len(rows):
            return
        clean = self._descent.clean[rows]
        change = self.images[rows] - clean
        share = clean.new_ones((len(rows), 1, 1, 1))
        for halving in range(1, 1 + _HALVINGS):
            images = to_levels(clean + (share - 0.5**halving) * change)
            holds = self._holds(self._plain_margin(images, rows))
            self.images[rows[holds]] = images[holds]
            share[holds] -= 0.5**halving

    def _plain_margin(self, images: Tensor, rows: Tensor) -> Tensor:
        return self._descent.margin(self._descent.plain_logits(images).float(), rows)[0]

    def _holds(self, margin: Tensor) -> Tensor:
        return (margin >= self._kappa) & (margin > 0)

    def confirm(self) -> None:
        rows = self._offered_distance.isfinite().nonzero()[:, 0]
        if not len(rows):
            return
        margin = self._plain_margin(self._offered[rows], rows)
        self.needed[rows] = self._kappa + (self._offered_margin[rows] - margin).nan_to_num().clamp(min=0)
        rows = rows[self._holds(margin)]
        self.images[rows], self.distance[rows] = self._offered[rows], self._offered_distance[rows]
        self.succeeded[rows] = True
        self._offered_distance.fill_(torch.inf)


def cw(
    model: Model,
    images: Any,
    *,
    targets: Targets = None,
    labels: Targets | bool = None,
    kappa: float = 20,
    steps: int = 1_000,
    searches: int = 9,
    constant: float = 1,
    learning_rate: float = 0.01,
    abort_early: bool = True,
    **options: Unpack[RunOptions],
) -> Adversarial:
    """Carlini and Wagner's L2 attack, on 8-bit images. See docs/adversarial.md.

    Args:
        model: A name, a path, an `nn.Module`, a function on N×C×H×W tensors, or a `Classifier`.
        images: N×C×H×W, as uint8 or in [0, 1]; or photographs: files, a folder or a Dataset.
        targets: Class indices or names to reach: one each, or one for all.
        labels: Classes to leave instead. `True` takes the photographs' own, or else the model's answers.
        kappa: How far past the boundary to go, in logits.
        steps: Iterations for each constant.
        searches: How many constants to try.
        constant: The first weight of the margin against the distance.
        learning_rate: Adam's.
        abort_early: Whether an image leaves a constant once its loss stops falling.
        **options: `device`, `batch_size`, `progress`; `backend` and `precision`, which are "auto"; a `checkpoint`
            folder to resume from; `callback` and `callback_every`; and `distributed`.
    """
    method = CW(kappa, steps, searches, constant, learning_rate, abort_early)
    return attack_images(method, model, images, targets, labels, options)
