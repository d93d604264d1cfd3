"""The real Triton kernels, driven by the real executor: on a GPU, or else in Triton's interpreter."""

import json

import pytest
import torch
from agreement import assert_same_climbs
from networks import NETWORKS, SHAPE, Apply, random_network, with_head
from test_delta import assert_follows_the_model, planned
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import engine
from benches.gpu_layers import tune_and_profile
from engine.attacks.ledger import make_goal
from engine.attacks.spoof import step
from engine.attacks.wave import Wave
from engine.evaluate import choose
from engine.evaluate.delta import evaluator as delta
from engine.kernels import dispatch
from engine.kernels.delta_convolve import TILINGS
from engine.kernels.pixel import make_streams
from engine.kernels.windows import Layout, boxes_reference, lay_out_
from engine.models.modes import arithmetic

# Error allowed, as a share of the largest change: a few times the type's own rounding.
SHARES = {"fp32": 1e-4, "fp16": 4e-3, "fp8": 0.2}


def reference_run(classifier, T, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "TRITON_DEVICES", {"cuda"})
        return engine.spoof(classifier, T, backend="reference", device="cpu", **options)


def test_the_layout_matches_its_reference(triton_device):
    reach = torch.randint(0, 9, (3, 2, 7, 2), dtype=torch.int32).sort(3).values
    index = torch.randint(-1, 70, (1100,))
    expected = boxes_reference(reach, index, 7, 5)
    sizes = ((3, 1100, 5), (3, 4), (3 * 1100 * 64,))
    tensors = (reach, *(torch.zeros(size, dtype=torch.int32) for size in sizes), torch.arange(3) * 1100 * 64)
    layout = Layout(*(tensor.to(triton_device) for tensor in tensors))
    lay_out_(layout, index[:40].to(triton_device), 7, 5)
    assert torch.equal(layout.boxes.cpu()[:, :40][:, index[:40] >= 0], expected[:, :40][:, index[:40] >= 0])
    lay_out_(layout._replace(reach=layout.reach[:1]), index.to(triton_device), 7, 5)
    areas = expected[0, :, 2] * expected[0, :, 3]
    assert torch.equal(layout.boxes.cpu()[0, :, 4], expected[0, :, 4])
    assert torch.equal(layout.owners[: layout.totals[0, 0]].cpu(), torch.repeat_interleave(areas))


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, p) for name in NETWORKS for p in ("fp32", "fp16")), ("residual", "fp8")]
)
def test_every_rule(name, precision, triton_device):
    job, plan = planned(NETWORKS[name](), SHAPE, triton_device)
    evaluator = delta.DeltaEvaluator(job, plan, precision)
    assert any(stage.coarse is not None for stage in evaluator.executor.buffers) == (precision == "fp8")
    assert_follows_the_model(job, evaluator, rounds=3, share=SHARES[precision])


@pytest.mark.parametrize("seed", range(4))
def test_random_networks(seed, triton_device):
    job, plan = planned(*random_network(seed), triton_device)
    assert_follows_the_model(job, delta.DeltaEvaluator(job, plan, "fp32"), rounds=2)


@pytest.mark.parametrize("scale", [1e-9, 1e7])
def test_fp16_copes_with_activations_outside_its_range(scale, triton_device):
    layers = (nn.Conv2d(3, 8, 3, 3), Apply(lambda x: x * scale), nn.ReLU(), Apply(lambda x: x / scale))
    job, plan = planned(with_head(SHAPE, *layers), SHAPE, triton_device)
    assert_follows_the_model(job, delta.DeltaEvaluator(job, plan, "fp16"), rounds=2, share=SHARES["fp16"])


@pytest.mark.parametrize("name", NETWORKS)
def test_whole_climbs_match_the_reference(name, triton_device, monkeypatch):
    monkeypatch.setattr("engine.attacks.ledger.SLICE", 6)
    classifier = engine.Classifier(NETWORKS[name](), SHAPE, 0.5, 0.25, outputs="logits")
    options = {"targets": [0, 3, 4], "init": "random"}
    result = engine.spoof(
        classifier, 10, backend="delta", precision="fp16", speculation=4, device=triton_device, **options
    )
    assert result.accepted.sum() > 3
    assert "Triton" in result.config["backend_reason"]
    assert_same_climbs(result, reference_run(classifier, 10, **options), classifier, tie=1e-4)


def test_bases_that_do_not_fit_are_taken_in_waves(triton_device, monkeypatch):
    classifier = engine.Classifier(with_head(SHAPE, nn.Conv2d(3, 4, 3, 3), nn.ReLU()), SHAPE)
    monkeypatch.setattr(delta, "_gpu_budget", lambda _: 5000)
    result = engine.spoof(classifier, 5, backend="delta", precision="fp32", device=triton_device)
    assert 1 <= result.config["wave_size"] < 5
    assert_same_climbs(result, reference_run(classifier, 5), classifier)


@pytest.mark.hub
def test_a_few_steps_of_a_real_resnet(pretrained, triton_device):
    job, plan = planned(pretrained("timm/resnet18.a1_in1k").model, (3, 32, 32), triton_device)
    assert_follows_the_model(job, delta.DeltaEvaluator(job, plan, "fp16"), rounds=2, share=1e-2)


def test_auto_checks_and_times_the_delta_path_before_relying_on_it(triton_device, monkeypatch):
    checked, rates = [], {"DenseEvaluator": 100.0, "DeltaEvaluator": 900.0}
    monkeypatch.setattr(
        choose, "check", lambda job, evaluator, *_, **__: checked.append(type(evaluator).__name__) or 0.0
    )
    monkeypatch.setattr(choose, "measure_rate", lambda job, evaluator, _: rates[type(evaluator).__name__])
    job, _ = planned(NETWORKS["residual"](), SHAPE, triton_device)
    job.steps = 100_000
    monkeypatch.setattr(choose, "_PROMISING", 0)
    with torch.no_grad():
        assert choose.choose(job, "auto", "auto").route == ("delta", "fp16")
        assert "DeltaEvaluator" in checked
        monkeypatch.setattr(choose, "check", lambda job, evaluator, *_, **__: 0.05)
        monkeypatch.setattr(choose, "_candidates", lambda *_: [choose.Route("delta", "fp16")])
        choice = choose.choose(job, "auto", "auto")
    assert choice.route == ("eager", "fp32")
    assert "loses 5.0% of the gain" in choice.reason


class NoConversions(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        assert getattr(function, "__name__", "") not in ("numpy", "tolist", "cpu", "item", "__array__"), function
        return function(*arguments, **keywords or {})


class NoValueReads(TorchDispatchMode):
    """Refuses each operation whose result or shape the host could know only by waiting for the device."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        by_position = operation is torch.ops.aten.index.Tensor and all(
            i is None or i.dtype != torch.bool for i in arguments[1]
        )
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        assert by_position or not waits, operation
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize(("name", "backend"), [("residual", "delta"), ("tail", "delta"), ("residual", "eager")])
@torch.no_grad()
def test_a_step_reads_no_device_value(name, backend, triton_device, monkeypatch):
    job, _ = planned(NETWORKS[name](), SHAPE, triton_device)
    with arithmetic(triton_device):
        evaluator = choose.choose(job, backend, "fp32").evaluator
    rows = torch.arange(3, device=triton_device)
    wave = Wave(rows, make_streams(SHAPE, rows, 0, 256), job.blank(3), range(9), make_goal(None, None))
    wave.begin(*wave.score(evaluator.begin(wave.climbs.images)))
    step(wave, evaluator, 3)
    launches = []
    # The interpreter itself reads tensors, as a device would, so launches are only counted here.
    monkeypatch.setattr(type(engine.kernels.draw._draw), "run", lambda kernel, *_, **__: launches.append(kernel))
    monkeypatch.setattr(torch, "empty", torch.zeros)
    monkeypatch.setattr(torch, "empty_like", torch.zeros_like)
    with NoConversions(), NoValueReads():
        step(wave, evaluator, 3)
        with pytest.raises(AssertionError):
            bool(wave.climbs.step.any())
    assert len(launches) >= 6


@torch.no_grad()
def test_tuning_is_remembered_and_each_layer_gets_its_floors(triton_device, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    job, plan = planned(with_head(SHAPE, nn.Conv2d(3, 4, 3, 3), nn.ReLU()), SHAPE, triton_device)
    table, ratio = tune_and_profile(job.classifier, triton_device, "fp16", rows=2, size=64, repeats=1)
    assert table.count("convolution") == 2
    assert ratio > 0
    (cache,) = tmp_path.rglob("*.json")
    cache.write_text(json.dumps(dict.fromkeys(json.loads(cache.read_text()), TILINGS[2])))
    evaluator = delta.DeltaEvaluator(job, plan, "fp16")
    assert set(evaluator.executor.tilings.values()) == {TILINGS[2]}
    assert_follows_the_model(job, evaluator, rounds=1, share=SHARES["fp16"])
