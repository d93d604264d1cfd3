"""The forms that a GPU executor can take, and the tuner that picks among them."""

import json
import math
from dataclasses import replace

import pytest
import torch
from networks import SHAPE, residual, with_head
from test_delta import assert_follows_the_model, planned
from test_delta_triton import SHARES
from torch import nn

from benches.gpu_layers import tune_and_profile
from engine.evaluate.delta import gpu_tuning
from engine.evaluate.delta.evaluator import DeltaEvaluator
from engine.kernels.delta.convolve import tilings_on


@pytest.fixture
def bottleneck(gpu):
    """A job and its plan. Its 1×1 convolutions have strides, a residual, and outputs that end inside a tile."""
    block = residual(nn.Conv2d(128, 64, 1), nn.ReLU(), nn.Conv2d(64, 128, 1))
    layers = (nn.Conv2d(3, 64, 3, 2), nn.ReLU(), nn.Conv2d(64, 128, 1), nn.ReLU(), block, nn.ReLU())
    return planned(with_head(SHAPE, *layers, nn.Conv2d(128, 20, 1, 2), nn.SiLU()), SHAPE, gpu)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, own_tuning_cache):
    monkeypatch.setenv("SPOOF_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("journals", [False, True])
def test_a_commit_reads_a_journal_or_multiplies_again(journals, bottleneck):
    evaluator = DeltaEvaluator(*bottleneck, "fp16")
    executor = evaluator.executor
    executor.keep_journals(journals)
    assert [executor.buffers[number].journal is not None for number in executor.recomputable] == [journals] * 4
    assert_follows_the_model(bottleneck[0], evaluator, share=SHARES["fp16"])


def test_every_tiling_gives_the_same_differences(bottleneck, gpu):
    executor = DeltaEvaluator(*bottleneck, "fp16").executor
    executor.rebuild(torch.rand(3, *SHAPE).to(gpu))
    proposals = torch.tensor([[18, 100, 190]], device=gpu), torch.ones(1, 3, 1, 1, 1, device=gpu)
    outputs = []
    for tiling in tilings_on(gpu):
        executor.tilings = dict.fromkeys(executor.tilings, tiling)
        outputs.append(executor.propagate(*proposals)[0].clone())
    assert outputs[0].count_nonzero() >= 10
    assert all(output.equal(outputs[0]) for output in outputs)


def test_a_long_job_tunes_once_and_a_short_one_never(bottleneck, cache, monkeypatch):
    job, plan = bottleneck
    timed, tilings = [], tilings_on(job.device)

    def seconds_of(work, device):
        timed.append(work)
        return 1 / len(timed)  # the last setting always wins

    def choices(steps=1):
        executor = DeltaEvaluator(replace(job, steps=steps), plan, "fp16").executor
        return {
            executor.tilings[n] for n in executor.tilings if executor.buffers[n].gate is not None
        }, executor.buffers[min(executor.recomputable)].journal is not None

    monkeypatch.setattr(gpu_tuning, "seconds_of", seconds_of)
    assert choices() == ({tilings[0]}, False)
    assert not timed
    assert choices(10**7) == ({tilings[-1]}, True)
    count = len(timed)
    for steps in (10**7, 1):
        assert choices(steps) == ({tilings[-1]}, True)
    assert len(timed) == count
    (file,) = cache.iterdir()
    for damaged in ("{", "[1]", json.dumps(dict.fromkeys(json.loads(file.read_text()), "another version's"))):
        file.write_text(damaged)
        assert choices() == ({tilings[0]}, False)


def test_a_tiling_that_the_card_cannot_hold_is_passed_over(bottleneck, monkeypatch):
    triton = pytest.importorskip("triton")
    executor = DeltaEvaluator(*bottleneck, "fp16").executor

    def seconds_of(work, device):
        stages = executor.tilings[work.args[0]].stages if hasattr(work, "args") else 1
        if stages == 4:
            raise triton.OutOfResources(131_072, 101_376, "shared memory")
        return 1

    monkeypatch.setattr(gpu_tuning, "seconds_of", seconds_of)
    gpu_tuning.tune(executor, math.inf)
    assert {tiling.stages for tiling in executor.tilings.values()} == {3}


def test_the_tuner_stops_when_its_time_is_spent(bottleneck, cache, monkeypatch):
    executor, now = DeltaEvaluator(*bottleneck, "fp16").executor, [0]
    monkeypatch.setattr(gpu_tuning, "seconds_of", lambda *_: now.append(now[-1] + 1) or 1)
    monkeypatch.setattr(gpu_tuning, "monotonic", lambda: now[-1])
    gpu_tuning.tune(executor, 3)
    (file,) = cache.iterdir()
    assert len(json.loads(file.read_text())) == 2
    gpu_tuning.tune(executor, math.inf)
    assert len(json.loads(file.read_text())) == 1 + len(executor.tilings)


@torch.no_grad()
def test_each_layer_gets_its_floors(gpu):
    job, _ = planned(with_head(SHAPE, nn.Conv2d(3, 4, 3, 3), nn.ReLU()), SHAPE, gpu)
    table, ratio = tune_and_profile(job.model.classifier, gpu, "fp16", rows=2, size=64, repeats=1)
    assert table.count("convolution") == 2
    assert ratio > 0
