"""`Classifier`: any model, with its input shape, preprocessing and class names."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import SpoofError, cause_of
from ..graph.from_torch import export, literal_graph
from ..graph.interpreter import Interpreter
from ..graph.stored import GraphModel, StoredGraph, encode
from ..integers import whole_number
from .confidence import SOFTMAX
from .description import summarise_model, summarise_retraining
from .features import Features, find_features
from .identity import Signature, fingerprint_of, same_signature, signature_of
from .intake import check_options, facts_for, obtain
from .labels import Labels, Targets, default_labels, read_labels, resolve_targets
from .loading import Loaded
from .modes import CPU, arithmetic, evaluating, is_scripted, isolated, resolve_device, tensors_of
from .network import Network
from .onnx import OnnxModel
from .onnx_network import read_network
from .outputs import Reading
from .preprocessing import PerChannel, check_shape, normalisation
from .probe import PROBE_IMAGES, FailedCall, Probe, Stated, examine, is_unchanged, probe_images
from .published import DEFAULT_SHAPE, BlueFirst, Facts
from .randomness import repeats_for
from .repeatable import TOGETHER
from .saved import check_model_folder, write_model
from .state import preserved
from .weights import hash_files, hash_weights

_IMAGENET_WIDTHS = (1000, 1001)


class Classifier(nn.Module):
    """A module that gives logits for images in [0, 1], from a plain forward pass in eval mode, with gradients.

    What the model or its file states is used, so most arguments can be left out. docs/models.md has the rules.

    Args:
        model: A name, a path, an `nn.Module`, or any function on N×C×H×W tensors.
        input_shape: (C, H, W).
        mean: Subtracted from each channel.
        std: Divides each channel after that.
        normalize: "auto" for the preprocessing that the model publishes, "imagenet", or `False`.
        outputs: What the scores are: "logits", "probabilities" or "log_probabilities".
        labels: Class names, or a file of them.
        weights: A checkpoint of your own, for a model that is given by name, or as "file.py:Class".
        num_classes: Of that checkpoint.
        name: What results call it.
        output: Which of several outputs has the scores, by name or place.
        max_batch: The most images that it takes in one call.
        channels_last: Whether an ONNX file's input is, if that does not show.
        probe_now: `False` calls no model until it is first used. A plain function, which may cost money, always waits.
    """

    just_probed = False  # set by a command, in which nothing can change the model before its first attack
    features: Features | None = None  # in a twin from `with_features`
    probe_queries = 0

    def __init__(
        self,
        model: "Model | Loaded",
        input_shape: Sequence[int] | None = None,
        mean: PerChannel = None,
        std: PerChannel = None,
        normalize: str | bool = "auto",
        outputs: str = "auto",
        labels: Labels | None = None,
        *,
        weights: str | os.PathLike[str] | None = None,
        num_classes: int | None = None,
        name: str | None = None,
        output: int | str | None = None,
        max_batch: int | None = None,
        channels_last: bool | None = None,
        probe_now: bool = True,
    ) -> None:
        super().__init__()
        self.training = False
        self._file_graphs: dict[torch.device, Interpreter] = {}
        if isinstance(model, Classifier):
            raise SpoofError("this is a Classifier already: give the options where it is made")
        check_options(outputs, name, output)
        shape = None if input_shape is None else check_shape(input_shape)
        with isolated():
            loaded = obtain(model, weights, num_classes)
            facts = facts_for(loaded, shape, channels_last, wants_labels=labels is None)
            self.name = name or facts.name or loaded.name
            self.retraining = facts.retraining
            self.model: Callable[..., Any] = loaded.model
            if facts.blue_first and isinstance(self.model, nn.Module):
                self.model = BlueFirst(self.model)
            usual_shape = (facts.channels or DEFAULT_SHAPE[0], *DEFAULT_SHAPE[1:])
            self.input_shape = shape or check_shape(facts.input_shape or usual_shape)
            self.mean, self.std = normalisation(facts, mean, std, normalize, self.input_shape[0])
            if isinstance(self.model, OnnxModel) and self.model.dtype is torch.uint8 and self.mean:
                raise SpoofError(f"{self.name} takes uint8 pixels, so it cannot be given normalised ones")
            self._names = names = facts.labels if labels is None else read_labels(labels)
            self._has_own_names, self._states_shape = labels is not None, bool(shape or facts.input_shape)
            least, most = facts.batch_sizes
            if max_batch is not None:
                most = whole_number("max_batch", max_batch, least, most or 2**20)
            self._stated = Stated(
                name=self.name,
                outputs=facts.outputs if outputs == "auto" else outputs,
                output=facts.output if output is None else output,
                classes=None if names is None else len(names),
                batch_sizes=(least, most),
                activation=facts.activation,
            )
        if probe_now and not self.opaque:
            self._first_probe()

    @functools.cached_property
    def _probe(self) -> Probe:
        return self._first_probe()

    @functools.cached_property
    def num_classes(self) -> int:
        return self._probe.classes

    @functools.cached_property
    def labels(self) -> list[str]:
        count = self.num_classes
        known = default_labels(count, self.input_shape[0]) if self._names is None else self._names
        return [str(label) for label in known]

    @property
    def width(self) -> int:
        """Of a row that its `network` gives."""
        return self.num_classes + (self.features.width if self.features else 0)

    @property
    def least_batch(self) -> int:
        return self._probe.calling.least_batch

    @property
    def final_checks(self) -> int:
        """How many images the checks of a run's final images take."""
        return repeats + TOGETHER if (repeats := repeats_for(self.model, self._probe.draws)) else 0

    @property
    def is_probed(self) -> bool:
        return "_probe" in vars(self)

    def forward(self, images: Tensor) -> Tensor:
        images = torch.as_tensor(images)
        self.check_batch(images)
        device = self.device_for(images)
        wants_gradients = images.requires_grad and torch.is_grad_enabled()
        with evaluating(self.model), arithmetic(device), torch.set_grad_enabled(wants_gradients):
            is_file = isinstance(self.model, OnnxModel)
            network = self._file_graph(device) if wants_gradients and is_file else self.network(device)
            logits: Tensor = network(self.normalise(images.to(device, torch.float32)))
        return logits.to(images.device)

    def train(self, mode: bool = True) -> Self:
        """The model's own mode is left alone: it is always run in eval mode."""
        return self

    def check_batch(self, images: Tensor) -> None:
        if images.shape[1:] != self.input_shape or not images.is_floating_point():
            raise SpoofError(
                f"{self.name} takes float images shaped {('N', *self.input_shape)}, "
                f"not {images.dtype} {tuple(images.shape)}"
            )

    def device_for(self, images: Tensor) -> torch.device:
        """Where a call on these images runs."""
        return self.probed_on if self.pinned else self.home or images.device

    @property
    def opaque(self) -> bool:
        """A plain callable may cost money, so it gets no query that the algorithm does not ask for."""
        return not isinstance(self.model, nn.Module | OnnxModel)

    @property
    def pinned(self) -> bool:
        """Whether it runs only where it is, having no weights that could be moved: a callable or a frozen module."""
        return self.opaque or (self.home is None and is_scripted(self.model))

    @property
    def probed_on(self) -> torch.device:
        return self._probe.device

    @property
    def reading(self) -> Reading:
        return self._probe.reading

    @property
    def activation(self) -> str:
        """What turns its logits into the confidence that the model states: softmax, sigmoid or exp."""
        return self.reading.activation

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
    def signature(self) -> Signature:
        """Stands for what it computes, which no hash of its weights shows."""
        return signature_of(self._probe.logits, self.activation)

    @property
    def sample_scores(self) -> list[float]:
        return self._probe.sample

    @property
    def fingerprint(self) -> list[str | int]:
        return fingerprint_of(self.sample_scores)

    def refresh(self) -> None:
        """Take the model as it is now: a hook, a switch or its weights may have changed since it was probed."""
        if self._forward_hooks or self._forward_pre_hooks:
            raise SpoofError(
                f"attacks run the model inside {self!r}, so its own hooks would be missed: hook its .model"
            )
        if not self.is_probed:
            self._first_probe()
            return
        with isolated():
            images = self._probe_images(self.home or self.probed_on)
            if is_unchanged(self.model, images, self._probe):
                self.probe_queries = self._probe.queries + len(images)
                return
            self._examine()
            self.probe_queries += len(images)
        if self._probe.classes != self.num_classes:
            raise SpoofError(
                f"{self.name} had {self.num_classes} classes, and now has {self._probe.classes}: make a new Classifier"
            )

    def repeats_a_probe(self) -> bool:
        """Whether the noise among the probe images, asked once more, gets the scores that it got then."""
        now = self(probe_images(self.input_shape)[1:2])
        return same_signature(self.signature[1:2], signature_of(now, self.activation))

    def for_gradients(self) -> "Classifier":
        """As an attack that follows its graph sees it, where even a callable's final softmax shows."""
        probe = self._probe
        twin = copy.copy(self)
        twin._probe = dataclasses.replace(probe, reading=probe.gradient_reading)
        return twin

    def with_features(self, names: Sequence[str]) -> "Classifier":
        """A twin whose `network` gives these outputs or layers after the logits. Make it inside `evaluating(model)`."""
        if not names:
            return self
        twin = copy.copy(self)
        if isinstance(self.model, OnnxModel):  # its fast paths give one output
            twin.model = self.model.__call__
        calling = self._probe.calling
        images = calling.handed(calling.parts(self._probe_images(self.probed_on)[1:])[0])
        twin.features = find_features(calling.prepare(twin.model, self.probed_on, torch.float32), names, images)
        twin.probe_queries += len(images)
        return twin

    def in_calls_of(self, most: int) -> "Classifier":
        """A twin that never hands its model more images at once, and so may have to be probed by itself."""
        least, stated = self._stated.batch_sizes
        if least > most or (self.is_probed and self._probe.calling.least_batch > most):
            raise SpoofError(f"{self.name} takes no batch as small as batch_size={most}")
        if not self.is_probed and most >= PROBE_IMAGES:
            self._first_probe()
            self.just_probed = True
        twin = copy.copy(self)
        self.just_probed = False
        twin._stated = self._stated._replace(batch_sizes=(least, min(stated or most, most)))
        if self.is_probed:
            calling = self._probe.calling
            calling = dataclasses.replace(calling, most_batch=min(calling.most_batch or most, most))
            twin._probe = dataclasses.replace(self._probe, calling=calling)
        return twin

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
        calling = self._probe.calling
        return Network(calling.prepare(self.model, device, dtype, private), self.reading, calling, self.features)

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
            "outputs": self._probe.kind,
            "classes": self.num_classes,
        } | ({"retrained": True} if self.retraining else {})

    def summary(self) -> str:
        lines = [summarise_model(self.describe())]
        return "\n".join([*lines, summarise_retraining(self.retraining)] if self.retraining else lines)

    def facts(self) -> Facts:
        """For another `Classifier` of the same model."""
        stated = self._stated
        facts = Facts(
            self.input_shape if self._states_shape else None, self.mean, self.std, self._names, name=self.name,
            retraining=self.retraining, outputs=stated.outputs, output=stated.output, activation=stated.activation,
            batch_sizes=stated.batch_sizes, channels=self.input_shape[0],
        )  # fmt: skip
        if not self.is_probed:
            return facts
        return dataclasses.replace(facts, input_shape=self.input_shape, labels=self.labels, outputs=self._probe.kind)

    def network_facts(self) -> Facts:
        """For a `Classifier` of its `network`, which returns nothing but logits."""
        activation = None if self.activation == SOFTMAX else self.activation
        plain: dict[str, Any] = {"outputs": "logits", "output": None, "batch_sizes": (1, None)}
        return dataclasses.replace(self.facts(), activation=activation, **plain)

    def graph(self) -> StoredGraph:
        """The model as data, on the CPU, checked against the model itself."""
        if not isinstance(self.model, nn.Module):
            raise SpoofError(f"only a torch module can be saved, which {self.name} is not")
        with isolated(), evaluating(self.model), arithmetic(CPU):
            network = self.network(CPU)
            images = self.normalise(torch.rand((3, *self.input_shape), device=CPU).float())
            try:
                graph = encode(*literal_graph(export(network, images[:2])), network.get_submodule("model"), "model.")
            except Exception as error:
                raise SpoofError(f"the model cannot be exported as a graph: {cause_of(error)}") from error
            for batch in (images, images[:1]):
                truth = network(batch)
                if not (GraphModel(graph)(batch.clone()) - truth).norm() <= 1e-4 * truth.norm():
                    raise SpoofError(f"the exported graph of {self.name} gives other scores than the model")
        return graph

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write it whole, with no pickle. The folder's path then names it, and its code is not needed."""
        write_model(check_model_folder(folder, overwrite), self.graph(), self.network_facts())

    def __repr__(self) -> str:
        return f"Classifier({self.name!r}, input_shape={self.input_shape})"

    def _file_graph(self, device: torch.device) -> Interpreter:
        """ONNX Runtime gives no gradients."""
        if device not in self._file_graphs:
            with isolated():
                graph = read_network(self, device, for_gradients=True)
            self._file_graphs[device] = Interpreter(graph.nodes, [graph.input], graph.output)
        return self._file_graphs[device]

    def _probe_images(self, device: torch.device) -> Tensor:
        return self.normalise(probe_images(self.input_shape).to(device))

    def _first_probe(self) -> Probe:
        with isolated():
            self._examine()
            try:
                classes, names = self.num_classes, self._names
                if not self._states_shape:
                    self._require_one_size()
                if names is not None and len(names) != classes:
                    origin = "there are" if self._has_own_names else f"pass labels, since {self.name} states"
                    raise SpoofError(f"{origin} {len(names)} labels for the model's {classes} classes")
            except BaseException:
                del self._probe, self.num_classes  # or a second use would get past the refusal
                raise
        return self._probe

    def _examine(self) -> None:
        try:
            self._probe = examine(self.model, self._probe_images(self.home or CPU), self._stated)
        except FailedCall:
            if not (self.pinned and torch.cuda.is_available()):
                raise
            self._probe = examine(self.model, self._probe_images(resolve_device("cuda")), self._stated)
        self.probe_queries = self._probe.queries
        if isinstance(self.model, OnnxModel) and (most := self._probe.calling.most_batch):
            self.model.limit_batch(most)

    def _require_one_size(self) -> None:
        """Nothing stated the shape, so it is ImageNet's only if the classes are too, or if no other size runs."""
        if self.num_classes in _IMAGENET_WIDTHS:
            return
        channels, height, width = self.input_shape
        other = self.normalise(probe_images((channels, height + 32, width + 32))[:1].to(self.probed_on))
        try:
            with preserved(self.model), evaluating(self.model), arithmetic(self.probed_on):
                runs = self.network(self.probed_on)(other).shape[1] == self.num_classes
        except Exception:
            return
        if runs:
            raise SpoofError(
                f"{self.name} takes images of several sizes, and does not say which it is for: "
                "pass input_shape=(C, H, W) to Classifier (--input-shape)"
            )


Model = Classifier | Callable[..., Any] | str | os.PathLike[str]


def unprobed(model: Model) -> Classifier:
    """Without a call of the model."""
    return model if isinstance(model, Classifier) else Classifier(model, probe_now=False)


def as_classifier(model: Model, batch_size: int | None = None) -> Classifier:
    """For the model as it is at this call. Not even the probes of a plain callable are larger than `batch_size`."""
    classifier = unprobed(model)
    if batch_size and classifier.opaque:
        classifier = classifier.in_calls_of(batch_size)
    if not (classifier.just_probed and classifier.is_probed):
        classifier.refresh()
    classifier.just_probed = False
    return classifier


def classifier_for(model: Model, shape: Sequence[int]) -> Model:
    """A bare module or function is taken to be for images of this shape."""
    return model if isinstance(model, Classifier | str | os.PathLike) else Classifier(model, shape)
