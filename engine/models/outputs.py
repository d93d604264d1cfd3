"""From whatever a model returns to logits."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import SpoofError

logger = logging.getLogger("engine")

KINDS = ("auto", "logits", "probabilities", "log_probabilities")
SCORE_NAMES = ("logits", "logit", "scores", "probabilities", "probs", "log_probs", "out", "output", "pred")
_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Select", "Slice", "Clone", "ToCopy", "Reshape", "UnsafeView")


@dataclass(frozen=True)
class Reading:
    """Where the class scores are in a model's output, and what they are."""

    key: int | str | None
    kind: str

    def scores(self, output: Any, count: int) -> Tensor:
        if self.key is not None:
            has_key = isinstance(self.key, int) or isinstance(output, Mapping)
            output = output[self.key] if has_key else getattr(output, str(self.key))
        scores = output if isinstance(output, Tensor) else torch.tensor(np.asarray(output))
        return scores if scores.ndim == 2 else scores.reshape(count, -1)  # a model may squeeze a lone image away

    def logits(self, output: Any, count: int) -> Tensor:
        scores = self.scores(output, count)
        scores = scores if scores.dtype is torch.float64 else scores.float()
        binary = scores.shape[1] == 1
        if self.kind == "probabilities":
            scores = torch.cat([1 - scores, scores], 1) if binary else scores
            return scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        if binary:
            other = (-scores.expm1()).log() if self.kind == "log_probabilities" else torch.zeros_like(scores)
            return torch.cat([other, scores], 1)
        return scores


def find_scores(output: Any, count: int, classes: int | None) -> int | str | None:
    """The key of the class scores in the output for `count` images; None if it is the output itself."""
    if isinstance(output, Mapping):
        parts = dict(output)
    elif hasattr(output, "logits"):
        parts = {"logits": output.logits}
    elif isinstance(output, tuple | list) and not all(map(_is_row, output)):
        parts = dict(enumerate(output))
    else:
        parts = {None: np.asarray(output) if isinstance(output, tuple | list) else output}
    widths = {key: width for key, part in parts.items() if (width := _width(part, count))}
    if not widths:
        found = ", ".join(map(_describe, parts.values())) or "nothing"
        raise SpoofError(
            f"the model's output is not class scores: for {count} images it gave {found}, "
            f"where floats shaped ({count}, classes) are needed"
        )
    named = [key for name in SCORE_NAMES for key in widths if str(key).lower() == name]
    fitting = named or [key for key in widths if widths[key] == classes]
    key: int | str | None = (fitting or list(widths))[0]
    if not fitting and len(widths) > 1:
        logger.warning("The model has several outputs; taking %r (%d wide) as its scores.", key, widths[key])
    return key


def infer_kind(scores: Tensor, declared: str, from_sigmoid: bool | None) -> str:
    """`from_sigmoid` tells whether the model's last operation is a sigmoid; None if that is unknown."""
    finite = scores[~scores.isnan().any(1)].detach().double()
    if not len(finite):
        raise SpoofError("the model's output is not class scores: it is NaN for every probe image")
    bounded = bool(((finite >= 0) & (finite <= 1)).all())
    binary = scores.shape[1] == 1
    if declared == "probabilities" and not bounded:
        raise SpoofError('outputs="probabilities", but the model gives values outside [0, 1]')
    if declared != "auto":
        return declared
    if not binary and finite.min() >= 0 and bool(((finite.sum(1) - 100).abs() < 0.1).all()):
        raise SpoofError("the model's scores sum to 100, like percentages: divide them by 100")
    if not bounded:
        return "logits"  # log-probabilities are logits too
    if not binary and bool(((finite.sum(1) - 1).abs() < 0.01).all()):
        if bool(((finite == 0) | (finite == 1)).all()):
            raise SpoofError(
                "the model's output is not class scores: it is one-hot on every probe image "
                '(if its softmax is only saturated, give it logits, or pass outputs="probabilities")'
            )
        return "probabilities"
    if from_sigmoid is False:
        return "logits"
    if from_sigmoid and binary:
        return "probabilities"
    doubt = "is one value in [0, 1]" if binary else "lies in [0, 1] but does not sum to 1"
    raise SpoofError(f'the model\'s output {doubt}: pass outputs="logits" or outputs="probabilities"')


def ends_in_sigmoid(scores: Tensor) -> bool | None:
    step: Any = scores.grad_fn
    while step is not None and step.name().startswith(_RESHAPES):
        step = step.next_functions[0][0]
    if step is None:
        return None
    if step.name().startswith(("Addmm", "Mm", "Convolution", "Linear")):
        return False
    return step.name().startswith(("Sigmoid", "Softmax")) or None


def _is_row(part: object) -> bool:
    return all(isinstance(x, int | float) for x in (part if isinstance(part, list | tuple) else [part]))


def _width(part: object, count: int) -> int:
    if isinstance(part, np.ndarray) and part.dtype.kind == "f":
        part = torch.tensor(part)
    if not (isinstance(part, Tensor) and part.is_floating_point() and part.shape[:1] == (count,)):
        return 0
    return part[0].numel() if sum(size > 1 for size in part.shape[1:]) <= 1 else 0


def _describe(part: object) -> str:
    if isinstance(part, Tensor | np.ndarray):
        return f"{part.dtype} {tuple(part.shape)}"
    return f"a {type(part).__name__}"
