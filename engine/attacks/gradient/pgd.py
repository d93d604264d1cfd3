"""Projected gradient descent (Madry et al.) in the L∞ ball, on 8-bit images."""

from collections.abc import Iterator
from typing import Any, ClassVar, Unpack

import numpy as np
import torch
from torch import Tensor

from ...errors import SpoofError
from ...integers import MAX_SEED, whole_number
from ...models.classifier import Model
from ...models.labels import Targets
from ...pixels import unpack
from ...results.adversarial import Adversarial
from ...run.options import RunOptions
from .attack import attack_images
from .descent import Descent, Iterate, positive

_SLACK = 1e-4  # of a level: 8 / 255 × 255 must count as 8, however it was rounded


class PGD:
    name: ClassVar[str] = "pgd"
    ends_at_last_iterate: ClassVar[bool] = True

    def __init__(
        self, epsilon: float = 38 / 255, steps: int = 50, step_size: float | None = None, random_start: bool = False,
        seed: int = 0,
    ) -> None:  # fmt: skip
        self.epsilon = positive("epsilon", epsilon, 1)
        self.iterations = whole_number("steps", steps, 1)
        if 255 * self.epsilon < 1 - _SLACK:
            raise SpoofError(f"epsilon is {epsilon}, but an 8-bit image cannot change by less than 1 / 255")
        radius = 255 * self.epsilon
        usual = min(max(1, round(2.5 * radius / self.iterations)), radius) / 255  # can cross the ball, in whole levels
        self.step_size = usual if step_size is None else positive("step_size", step_size, 1)
        self.random_start = bool(random_start)
        self.seed = whole_number("seed", seed, 0, MAX_SEED)

    def settings(self) -> dict[str, Any]:
        start = {"random_start": self.random_start, "seed": self.seed}
        return {"epsilon": self.epsilon, "steps": self.iterations, "step_size": self.step_size, **start}

    def iterate(self, descent: Descent) -> Iterator[Iterate]:
        # In levels. The bounds are whole, so rounding cannot leave the ball.
        x = 255 * descent.clean
        radius = 255 * self.epsilon + _SLACK
        low, high = (x - radius).ceil_().clamp_(min=0), (x + radius).floor_().clamp_(max=255)
        if self.random_start:
            x += radius * self._noise(descent)
        x.clamp_(low, high)
        rows = slice(None)
        for step in range(self.iterations + 1):
            images = unpack(x.round().byte())
            logits, pull = descent.gradient(images)
            if step < self.iterations:
                direction = pull(self._by_logits(descent, logits, rows)).sign_()
                x.add_(direction, alpha=255 * self.step_size).clamp_(low, high)
            del pull  # it holds every activation
            descent.keep_furthest(images, descent.margin(logits, rows)[0], rows)
            if step:
                yield Iterate(torch.arange(len(x), device="cpu"), images, logits)

    @staticmethod
    def _by_logits(descent: Descent, logits: Tensor, rows: Tensor | slice) -> Tensor:
        """The log-odds' gradient. It has the signs of the cross-entropy's, and does not vanish near 100%."""
        own = descent.classes[rows, None]
        gradient = logits.scatter(1, own, -torch.inf).softmax(1).neg_().scatter_(1, own, 1)
        return gradient if descent.targeted else -gradient

    def _noise(self, descent: Descent) -> Tensor:
        numbers, shape = descent.numbers, descent.clean.shape[1:]
        draws = [np.random.Generator(np.random.Philox([self.seed, n])).random(shape, np.float32) for n in numbers]
        return 2 * torch.from_numpy(np.stack(draws)).to(descent.clean.device) - 1


def pgd(
    model: Model,
    images: Any,
    *,
    targets: Targets = None,
    labels: Targets | bool = None,
    epsilon: float = 38 / 255,
    steps: int = 50,
    step_size: float | None = None,
    random_start: bool = False,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Adversarial:
    """Projected gradient descent in an L∞ ball, on 8-bit images. See docs/adversarial.md.

    Args:
        model: A name, a path, an `nn.Module`, a function on N×C×H×W tensors, or a `Classifier`.
        images: N×C×H×W, as uint8 or in [0, 1]; or photographs: files, a folder or a Dataset.
        targets: Class indices or names to reach: one each, or one for all.
        labels: Classes to leave instead. `True` takes the photographs' own, or else the model's answers.
        epsilon: The ball's radius, at least 1/255.
        steps: Iterations.
        step_size: By default, 2.5 `epsilon` / `steps`, in whole levels.
        random_start: Whether to start anywhere in the ball.
        seed: Of that start.
        **options: `device`, `batch_size`, `progress`; `backend` and `precision`, which are "auto"; a `checkpoint`
            folder to resume from; `callback` and `callback_every`; and `distributed`.
    """
    method = PGD(epsilon, steps, step_size, random_start, seed)
    return attack_images(method, model, images, targets, labels, options)
