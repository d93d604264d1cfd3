"""Run a few images through a model, to learn how to call it, how to read it, and whether it can be attacked."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import SpoofError, cause_of
from .confidence import SIGMOID, SOFTMAX
from .ending import LINEAR, LOG_SIGMOID, LOG_SOFTMAX, RANKING, EndingLog, recording
from .modes import CPU, arithmetic, evaluating, is_scripted, tensors_of
from .network import Calling, Network
from .onnx import OnnxModel
from .outputs import (
    Key,
    Reading,
    find_scores,
    has_sigmoids_beside,
    infer_kind,
    is_sorted,
    named_key,
    parts_of,
    ranks_refusal,
    require_classes,
    tables_of,
)
from .randomness import Draws, is_stock, repeats_for
from .repeatable import Checks
from .state import has_observers, preserved

PROBE_IMAGES = 3
_NOISE = 1  # its row among the probe images
_SURELY_SORTED = 5  # scores: fewer may be in order by chance


class FailedCall(SpoofError):
    """The model raised an error of its own."""


class Stated(NamedTuple):
    """What the user or the model's file has said."""

    name: str
    outputs: str
    output: int | str | None
    classes: int | None
    batch_sizes: tuple[int, int | None]  # the least and the most
    activation: str | None


@dataclasses.dataclass(frozen=True)
class Probe:
    device: torch.device
    calling: Calling
    reading: Reading
    gradient_reading: Reading  # a callable is a black box, except to an attack that follows its graph
    kind: str  # of the scores that the model returns
    classes: int
    logits: Tensor  # of each probe image alone
    sample: list[float]  # some scores as the model returns them, by which 0.2.0 told models apart
    draws: bool  # random numbers, though its scores did not show it
    queries: int


def probe_images(shape: tuple[int, ...]) -> Tensor:
    """Black; noise; and a dim ramp with a few brighter values, which differs from both in range and smoothness."""
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device=CPU)
    ramp = torch.linspace(0, 0.25, noise.numel(), dtype=torch.float32, device=CPU).view(shape)
    return torch.stack([0 * noise, noise, ramp.where(noise < 0.95, 0.75)]).mul(255).round() / 255


def examine(model: Callable[..., Any], images: Tensor, stated: Stated) -> Probe:
    """`images` are the probe images, normalised and on the device to try."""
    with preserved(model, parameters=not is_stock(model)) as changed, evaluating(model), arithmetic(images.device):
        probe = _Examiner(model, images, stated).examine()
    if changed:
        return dataclasses.replace(probe, calling=dataclasses.replace(probe.calling, edits_itself=True))
    return probe


def is_unchanged(model: Callable[..., Any], images: Tensor, probe: Probe) -> bool:
    """Whether the model still gives the probe images the same scores, in the same way."""
    if isinstance(model, nn.Module) and has_observers(model) and not probe.calling.edits_itself:
        return False
    with preserved(model) as changed, evaluating(model), arithmetic(images.device):
        draws = Draws(model)
        network = Network(probe.calling.prepare(model, images.device, torch.float32), probe.reading, probe.calling)
        checks = Checks(network, probe.reading.activation, "")
        try:
            same = checks.same(probe.logits, checks.alone(images))
        except Exception:  # examining it afresh will say why
            return False
    return same and not changed and (probe.draws or not draws.seen())


class _Call(NamedTuple):
    output: Any
    size: int  # of the batch, of which the first `asked` images were asked for
    asked: int
    endings: EndingLog
    tables: dict[Key, Tensor]

    def logits(self, reading: Reading) -> Tensor:
        return reading.logits(self.output, self.size, self.endings)[: self.asked].detach().cpu()


class _Examiner:
    def __init__(self, model: Callable[..., Any], images: Tensor, stated: Stated) -> None:
        self._given, self._images, self._stated = model, images, stated
        self._opaque = not isinstance(model, nn.Module | OnnxModel)
        self._queries = 0
        self._edits_input = False

    def examine(self) -> Probe:
        random_use = Draws(self._given)
        calls = self._find_calling()
        tables = {key: torch.cat([call.tables[key] for call in calls]) for key in calls[0].tables}
        key = self._find_key(calls[0], tables)
        operation = self._operation(calls[0], key)
        # A callable's steps outside torch do not show, so only its values, or the user, can say what it returns.
        known = operation if not self._opaque or operation == LOG_SIGMOID else None
        kind = infer_kind(tables[key], self._stated.outputs, known)
        plain = Reading.as_given(key, kind)
        if kind == "logits" and has_sigmoids_beside(key, tables):
            plain = dataclasses.replace(plain, activation=SIGMOID)
        elif kind == "logits" and self._stated.activation:
            plain = dataclasses.replace(plain, activation=self._stated.activation)
        seen = self._before_activation(plain, operation, calls, tables[key])
        reading = plain if self._opaque else seen
        calling = dataclasses.replace(self._calling, edits_input=self._edits_input)
        checks = Checks(Network(self._model, reading, calling), reading.activation, self._stated.name)
        alone = checks.alone(self._images).cpu()
        draws = random_use.seen()
        # The noise comes first: a flip or a shift of a black image changes nothing.
        checks.require_repeatable(self._images[_NOISE:], alone[_NOISE:], repeats_for(self._given, draws))
        checks.require_independent(self._images, alone, torch.cat([call.logits(reading) for call in calls]))
        sample = tables[key][_NOISE, :16].nan_to_num().tolist()
        queries = self._queries + checks.queries
        return Probe(self._images.device, calling, reading, seen, kind, alone.shape[1], alone, sample, draws, queries)

    def _find_calling(self) -> list[_Call]:
        """Settle the precision and the batch sizes, and return the calls that scored the probe images so."""
        failures: list[SpoofError] = []
        least, most = self._stated.batch_sizes
        observed = isinstance(self._given, nn.Module) and has_observers(self._given)
        fills = [least] if most in (None, least) else [least, most]  # it may take nothing but whole batches
        for input_type, filled in itertools.product(self._input_types(), fills):
            self._calling = Calling(False, observed, input_type, filled, most)
            self._model = self._calling.prepare(self._given, self._images.device, torch.float32)
            together = self._attempt(self._images, failures)
            lone = self._attempt(self._images[:1], failures) if most != 1 else together
            if together and not lone:  # it squeezes a lone image's batch away, and then misses it
                self._calling = dataclasses.replace(self._calling, least_batch=2)
            if together and (not lone or _widths(together[0]).items() <= _widths(lone[0]).items()):
                return together
            if lone:
                self._calling = dataclasses.replace(self._calling, most_batch=1)
                if one_by_one := self._attempt(self._images, failures):
                    return one_by_one
        raise failures[0]

    def _input_types(self) -> Iterator[torch.dtype | None]:
        """A module is run in fp32 if it can be. One that casts, or whose weights are constants, is run as it is."""
        yield None
        if isinstance(self._given, nn.Module):
            own = {tensor.dtype for tensor in tensors_of(self._given) if tensor.is_floating_point()}
            for dtype in (torch.float16, torch.bfloat16, torch.float64):
                if dtype in own:
                    yield torch.float32  # if it casts its input itself, that is not rounded first
                if dtype in own or not own:
                    yield dtype

    def _attempt(self, images: Tensor, failures: list[SpoofError]) -> list[_Call] | None:
        try:
            return [self._call(part) for part in self._calling.parts(images)]
        except SpoofError as error:
            failures.append(error)
            return None

    def _call(self, images: Tensor) -> _Call:
        batch = self._calling.handed(images)
        endings = EndingLog()
        handed = batch.clone()
        self._queries += len(batch)
        try:
            with recording(endings, is_scripted(self._model)):
                output = self._model(handed)
        except Exception as error:
            raise FailedCall(
                f"{self._stated.name} failed on images shaped {tuple(images.shape[1:])}; if it takes another shape, "
                "pass input_shape=(C, H, W) to Classifier (--input-shape), and if only one batch size, pass that as "
                "max_batch (--max-batch). "
                f"{type(error).__name__}: {cause_of(error, 200)}"
            ) from error
        self._edits_input |= not torch.equal(handed, batch)
        hidden = self._given.logits_of.values() if isinstance(self._given, OnnxModel) else ()
        tables = {
            key: table[: len(images)] for key, table in tables_of(output, len(batch)).items() if key not in hidden
        }
        return _Call(_kept(output, endings), len(batch), len(images), endings, tables)

    def _find_key(self, call: _Call, tables: dict[Key, Tensor]) -> Key:
        ranked = {key for key in tables if self._operation(call, key) == RANKING}
        if self._stated.output is None:
            key = find_scores(tables, self._stated.classes, ranked)
        else:
            keys = self._given.outputs if isinstance(self._given, OnnxModel) else parts_of(call.output)
            key = named_key(self._stated.output, list(keys))
            require_classes(key, tables, ranked)
        scores = tables[key]
        has_no_ties = bool(scores.diff(dim=1).all(1).any())  # a saturated softmax is in order whenever class 0 leads
        if self._stated.classes is None and is_sorted(scores) and has_no_ties and self._may_rank(call, key):
            raise ranks_refusal(scores, "; if they are classes and only happen to be in order, give their labels")
        return key

    def _may_rank(self, call: _Call, key: Key) -> bool:
        """Whether scores that are in order on every probe image may have been put so."""
        operation = self._operation(call, key)
        table = call.tables[key]
        if operation == LINEAR:
            return False
        if self._given.graph.sorts if isinstance(self._given, OnnxModel) else call.endings.sorts:
            return True
        names = sum(isinstance(part, str) for part in parts_of(call.output).values())
        return self._opaque and operation is None and (table.shape[1] >= _SURELY_SORTED or names >= table.numel())

    def _operation(self, call: _Call, key: Key) -> str | None:
        if isinstance(self._given, OnnxModel):
            return self._given.operations.get(str(key))
        ending = call.endings.ending_of(parts_of(call.output)[key])
        return None if ending is None else ending.operation

    def _before_activation(self, plain: Reading, operation: str | None, calls: list[_Call], scores: Tensor) -> Reading:
        """A reading of what goes into a final softmax or sigmoid, which does not saturate; else the plain one."""
        on_logarithms = operation == LOG_SOFTMAX and plain.kind != "probabilities"
        if not on_logarithms and not (operation in (SOFTMAX, SIGMOID) and plain.kind == "probabilities"):
            return plain
        activation = SIGMOID if operation == SIGMOID and scores.shape[1] > 1 else SOFTMAX
        if isinstance(self._given, OnnxModel):
            if plain.key not in self._given.logits_of:
                return plain
            reading = Reading(self._given.logits_of[plain.key], "logits", activation)
        else:
            ending = calls[0].endings.ending_of(plain.part(calls[0].output))
            if ending is None or ending.source is None:
                return plain
            reading = Reading(plain.key, plain.kind, activation, operation)
        with contextlib.suppress(RuntimeError):  # what went in has another shape
            logits = torch.cat([call.logits(reading) for call in calls]).double()
            made = logits.sigmoid() if activation == SIGMOID else logits.softmax(1)[:, -scores.shape[1] :]
            said = scores.double().exp() if on_logarithms else scores.double()
            slack = max(1e-5, 2 * torch.finfo(scores.dtype).eps, 4e-3 if self._calling.input_type else 0)
            if torch.allclose(made, said, rtol=0, atol=slack, equal_nan=True):
                return reading
        return plain


def _kept(output: Any, endings: EndingLog) -> Any:
    """The output, safe from a model that writes every answer into one buffer."""
    parts = parts_of(output)
    kept = {key: part if endings.ending_of(part) else _copy_of(part) for key, part in parts.items()}
    return kept.get(None, kept)


def _copy_of(part: Any) -> Any:
    if isinstance(part, Tensor):
        return part.clone()
    return part.copy() if hasattr(part, "copy") else part


def _widths(call: _Call) -> dict[Key, int]:
    return {key: table.shape[1] for key, table in call.tables.items()}
