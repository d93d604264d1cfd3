"""What an ONNX file says of its input: where the batch and the channels are, and what the pixels mean."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import SpoofError
from .onnx_graph import OnnxGraph

Sizes = Sequence[int | None]  # None is a free size

_MAX_CHANNELS = 4
_CHANNELS_FIRST = ("Conv", "ConvInteger", "QLinearConv", "ImageScaler", "BatchNormalization", "MaxPool", "AveragePool")
_RANGES = {  # black and white
    "nominalrange_0_255": (0, 255),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
    "nominalrange_16_235": (16, 235),
}
_CORE_ML_IMAGE = "Image(s) in "  # as onnxmltools describes an input that Core ML feeds with 8-bit pixels


class Layout(NamedTuple):
    shape: tuple[int | None, ...]  # C, H, W
    channels_last: bool
    fixed_batch: int | None
    has_batch: bool
    axes: int  # of one image, as the file takes it


def sizes_of(graph: OnnxGraph) -> list[int | None]:
    return [size.dim_value if size.dim_value > 0 else None for size in graph.inputs[0].type.tensor_type.shape.dim]


def find_layout(graph: OnnxGraph, name: str, shape: tuple[int, ...] | None, channels_last: bool | None) -> Layout:
    """`shape` and `channels_last` are the user's, if given."""
    sizes = sizes_of(graph)
    if channels_last is None:
        channels_last = _stated_channels_last(graph, shape)
    found = [layout for layout in _layouts(sizes, shape) if shape is None or _fits(layout, sizes, shape)]
    if not found:
        if shape is None:
            raise SpoofError(f"{name} takes {sizes}, which is no image's shape: pass input_shape=(C, H, W)")
        raise SpoofError(f"{name} takes {sizes}, which does not fit input_shape={shape}, as (C, H, W)")
    found = [layout for layout in found if layout.has_batch == found[0].has_batch]
    if channels_last is not None:
        found = [layout for layout in found if layout.channels_last == channels_last] or found
    elif shape is None:
        found = [layout for layout in found if (layout.shape[0] or math.inf) <= _MAX_CHANNELS] or found
    if len(found) > 1 and not found[0].shape[0] == found[1].shape[0] == 1:
        raise SpoofError(
            f"{name} takes {sizes}, and does not say whether an image's channels come first or last: "
            "pass channels_last=True or False (--channels-last or --no-channels-last)"
        )
    return found[0]


def _layouts(sizes: Sizes, shape: tuple[int, ...] | None) -> list[Layout]:
    """Each way to read these sizes, those with a batch axis first."""
    layouts = []
    for has_batch in (True, False) if shape else (True,):
        batch, image = (sizes[0], sizes[1:]) if has_batch else (1, sizes)
        if len(image) == 3:
            layouts.append(Layout(tuple(image), False, batch, has_batch, 3))
            layouts.append(Layout((image[2], image[0], image[1]), True, batch, has_batch, 3))
        # Without a shape, [3, H, W] could be one colour image as well as three grey ones.
        elif len(image) == 2 and (shape or (batch in (None, 1) and image[1] != 3)):
            layouts.append(Layout((1, *image), False, batch, has_batch, 2))
        elif len(image) == 1 and shape:
            layouts += [Layout(shape, last, batch, has_batch, 1) for last in (False, True)]
    return layouts


def _fits(layout: Layout, sizes: Sizes, shape: tuple[int, ...]) -> bool:
    if layout.axes == 1:
        return sizes[-1] in (None, math.prod(shape))
    return all(size in (None, given) for size, given in zip(layout.shape, shape, strict=True))


def _stated_channels_last(graph: OnnxGraph, shape: tuple[int, ...] | None) -> bool | None:
    denotations = [size.denotation for size in graph.inputs[0].type.tensor_type.shape.dim]
    if "DATA_CHANNEL" in denotations:
        return bool(denotations[-1] == "DATA_CHANNEL")
    for node in graph.first_steps():
        if node.op_type in _CHANNELS_FIRST:
            return False
        if node.op_type == "Transpose":
            return {(0, 3, 1, 2): True, (0, 2, 3, 1): False}.get(tuple(graph.attributes(node).get("perm", ())))
        if node.op_type == "Reshape" and shape and (target := graph.constant(node.input[-1])) is not None:
            image = tuple(target.tolist()[-3:])
            if (image == shape) != (image == (*shape[1:], shape[0])):
                return bool(image != shape)
    return None


def is_blue_first(graph: OnnxGraph) -> bool:
    if stated := graph.metadata.get("image.bitmappixelformat"):
        return stated.lower().startswith("bgr")
    return f"{_CORE_ML_IMAGE}BGR" in graph.inputs[0].doc_string


def pixel_range(graph: OnnxGraph) -> tuple[float, float] | str | None:
    """The values of black and white; or why they are in doubt; or None if the file has no word on them."""
    if stated := graph.metadata.get("image.nominalpixelrange"):
        return _RANGES.get(
            stated.strip().lower(), f"it states the pixel range {stated!r:.40}, which ONNX does not define"
        )
    if _CORE_ML_IMAGE in graph.inputs[0].doc_string:
        return 0, 255
    if "image.bitmappixelformat" in graph.metadata:
        return "it states an 8-bit pixel format, but not the pixels' range"
    if {"mean", "std"} <= graph.metadata.keys():
        return "it states a mean and std, but not the range that they are for"
    for node in graph.first_steps():
        if node.op_type == "ImageScaler":
            return "it scales its own pixels, but does not state their range"
        factor = graph.constant(node.input[-1]) if node.op_type in ("Mul", "Div") else None
        if factor is not None and factor.size == 1:
            divisor = float(factor.item()) if node.op_type == "Div" else 1 / (float(factor.item()) or 1)
            if any(math.isclose(divisor, usual, rel_tol=1e-2) for usual in (255, 127.5)):
                return f"it divides its pixels by {divisor:.4g}, but does not state their range"
        if node.op_type in ("Mul", "Div"):
            break
    return None
