"""Linear layers on the vendor's matrix product, with weights converted and packed once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .blocks import Linear


def has_fast_bf16() -> bool:
    """Whether the CPU multiplies bf16 in hardware. oneDNN would otherwise emulate it, slower than fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


class Products:
    """Called as a `Product`. `transposed` multiplies a gradient back through the layer."""

    def __init__(self, dtype: torch.dtype, bias: bool = True, transposed: bool = False) -> None:
        self.dtype, self._bias, self._transposed = dtype, bias, transposed
        self._prepared: dict[Linear, tuple[Tensor, Tensor | None]] = {}

    def prepare(self, layer: Linear) -> tuple[Tensor, Tensor | None]:
        weight = (layer.weight.T if self._transposed else layer.weight).to(self.dtype).contiguous()
        # torch's usual fp32 product on a CPU is MKL's, which runs at half speed on AMD's.
        supported = self.dtype is torch.float32 or (self.dtype is torch.bfloat16 and has_fast_bf16())
        if weight.device.type == "cpu" and torch.backends.mkldnn.is_available() and supported:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, 256)
        self._prepared[layer] = weight, layer.bias.to(self.dtype) if self._bias else None
        return self._prepared[layer]

    def __call__(self, layer: Linear, x: Tensor) -> Tensor:
        weight, bias = self._prepared.get(layer) or self.prepare(layer)
        if not weight.is_mkldnn:
            return F.linear(x.to(self.dtype), weight, bias)
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x.to(self.dtype), weight, bias, "none", [], "")
        return product


def plain_product(layer: Linear, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)
