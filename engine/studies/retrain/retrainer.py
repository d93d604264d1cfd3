"""Features of natural and fooling images, and the classifier that is trained on them."""

import collections
import contextlib
import hashlib
import numbers
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor

from ...errors import SpoofError
from ...evaluate.tables import image_scorer
from ...integers import MAX_SEED, whole_number
from ...logs import logger
from ...models.classifier import Classifier
from ...models.head import Head
from ...models.modes import arithmetic, isolated, resolve_device
from ...photos import Photos, PhotoSource, check_agreement, open_photos
from ...photos.mnist import holds_mnist
from ...pixels import unpack
from ...presets import TITLES
from ...results.result import Result
from ...run.memory import require_memory
from ...run.monitor import progress_bar
from ...run.options import DeviceOptions, with_defaults
from .last_layer import Layer, train_layer

FOOLING_LABEL = "fooling"
WHOLE_LAYER = "the last layer"
_POOR_ACCURACY = 0.3
_READ_AT_ONCE = 256


def check_retrainable(classifier: Classifier) -> None:
    """Refuse, before any work, a model that could not be retrained and then saved."""
    with isolated():
        Head(classifier)
    classifier.graph()


def fitting(result: Result, classifier: Classifier) -> Result:
    if (shape := tuple(result.images.shape[1:])) != classifier.input_shape:
        raise SpoofError(f"the fooling images are shaped {shape}, and {classifier.name} takes {classifier.input_shape}")
    return result


class Retrainer:
    """Computes the natural images' features once, for any number of retrainings."""

    def __init__(
        self,
        classifier: Classifier,
        natural: PhotoSource,
        validation: PhotoSource | float | None = None,
        seed: int = 0,
        **options: Unpack[DeviceOptions],
    ) -> None:
        self._classifier = classifier
        self._seed = whole_number("seed", seed, 0, MAX_SEED)
        shared = with_defaults(options, "retrain", DeviceOptions)
        self._device = resolve_device(shared["device"])
        self._progress = shared["progress"]
        with self._scope():
            self._head = Head(classifier)
            sources, share = open_natural(classifier, natural, validation)
            count = sum(photos.count or 0 for photos in sources)
            require_memory(4 * count * self._head.weight.shape[1], f"the features of {count:,} images")
            self._score = image_scorer(
                self._head.features(), self._device, count or 100_000, shared["batch_size"]
            ).logits
            self._before = Layer(self._head.weight, self._head.bias)
            parts = [self._features_of(photos) for photos in sources]
            self._natural, self._labels, hashes = parts[0]
            self._validation, self._answers, held_hashes = parts[-1]
            self._rows, self._held = (
                torch.arange(len(labels), device="cpu") for labels in (self._labels, self._answers)
            )
            if share:
                self._rows, self._held = self._split(self._shuffled(len(self._labels)), share, "natural")
        twins = torch.isin(hashes[self._rows], held_hashes[self._held])
        if twins.all():
            raise SpoofError("every natural image is also among those held out for validation")
        if twins.any():
            logger.warning("Not training on %d images that are also held out for validation.", int(twins.sum()))
        self._rows = self._rows[~twins]
        if (accuracy := self._accuracy(self._before)) < _POOR_ACCURACY:
            logger.warning(
                "%s gets only %.0f%% right: check the labels and preprocessing.", classifier.name, 100 * accuracy
            )

    def fit(self, results: Iterable[Result], held_out: float, epochs: int) -> Classifier:
        fooling, unseen, attacks = self._fooling_features(results, held_out)
        classifier = self._classifier
        classes = len(self._classifier.natural_labels)
        with self._scope():
            # The new row starts as the mean of the others, which no image prefers.
            start = Layer(
                *(part if classifier.retraining else torch.cat([part, part.mean(0)[None]]) for part in self._before)
            )
            options = {"epochs": epochs, "seed": self._seed, "device": self._device}
            after, whole, used = train_layer(start, self._natural, self._labels, self._rows, fooling, **options)
            caught = after.predict(unseen) == classes
            facts = classifier.facts()
            facts.name = f"{classifier.name}, retrained on {' and '.join(TITLES[attack] for attack in attacks)}"
            facts.labels = [*classifier.natural_labels, FOOLING_LABEL]
            facts.retraining = {
                "from": classifier.describe(), "attacks": attacks, "epochs": epochs, "seed": self._seed,
                "trained": WHOLE_LAYER if whole else "the fooling class's row",
                "natural_images": used, "validation_images": len(self._held),
                "fooling_images": len(fooling), "held_out_images": len(unseen),
                "accuracy_before": self._accuracy(self._before), "accuracy_after": self._accuracy(after),
                "recall": float(caught.double().mean()),
            }  # fmt: skip
            model = self._head.replaced(*after).to(classifier.home)
            facts.attach_to(model)
            return Classifier(model)

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        with isolated(), arithmetic(self._device):
            yield

    def _features_of(self, photos: Photos) -> tuple[Tensor, Tensor, Tensor]:
        """With the labels, and a hash of each image."""
        hashes: list[int] = []
        features = self._before.weight.new_empty((photos.count or 0, self._before.weight.shape[1]))
        labels, done = [], 0
        with contextlib.closing(progress_bar(self._progress, photos.count or 0, unit="images")) as bar:
            for batch in photos.stream(_READ_AT_ONCE if self._device.type == "cuda" else 32):
                end = done + len(batch.labels)
                if end > len(features):  # a stream of unknown length
                    features = torch.cat([features, features.new_empty((end, features.shape[1]))])
                features[done:end] = self._finite(self._score(unpack(batch.images.to(self._device))))
                labels.append(batch.labels)
                hashes += (hash(image.tobytes()) for image in batch.images.numpy())
                bar.update(end - done)
                done = end
        every = torch.cat(labels)
        check_agreement(every, self._before.predict(features[:done]), self._classifier.name)
        return features[:done], every, torch.tensor(hashes, device="cpu")

    def _finite(self, features: Tensor) -> Tensor:
        if not features.isfinite().all():
            raise SpoofError(f"{self._classifier.name} gave NaN or infinite features for an image")
        return features.cpu()

    def _fooling_features(self, results: Iterable[Result], held_out: float) -> tuple[Tensor, Tensor, list[str]]:
        """For training and held out. One run's images are alike, so runs are kept whole as far as they can be."""
        runs = collections.defaultdict(list)
        seen: set[bytes] = set()
        for result in results:
            fitting(result, self._classifier)
            keys = {hashlib.sha256(image.numpy().tobytes()).digest(): row for row, image in enumerate(result.images)}
            fresh = [row for key, row in keys.items() if key not in seen]  # one image can hold several cells
            seen.update(keys)
            if fresh:
                with self._scope():
                    features = self._finite(self._score(result.images))[fresh]
                runs[result.config["attack"]].append(features[self._shuffled(len(features))])
        joined = [torch.cat([own[n] for n in self._shuffled(len(own))]) for own in runs.values()]
        training, unseen = zip(*(self._split(own, held_out, "distinct fooling") for own in joined), strict=True)
        return torch.cat(training), torch.cat(unseen), list(runs)

    def _shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=torch.Generator().manual_seed(self._seed), device="cpu")

    @staticmethod
    def _split(items: Tensor, share: float, kind: str) -> tuple[Tensor, Tensor]:
        if len(items) < 2:
            raise SpoofError(f"retraining needs at least two {kind} images, so that one can be held out")
        held = min(max(round(share * len(items)), 1), len(items) - 1)
        return items[held:], items[:held]

    def _accuracy(self, layer: Layer) -> float:
        return layer.accuracy(self._validation, self._answers, self._held)


def open_natural(
    classifier: Classifier, natural: PhotoSource, validation: PhotoSource | float | None
) -> tuple[list[Photos], float]:
    """The training images, then any for validation; and the share of the first to hold out if there are none."""
    folders = [
        Path(given).expanduser().resolve() for given in (natural, validation) if isinstance(given, str | os.PathLike)
    ]
    if isinstance(validation, str | os.PathLike | None) and folders and holds_mnist(folders[-1]):
        validation = folders[-1]
    elif validation is natural or (len(folders) == 2 and folders[0] == folders[1]):
        raise SpoofError("the validation images are the natural ones: give others, or a share of those to hold out")
    validation = 0.1 if validation is None else validation
    share = checked_share("validation", validation) if isinstance(validation, numbers.Real) else 0
    given: list[Any] = [natural] if share else [natural, validation]
    sources = [
        open_photos(source, classifier.input_shape, classifier.natural_labels, training=not n)
        for n, source in enumerate(given)
    ]
    if not all(photos.labelled for photos in sources):
        raise SpoofError("natural images need labels: a folder for each class, or a Dataset of (image, label) pairs")
    return sources, share


def checked_share(name: str, given: Any) -> float:
    if not (isinstance(given, numbers.Real) and 0 < float(given) < 1):
        raise SpoofError(f"{name} must be a share between 0 and 1, not {given!r}")
    return float(given)
