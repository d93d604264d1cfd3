"""Resizing a map: by torch's own operation where there is one, and else by the weights that ONNX defines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import require
from ..nodes import Argument, Node
from .layout import TO_FIRST, TO_LAST
from .table import reads
from .tracer import Tracer, aten, need, numbers


class _Method(NamedTuple):
    """The operator's attributes."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation_value: float = 0.0
    keep_aspect_ratio_policy: str = "stretch"


@reads("Resize", "Upsample")
def _resize(
    tracer: Tracer, x: Node, roi: Argument = None, scales: Argument = None, sizes: Argument = None, *,
    axes: Sequence[int] = range(4), **attributes: Argument,
) -> Node:  # fmt: skip
    method = _Method(**attributes)
    if tracer.opset < 11:
        scales = roi if scales is None else scales  # they were the second input then
        rounding = "floor" if min(numbers(scales)) >= 1 else "ceil"
        method = method._replace(coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
    crops = method.coordinate_transformation_mode == "tf_crop_and_resize"
    need(len(x.shape) == 4 and method.keep_aspect_ratio_policy == "stretch" and not crops, "it is no plain resizing")
    before = tracer.sizes(x)
    after = list(before)
    factors = [1.0] * 4
    for axis, given in zip(axes, numbers(sizes) or numbers(scales), strict=True):
        factors[axis] = given / before[axis] if numbers(sizes) else given
        after[axis] = given if numbers(sizes) else int(np.float32(before[axis]) * np.float32(given))
    if factors[1] == 1:
        resized = _resize_plane(tracer, x, after[2:], factors[2:], method)
    else:
        resized = _resize_plane(tracer, tracer.permute(x, TO_FIRST), after[1:3], factors[1:3], method)
        resized = tracer.permute(resized, TO_LAST)
    need(tracer.sizes(resized) == after, "it resizes the channels or the batch")
    return resized


def _resize_plane(tracer: Tracer, x: Node, size: list[int], factors: list[float], method: _Method) -> Node:
    if list(x.shape[2:]) == size and factors == [1, 1]:
        return x
    is_whole = np.allclose(np.multiply(x.shape[2:], factors), size, rtol=1e-6)
    if is_whole and min(size) > 1 and (call := _torchs_own(method)):
        operation, *options = call
        return tracer.call(operation.vec, x, size, *options, None)
    for axis, count, factor in zip((2, 3), size, factors, strict=True):
        weights = _weights(x.shape[axis], count if is_whole else None, factor, method)
        if method.mode == "nearest":
            x = tracer.call(aten.index_select.default, x, axis, weights.argmax(1))
        else:
            x = tracer.call(aten.matmul.default, *((weights, x) if axis == 2 else (x, weights.T.contiguous())))
    return x


def _torchs_own(method: _Method) -> tuple[Argument, ...] | None:
    """The operation, and its arguments after the size."""
    coordinates = method.coordinate_transformation_mode.removeprefix("pytorch_")
    if method.mode == "nearest":
        return {
            ("asymmetric", "floor"): (aten.upsample_nearest2d,),
            ("half_pixel", "round_prefer_ceil"): (aten._upsample_nearest_exact2d,),
            ("tf_half_pixel_for_nn", "floor"): (aten._upsample_nearest_exact2d,),
        }.get((coordinates, method.nearest_mode))
    curve = method.cubic_coeff_a if method.mode == "cubic" else None
    operation = {
        (None, 0, 0): aten.upsample_bilinear2d,
        (None, 0, 1): aten.upsample_bilinear2d,
        (None, 1, 1): aten._upsample_bilinear2d_aa,
        (-0.75, 0, 0): aten.upsample_bicubic2d,
        (-0.5, 1, 1): aten._upsample_bicubic2d_aa,
    }.get((curve, method.antialias, method.exclude_outside))
    is_usual = coordinates == "half_pixel" or (coordinates == "align_corners" and not method.antialias)
    return (operation, coordinates == "align_corners") if operation and is_usual else None


def _weights(before: int, after: int | None, factor: float, method: _Method) -> Tensor:
    """For each new place along one axis, the weight of each old one: ONNX's own resizing of an identity matrix."""
    target = {"scales": np.array([factor, 1], np.float32)} if after is None else {"sizes": np.array([after, before])}
    inputs = ["x", "", "scales"] if after is None else ["x", "", "", "sizes"]
    node = require("onnx", "onnx").helper.make_node("Resize", inputs, ["y"], **method._asdict())
    evaluator = require("onnx.reference", "onnx").ReferenceEvaluator(node)
    return torch.from_numpy(evaluator.run(None, {"x": np.eye(before, dtype=np.float32)} | target)[0].copy())
