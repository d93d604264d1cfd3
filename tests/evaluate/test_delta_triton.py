"""The real Triton kernels, driven by the real executor: on a GPU, or on the stand-in for one."""

import pytest
import torch
from agreement import assert_same_climbs
from networks import NETWORKS, SHAPE, Apply, random_network, with_head
from test_delta import assert_follows_the_model, planned
from torch import nn

import engine
from engine.evaluate.delta import evaluator as delta
from engine.kernels.delta.windows import Layout, boxes_reference, lay_out_

# Error allowed, as a share of the largest change: a few times the type's own rounding.
SHARES = {"fp32": 1e-4, "fp16": 4e-3, "fp8": 0.2}


def reference_run(classifier, T, **options):
    return engine.spoof(classifier, T, backend="reference", device="cpu", **options)


def test_the_layout_matches_its_reference(gpu):
    reach = torch.randint(0, 9, (3, 2, 7, 2), dtype=torch.int32).sort(3).values
    index = torch.randint(-1, 70, (1100,))
    expected = boxes_reference(reach, index, 7, 5)
    sizes = ((3, 1100, 5), (3, 4), (3 * 1100 * 64,))
    tensors = (reach, *(torch.zeros(size, dtype=torch.int32) for size in sizes), torch.arange(3) * 1100 * 64)
    layout = Layout(*(tensor.to(gpu) for tensor in tensors))
    lay_out_(layout, index[:40].to(gpu), 7, 5)
    assert torch.equal(layout.boxes.cpu()[:, :40][:, index[:40] >= 0], expected[:, :40][:, index[:40] >= 0])
    lay_out_(layout._replace(reach=layout.reach[:1]), index.to(gpu), 7, 5)
    areas = expected[0, :, 2] * expected[0, :, 3]
    assert torch.equal(layout.boxes.cpu()[0, :, 4], expected[0, :, 4])
    assert torch.equal(layout.owners[: layout.totals[0, 0]].cpu(), torch.repeat_interleave(areas))


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, p) for name in NETWORKS for p in ("fp32", "fp16")), ("residual", "fp8")]
)
def test_every_rule(name, precision, gpu):
    job, plan = planned(NETWORKS[name](), SHAPE, gpu)
    evaluator = delta.DeltaEvaluator(job, plan, precision)
    assert any(stage.coarse is not None for stage in evaluator.executor.buffers) == (precision == "fp8")
    assert_follows_the_model(job, evaluator, rounds=3, share=SHARES[precision])


@pytest.mark.parametrize("seed", range(4))
def test_random_networks(seed, gpu):
    job, plan = planned(*random_network(seed), gpu)
    assert_follows_the_model(job, delta.DeltaEvaluator(job, plan, "fp32"), rounds=2)


@pytest.mark.parametrize("scale", [1e-9, 1e7])
def test_fp16_copes_with_activations_outside_its_range(scale, gpu):
    layers = (nn.Conv2d(3, 8, 3, 3), Apply(lambda x: x * scale), nn.ReLU(), Apply(lambda x: x / scale))
    job, plan = planned(with_head(SHAPE, *layers), SHAPE, gpu)
    assert_follows_the_model(job, delta.DeltaEvaluator(job, plan, "fp16"), rounds=2, share=SHARES["fp16"])


@pytest.mark.parametrize("name", NETWORKS)
def test_whole_climbs_match_the_reference(name, gpu, monkeypatch):
    monkeypatch.setattr("engine.attacks.spoof.state.SLICE", 6)
    classifier = engine.Classifier(NETWORKS[name](), SHAPE, 0.5, 0.25, outputs="logits")
    options = {"targets": [0, 3, 4], "init": "random"}
    result = engine.spoof(classifier, 10, backend="delta", precision="fp16", speculation=4, device=gpu, **options)
    assert result.accepted.sum() > 3
    assert "Triton" in result.config["backend_reason"]
    assert_same_climbs(result, reference_run(classifier, 10, **options), classifier, tie=1e-4)


def test_bases_that_do_not_fit_are_taken_in_waves(gpu, monkeypatch):
    classifier = engine.Classifier(with_head(SHAPE, nn.Conv2d(3, 4, 3, 3), nn.ReLU()), SHAPE)
    monkeypatch.setattr("engine.evaluate.waves.free_room", lambda _: 5000)
    result = engine.spoof(classifier, 5, backend="delta", precision="fp32", device=gpu)
    assert 1 <= result.config["wave_size"] < 5
    assert_same_climbs(result, reference_run(classifier, 5), classifier)


@pytest.mark.hub
def test_a_few_steps_of_a_real_resnet(pretrained, gpu):
    job, plan = planned(pretrained("timm/resnet18.a1_in1k").model, (3, 32, 32), gpu)
    assert_follows_the_model(job, delta.DeltaEvaluator(job, plan, "fp16"), rounds=2, share=1e-2)


def test_changes_too_small_for_an_fp16_base_still_add_up(gpu):
    """Each step moves the ReLU's input by less than half of fp16's spacing there."""
    job, plan = planned(with_head((1, 1, 1), nn.Conv2d(1, 4, 1), nn.ReLU()), (1, 1, 1), gpu)
    executor = delta.DeltaEvaluator(job, plan, "fp16").executor
    (stage,) = (stage for stage in executor.buffers if stage.gate is not None)
    executor.rebuild(job.model.blank(1) + 0.9)
    for _ in range(20):
        change = torch.full((1, 1, *plan.box), 1e-4, device=gpu)
        executor.propagate(torch.zeros(1, 1, dtype=torch.int64, device=gpu), change)
        executor.commit(torch.zeros(1, dtype=torch.int64, device=gpu))
    added_up = stage.gate[0].float() + stage.remainder[0]
    executor.rebuild(job.model.blank(1) + 0.902)
    torch.testing.assert_close(added_up, stage.gate[0].float() + stage.remainder[0], rtol=2e-5, atol=0)
