import math

import numpy as np
import pytest
import torch

from engine import SpoofError, _native
from engine.kernels.climb.advance import Climbs, Scored, advance_, advance_reference_
from engine.kernels.climb.draw import draw, draw_reference, make_streams
from engine.kernels.climb.odds import odds_reference, target_odds
from engine.kernels.climb.select import select_reference_
from engine.kernels.climb.swap import swap_, swap_reference_
from engine.kernels.philox import philox_reference
from engine.kernels.pixel import log_odds, mutate_, propose, select_

# Random123's known answers for Philox4x32-10: counter, key, output.
KNOWN = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN)
def test_philox_gives_the_published_answers(counter, key, expected):
    seed = key[1] << 32 | key[0]
    assert _native.philox(seed, *counter) == expected
    assert tuple(map(int, philox_reference(seed, *torch.tensor(counter)))) == expected


def test_the_stream_that_saved_results_rely_on_follows_from_the_known_answer(device):
    index, value = propose((3, 224, 224), torch.tensor([0], device=device), seed=0, step=0)
    assert index.item() == ((0x6627E8D5 >> 1) << 32 | 0xE169C58D) % (3 * 224 * 224)
    assert value.item() == np.float32(0xBC) / np.float32(255)


@pytest.mark.parametrize("levels", [None, 2, 256, 1000])
@pytest.mark.parametrize("seed", [0, 1, 2**31 + 5, 2**63 - 1])
def test_draw_matches_its_reference(device, levels, seed):
    streams = make_streams((3, 37, 11), torch.randint(1000, (67,)), seed, levels)
    step = torch.randint(2**31 - 9, (67,))
    end = step + torch.randint(7, (67,))
    ours = draw(streams.of(slice(None), device), step.to(device), end.to(device), 5)
    for got, expected in zip(ours, draw_reference(streams, step, end, 5), strict=True):
        assert torch.equal(got.cpu(), expected)


def test_proposals_are_uniform_and_a_repeated_target_has_its_own_stream():
    index, value = propose((2, 4, 8), torch.zeros(64_000, dtype=torch.int64), seed=3, step=9, levels=64)
    for counts in (index.bincount(), (value * 63).round().long().bincount()):
        assert len(counts) == 64
        assert ((counts - 1000) ** 2 / 1000).sum() < 110  # χ² with 63 degrees of freedom, p = 0.0002
    assert (
        propose((3, 99, 99), [5, 8, 5], 0, 4)[0][[1, 0, 2]].tolist()
        == propose((3, 99, 99), [8, 5, 5], 0, 4)[0].tolist()
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.uint8])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_swap_matches_its_reference(device, dtype, layout):
    images = (200 * torch.rand(138, 3, 5, 7)).to(dtype, memory_format=layout)
    index, value = torch.randint(-9, 105, (69,)), (200 * torch.rand(69)).to(dtype)
    ours = images.to(device, copy=True)
    assert torch.equal(swap_(ours, index.to(device), value.to(device)).cpu(), swap_reference_(images, index, value))
    assert torch.equal(ours.cpu(), images)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_select_matches_its_reference(device, dtype):
    images, index = torch.randint(3, (131, 2, 5, 9))[..., ::2].float(), torch.randint(-1, 50, (131,))
    old, score, best = (
        torch.randint(3, (131,)).float(),
        torch.randint(3, (131,)).to(dtype),
        torch.ones(131, dtype=dtype),
    )
    score[::7] = math.nan
    ours = [tensor.to(device, copy=True) for tensor in (images, index, old, score, best)]
    accepted = select_reference_(images, index, old, score, best)
    assert torch.equal(select_(*ours).cpu(), accepted)
    assert accepted.any()
    assert not accepted[::7].any()
    assert torch.equal(ours[0].cpu(), images)
    assert torch.equal(ours[4].cpu(), best)


@pytest.mark.parametrize("classes", [2, 10, 1001, 2500])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_odds_match_their_reference(device, classes, dtype):
    logits, targets = (8 * torch.randn(12, classes)).to(dtype), torch.tensor([0, 1, classes - 1])
    logits[0, 0], logits[1], logits[2, 0], logits[3, 1:], logits[4, 1], logits[6] = (
        900,
        3,
        math.nan,
        -math.inf,
        -math.inf,
        1,
    )
    odds, top = target_odds(logits.to(device), targets.to(device))
    expected, expected_top = odds_reference(logits, targets)
    torch.testing.assert_close(odds.cpu(), expected, rtol=1e-12, atol=1e-12, equal_nan=True)
    assert torch.equal(top.cpu(), expected_top)


def test_log_odds_are_the_confidence_without_saturating():
    logits = torch.tensor([[1.0, 2, 3], [40, 0, 0], [41, 0, 0]])
    odds = log_odds(logits, [0, 0, 0])
    assert odds[0].sigmoid().item() == pytest.approx(logits[0].softmax(0)[0].item())
    assert odds[2] - odds[1] == pytest.approx(1)


@pytest.mark.parametrize(("depth", "stop"), [(1, math.nan), (3, 0.5), (8, math.nan)])
def test_advance_matches_its_reference(device, depth, stop):
    rows, first = 21, 100
    step = first + torch.randint(4, (rows,))
    end = step + torch.randint(depth + 2, (rows,))
    traces = torch.zeros(rows, 16), torch.zeros(rows, 16, dtype=torch.int8)
    climbs = Climbs(
        torch.randint(2, (rows, 2, 3, 3)).float(),
        step,
        end,
        torch.randn(rows).double(),
        torch.zeros(rows),
        *traces,
    )
    index, value = draw_reference(make_streams((2, 3, 3), torch.arange(rows), 0, 2), step, end, depth)
    score, odds = torch.randn(2, depth * rows).double()
    score[::5] = math.nan
    scored = Scored(index, value, score, odds, odds > 0)
    ours = Climbs(*(tensor.to(device, copy=True) for tensor in climbs))
    kept = advance_(ours, Scored(*(tensor.to(device) for tensor in scored)), first, stop)
    expected = advance_reference_(climbs, scored, first, stop)
    assert (expected.depth >= 0).any()
    for got, wanted in zip((*ours, *kept), (*climbs, *expected), strict=True):
        assert torch.equal(got.cpu(), wanted)


def change_and_undo(library):
    images, targets = library.zeros((2, 1, 4, 4), dtype="uint8"), library.arange(2)
    index, value = propose((1, 4, 4), targets, 0, 0)
    old = mutate_(images, index, value)
    assert isinstance(old, library.ndarray)
    assert images.reshape(2, -1)[targets, index].tolist() == (value * 255).round().tolist()
    best = library.zeros(2, dtype="float32")
    accepted = select_(images, index, old, log_odds(library.asarray([[2.0, 0], [2, 0]]), targets), best)
    assert accepted.tolist() == [True, False]
    assert best.tolist() == [2, 0]
    assert images.any(axis=(1, 2, 3)).tolist() == [True, False]


def test_numpy_arrays_change_in_place():
    change_and_undo(np)


def test_cupy_arrays_change_in_place_on_the_callers_stream(cupy):
    with cupy.cuda.Stream():
        change_and_undo(cupy)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mutate_(torch.zeros(2, 4, 4), torch.zeros(2).long(), torch.zeros(2)), "N×C×H×W"),
        (
            lambda: mutate_(torch.zeros(2, 1, 4, 4), torch.zeros(3).long(), torch.zeros(2)),
            "index must have shape",
        ),
        (
            lambda: mutate_(torch.zeros(1, 4, 4).expand(2, 1, 4, 4), torch.zeros(2).long(), torch.zeros(2)),
            "clone",
        ),
        (lambda: mutate_(torch.zeros(2, 1, 4, 4), torch.zeros(2), torch.zeros(2)), "integers"),
        (lambda: propose((4, 4), [0], 0, 0), "input_shape"),
        (lambda: propose((1, 4, 4), [0], -1, 0), "seed"),
        (lambda: log_odds(torch.zeros(2, 1), [0, 0]), "two classes"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(SpoofError, match=message):
        call()


def test_an_index_or_target_out_of_range_touches_nothing():
    images = torch.zeros(2, 1, 4, 4)
    with pytest.raises(IndexError):
        mutate_(images, torch.tensor([3, 16]), torch.ones(2))
    assert not images.any()
    with pytest.raises(IndexError):
        log_odds(torch.zeros(1, 3), [3])
