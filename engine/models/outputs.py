"""From whatever a model returns to logits."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import SpoofError
from .confidence import EXP, LEAST_PROBABILITY, SIGMOID, SOFTMAX
from .ending import LINEAR, LOG_SIGMOID, EndingLog

KINDS = ("auto", "logits", "probabilities", "log_probabilities")
SCORE_NAMES = ("logits", "logit", "scores", "probabilities", "probs", "log_probs")
ASK_FOR_OUTPUT = "name the one with the class scores, with output= (--output)"

_EMBEDDING_NAMES = ("pooler_output", "last_hidden_state", "image_embeds", "embedding", "embeddings", "features")
_RESTATED: dict[str, Any] = {"rtol": 1e-2, "atol": 1e-6}  # wide enough for half precision
_ROUNDING = 1e-5  # by which a probability may lie outside [0, 1]

Key = str | None  # names or places joined by dots, as "logits" or "0.1"; None is the output itself


@dataclasses.dataclass(frozen=True)
class Reading:
    """Where the class scores are in a model's output, and what they are."""

    key: Key
    kind: str
    activation: str = SOFTMAX  # what turns the logits into the model's own confidence
    skipped: str | None = None  # the model's last operation, if what goes into it is taken for the logits

    @classmethod
    def as_given(cls, key: Key, kind: str) -> "Reading":
        """For a model whose last operation cannot be seen."""
        return cls(key, kind, SOFTMAX if kind == "logits" else EXP)

    def part(self, output: Any) -> Any:
        return output if self.key is None else parts_of(output)[self.key]

    def scores(self, output: Any, count: int) -> Tensor:
        return _as_rows(self.part(output), count)

    def logits(self, output: Any, count: int, endings: EndingLog | None = None) -> Tensor:
        """With `skipped`, it needs the endings of the call that gave the output."""
        ending = None if endings is None else endings.ending_of(self.part(output))
        if ending is not None and ending.operation == self.skipped and ending.source is not None:
            return _logits_from(_as_rows(ending.source, count), "logits")
        logits = _logits_from(self.scores(output, count), self.kind)
        if self.activation == SIGMOID and self.kind != "logits":  # this time, the model took another branch
            return logits - logits.expm1().neg().clamp(min=LEAST_PROBABILITY).log()
        return logits


def _as_rows(part: Any, count: int) -> Tensor:
    scores = part if isinstance(part, Tensor) else torch.tensor(np.asarray(part))
    return scores if scores.ndim == 2 and scores.shape[0] == count else scores.reshape(count, -1)


def _logits_from(scores: Tensor, kind: str) -> Tensor:
    scores = scores if scores.dtype is torch.float64 else scores.float()
    binary = scores.shape[1] == 1
    if kind == "probabilities":
        scores = torch.cat([1 - scores, scores], 1) if binary else scores
        return scores.clamp(LEAST_PROBABILITY, 1).log()
    if binary:
        other = (-scores.expm1()).log() if kind == "log_probabilities" else torch.zeros_like(scores)
        return torch.cat([other, scores], 1)
    return scores


def parts_of(output: Any) -> dict[Key, Any]:
    """Everything in an output, however deeply it is nested."""
    children = _children_of(output)
    if children is None:
        return {None: output}
    return {
        name if inner is None else f"{name}.{inner}": part
        for name, child in children.items()
        for inner, part in parts_of(child).items()
    }


def _children_of(output: Any) -> dict[str, Any] | None:
    if isinstance(output, Tensor | np.ndarray):
        return None
    if isinstance(output, Mapping):
        return {str(name): part for name, part in output.items()}
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return dict(zip(output._fields, output, strict=True))
    if isinstance(output, tuple | list):
        return None if all(map(_is_row, output)) else {str(place): part for place, part in enumerate(output)}
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return {name: getattr(output, name) for name in SCORE_NAMES if hasattr(output, name)} or None


def _is_row(part: object) -> bool:
    return all(isinstance(x, int | float) for x in (part if isinstance(part, list | tuple) else [part]))


def tables_of(output: Any, count: int) -> dict[Key, Tensor]:
    """The parts that have a row of numbers for each of `count` images, on the CPU. Some must be floats."""
    parts = parts_of(output)
    tables = {key: table for key, part in parts.items() if (table := _table(part, count)) is not None}
    if not any(table.is_floating_point() for table in tables.values()):
        found = ", ".join(map(_describe, parts.values())) or "nothing"
        raise SpoofError(
            f"the model's output is not class scores: for {count} images it gave {found}, "
            f"where floats shaped ({count}, classes) are needed"
        )
    return tables


def rows_in(output: Any, count: int) -> dict[Key, Tensor]:
    """Each part that has something for each image, in its own shape and on its own device."""
    rows: dict[Key, Tensor] = {}
    for key, part in parts_of(output).items():
        if isinstance(part, np.ndarray) and part.dtype.kind in "fiub":
            part = torch.tensor(part)
        if isinstance(part, Tensor) and part.ndim and part.shape[0] == count:
            rows[key] = part
        elif (table := _table(part, count)) is not None:
            rows[key] = table
    return rows


def _table(part: Any, count: int) -> Tensor | None:
    if isinstance(part, list | tuple | float | np.floating):
        part = np.asarray(part)
    if isinstance(part, np.ndarray) and part.dtype.kind in "fiu":
        part = torch.tensor(part)
    if not isinstance(part, Tensor) or not part.numel():
        return None
    if count == 1 and part.ndim < 2:  # a model may squeeze a lone image away
        part = part[None]
    if part.shape[:1] != (count,) or sum(size > 1 for size in part.shape[1:]) > 1:
        return None
    table: Tensor = part.detach().reshape(count, -1)
    return table.to("cpu", copy=True)


def _describe(part: object) -> str:
    if isinstance(part, Tensor | np.ndarray):
        return f"{part.dtype} {tuple(part.shape)}"
    return f"a {type(part).__name__}"


def named_key(output: int | str, keys: list[Key]) -> Key:
    """The key that the user means by a name, or by a place among the model's outputs."""
    outermost = list(dict.fromkeys(key and key.split(".")[0] for key in keys))
    if str(output) in keys:
        return str(output)
    if str(output).removeprefix("-").isdecimal() and -len(outermost) <= int(output) < len(outermost):
        within = [key for key in keys if (key and key.split(".")[0]) == outermost[int(output)]]
        if len(within) == 1:
            return within[0]
    known = "only one, with no name" if keys == [None] else ", ".join(map(str, keys[:12]))
    hint = "; to say what the scores are, pass outputs= (--outputs)" if output in KINDS else ""
    raise SpoofError(f"the model has no output {output!r}: it has {known}{hint}")


def find_scores(tables: dict[Key, Tensor], classes: int | None, ranked: set[Key], advice: str = ASK_FOR_OUTPUT) -> Key:
    """The one table that can be the class scores. `ranked` are those that are known to be sorted."""
    floats = [key for key, table in tables.items() if table.is_floating_point()]
    keys = [key for key in floats if key not in ranked and not _has_indices(tables[key], tables)]
    if not keys:
        raise ranks_refusal(tables[floats[0]])
    # Logits beside their own softmax are one answer, given twice.
    copies = {key: source for key in keys for source in keys if _restates(tables[key], tables[source])}
    named = {copies.get(key, key) for key in keys if _own_name(key) in SCORE_NAMES}
    keys = [key for key in keys if key not in copies]
    if len(keys) == 1 and _own_name(keys[0]) in _EMBEDDING_NAMES:
        raise SpoofError(f"the model's output {keys[0]} is named as an embedding: give the model a head, or {advice}")
    if len(tables) > 1:  # one value beside others may be the top score, an objectness or a loss
        named = {key for key in named if tables[key].shape[1] > 1 or "logit" in str(key).lower()}
    fitting = [key for key in keys if max(tables[key].shape[1], 2) == classes]
    for chosen in ([key for key in keys if key in named], fitting):
        if len(chosen) == 1:
            return chosen[0]
    # What is left beside a ranking may well be an embedding.
    may_be_top_score = tables[keys[0]].shape[1] == 1 and len(tables) > len(floats)
    if len(keys) == 1 and len(floats) == 1 + len(copies) and not may_be_top_score:
        return keys[0]
    listed = ", ".join(f"{key} ({tables[key].shape[1]} wide)" for key in list(tables)[:12])
    raise SpoofError(f"the model has several outputs, {listed}: {advice}")


def _own_name(key: Key) -> str:
    return str(key).rpartition(".")[2].lower()


def require_classes(key: Key, tables: dict[Key, Tensor], ranked: set[Key]) -> None:
    """Refuse an output that the user named, if it cannot be class scores."""
    if key not in tables or not tables[key].is_floating_point():
        raise SpoofError(f"the model's output {key} is not class scores: it must be a row of floats for each image")
    if key in ranked or _has_indices(tables[key], tables):
        raise ranks_refusal(tables[key])


def ranks_refusal(scores: Tensor, unless: str = "") -> SpoofError:
    return SpoofError(
        f"the model's output is its {scores.shape[1]} best scores in order, not a score for each class: return them "
        f'all, or put these in their classes\' places among zeros and pass outputs="probabilities"{unless}'
    )


def is_sorted(scores: Tensor) -> bool:
    """Whether every row falls, or every row rises."""
    steps = scores.diff(dim=1)
    return bool(((steps <= 0).all() or (steps >= 0).all()) and steps.any())


def _has_indices(scores: Tensor, tables: dict[Key, Tensor]) -> bool:
    """Whether it is sorted, and another output tells which class each of its scores is for."""
    places = torch.arange(scores.shape[1], device=scores.device)
    indices = [t for t in tables.values() if t is not scores and t.shape == scores.shape and t.equal(t.long().to(t))]
    return is_sorted(scores) and any(bool((table != places).any()) for table in indices)


def _restates(scores: Tensor, logits: Tensor) -> bool:
    if scores.shape != logits.shape or torch.allclose(scores.double(), logits.double(), atol=1e-4):
        return False
    forms = (logits.double().softmax(1), logits.double().log_softmax(1), logits.double().sigmoid())
    return any(torch.allclose(scores.double(), form, **_RESTATED) for form in forms)


def has_sigmoids_beside(key: Key, tables: dict[Key, Tensor]) -> bool:
    """Whether another output shows that these logits are for classes that are scored one by one."""
    logits = tables[key].double()
    alike = [table.double() for table in tables.values() if table.shape == logits.shape]
    return logits.shape[1] > 1 and any(torch.allclose(table, logits.sigmoid(), **_RESTATED) for table in alike)


def are_probabilities(scores: Tensor) -> bool:
    """Whether none is outside [0, 1] by more than rounding."""
    return not ((scores < -_ROUNDING) | (scores > 1 + _ROUNDING)).any()


def infer_kind(scores: Tensor, declared: str, operation: str | None) -> str:
    """`operation` is the model's last, if that is known."""
    finite = scores[~scores.isnan().any(1)].detach().double()
    if not len(finite):
        raise SpoofError("the model's output is not class scores: it is NaN for every probe image")
    bounded = are_probabilities(finite)
    binary = scores.shape[1] == 1
    if declared == "probabilities" and not bounded:
        raise SpoofError('outputs="probabilities", but the model gives values outside [0, 1]')
    if declared == "log_probabilities" and finite.max() > 1e-4:
        raise SpoofError('outputs="log_probabilities", but the model gives values above 0')
    if declared != "auto":
        return declared
    if not binary and finite.min() >= 0 and bool(((finite.sum(1) - 100).abs() < 0.1).all()):
        raise SpoofError("the model's scores sum to 100, like percentages: divide them by 100")
    if operation == LOG_SIGMOID:
        return "log_probabilities"
    if finite.max() <= 0 and finite.isneginf().any() and finite.logsumexp(1).abs().max() > 1e-4:
        raise SpoofError(
            "the model's output may be the logarithms of only some classes' probabilities: "
            'pass outputs="log_probabilities" or outputs="logits"'
        )
    if not bounded or operation == LINEAR:
        return "logits"  # log-probabilities are logits too
    if operation in (SOFTMAX, SIGMOID):
        return "probabilities"
    if not binary and bool(((finite.sum(1) - 1).abs() < 0.01).all()):
        if bool(((finite == 0) | (finite == 1)).all()):
            raise SpoofError(
                "the model's output is not class scores: it is one-hot on every probe image "
                '(if its softmax is only saturated, give it logits, or pass outputs="probabilities")'
            )
        return "probabilities"
    doubt = "is one value in [0, 1]" if binary else "lies in [0, 1] but does not sum to 1"
    raise SpoofError(f'the model\'s output {doubt}: pass outputs="logits" or outputs="probabilities"')
