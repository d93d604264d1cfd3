"""Render a population of CPPNs, whatever their topologies, in one launch.

Each genome is first translated into a flat program of the nodes that reach an output. One per-pixel
source, in csrc/shared/, runs those programs on the CPU's vectors and in CUDA, with the same bits.
"""

import functools
import importlib.util
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _native
from ...integers import ceil_div
from ..dispatch import buffers
from .breed import pixel_strides
from .genomes import INPUTS, Genomes

ACTIVATIONS = (
    torch.sin,
    lambda p: 2 * p.sigmoid() - 1,
    lambda p: (-p * p).exp(),
    lambda p: p.clamp(-3, 3) / 3,
)
_ELEMENTS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}
_THREADS = 128
_PIXELS_A_THREAD = 4
_MAX_GRID_ROWS = 65_535


def render_reference(genomes: Genomes, row: int, height: int, width: int, device: torch.device) -> Tensor:
    """One genome's 8-bit levels, C×H×W."""
    axes = (torch.linspace(-1, 1, size, dtype=torch.float32, device=device) * (size > 1) for size in (height, width))
    y, x = torch.meshgrid(*axes, indexing="ij")
    values = dict(enumerate((x, y, x.hypot(y), torch.ones_like(x))))
    edges = genomes.edges(row)
    kinds = genomes.activations[row].tolist()

    def value(node: int) -> Tensor:
        if node not in values:
            total = torch.zeros_like(x)
            for source, target, weight in edges:
                if target == node:
                    total.add_(value(source), alpha=weight)
            values[node] = ACTIVATIONS[kinds[node]](total)
        return values[node]

    image = torch.stack([value(INPUTS + output).abs() for output in range(genomes.outputs)])
    if genomes.outputs == 3:
        hue, lightness, saturation = image
        sector = (12 * hue + image.new_tensor([0, 8, 4]).view(3, 1, 1)) % 12
        image = lightness + saturation * lightness.minimum(1 - lightness) * ((sector - 6).abs() - 3).clamp(-1, 1)
    return (image.clamp(0, 1) * 255).round().to(torch.uint8)


def translate(pool: Any, genomes: Genomes) -> tuple[Tensor, Tensor]:
    """The genomes' programs, and how many nodes each computes."""
    programs = torch.empty((len(genomes), _native.PROGRAM_LENGTH), dtype=torch.int32, device="cpu")
    live = torch.empty_like(genomes.nodes)
    pool.translate(buffers(*genomes.arrays()), genomes.outputs, *buffers(programs, live))
    return programs, live


def render_(pool: Any, genomes: Genomes, images: Tensor, palette: Tensor) -> None:
    """Write `palette[channel, level]` for each pixel of each genome into `images`."""
    if images.device.type == "cpu":
        pool.render(*buffers(translate(pool, genomes)[0], images, palette))
    elif importlib.util.find_spec("cupy"):
        longest = 2 * int((genomes.nodes + genomes.links).max()) + 2
        _render_with_cuda(translate(pool, genomes)[0][:, :longest].contiguous().to(images.device), images, palette)
    else:
        for row, image in enumerate(images):
            levels = render_reference(genomes, row, image.shape[1], image.shape[2], images.device)
            image.copy_(palette.gather(1, levels.flatten(1).long()).view_as(image))


def cuda_source() -> str:
    folder = Path(__file__).parents[1] / "cuda"
    text = (folder / "cppn_render.cu").read_text(encoding="utf-8")
    return re.sub(r'#include "(.+)"', lambda match: (folder / match[1]).read_text(encoding="utf-8"), text)


def kernel_names() -> dict[int, str]:
    return {size: f"render<{element}>" for size, element in _ELEMENTS.items()}


@functools.cache
def _cuda_kernel(element_size: int, device: int) -> Any:
    import cupy

    name = kernel_names()[element_size]
    source = cuda_source().encode("ascii", "replace").decode()  # CuPy writes it out in the locale's encoding
    return cupy.RawModule(code=source, options=("--std=c++17",), name_expressions=[name]).get_function(name)


def _render_with_cuda(programs: Tensor, images: Tensor, palette: Tensor) -> None:
    import cupy

    device = images.device.index
    stream = torch.cuda.current_stream(images.device).cuda_stream
    with cupy.cuda.Device(device), cupy.cuda.ExternalStream(stream):
        for words, part in zip(programs.split(_MAX_GRID_ROWS), images.split(_MAX_GRID_ROWS), strict=True):
            wide = (
                words.data_ptr(),
                words.shape[1],
                palette.data_ptr(),
                part.data_ptr(),
                *pixel_strides(part),
            )
            grid = (ceil_div(part[0, 0].numel(), _THREADS * _PIXELS_A_THREAD), len(part))
            arguments = (*map(np.int64, wide), *map(np.int32, part.shape[1:]))
            _cuda_kernel(images.element_size(), device)(grid, (_THREADS,), arguments)
