"""Digits drawn in Pillow's font, which LeNet reads: natural images that need no download."""

import functools
import random

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

import engine


def draw_digit(digit, seed):
    pick, picture = random.Random(10 * seed + digit), Image.new("L", (28, 28))
    place = (14 + pick.uniform(-1.5, 1.5), 14 + pick.uniform(-1.5, 1.5))
    font = ImageFont.load_default(pick.randint(21, 26))
    ImageDraw.Draw(picture).text(place, str(digit), 255, font, "mm", stroke_width=pick.uniform(0.2, 0.8))
    return picture.rotate(pick.uniform(-14, 6), Image.Resampling.BILINEAR)


@functools.cache
def digits(each, first=0):
    """uint8 images, and their labels."""
    pictures = [draw_digit(digit, seed) for seed in range(first, first + each) for digit in range(10)]
    return torch.from_numpy(np.stack(pictures))[:, None], torch.arange(10).repeat(each)


def write_digits(folder, each, names=range(10)):
    for digit, name in enumerate(names):
        (folder / str(name)).mkdir(parents=True, exist_ok=True)
        for seed in range(each):
            draw_digit(digit, seed).save(folder / str(name) / f"{seed}.png")
    return folder


def sibling_of_lenet(seed):
    """Another good digit classifier: LeNet with noise in its weights."""
    model, generator = engine.Classifier("lenet").model, torch.Generator().manual_seed(seed)
    for weight in model.requires_grad_(False).parameters():
        weight += 0.5 * weight.std() * torch.randn(weight.shape, generator=generator)
    return model


def first_sibling():
    return sibling_of_lenet(1)
