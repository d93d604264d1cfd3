"""Do attacks on one model fool others, and where do the misclassifications land? (Ozbulak et al.)"""

import inspect
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, cast

import torch

from ...attacks.gradient.cw import CW
from ...attacks.gradient.descent import Method
from ...attacks.gradient.pgd import PGD
from ...errors import SpoofError
from ...integers import MAX_SEED, whole_number
from ...models.classifier import Model
from ...models.labels import as_list
from ...photos import PhotoSource, open_photos
from ...reporting.groups import Pool, Runs, each_result
from ...results.files import RESULT_FILE, find_saved
from ...results.result import Result
from ...results.transfer import Transfer
from ...run.options import RunOptions, StudyOptions, with_defaults
from ...run.record import environment
from ...run.runner import open_run
from ...store import check_writable
from .model_set import ModelSet, rank_of
from .photographs import PhotoStudy, Plan
from .records import PhotoRecords

_CHECKS_A_SOURCE = 10  # about how often a victim sees a photograph
_METHODS: dict[str, Callable[..., Method]] = {"pgd": PGD, "cw": CW}


def transfer(
    images: PhotoSource | Runs,
    models: Sequence[Model] | str = "paper",
    *,
    attacks: Sequence[str] | str = ("pgd", "cw"),
    pgd: Mapping[str, Any] | None = None,
    cw: Mapping[str, Any] | None = None,
    sources: Sequence[int | str] | None = None,
    labelled: bool = True,
    limit: int | None = None,
    seed: int = 0,
    save_images: str | os.PathLike[str] | None = None,
    **options: Unpack[StudyOptions],
) -> Transfer:
    """See whether attacks on one model fool others, and where they land. See docs/transfer.md.

    Args:
        images: Photographs to attack; or fooling runs, or their folders, whose images are shown to each model.
        models: With the same classes. "paper" is the seven of Ozbulak et al.
        attacks: "pgd", "cw" or both.
        pgd: Options for `engine.pgd`.
        cw: Options for `engine.cw`.
        sources: The models to attack, by name or place. By default, all.
        labelled: `False` ignores the photographs' folders and labels.
        limit: Keep this many photographs, drawn at random.
        seed: Of that draw, and of the targets.
        save_images: A folder for each attack's last images.
        **options: `device`, `batch_size`, `progress`, `backend`, `precision`, `checkpoint` and `distributed`.
    """
    shared = with_defaults(options, "transfer", StudyOptions)
    if are_runs(images):
        if pgd or cw or sources or limit or save_images:
            raise SpoofError(
                "fooling images are only shown to the models: leave out the attacks' options, sources and limit, "
                "and save no images"
            )
        return _show_fooling_images(cast(Runs, images), models, shared)
    seed = whole_number("seed", seed, 0, MAX_SEED)
    methods = _methods(as_list(attacks), {"pgd": pgd, "cw": cw}, seed)
    limit = None if limit is None else whole_number("limit", limit, 1)
    folder = None if save_images is None else Path(save_images).expanduser()
    if folder:
        check_writable(folder)
    model_set = ModelSet(models)
    if len(model_set.names) < 2:
        raise SpoofError("a transfer study needs at least two models")
    plan = Plan(methods, _sources(sources, model_set.names), limit, seed, folder)
    with open_run(model_set.classifiers[plan.sources[0]], shared) as run:
        photos = open_photos(cast(PhotoSource, images), model_set.shape, model_set.natural_labels if labelled else None)
        classes = len(model_set.natural_labels)
        records = PhotoRecords(photos, seed, classes, len(methods), len(model_set.names))
        own = min(len(records.kept), limit or len(records.kept)) // run.workers.count + 1
        with model_set.scorers(shared, own * (1 + _CHECKS_A_SOURCE * len(plan.sources) * len(methods))) as scorers:
            return run.perform(PhotoStudy(run, model_set, scorers, records, plan))


def are_runs(images: Any) -> bool:
    first = images[0] if isinstance(images, list | tuple) and images else images
    if isinstance(first, str | os.PathLike) and Path(first).expanduser().exists():
        is_listed_folder = first is not images and not Path(first).expanduser().is_file()
        return is_listed_folder or bool(find_saved(first, RESULT_FILE))
    return isinstance(first, Result | Iterator)


def _methods(attacks: list[str], options: dict[str, Mapping[str, Any] | None], seed: int) -> list[Method]:
    if not attacks or not set(attacks) <= _METHODS.keys():
        raise SpoofError(f"attacks must be among {', '.join(_METHODS)}, not {attacks}")
    methods = []
    for name, make in _METHODS.items():
        if not isinstance(options[name], Mapping | None):
            raise SpoofError(f"{name} must be a dict of its options, not {options[name]!r:.40}")
        given = dict(options[name] or {})
        known = inspect.signature(make).parameters
        if unknown := given.keys() - known.keys():
            raise SpoofError(f"{name} has no option {min(unknown)}: it has {', '.join(known)}")
        if name in attacks:
            methods.append(make(**({"seed": seed} if "seed" in known else {}) | given))
        elif given:
            raise SpoofError(f"there are options for {name}, but it is not among the attacks")
    return methods


def _sources(given: Sequence[int | str] | None, names: list[str]) -> list[int]:
    def find(source: int | str) -> int:
        if not isinstance(source, str):
            return whole_number("a source", source, 0, len(names) - 1)
        matches = [number for number, name in enumerate(names) if source in (name, name.partition(":")[0])]
        if len(matches) != 1:
            raise SpoofError(f"the source {source!r} must be one of {', '.join(names)}, or its place from 0")
        return matches[0]

    if given is not None and not as_list(given):
        raise SpoofError("sources is empty: name a model, or leave it out for all of them")
    return list(range(len(names))) if given is None else sorted(set(map(find, as_list(given))))


def _show_fooling_images(runs: Runs, models: Sequence[Model] | str, options: RunOptions) -> Transfer:
    began = time.perf_counter()
    results = each_result(runs)
    result: Result | None = next(results)
    assert result is not None
    model_set = ModelSet(models, tuple(result.images.shape[1:]))
    pool = Pool()
    parts = []
    alone = with_defaults({"device": options["device"]}, "transfer")  # one pass is too little to save or share out
    with open_run(model_set.classifiers[0], alone) as run, model_set.scorers(options, len(result)) as scorers:
        while result is not None:  # one at a time: each may take 600 MB
            name = f"the run on {result.config['model']['name']}"
            model_set.require_same_classes(result.natural_labels, f"{model_set.names[0]} and {name}")
            if (result.targets == scorers.fooling_class).any():
                raise SpoofError(f"{name} has the fooling class among its targets, and no image there fools a model")
            if result.images.shape[1:] != model_set.shape:
                raise SpoofError(
                    f"the images of {name} are shaped {tuple(result.images.shape[1:])}, the others {model_set.shape}"
                )
            logits = [scorers.logits(model, result.images) for model in range(len(model_set.names))]
            parts.append({
                "run": torch.full_like(result.targets, pool.add(result)),
                "target": result.targets,
                "fooled": result.success,
                "landed": torch.stack([scores.argmax(1) for scores in logits], 1),
                "rank": torch.stack([rank_of(result.targets, scores) for scores in logits], 1),
            })  # fmt: skip
            result = next(results, None)
        config = {"images": "fooling images", **model_set.config, "seconds": time.perf_counter() - began}
        records = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return Transfer(
            records, [group.title for group in pool.groups()], model_set.labels, config | environment(run.device)
        )
