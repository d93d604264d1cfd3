"""The defence: add a class for fooling images, and train the last layer again."""

import inspect
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Unpack

from ...errors import SpoofError
from ...integers import ceil_div, whole_number
from ...logs import logger
from ...models.classifier import Classifier, Model, as_classifier
from ...models.head import Head
from ...models.modes import isolated
from ...photos import PhotoSource
from ...reporting.groups import Runs, each_result
from ...results.result import Result
from ...run.options import OPTIONS, DeviceOptions, with_defaults
from ...run.workers import Workers
from ..kept_runs import ATTACKS, attack_folder, keep_run, model_folder, quiet_runs, run_whole
from .retrainer import Retrainer, checked_share, fitting

FIRST_FOOLING_SEED = 1_000  # clear of the seeds that test the retrained model


def retrain(
    model: Model,
    fooling: Runs,
    natural: PhotoSource,
    *,
    validation: PhotoSource | float | None = None,
    held_out: float = 1 / 6,
    epochs: int = 10,
    seed: int = 0,
    fooling_images: int | None = None,
    attack_options: Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **options: Unpack[DeviceOptions],
) -> Classifier:
    """A copy of the model with one more class, for fooling images. See docs/retraining.md.

    Args:
        model: A torch module whose scores come from one linear layer, or its name, path or `Classifier`.
        fooling: Results or their folders; or "spoof", "direct" or "cppn", to make the images.
        natural: Labelled images: a folder of classes, a Dataset, or a pair of arrays.
        validation: Other such images to measure accuracy on, or a share of `natural`. By default, a tenth.
        held_out: The share of the fooling images that measures recall.
        epochs: Passes over the training images' features.
        seed: Of the splits and the training.
        fooling_images: How many to make. By default, 12 a class and at least 400.
        attack_options: For making them, such as `T`.
        checkpoint: A folder that keeps the runs that make them.
        **options: `device`, `batch_size` and `progress`.
    """
    with_defaults(options, "retrain", DeviceOptions)
    classifier = as_classifier(model)
    settings = (checked_share("held_out", held_out), whole_number("epochs", epochs, 1, 10_000))
    if isinstance(fooling, str) and fooling in ATTACKS:
        if attack_options and attack_options.get("labels") is not None:
            raise SpoofError("an untargeted run makes nearly clean photographs, and not fooling images to train on")
        with isolated():
            Head(classifier)  # a model that cannot be retrained gets no query
        results = _generate(classifier, fooling, fooling_images, {**options, **(attack_options or {})}, checkpoint)
    elif fooling_images is not None or attack_options:
        raise SpoofError(f"the attack's options are for making fooling images: name one of {', '.join(ATTACKS)}")
    else:
        results = each_result(fooling)
        first = fitting(next(results), classifier)  # a slip must not wait for the features
        results = itertools.chain([first], results)
    return Retrainer(classifier, natural, validation, seed, **options).fit(results, *settings)


def _generate(
    classifier: Classifier,
    attack: str,
    count: int | None,
    options: dict[str, Any],
    folder: str | os.PathLike[str] | None,
) -> Iterator[Result]:
    known = {*inspect.signature(ATTACKS[attack]).parameters, *OPTIONS}
    unknown = options.keys() - known if attack == "spoof" else set()
    if refused := unknown | options.keys() & {"seed", "checkpoint", "distributed", "max_queries", "series"}:
        raise SpoofError(f"attack_options cannot set {min(refused)}")
    per_seed = len(classifier.targets(options.get("targets")))
    count = max(400, 12 * per_seed) if count is None else whole_number("fooling_images", count, 2, 1_000_000)
    seeds = range(FIRST_FOOLING_SEED, FIRST_FOOLING_SEED + ceil_div(count, per_seed))
    parent = folder and Path(folder, model_folder(classifier), attack_folder(attack, attack, options))

    with quiet_runs():  # it stops at once: a slip in the options must not wait for the features
        run_whole(attack, classifier, **options | {"callback": lambda _: True, "callback_every": 0, "progress": False})

    def run(seed: int) -> Result:
        logger.info("Making fooling images: run %d of %d.", seed - seeds[0] + 1, len(seeds))
        with quiet_runs():
            if not parent:
                return run_whole(attack, classifier, seed=seed, **options)
            keep_run(Path(parent, f"seed{seed}"), attack, classifier, Workers(), seed=seed, **options)
        return Result.load(Path(parent, f"seed{seed}"))

    return map(run, seeds)
