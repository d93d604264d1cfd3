"""Defences and deployment steps before a network, on the delta path, against the whole model."""

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_same_climbs
from networks import Apply, with_head
from test_delta import assert_follows_the_model, planned
from torch import nn
from torchvision.transforms.functional import center_crop, gaussian_blur, rgb_to_grayscale

import engine
from engine.evaluate.delta.evaluator import DeltaEvaluator

SHAPE = (3, 20, 18)
_NOISE = torch.rand(2, *SHAPE, generator=torch.Generator().manual_seed(0))
MASK, PHOTO = (_NOISE[0, :1] > 0.4).float(), _NOISE[1]


def median(x, side=3):
    patches = F.pad(x, [side // 2] * 4, "reflect").unfold(2, side, 1).unfold(3, side, 1)
    return patches.reshape(*x.shape, -1).median(-1).values


def median_by_convolution(x):
    kernels = torch.eye(9, dtype=x.dtype, device=x.device).view(9, 1, 3, 3)
    return F.conv2d(x.reshape(-1, 1, *x.shape[2:]), kernels, padding=1).view(-1, 3, 9, *x.shape[2:]).median(2)[0]


def masked_corner(x):
    x = x.clone()
    x[:, :, :4, 3:] = 0.25
    return x


def spreading(x):
    for _ in range(4):
        x = torch.stack([x.roll(step, axis) for axis in (2, 3) for step in (-1, 1)], 1).median(1)[0].maximum(x)
    return x


def filled_in_place(x):
    return torch.zeros(x.shape, dtype=x.dtype).masked_fill_(x > 0.5, 1).add_(x)


def resized_as_bytes(x):
    levels = (x.clamp(0, 1) * 255).round().to(torch.uint8)
    return F.interpolate(levels, (16, 15), mode="bilinear").to(x) / 255


def table_lookup(x):
    return torch.linspace(0, 1, 16, device=x.device).sqrt()[(x.clamp(0, 1) * 15).long()].to(x)


# Each with the largest box that one value may change, and whether anything runs on whole images.
WRAPPERS = {
    "rounding": (lambda x: (x * 15).round() / 15, (3, 1, 1), False),
    "straight through": (lambda x: x + ((x * 7).round() / 7 - x).detach(), (3, 1, 1), False),
    "bytes": (lambda x: (x.clamp(0, 1) * 255).to(torch.uint8).div(32, rounding_mode="floor").to(x), (3, 1, 1), False),
    "threshold": (lambda x: torch.where(x > 0.5, x, 0.1), (3, 1, 1), False),
    "table": (table_lookup, (3, 1, 1), False),
    "gamma in place": (lambda x: x.abs().pow_(0.7).sub_(0.2), (3, 1, 1), False),
    "flip": (lambda x: x.flip(3), (3, 1, 1), False),
    "rare values, flipped": (lambda x: (x > 1.74).to(x).flip(-1), (3, 1, 1), False),
    "channels and flip": (lambda x: x[:, [2, 1, 0]].flip(2), (3, 1, 1), False),
    "crop after rounding": (lambda x: center_crop(x.round(), [14, 12]), (3, 1, 1), False),
    "roll": (lambda x: x.roll((3, -2), (2, 3)), (3, 1, 1), False),
    "reflect": (lambda x: F.pad(x, (2, 2, 1, 1), "reflect"), (3, 3, 5), False),
    "replicate": (lambda x: F.pad(x, (2, 2, 1, 1), "replicate"), (3, 2, 3), False),
    "grey border": (lambda x: F.pad(x, (2, 2, 1, 1), value=3.0), (3, 1, 1), False),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), (3, 2, 2), False),
    "grey": (lambda x: rgb_to_grayscale(x).expand(-1, 3, -1, -1), (3, 1, 1), False),
    "largest channel": (lambda x: x / (1 + x.abs().amax(1, keepdim=True)), (3, 1, 1), False),
    "mask and photograph": (lambda x: MASK.to(x.device) * x + PHOTO.to(x.device), (3, 1, 1), False),
    "masked corner": (masked_corner, (3, 1, 1), False),
    "median": (median, (3, 3, 3), False),
    "median by convolution": (median_by_convolution, (3, 3, 3), True),
    "bilinear": (lambda x: F.interpolate(x, (16, 15), mode="bilinear"), (3, 2, 2), True),
    "antialiased": (lambda x: F.interpolate(x, (10, 9), mode="bicubic", antialias=True), (3, 4, 4), True),
    "blur, then median": (lambda x: median(gaussian_blur(x, [3, 3])), (3, 5, 5), True),
    "unsharp": (lambda x: (2 * x - F.avg_pool2d(x, 3, 1, 1)).sin(), (3, 3, 3), True),
    "filled in place": (filled_in_place, (3, 1, 1), False),
    "resized as bytes": (resized_as_bytes, (3, 2, 2), True),
    "many branches": (lambda x: spreading(F.pad(x, [4] * 4))[..., 4:-4, 4:-4], (3, 9, 9), True),
    "pixels folded": (lambda x: F.pixel_unshuffle(x, 2), (12, 1, 1), False),
}


def behind(wrapper):
    channels = wrapper(torch.rand(1, *SHAPE)).shape[1]
    return with_head(SHAPE, Apply(wrapper), nn.Conv2d(channels, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU())


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_whole_network_is_planned_behind(name):
    wrapper, box, needs_whole_images = WRAPPERS[name]
    job, plan = planned(behind(wrapper), SHAPE)
    assert plan.tail is None
    assert (plan.box, plan.preprocessing.runs_whole_images) == (box, needs_whole_images)
    assert_follows_the_model(job, DeltaEvaluator(job, plan, "fp32"))


@pytest.mark.parametrize("name", ["rounding", "median", "bilinear"])
def test_on_a_gpu_in_replayed_steps(name, gpu):
    classifier, options = engine.Classifier(behind(WRAPPERS[name][0]), SHAPE), {"targets": [0, 3], "init": "random"}
    result = engine.spoof(classifier, 8, backend="delta", precision="fp32", speculation=1, device=gpu, **options)
    assert result.accepted.sum() > 2
    assert_same_climbs(result, engine.spoof(classifier, 8, backend="reference", device="cpu", **options), classifier)


def halved_and_rounded(x):
    """A quarter of its values are exact ties, which another order of the sums would round otherwise."""
    return (F.interpolate(x, scale_factor=0.5, mode="bilinear") * 255).round() / 255


@pytest.mark.parametrize(
    "wrapper",
    [lambda x: (x * 3).round().add(0.1).pow(1.3), median, lambda x: gaussian_blur(x.round(), 3), halved_and_rounded],
)
def test_a_change_that_is_absorbed_is_never_accepted(wrapper):
    classifier, options = engine.Classifier(behind(wrapper), SHAPE), {"targets": [0, 3], "init": "random"}
    result = engine.spoof(classifier, 300, backend="delta", device="cpu", **options)
    reference = engine.spoof(classifier, 300, backend="reference", device="cpu", **options)
    assert 10 < result.accepted.min() < 200
    assert result.images.equal(reference.images)


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda x: x / x.amax((1, 2, 3), keepdim=True),
        lambda x: torch.fft.fft2(x).real / 20,
        lambda x: x.cumsum(2).flip(3) / 9,
        lambda x: x.round() - x.mean((2, 3), keepdim=True),
        lambda x: x.transpose(2, 3),
        lambda x: x.flatten(1).sort(1)[0].view_as(x),
        lambda x: x.gather(3, x.argsort(3)),
    ],
)
def test_what_is_not_local_is_still_right(wrapper):
    job, plan = planned(behind(wrapper), SHAPE)
    assert_follows_the_model(job, DeltaEvaluator(job, plan, "fp32"))


def pooled_with_the_batch_second(x):
    return x + (F.avg_pool2d(x.transpose(0, 1), 3, 1, 1) > 0.15).to(x).transpose(0, 1)


def two_values_raised(x):
    flat = x.flatten(1)
    return flat.index_add(1, torch.tensor([5000, 5001]), flat[:, :2] * 0 + 0.5).view_as(x).clamp(0, 1).square()


@pytest.mark.parametrize("wrapper", [pooled_with_the_batch_second, two_values_raised])
def test_what_only_looks_like_a_known_form_is_not_taken_for_it(wrapper):
    shape = (3, 96, 96)
    _, plan = planned(with_head(shape, Apply(wrapper), nn.Conv2d(3, 16, 8, 8)), shape)
    assert plan.preprocessing is None
    assert plan.tail_start.name in ("avg_pool2d", "index_add")


def test_a_narrow_networks_own_layers_are_no_preprocessing():
    layers = (nn.Conv2d(3, 8, 3), nn.Softplus(), nn.Conv2d(8, 8, 3), nn.Softplus())
    _, plan = planned(with_head(SHAPE, *layers), SHAPE)
    assert (plan.preprocessing, plan.tail_start.name) == (None, "softplus")
