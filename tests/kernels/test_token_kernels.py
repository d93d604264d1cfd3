"""A transformer's Δ kernels against their references in fp64, on odd sizes and on changes far below fp16's spacing."""

import pytest
import torch

from engine.kernels.delta.activate import activate
from engine.kernels.delta.activation import Activation
from engine.kernels.delta.attention import attend, attention_reference
from engine.kernels.delta.norm import add_and_norm, norm_reference
from engine.kernels.delta.stage import whole_maps, write_base_

ROWS, SLOTS, UNIT = 2, 4, 2.0**-8
sizes_of_change = pytest.mark.parametrize("size", [1e-4, 1.0])


def stage_of(base, device):
    stage = whole_maps(ROWS, SLOTS, *base.shape[1:], UNIT, device)
    write_base_(stage, slice(None), base[:, None].to(device))
    return stage, base.double().repeat(SLOTS // ROWS, 1, 1)


def change_of(shape, size, unit=UNIT):
    """As stored, and its true value."""
    stored = (torch.randn(SLOTS, *shape) * size / unit).half()
    return stored, stored.double() * unit


def assert_near(stored, expected, unit=UNIT):
    assert (stored.cpu().double() * unit - expected).norm() < 3e-3 * expected.norm()


@sizes_of_change
@pytest.mark.parametrize("tokens", [5, 2])
def test_the_residual_sum_and_its_norm(size, tokens, gpu):
    stage, base = stage_of(torch.randn(ROWS, tokens, 40) * 3 + 1, gpu)
    stream, true_stream = change_of((5, 40), size, 2 * UNIT)
    branch, true_branch = change_of((tokens, 40), size, UNIT / 2)
    weight, total = torch.randn(40), true_stream[:, :tokens] + true_branch
    terms = stream.to(gpu), branch.to(gpu)
    change = add_and_norm(stage, terms, (2 * UNIT, UNIT / 2), weight.to(gpu) / UNIT, 1e-5, ROWS)
    assert_near(stage.journal.view_as(total), total)
    expected = norm_reference(base, total, weight.double(), 1e-5)
    assert (change.cpu() * UNIT - expected).norm() < 5e-3 * expected.norm()  # a difference of two fp32 norms


@sizes_of_change
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_an_activation(size, name, gpu):
    stage, base = stage_of(torch.randn(ROWS, 53, 40), gpu)
    stored, change = change_of((53, 40), size)
    moved = activate(stage, stored.to(gpu), Activation(name), UNIT / 4, ROWS)
    assert_near(moved, Activation(name).difference(base, change), UNIT / 4)


@sizes_of_change
@pytest.mark.parametrize(("tokens", "queries", "heads", "width"), [(70, 70, 1, 24), (37, 1, 3, 8), (5, 5, 2, 80)])
def test_attention(size, tokens, queries, heads, width, gpu):
    stage, base = stage_of(torch.randn(ROWS, tokens, 3 * heads * width) * 1.5, gpu)
    stored, change = change_of(base.shape[1:], size)
    moved = attend(stage, stored.to(gpu), heads, width**-0.5, queries, UNIT / 4, ROWS)
    assert_near(moved, attention_reference(base, change, heads, width**-0.5)[:, :queries], UNIT / 4)
