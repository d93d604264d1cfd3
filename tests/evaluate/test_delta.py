"""The planner, the reference executor and the C++ executor, against the dense model in fp64."""

import re
from collections import OrderedDict

import hypothesis
import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import strategies
from networks import NETWORKS, SHAPE, Apply, lively, random_network, small_classifier, squeeze_excite, with_head
from torch import nn

import engine
from benches.fidelity import measure_lost_gain, slice_drifts
from engine import _native
from engine.evaluate.delta.cpu import reads_lists
from engine.evaluate.delta.evaluator import DeltaEvaluator
from engine.evaluate.delta.plan import Kind
from engine.evaluate.delta.planner import make_plan
from engine.evaluate.delta.reference import ReferenceExecutor
from engine.evaluate.job import Job
from engine.evaluate.placed import PlacedModel
from engine.evaluate.probe import probe_targets
from engine.kernels.climb.advance import Kept
from engine.kernels.climb.swap import swap_reference_
from engine.models.modes import arithmetic, isolated

CPU = torch.device("cpu")
ROWS, DEPTH = 3, 3


def planned(model, shape, device=CPU):
    classifier = engine.Classifier(model, shape, [0.3] * shape[0], [0.4] * shape[0], outputs="logits")
    job = Job(PlacedModel(classifier, device), ROWS, 1, speculation=DEPTH)
    with isolated():
        return job, make_plan(job.model.graph, classifier.mean, classifier.std)


@torch.no_grad()
def assert_follows_the_model(job, evaluator, rounds=4, share=1e-4):
    """Through queries and commits. The first round changes corners and borders, and has an idle slot."""
    classifier, device, (channels, height, width) = job.model.classifier, job.device, job.model.classifier.input_shape
    network, last = classifier.network(CPU, torch.float64), channels * height * width - 1
    images = (torch.rand(ROWS, channels, height, width) * (torch.rand(ROWS, 1, height, width) < 0.6)).to(device)

    def truth(batch):
        return network(classifier.normalise(batch.cpu().double()))

    with arithmetic(device):
        base = evaluator.begin(images, probe_targets(job, ROWS)).double().cpu().clone()
        # A dense fp32 pass's own error sets the scale of what rounding may do.
        rounding = 8 * (classifier(images).cpu() - truth(images)).abs().max() + 1e-6 * base.abs().max()
        assert (base - truth(images)).abs().max() <= 4 * rounding
        edges = [
            0,
            width - 1,
            last,
            last - width + 1,
            width // 2,
            -1,
            height // 2 * width,
            last - width // 2,
            width,
        ]
        for number in range(rounds):
            index = torch.randint(last + 1, (DEPTH, ROWS)) if number else torch.tensor(edges).view(DEPTH, ROWS)
            value = torch.rand(DEPTH, ROWS)
            changed = images.cpu().repeat(DEPTH, 1, 1, 1)
            swap_reference_(changed, index.flatten(), value.flatten())
            expected = truth(changed).view(DEPTH, ROWS, -1) - truth(images)
            logits = evaluator.query(index.to(device), value.to(device)).double().cpu().view(DEPTH, ROWS, -1)
            assert (logits - base - expected).abs().max() <= share * expected.abs().max() + rounding
            depth = (torch.arange(ROWS) + number) % (DEPTH + 1) - 1
            place, new = index[depth, range(ROWS)].where(depth >= 0, -1), value[depth, range(ROWS)]
            swap_reference_(images, place, new)
            evaluator.commit(Kept(depth.to(device), place.to(device), new.to(device)))
            base = logits[depth, range(ROWS)].where(depth[:, None] >= 0, base)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_reference_executor_follows_the_model_and_stays_in_the_windows(name):
    job, plan = planned(NETWORKS[name](), SHAPE)
    evaluator = DeltaEvaluator(job, plan, "fp32")
    evaluator.executor = reference = ReferenceExecutor(plan)
    assert_follows_the_model(job, evaluator)
    for y, x in ((0, 0), (4, 7), (5, 3)):
        reference.propagate(torch.full((1, ROWS), y * SHAPE[2] + x), torch.ones(1, ROWS, *plan.box))
        for (down, across), delta in zip(plan.windows, reference.deltas.values(), strict=True):
            outside = delta.clone()
            outside[..., slice(*down[y]), slice(*across[x])] = 0
            assert outside.abs().max() < 1e-6


@pytest.mark.parametrize("instructions", _native.instruction_sets())
@pytest.mark.parametrize("name", NETWORKS)
def test_every_rule_in_every_build(name, instructions, monkeypatch):
    monkeypatch.setenv("SPOOF_SIMD", instructions)
    job, plan = planned(NETWORKS[name](), SHAPE)
    assert (plan.tail is not None) == (name == "tail")
    assert_follows_the_model(job, DeltaEvaluator(job, plan, "fp32"))


def test_the_test_networks_use_every_kind_of_stage():
    assert {stage.kind for make in NETWORKS.values() for stage in planned(make(), SHAPE)[1].stages} == set(Kind)


@hypothesis.settings(max_examples=40)
@hypothesis.given(strategies.integers(0, 10**6))
def test_random_networks(seed):
    job, plan = planned(*random_network(seed))
    assert plan.tail is None
    for instructions in _native.instruction_sets():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SPOOF_SIMD", instructions)
            assert_follows_the_model(job, DeltaEvaluator(job, plan, "fp32"))


def edit_through_a_view(x, conv):
    y = conv(x)
    y[:, :2].mul_(3)
    return y


def edit_after_sharing(x, conv):
    y = conv(x)
    same = F.dropout(y, training=False)
    return y.relu_() + same


@pytest.mark.parametrize(
    "function",
    [
        edit_through_a_view,
        edit_after_sharing,
        lambda x, conv: ((y := conv(x)).relu(), y)[1],  # a dead branch
        lambda x, conv: (y := conv(x)) + y,
        lambda x, conv: (y := conv(x).relu()) * y + F.max_pool2d(y, 1),
        lambda x, conv: (y := conv(x)) + y.mean((2, 3), keepdim=True),
        lambda x, conv: (y := conv(x)) * y.mean(1, keepdim=True),
        lambda x, conv: conv(x) * torch.arange(6.0),  # by column, though it has as many values as there are channels
        lambda x, conv: 1 - torch.add(conv(x), conv(x).relu(), alpha=2),
        lambda x, conv: torch.cat([conv(x), conv(x).relu()], 2),
        lambda x, conv: F.pad(conv(x), (1, 1, 1, 1), value=2.0) + F.pad(conv(x), (1, 1, 1, 1), "reflect"),
        lambda x, conv: F.max_pool2d(F.leaky_relu(conv(x), -0.5), 2),
        lambda x, conv: F.conv2d(x, conv.weight / conv.weight.std()).half().float() * 0 + conv(x),
        lambda x, conv: conv(x.flip(1)).permute(0, 2, 3, 1),
        lambda x, conv: F.layer_norm(conv(x), [6]),  # over columns, of which there are as many as channels
        lambda x, conv: (y := conv(x)[:, :, :6].permute(0, 2, 3, 1)) + y.transpose(1, 2).relu(),
        lambda x, conv: conv(x).permute(0, 2, 3, 1) * torch.arange(6.0)[:, None],
        lambda x, conv: conv(x).permute(0, 2, 3, 1)[:, 1:].mean((1, 2)),
        lambda x, conv: conv(x).permute(0, 2, 3, 1).mean((1, 2), keepdim=True).sigmoid(),
        lambda x, conv: (y := conv(x).chunk(3, 1))[0].relu() * y[2] + y[1].sin(),
        lambda x, conv: (y := conv(x))[:, :3].relu() + y[:, 3:, :, :].flip(2),
        lambda x, conv: (y := conv(x)).view(-1, 2, 7, 6).relu().view(y.shape),  # the batch axis takes in channels
        lambda x, conv: F.softplus(conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2).view(x.size(0), -1),
        lambda x, conv: conv(x).flatten(2).mT.relu()[:, 5],
    ],
)
def test_graphs_that_could_mislead_the_planner(function):
    job, plan = planned(with_head(SHAPE, Apply(function, nn.Conv2d(3, 6, 3))), SHAPE)
    assert_follows_the_model(job, DeltaEvaluator(job, plan, "fp32"))


@pytest.mark.parametrize("name", ["resnet18", "squeezenet1_1", "mobilenet_v3_small", "regnet_y_400mf", "googlenet"])
def test_whole_architectures_need_no_dense_tail(name):
    options = {"init_weights": False, "aux_logits": False} if name == "googlenet" else {}
    job, plan = planned(lively(torchvision.models.get_model(name, **options)), (3, 67, 64))
    assert plan.tail is None
    assert_follows_the_model(job, DeltaEvaluator(job, plan, "fp32"), rounds=2)


def test_scores_are_bit_identical_whatever_the_targets_threads_and_speculation():
    classifier = engine.Classifier(lively(torchvision.models.resnet18(num_classes=9)), (3, 40, 40), normalize=False)
    threads, runs = torch.get_num_threads(), []
    try:
        for count, targets, speculation in ((1, [4], 1), (3, [4], 9), (2, [4, 0, 8, 1, 2], None)):
            torch.set_num_threads(count)
            runs.append(
                engine.spoof(classifier, 120, targets=targets, backend="delta", speculation=speculation, device="cpu")
            )
    finally:
        torch.set_num_threads(threads)
    tracked = runs[0].history.steps < runs[0].extras["log_steps"][-1]
    for other in runs[1:]:
        assert torch.equal(other.images[0], runs[0].images[0])
        assert torch.equal(other.history.confidence[0, tracked], runs[0].history.confidence[0, tracked])


def test_the_tracked_score_stays_with_a_fresh_pass_for_50000_steps():
    with isolated():
        drifts = list(slice_drifts(small_classifier(classes=100), CPU, ("delta", "fp32"), 50_000))
    assert len(drifts) == 49
    assert max(drifts) < 1e-3


@pytest.mark.hub
def test_lost_gain_on_real_weights(pretrained):
    classifier = pretrained("timm/resnet18.a1_in1k")
    images = torch.rand(4, 3, 224, 224) * (torch.rand(4, 3, 224, 224) < 0.001)
    with isolated():
        assert measure_lost_gain(classifier, CPU, ("delta", "fp32"), images, proposals=96) < 0.001


def test_auto_takes_the_delta_path_on_a_long_run_and_says_so():
    result = engine.spoof("resnet18:random", targets=[1, 2], device="cpu", callback=lambda _: True, callback_every=0)
    assert "delta int16+fp32" in result.config["backend_reason"]
    assert result.config["backend_reason"] in result.summary()


@pytest.mark.parametrize(
    ("layer", "told"),
    [
        (nn.GroupNorm(2, 16), r"dense from trunk\.odd \(group_norm\) on, after 16% of the work: its statistics"),
        (squeeze_excite(16), r"a change fills the map at trunk\.odd \(mul\), after 16% of the work: its gate"),
    ],
)
def test_the_summary_names_the_layer_that_ends_the_savings(layer, told):
    trunk = OrderedDict(first=nn.Conv2d(3, 16, 3, padding=1), odd=layer, second=nn.Conv2d(16, 16, 3, padding=1))
    head = OrderedDict(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), last=nn.Linear(16, 5))
    classifier = engine.Classifier(nn.Sequential(OrderedDict(trunk=nn.Sequential(trunk), **head)), (3, 32, 32))
    assert re.search(told, engine.spoof(classifier, 2, backend="delta", device="cpu").summary())
    passed_over = engine.spoof(classifier, 10**4, device="cpu", callback=lambda _: True, callback_every=0)
    assert re.search(f"delta would save too little work \\({told}", passed_over.summary())


@pytest.mark.parametrize("name", ["convnext_tiny", "shufflenet_v2_x0_5"])
def test_architectures_that_permute_split_and_shuffle_need_no_dense_tail(name):
    job, plan = planned(lively(torchvision.models.get_model(name)), (3, 67, 64))
    assert plan.tail is None
    assert_follows_the_model(job, DeltaEvaluator(job, plan, "fp32"), rounds=2)


@pytest.mark.parametrize("instructions", _native.instruction_sets())
@pytest.mark.parametrize("outputs", [1, 7, 17, 50, 130])
def test_dense_products_of_any_width(outputs, instructions, monkeypatch):
    monkeypatch.setenv("SPOOF_SIMD", instructions)
    job, plan = planned(with_head(SHAPE, nn.Conv2d(3, 133, 2), nn.GELU(), nn.Conv2d(133, outputs, 3, 2, 1)), SHAPE)
    assert not reads_lists(plan, plan.stages[2])
    assert_follows_the_model(job, DeltaEvaluator(job, plan, "fp32"), rounds=2)
