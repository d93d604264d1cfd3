"""What a model says about itself: its input shape, preprocessing and class names."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, fx, nn

from ..errors import SpoofError, require
from .confidence import SIGMOID
from .torchvision_weights import published_weights

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
DEFAULT_SHAPE = (3, 224, 224)
ASK_FOR_PREPROCESSING = 'pass normalize="imagenet", normalize=False, or mean and std'


@dataclasses.dataclass
class Facts:
    input_shape: tuple[int, ...] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    labels: Sequence[str] | None = None
    blue_first: bool = False
    doubt: str | None = None  # why the preprocessing is not known
    name: str | None = None
    outputs: str = "auto"
    retraining: dict[str, Any] | None = None  # its record, if the last class is the fooling class
    channels: int | None = None  # if the rest of the input shape is unknown
    output: int | str | None = None
    activation: str | None = None  # if the outputs are logits that a softmax does not follow
    batch_sizes: tuple[int, int | None] = (1, None)  # the least and the most

    def attach_to(self, model: nn.Module) -> None:
        """So that the bare module, too, is read rightly."""
        vars(model)["spoof_facts"] = self


def facts_of(model: object) -> Facts:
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
        weights = published_weights(model)
        return torchvision_facts(model) if weights is None else facts_of_weights(weights)
    return _exported_facts(model) if isinstance(model, fx.GraphModule) else Facts()


def _exported_facts(model: fx.GraphModule) -> Facts:
    """The module of a `torch.export` program has the shapes that it was exported for."""
    examples = [node.meta.get("val") for node in model.graph.nodes if node.op == "placeholder"]
    if len(examples) != 1 or not isinstance(examples[0], Tensor) or examples[0].ndim != 4:
        return Facts()
    batch, *shape = examples[0].shape
    facts = Facts(tuple(shape) if all(isinstance(size, int) for size in shape) else None)
    if isinstance(batch, int):
        facts.batch_sizes = (batch, batch)
    elif bounds := getattr(model, "range_constraints", {}).get(batch.node.expr):
        least = int(bounds.lower) if bounds.lower > 2 else 1  # export counts from 2, but allows 1
        facts.batch_sizes = (least, int(bounds.upper) if bounds.upper.is_Integer else None)
    return facts


def torchvision_facts(model: nn.Module) -> Facts:
    """Of an architecture whose weights are not torchvision's own."""
    name = type(model).__name__
    side = getattr(model, "image_size", 299 if name == "Inception3" else 224)
    facts = Facts((getattr(_weighted_layers(model)[0], "in_channels", 3), side, side))
    facts.doubt = f"this {name} does not have torchvision's published weights, so its preprocessing is unknown"
    return facts


def facts_of_weights(weights: Any) -> Facts:
    """Of a member of one of torchvision's enums of weights."""
    transforms = weights.transforms()
    side = transforms.crop_size[0]
    return Facts((3, side, side), transforms.mean, transforms.std)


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


def _timm_facts(model: Any) -> Facts:
    config = model.pretrained_cfg
    if getattr(model, "num_classes", None) == 0:
        raise SpoofError(f"this {type(model).__name__} has no head, so its output is an embedding and not class scores")
    channels, *size = config.get("input_size", DEFAULT_SHAPE)
    size = getattr(getattr(model, "patch_embed", None), "img_size", None) or size
    first = getattr(_weighted_layers(model)[0], "in_channels", channels)
    actual = getattr(model, "in_chans", channels if first == 16 * channels else first)  # a stem may fold 4×4 pixels
    facts = Facts((actual, *size), config.get("mean"), config.get("std"))
    if facts.mean is None or len(facts.mean) != actual:
        facts = Facts(facts.input_shape, doubt=f"timm publishes no preprocessing for {actual} input channels")
    names = config.get("label_names")
    descriptions = config.get("label_descriptions") or {}
    if names and len(names) == getattr(model, "num_classes", None):
        facts.labels = [str(descriptions.get(name, name)) for name in names]
    return facts


def _transformers_facts(model: Any) -> Facts:
    config = model.config
    channels = getattr(config, "num_channels", 3)
    side = getattr(config, "image_size", None) or 224
    facts = Facts((channels, side, side) if isinstance(side, int) else (channels, *side))
    names = [str(config.id2label.get(index, index)) for index in range(config.num_labels)]
    facts.labels = None if names[0] == "LABEL_0" else names
    if getattr(config, "problem_type", None) == "multi_label_classification" and len(names) > 1:
        facts.activation = SIGMOID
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
