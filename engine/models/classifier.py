"""`Classifier`: any model, with its input shape, preprocessing and class names."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import SpoofError, cause_of
from ..kernels.pixel import whole_number
from .graph import Graph, GraphModel, trace
from .labels import Labels, Targets, default_labels, printable, read_labels, resolve_targets
from .loading import Loaded, load_model
from .modes import CPU, arithmetic, converted, evaluating, isolated, resolve_device, tensors_of
from .network import Network
from .onnx import OnnxModel
from .outputs import KINDS, Reading, ends_in_sigmoid, find_scores, infer_kind
from .published import (
    ASK_FOR_PREPROCESSING,
    DEFAULT_SHAPE,
    IMAGENET_MEAN,
    IMAGENET_STD,
    BlueFirst,
    Facts,
    facts_of,
    head_width,
)
from .saved import check_model_folder, write_model
from .weights import hash_files, hash_weights

logger = logging.getLogger("engine")

MAX_IMAGE_VALUES = 2**26
PerChannel = float | Sequence[float] | None


class _FailedCall(SpoofError):
    pass


class Classifier:
    """Calling it on images in [0, 1] gives logits from a plain forward pass.

    `model` is a name, a path, an `nn.Module` or any callable on tensors; docs/models.md has the rules.
    `weights` and `num_classes` load a checkpoint of your own into an architecture given by name.
    """

    def __init__(
        self,
        model: "Model",
        input_shape: Sequence[int] | None = None,
        mean: PerChannel = None,
        std: PerChannel = None,
        normalize: str | bool = "auto",
        outputs: str = "auto",
        labels: Labels | None = None,
        *,
        weights: str | os.PathLike[str] | None = None,
        num_classes: int | None = None,
    ) -> None:
        if outputs not in KINDS:
            raise SpoofError(f"outputs must be one of {', '.join(KINDS)}, not {outputs!r}")
        with isolated():
            loaded = _obtain(model, weights, num_classes)
            facts = loaded.facts or facts_of(loaded.model)
            self.name = facts.name or loaded.name
            self.retraining = facts.retraining
            outputs = facts.outputs if outputs == "auto" else outputs
            self.model: Callable[..., Any] = loaded.model
            if facts.blue_first and isinstance(self.model, nn.Module):
                self.model = BlueFirst(self.model)
            self.input_shape = _check_shape(input_shape or facts.input_shape or DEFAULT_SHAPE)
            self.mean, self.std = _normalisation(facts, mean, std, normalize, self.input_shape[0])
            if isinstance(self.model, OnnxModel) and self.model.dtype is torch.uint8 and self.mean:
                raise SpoofError(f"{self.name} takes uint8 pixels, so it cannot be given normalised ones")
            labels = facts.labels if labels is None else read_labels(labels)
            classes = head_width(self.model) if labels is None else len(labels)
            try:
                self.num_classes = self._probe(outputs, classes, self.home or CPU)
            except _FailedCall:
                if not (self.opaque and torch.cuda.is_available()):
                    raise
                self.num_classes = self._probe(outputs, classes, resolve_device("cuda"))  # it may wrap a GPU model
        if labels is not None and len(labels) != self.num_classes:
            raise SpoofError(f"there are {len(labels)} labels for the model's {self.num_classes} classes")
        known = default_labels(self.num_classes, self.input_shape[0]) if labels is None else labels
        self.labels = [str(label) for label in known]

    def __call__(self, images: Tensor) -> Tensor:
        images = torch.as_tensor(images)
        if images.shape[1:] != self.input_shape or not images.is_floating_point():
            raise SpoofError(
                f"{self.name} takes float images shaped {('N', *self.input_shape)}, "
                f"not {images.dtype} {tuple(images.shape)}"
            )
        device = self.probed_on if self.opaque else self.home or images.device
        with evaluating(self.model), arithmetic(device), torch.set_grad_enabled(images.requires_grad):
            logits: Tensor = self.network(device)(self.normalise(images.to(device, torch.float32)))
        return logits.to(images.device)

    @property
    def opaque(self) -> bool:
        """A plain callable may cost money, so it gets no query that the algorithm does not ask for."""
        return not isinstance(self.model, nn.Module | OnnxModel)

    @property
    def home(self) -> torch.device | None:
        """Where the model's weights are, if it shows any."""
        tensors = tensors_of(self.model) if isinstance(self.model, nn.Module) else iter(())
        return next((tensor.device for tensor in tensors), None)

    @property
    def natural_labels(self) -> list[str]:
        """Without a retrained model's fooling class."""
        return self.labels[:-1] if self.retraining else self.labels

    @property
    def fingerprint(self) -> list[Any]:
        """Stands for its code, which is in no hash: some scores, rounded so far that machines agree."""
        size = max(map(abs, self.sample_scores)) or 1
        return [f"{size:.2g}", *(round(50 * score / size) for score in self.sample_scores)]

    def targets(self, given: Targets = None) -> Tensor:
        """Class indices, in the order given. None means every natural class."""
        return resolve_targets(given, self.natural_labels if given is None else self.labels)

    def normalise(self, images: Tensor) -> Tensor:
        if self.mean is None:
            return images
        mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return (images - mean) / std

    def network(self, device: torch.device, dtype: torch.dtype = torch.float32, private: bool = False) -> Network:
        """Run it inside `evaluating(classifier.model)`: it may be the user's own module."""
        model = converted(self.model, device, dtype, private) if isinstance(self.model, nn.Module) else self.model
        return Network(model, self.reading, self.edits_input)

    def describe(self) -> dict[str, Any]:
        """All that decides what the classifier computes."""
        digest = None
        if isinstance(self.model, nn.Module):
            digest = hash_weights(self.model)
        elif isinstance(self.model, OnnxModel):
            digest = hash_files(self.model.files())
        return {
            "name": self.name,
            "weights_sha256": digest,
            "input_shape": list(self.input_shape),
            "mean": self.mean and list(self.mean),
            "std": self.std and list(self.std),
            "outputs": self.reading.kind,
            "classes": self.num_classes,
        } | ({"retrained": True} if self.retraining else {})

    def summary(self) -> str:
        lines = [summarise_model(self.describe())]
        return "\n".join([*lines, summarise_retraining(self.retraining)] if self.retraining else lines)

    def facts(self) -> Facts:
        stated: dict[str, Any] = {"name": self.name, "outputs": self.reading.kind, "retraining": self.retraining}
        return Facts(self.input_shape, self.mean, self.std, self.labels, **stated)

    def graph(self) -> Graph:
        """The model as data, on the CPU, checked against the model itself."""
        if not isinstance(self.model, nn.Module):
            raise SpoofError(f"only a torch module can be saved, which {self.name} is not")
        with isolated(), evaluating(self.model), arithmetic(CPU):
            network, images = self.network(CPU), self.normalise(torch.rand((3, *self.input_shape), device=CPU).float())
            graph = trace(network, images[:2])
            for batch in (images, images[:1]):
                truth = network(batch)
                if not (GraphModel(graph)(batch.clone()) - truth).norm() <= 1e-4 * truth.norm():
                    raise SpoofError(f"the exported graph of {self.name} gives other scores than the model")
        return graph

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write it whole, with no pickle. The folder's path then names it, and its code is not needed."""
        write_model(check_model_folder(folder, overwrite), self.graph(), self.facts())

    def __repr__(self) -> str:
        return f"Classifier({self.name!r}, input_shape={self.input_shape})"

    def _probe(self, outputs: str, classes: int | None, device: torch.device) -> int:
        """Run a few images twice, to learn how to read the model and whether it can be climbed."""
        noise = torch.rand((1, *self.input_shape), generator=torch.Generator().manual_seed(0), device=CPU)
        self.probed_on = device
        images = self.normalise(torch.cat([0 * noise, noise.mul(255).round() / 255]).to(device, torch.float32))
        self.probe_queries = 2 * len(images)
        model = converted(self.model, device, torch.float32) if isinstance(self.model, nn.Module) else self.model
        with evaluating(self.model), arithmetic(device):
            handed = images.clone()
            output = self._first_call(model, handed)
            self.edits_input = not torch.equal(handed, images)
            key = find_scores(output, len(images), classes)
            scores = Reading(key, outputs).scores(output, 2).clone()
            self._check_repeatable(lambda batch: Reading(key, outputs).scores(model(batch), 2), images, scores)
            from_sigmoid = None
            if isinstance(model, OnnxModel):
                from_sigmoid = model.ends_in_sigmoid(str(key))
            elif isinstance(model, nn.Module) and outputs == "auto" and not (scores < 0).any():
                from_sigmoid = _traces_to_sigmoid(model, Reading(key, outputs), images)
        self.reading = Reading(key, infer_kind(scores, outputs, from_sigmoid))
        self.sample_scores: list[float] = scores[1, :16].nan_to_num().tolist()  # tells opaque models apart
        return max(scores.shape[1], 2)

    def _check_repeatable(self, score: Callable[[Tensor], Tensor], images: Tensor, scores: Tensor) -> None:
        def same(first: Tensor, second: Tensor) -> bool:
            # Kernels with atomic sums differ in the last bits; dropout and noise differ by far more.
            slack = 1e-5 * float(first.nan_to_num(0, 0, 0).abs().max())
            return torch.allclose(first, second, rtol=0, atol=slack, equal_nan=True)

        if same(scores[1], score(images[[1, 1]])[1]):
            return
        if same(scores, score(images.clone())):
            raise SpoofError(f"{self.name} scores an image differently when others in its batch change")
        raise SpoofError(f"{self.name} is random even in eval mode: the same images got different scores")

    def _first_call(self, model: Callable[..., Any], images: Tensor) -> Any:
        try:
            return model(images)
        except Exception as error:
            raise _FailedCall(
                f"{self.name} failed on images shaped {self.input_shape}; if it takes another shape, "
                f"pass input_shape=(C, H, W) to Classifier. "
                f"{type(error).__name__}: {cause_of(error, 200)}"
            ) from error


Model = Classifier | Callable[..., Any] | str | os.PathLike[str]


def as_classifier(model: Model) -> Classifier:
    return model if isinstance(model, Classifier) else Classifier(model)


def summarise_model(model: dict[str, Any]) -> str:
    def numbers(values: Sequence[float]) -> str:
        return ", ".join(f"{value:.4g}" for value in values)

    weights = f"weights {model['weights_sha256'][:12]}" if model["weights_sha256"] else "weights not visible"
    scaling = f"mean ({numbers(model['mean'])}), std ({numbers(model['std'])})" if model["mean"] else "not normalised"
    shape = "×".join(map(str, model["input_shape"]))
    return f"{printable(model['name'])} ({weights}): {model['classes']:,} classes, input {shape}, {scaling}"


def summarise_retraining(record: dict[str, Any]) -> str:
    return (
        f"Trained {record['trained']} on {record['natural_images']:,} natural and "
        f"{record['fooling_images']:,} fooling images, for {record['epochs']} epochs.\n"
        f"Natural accuracy {record['accuracy_before']:.2%} before and {record['accuracy_after']:.2%} after, "
        f"on {record['validation_images']:,} held-out images.\n"
        f"It catches {record['recall']:.1%} of {record['held_out_images']:,} held-out fooling images."
    )


def _obtain(model: Model, weights: str | os.PathLike[str] | None, num_classes: int | None) -> Loaded:
    if isinstance(model, str | os.PathLike):
        classes = None if num_classes is None else whole_number("num_classes", num_classes, 1)
        return load_model(os.fspath(model), None if weights is None else Path(weights).expanduser(), classes)
    if weights is not None or num_classes is not None:
        raise SpoofError("weights and num_classes go with a model's name; load a module's weights yourself")
    if isinstance(model, Classifier):
        raise SpoofError("this is a Classifier already: give the options where it is made")
    if isinstance(model, type) or not callable(model):
        raise SpoofError(f"the model must be a name, a path, a module or a function, not {model!r:.80}")
    inner: Any = model
    while isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(inner, "_orig_mod"):
        inner = inner._orig_mod if hasattr(inner, "_orig_mod") else inner.module
    return Loaded(inner, getattr(inner, "__name__", type(inner).__name__))


def _check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise SpoofError(f"input_shape must be (channels, height, width), not {shape}")
    sizes = tuple(whole_number("each size in input_shape", size, 1) for size in shape)
    if math.prod(sizes) > MAX_IMAGE_VALUES:
        raise SpoofError(f"input_shape {sizes} is past the limit of {MAX_IMAGE_VALUES:,} values an image")
    return sizes


def _normalisation(
    facts: Facts, mean: PerChannel, std: PerChannel, normalize: str | bool, channels: int
) -> tuple[tuple[float, ...] | None, tuple[float, ...] | None]:
    if normalize not in ("auto", "imagenet", False):
        raise SpoofError(f'normalize must be "auto", "imagenet" or False, not {normalize!r}')
    if mean is not None or std is not None:
        if mean is None or std is None or normalize != "auto":
            raise SpoofError("give mean and std together, and without normalize")
    elif normalize == "imagenet":
        mean, std = IMAGENET_MEAN, IMAGENET_STD
    elif normalize and facts.doubt:
        raise SpoofError(f"{facts.doubt}: {ASK_FOR_PREPROCESSING}")
    elif normalize and facts.mean is not None:
        mean, std = facts.mean, facts.std
        if facts.notice:
            logger.warning(facts.notice)
    else:
        return None, None
    means, stds = (torch.as_tensor(v, dtype=torch.float64).flatten().tolist() for v in (mean, std))
    means, stds = (values * channels if len(values) == 1 else values for values in (means, stds))
    if not len(means) == len(stds) == channels:
        raise SpoofError(f"the normalisation has {len(means)} means and {len(stds)} stds for {channels} input channels")
    if not all(map(math.isfinite, means + stds)) or min(stds) <= 0:
        raise SpoofError(f"mean must be finite and std above 0, not {means} and {stds}")
    return tuple(means), tuple(stds)


def _traces_to_sigmoid(model: nn.Module, reading: Reading, images: Tensor) -> bool | None:
    try:
        with torch.enable_grad():
            return ends_in_sigmoid(reading.scores(model(images.clone().requires_grad_().clone()), len(images)))
    except RuntimeError:  # no gradients to follow
        return None
