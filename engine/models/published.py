"""What a model says about itself: its input shape, preprocessing and class names."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ..errors import SpoofError, require
from .onnx import OnnxModel

logger = logging.getLogger("engine")

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEFAULT_SHAPE = (3, 224, 224)
ASK_FOR_PREPROCESSING = 'pass normalize="imagenet", normalize=False, or mean and std'


@dataclasses.dataclass
class Facts:
    input_shape: tuple[int, ...] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    labels: Sequence[str] | None = None
    blue_first: bool = False
    notice: str | None = None  # to show if `mean` and `std`, which are a guess, get used
    doubt: str | None = None  # why the preprocessing cannot be guessed
    name: str | None = None
    outputs: str = "auto"
    retraining: dict[str, Any] | None = None  # its record, if the last class is the fooling class

    def attach_to(self, model: nn.Module) -> None:
        """So that the bare module, too, is read rightly."""
        vars(model)["spoof_facts"] = self


def facts_of(model: object) -> Facts:
    if isinstance(model, OnnxModel):
        return Facts(tuple(size or usual for size, usual in zip(model.sizes, DEFAULT_SHAPE, strict=True)))
    if not isinstance(model, nn.Module):
        return Facts()
    if isinstance(attached := vars(model).get("spoof_facts"), Facts):
        return attached
    if isinstance(getattr(model, "pretrained_cfg", None), dict):
        return _timm_facts(model)
    packages = {kind.__module__.split(".")[0] for kind in type(model).__mro__}
    if "transformers" in packages and hasattr(model, "config"):
        return _transformers_facts(model)
    if type(model).__module__.startswith("torchvision.models"):
        return torchvision_facts(model)
    return Facts()


def head_width(model: object) -> int | None:
    """The number of outputs of the last linear or convolutional layer."""
    layers = _weighted_layers(model)
    return _width_of(layers[-1]) if layers else None


def torchvision_facts(model: nn.Module) -> Facts:
    name = type(model).__name__
    side = getattr(model, "image_size", 299 if name == "Inception3" else 224)
    facts = Facts((getattr(_weighted_layers(model)[0], "in_channels", 3), side, side))
    if head_width(model) == 1000 and facts.input_shape == (3, side, side):
        facts.mean, facts.std = IMAGENET_MEAN, IMAGENET_STD
        facts.notice = f"Using ImageNet's mean and std for torchvision's {name}; normalize=False turns that off."
    else:
        facts.doubt = f"this {name} is not the 1,000-class colour original, so its preprocessing is unknown"
    return facts


class BlueFirst(nn.Module):
    """Feeds an RGB canvas to a model that was trained on BGR."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return self.model(images.flip(1))


def _weighted_layers(model: object) -> list[nn.Module]:
    parts = model.modules() if isinstance(model, nn.Module) else ()
    return [part for part in parts if isinstance(part, nn.Linear | nn.Conv2d)]


def _width_of(layer: Any) -> int:
    return int(layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels)


def _timm_facts(model: Any) -> Facts:
    config = model.pretrained_cfg
    channels, *size = config.get("input_size", DEFAULT_SHAPE)
    size = getattr(getattr(model, "patch_embed", None), "img_size", None) or size
    first = getattr(_weighted_layers(model)[0], "in_channels", channels)
    actual = getattr(model, "in_chans", channels if first == 16 * channels else first)  # a stem may fold 4×4 pixels
    facts = Facts((actual, *size), config.get("mean"), config.get("std"))
    if facts.mean is None or len(facts.mean) != actual:
        facts = Facts(facts.input_shape, doubt=f"timm publishes no preprocessing for {actual} input channels")
    names, descriptions = config.get("label_names"), config.get("label_descriptions") or {}
    if names and len(names) == getattr(model, "num_classes", None):
        facts.labels = [str(descriptions.get(name, name)) for name in names]
    return facts


def _transformers_facts(model: Any) -> Facts:
    config = model.config
    channels, side = getattr(config, "num_channels", 3), getattr(config, "image_size", None) or 224
    facts = Facts((channels, side, side) if isinstance(side, int) else (channels, *side))
    names = [str(config.id2label.get(index, index)) for index in range(config.num_labels)]
    facts.labels = None if names[0] == "LABEL_0" else names
    try:
        processors = require("transformers", "hub").AutoImageProcessor
        processor = processors.from_pretrained(config.name_or_path, trust_remote_code=False)
    except (OSError, ValueError):
        facts.doubt = f"no image processor was found for this {type(model).__name__}"
        return facts
    # Processors name their settings in many ways, so see what this one does to three plain images.
    mode = "L" if channels == 1 else "RGB"
    cards = [Image.new(mode, facts.input_shape[:0:-1], colour) for colour in ("black", "white", "red")]  # type: ignore[index, arg-type]
    black, white, red = processor(cards, return_tensors="pt")["pixel_values"].double()
    facts.input_shape = tuple(black.shape)
    low, high, hue = (card[:, card.shape[1] // 2, card.shape[2] // 2] for card in (black, white, red))
    if not bool((high > low).all()):
        raise SpoofError(f"the image processor of {config.name_or_path} is not a rescaling of the pixels")
    facts.blue_first = bool(((hue - low) / (high - low)).argmax() == 2)
    order = torch.arange(channels).flip(0) if facts.blue_first else torch.arange(channels)
    facts.mean, facts.std = (
        [float(f"{value:.6g}") for value in values[order].tolist()]
        for values in (-low / (high - low), 1 / (high - low))
    )
    return facts
