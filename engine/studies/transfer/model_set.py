"""The models of a transfer study: one set of classes, one image size, and each its own normalisation."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import SpoofError
from ...evaluate.protocol import ImageEvaluator
from ...evaluate.tables import image_scorer
from ...logs import logger
from ...models.classifier import Classifier, Model, as_classifier
from ...models.loading import Loaded
from ...models.modes import CPU, evaluating
from ...models.same_classes import first_difference, is_unnamed
from ...models.state import preserved
from ...run.options import RunOptions
from ...run.runner import device_for

PAPER_MODELS = ("alexnet", "squeezenet1_0", "vgg16", "resnet50", "densenet121", "vit_b_16", "vit_l_16")
MAX_MODELS = 64


class ModelSet:
    def __init__(self, models: Sequence[Model] | Model, shape: tuple[int, ...] | None = None) -> None:
        """The images' `shape` is by default the one that most of the models take."""
        if isinstance(models, str) or not isinstance(models, Iterable) or callable(models):
            listed: list[Any] = list(PAPER_MODELS) if models == "paper" else [models]
        else:
            listed = list(models)
        if not 0 < len(listed) <= MAX_MODELS:
            raise SpoofError(f"a study takes 1 to {MAX_MODELS} models, not {len(listed)}")
        given = [as_classifier(model) for model in listed]
        counts = collections.Counter(classifier.name for classifier in given)
        self.names = [f"{c.name} #{n}" if counts[c.name] > 1 else c.name for n, c in enumerate(given, start=1)]
        named = next((classifier for classifier in given if not is_unnamed(classifier.natural_labels)), given[0])
        self.natural_labels = named.natural_labels
        retrained = [number for number, classifier in enumerate(given) if classifier.retraining]
        self.labels = [*self.natural_labels, *(given[number].labels[-1] for number in retrained[:1])]
        for name, classifier in zip(self.names, given, strict=True):
            self.require_same_classes(classifier.natural_labels, f"{named.name} and {name}")
        self.shape = shape or collections.Counter(c.input_shape for c in given).most_common(1)[0][0]
        self.classifiers = [c if c.input_shape == self.shape else _resized(c, self.shape) for c in given]
        resized = [name for name, c in zip(self.names, given, strict=True) if c.input_shape != self.shape]
        self.config: dict[str, Any] = {
            "models": [c.describe() for c in given],
            "model_names": self.names,
            "resized": resized,
        } | ({"retrained": retrained} if retrained else {})

    def require_same_classes(self, labels: Sequence[str], who: str) -> None:
        if difference := first_difference(self.natural_labels, labels):
            raise SpoofError(f"{who} have different classes: {difference}")
        if is_unnamed(labels) != is_unnamed(self.natural_labels):
            logger.warning("Of %s, one names no classes: they are taken to be in the same order.", who)

    @contextlib.contextmanager
    def scorers(self, options: RunOptions, expected: int) -> Iterator["Scorers"]:
        """For about `expected` images on each model."""
        with contextlib.ExitStack() as scope:
            evaluators = []
            for classifier in self.classifiers:
                scope.enter_context(preserved(classifier.model))
                scope.enter_context(evaluating(classifier.model))
                device = device_for(classifier, options["device"])
                evaluators.append(image_scorer(classifier, device, expected, options["batch_size"]))
            yield Scorers(self.names, evaluators, len(self.natural_labels))


class Scorers(NamedTuple):
    names: list[str]
    evaluators: list[ImageEvaluator]
    fooling_class: int  # which only a retrained model has. An image that lands there is caught, and does not fool it

    def logits(self, model: int, images: Tensor) -> Tensor:
        """On the CPU."""
        logits = self.evaluators[model].logits(images).cpu()
        if logits.isnan().any():
            raise SpoofError(f"{self.names[model]} gave NaN scores for an image")
        return logits


def rank_of(classes: Tensor, logits: Tensor) -> Tensor:
    """1 for the top class. Ties go to the lower index, as in the prediction."""
    own = logits.gather(1, classes[:, None])
    earlier = torch.arange(logits.shape[1], device=CPU) < classes[:, None]
    return 1 + ((logits > own) | ((logits == own) & earlier)).sum(1)


class _Resize(nn.Module):
    def __init__(self, network: Callable[[Tensor], Tensor], size: tuple[int, ...]) -> None:
        super().__init__()
        self.network, self.size, self.training = network, size, False

    def forward(self, images: Tensor) -> Tensor:
        shrinks = self.size[0] < images.shape[2]
        return self.network(F.interpolate(images, self.size, mode="bilinear", antialias=shrinks))


def _resized(given: Classifier, shape: tuple[int, ...]) -> Classifier:
    if given.input_shape[0] != shape[0]:
        raise SpoofError(f"{given.name} takes {given.input_shape[0]} channels, and the images have {shape[0]}")
    resize = _Resize(given.network(given.home or given.probed_on), given.input_shape[1:])
    model = resize if isinstance(given.model, nn.Module) else resize.forward
    return Classifier(Loaded(model, given.name, given.network_facts()), shape)
