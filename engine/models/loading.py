"""Models by name or by path."""

import contextlib
import difflib
import functools
import json
import sys
import unittest.mock
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import SpoofError, cause_of, require
from . import lenet
from .archives import refuse_model_archive
from .factory import call_factory, is_classifier
from .onnx import OnnxModel
from .published import IMAGENET_MEAN, IMAGENET_STD, BlueFirst, Facts, facts_of_weights, torchvision_facts
from .saved import MODEL_FILE, read_model
from .undrawn import built_undrawn
from .unpickling import read_checkpoint
from .weights import load_weights

RANDOM = "random"  # "alexnet:random" needs no download, for timing
_PAPER_NAMES = {
    "squeezenet": "squeezenet1_0",
    "vgg-16": "vgg16",
    "resnet-50": "resnet50",
    "densenet-121": "densenet121",
    "vit-b/16": "vit_b_16",
    "vit-l/16": "vit_l_16",
}
_NO_DOWNLOAD = "cannot download {}; check the name and the network"
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors")


class DownloadError(SpoofError):
    """The weights are not on this machine and could not be fetched."""


@dataclass
class Loaded:
    model: Callable[..., Any]
    name: str
    facts: Facts | None = None  # None: ask the model


def load_model(name: str, weights: Path | None, num_classes: int | None) -> Loaded:
    if num_classes is not None and weights is None:
        raise SpoofError("num_classes describes a checkpoint of your own: give weights too")
    with torch.random.fork_rng(()):
        torch.default_generator.manual_seed(0)
        loaded = _build(name, weights is None, {} if num_classes is None else {"num_classes": num_classes})
    if weights is not None:
        if not isinstance(loaded.model, nn.Module):
            raise SpoofError(f"weights can be loaded only into a torch model, which {name} is not")
        load_weights(loaded.model.model if isinstance(loaded.model, BlueFirst) else loaded.model, weights)
        loaded.name = f"{loaded.name} with {weights.name}"
    if isinstance(loaded.model, nn.Module):
        loaded.model.eval()
    return loaded


def _build(name: str, pretrained: bool, head: dict[str, int]) -> Loaded:
    path = Path(name).expanduser()
    base, _, variant = name.rpartition(":") if ":" in name else (name, "", "")
    if base.lower() == "lenet":
        return _lenet(variant, pretrained, head)
    if base.endswith(".py"):
        return _from_factory(Path(base).expanduser(), variant, head)
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        if not path.is_file():
            raise SpoofError(f"the model file {path} does not exist")
        return Loaded(OnnxModel(path), path.name)
    if (file := path if path.name == MODEL_FILE else path / MODEL_FILE).is_file():
        if not pretrained:
            raise SpoofError(f"{name} has its own weights: leave out the others")
        return Loaded(read_model(file), file.absolute().parent.name)
    refuse_model_archive(path)
    if path.suffix.lower() in _CHECKPOINT_SUFFIXES:
        raise SpoofError(f"{name} holds weights, not a model: name the architecture and pass the file as weights")
    if (path / "config.json").is_file():
        return Loaded(_from_config(path / "config.json", str(path), "local-dir", pretrained, head), path.name)
    if (alias := _PAPER_NAMES.get(base.lower())) or "/" not in name:
        return _torchvision(alias or base, variant, pretrained, head)
    if path.exists() or name.count("/") > 1 or name.startswith((".", "/", "~")):
        raise SpoofError(
            f"{name} is neither an ONNX file nor a saved model's folder, with a config.json or {MODEL_FILE}"
        )
    with _failing_as(DownloadError, _NO_DOWNLOAD.format(name)):
        config = Path(require("huggingface_hub", "hub").hf_hub_download(name, "config.json"))
    return Loaded(_from_config(config, name, "hf-hub", pretrained, head), name)


def _from_factory(file: Path, factory: str, head: dict[str, int]) -> Loaded:
    made = call_factory(file, factory, head)
    if is_classifier(made):
        return Loaded(made.model, made.name, made.facts())
    return Loaded(made, f"{file.name}:{factory}")


@contextlib.contextmanager
def _failing_as(kind: type[SpoofError], problem: str) -> Iterator[None]:
    """For another library's errors. Ours already say what is wrong."""
    try:
        yield
    except SpoofError:
        raise
    except Exception as error:
        raise kind(f"{problem}: {cause_of(error)}") from error


def _lenet(variant: str, pretrained: bool, head: dict[str, int]) -> Loaded:
    if variant not in ("", RANDOM):
        raise SpoofError(f"lenet has no weights named {variant!r}")
    model = lenet.build_lenet(**head)
    if pretrained and not variant:
        load_weights(model, lenet.WEIGHTS)
    return Loaded(model, f"lenet:{variant}".rstrip(":"), Facts(lenet.INPUT_SHAPE))


def _torchvision(architecture: str, variant: str, pretrained: bool, head: dict[str, int]) -> Loaded:
    from torchvision import models  # takes a second or two

    architecture = architecture.lower()
    known = models.list_models(models)
    if architecture not in known:
        close = difflib.get_close_matches(architecture, [*known, "lenet"])
        hint = f"did you mean {' or '.join(close)}?" if close else "see `spoof run --help` for what MODEL can be"
        raise SpoofError(f"no model, file or saved model folder is named {architecture!r}: {hint}")
    if variant == RANDOM or not pretrained:
        if not pretrained and architecture in ("inception_v3", "googlenet"):
            raise SpoofError(
                f"a checkpoint does not say whether this {architecture} had transform_input set, which changes "
                "its preprocessing: build it in a file.py:factory"
            )
        model = models.get_model(architecture, **head)
        for layer in model.modules():  # a ViT's head starts at zero, which would make every score equal
            if isinstance(layer, nn.Linear) and not layer.weight.any():
                layer.reset_parameters()
        facts = torchvision_facts(model)
        facts.outputs = "logits"  # SqueezeNet ends in a ReLU, so its own may look like probabilities
        if pretrained:  # random weights were trained for nothing, so they are timed with the usual preprocessing
            facts = replace(facts, mean=IMAGENET_MEAN, std=IMAGENET_STD, doubt=None)
        return Loaded(model, f"{architecture}:{RANDOM}" if pretrained else architecture, facts)
    choices = models.get_model_weights(architecture).__members__
    variant = variant or next(iter(choices))
    if variant not in choices:
        raise SpoofError(f"{architecture} has no weights {variant!r}: choose from {', '.join([*choices, RANDOM])}")
    chosen = choices[variant]
    with _failing_as(DownloadError, _NO_DOWNLOAD.format(f"{architecture}:{chosen.name}")):
        file = _downloaded(chosen.url)
    # torchvision's own reader would unpickle anything. A mock's `return_value` would keep the tensors alive.
    with unittest.mock.patch.object(chosen, "get_state_dict", side_effect=lambda **_: read_checkpoint(file)):
        model = built_undrawn(lambda: models.get_model(architecture, weights=chosen))
    return Loaded(model, f"{architecture}:{chosen.name}", facts_of_weights(chosen))


def _downloaded(url: str) -> Path:
    """In torchvision's own cache. Its files' names end in the start of their hash."""
    file = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        digest = torch.hub.HASH_REGEX.search(file.name)
        torch.hub.download_url_to_file(url, str(file), digest[1] if digest else None, progress=sys.stderr.isatty())
    return file


def _from_config(config: Path, name: str, source: str, pretrained: bool, head: dict[str, int]) -> Any:
    with _failing_as(SpoofError, f"cannot load {name} as an image classifier"):
        if "architecture" in json.loads(config.read_bytes()):
            create = functools.partial(require("timm", "hub").create_model, f"{source}:{name}", pretrained, **head)
            return built_undrawn(create) if pretrained else create()
        return _transformers_model(name, pretrained, head)


def _transformers_model(name: str, pretrained: bool, head: dict[str, int]) -> Any:
    transformers = require("transformers", "hub")
    classifiers = transformers.AutoModelForImageClassification
    settings = transformers.utils.logging
    if not pretrained:
        labels = {"num_labels": head["num_classes"]} if head else {}
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **labels)
        return classifiers.from_config(config, trust_remote_code=False)
    with contextlib.ExitStack() as restore:
        restore.callback(settings.set_verbosity, settings.get_verbosity())
        settings.set_verbosity_error()
        if settings.is_progress_bar_enabled() and not sys.stderr.isatty():
            restore.callback(settings.enable_progress_bar)
            settings.disable_progress_bar()
        model, report = classifiers.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):  # transformers would fill these at random
        raise SpoofError(f"{name} is not a trained classifier: it has no weights for {', '.join(missing[:3])}")
    return model
