"""Direct-Fool's children in one sweep: gather the parent, mutate it, and write the model's input.

A gene is 15 bits, 128 to each 8-bit level. One random word decides whether it mutates and, being uniform
below the threshold, by how much: polynomial mutation with η = 15, whose 16th root is four square roots.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...integers import ceil_div
from ..dispatch import buffers, jit, launch, tl, uses_triton
from ..philox import DIRECT_STREAM, philox_reference

TOP_GENE = 255 << 7


class Variation(NamedTuple):
    """Some children of one generation. In generation 0 they have no parents, and uniform genes."""

    seed: int
    first_child: int
    generation: int
    threshold: int  # the mutation rate times 2³²


def levels_of(genes: Tensor) -> Tensor:
    return ((genes + 64) >> 7).to(torch.uint8)


def breed_reference(archive: Tensor, parents: Tensor, variation: Variation) -> Tensor:
    values = archive.shape[1]
    threshold = variation.threshold
    counters = torch.arange(ceil_div(values, 4)), variation.first_child + torch.arange(len(parents))[:, None]
    words = philox_reference(variation.seed, *counters, torch.tensor(variation.generation), torch.tensor(DIRECT_STREAM))
    draw = torch.cat(words, 1)[:, :values]
    if variation.generation == 0:
        return ((draw >> 16) * (TOP_GENE + 1) >> 16).short()
    mirrored = threshold - 1 - draw
    edge = (draw.minimum(mirrored).clamp(min=0).float() + 0.5) * (2 / torch.tensor(float(threshold)))
    for _ in range(4):
        edge = edge.clamp(max=1).double().sqrt().float()  # torch's own fp32 root may be off by a bit
    step = (TOP_GENE - (edge * TOP_GENE).long()) * (draw < threshold)
    return (archive[parents] + step.where(draw >= mirrored, -step)).clamp(0, TOP_GENE).short()


def breed_(
    pool: Any,
    archive: Tensor,
    parents: Tensor,
    offspring: Tensor,
    images: Tensor | None,
    palette: Tensor,
    variation: Variation,
) -> None:
    """Write the children's genes into `offspring` and, if given, `palette[channel, level]` into `images`."""
    if not uses_triton(offspring.device):
        painted = None if images is None else buffers(images)[0]
        pool.breed(*buffers(archive, parents, offspring), painted, *buffers(palette), *variation)
        return
    count, values = offspring.shape
    strides = (0, 0, 0) if images is None else pixel_strides(images)
    grid = (count * ceil_div(ceil_div(values, 4), 512),)
    layout = (values, values // len(palette), *strides)
    launch(_breed, grid, archive, parents, offspring, images, palette, *variation, *layout, DIRECT_STREAM, BLOCK=512)


def pixel_strides(images: Tensor) -> tuple[int, int, int]:
    """Between images, channels and pixels, in a batch whose rows have no gaps."""
    return images.stride(0), images.stride(1), images.stride(3 if images.shape[3] > 1 else 2)


@jit("seed", "first_child", "generation", "threshold")
def _breed(
    archive: tl.tensor, parents: tl.tensor, offspring: tl.tensor, images: tl.tensor, palette: tl.tensor,
    seed: tl.tensor, first_child: tl.tensor, generation: tl.tensor, threshold: tl.tensor, values: tl.tensor,
    pixels: tl.tensor, image_stride: tl.tensor, channel_stride: tl.tensor, pixel_stride: tl.tensor,
    STREAM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    quarter = (values + 3) // 4
    parts = tl.cdiv(quarter, BLOCK)
    row, counter = (
        (tl.program_id(0) // parts).to(tl.int64),
        tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK),
    )
    zero = tl.zeros((BLOCK,), tl.uint32)
    child, era = zero + (first_child + row).to(tl.uint32), (zero + generation).to(tl.uint32)
    words = tl.philox(seed, counter.to(tl.uint32), child, era, zero + STREAM)
    parent, inverse = (
        archive + tl.load(parents + row) * values,
        tl.div_rn(2.0, (zero + threshold).to(tl.float32)),
    )
    for word in tl.static_range(4):
        gene, draw = word * quarter + counter, words[word].to(tl.int64)
        real, mirrored = (counter < quarter) & (gene < values), threshold - 1 - draw
        edge = tl.minimum((tl.maximum(tl.minimum(draw, mirrored), 0).to(tl.int32).to(tl.float32) + 0.5) * inverse, 1.0)
        step = 32640 - (tl.sqrt_rn(tl.sqrt_rn(tl.sqrt_rn(tl.sqrt_rn(edge)))) * 32640).to(tl.int32)
        step = tl.where(draw < threshold, tl.where(draw < mirrored, -step, step), 0)
        moved = tl.minimum(tl.maximum(tl.load(parent + gene, real, other=0) + step, 0), 32640)
        moved = tl.where(generation == 0, ((draw >> 16) * 32641 >> 16).to(tl.int32), moved)
        tl.store(offspring + row * values + gene, moved.to(tl.int16), real)
        if images is not None:
            channel = gene // pixels
            colour = tl.load(palette + channel * 256 + ((moved + 64) >> 7), real)
            tl.store(
                images + row * image_stride + channel * channel_stride + gene % pixels * pixel_stride,
                colour,
                real,
            )
