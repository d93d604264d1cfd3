import csv

import matplotlib as mpl
import pytest
import torch
from networks import Apply, lively, small_classifier
from sieving import screen_small_models
from torch import nn

import engine
from engine import SpoofError
from engine.kernels.pixel import log_odds

mpl.use("agg")

SHAPE = (3, 12, 10)


class Detected(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3)
        self.relu, self.pool, self.head = nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Linear(16, 6)

    def forward(self, images):
        pooled = self.pool(self.relu(self.second(self.relu(self.first(images))))).flatten(1)
        return {"logits": self.head(pooled), "spread": pooled.std(1)}


@pytest.fixture
def model():
    return engine.Classifier(lively(Detected()), SHAPE)


def margin(logits, targets):
    return log_odds(logits, targets) - 0.1 * logits.abs().sum(1)


def quiet(logits, targets, features):
    (value,) = features.values()
    return logits.gather(1, targets[:, None])[:, 0] - value.reshape(len(value), -1).square().mean(1)


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "reference"},
        {"backend": "delta"},
        {"backend": "eager", "speculation": 5},
        {"max_pixels": 3},
        {"screen": True},
    ],
    ids=str,
)
def test_the_objectives_history_is_that_of_the_images(options, monkeypatch):
    screen_small_models(monkeypatch.setattr)
    model = small_classifier()

    def own(logits, targets):
        return logits.gather(1, targets[:, None])[:, 0] - 0.1 * logits.abs().sum(1)

    result = engine.spoof(model, 300, targets=[0, 4], objective=own, **options)
    truth = torch.stack([own(model(result.images_at(int(s))), result.targets) for s in result.history.steps], 1)
    torch.testing.assert_close(result.objective_history, truth, atol=1e-4, rtol=0)
    torch.testing.assert_close(result.objective.float(), truth[:, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("attack", ["spoof", "cppn"])
def test_it_is_kept_through_a_resume_and_shown(attack, lenet, tmp_path):
    def run(size, **options):
        if attack == "spoof":
            return engine.spoof(lenet, 600 * size, objective=margin, backend="delta", targets=[1, 2], **options)
        return engine.cppn_fool(lenet, 10, 4 * size, objective=margin, backend="eager", **options)

    run(2, checkpoint=tmp_path / "run")
    run(3, checkpoint=tmp_path / "run").save(tmp_path / "run")
    result = engine.Result.load(tmp_path / "run")
    torch.testing.assert_close(result.objective_history, run(3).objective_history)
    torch.testing.assert_close(result.objective, margin(result.logits, result.targets))
    assert f"median of {result.objective.quantile(0.5):.4g}" in result.summary()
    rows = csv.DictReader((tmp_path / "run" / "results.csv").open())
    assert [float(row["objective"]) for row in rows] == result.objective.tolist()
    line = engine.plot.objective(result, mpl.figure.Figure().add_subplot()).axes[0].lines[0]
    assert line.get_ydata() == pytest.approx(result.objective_history.quantile(0.5, 0).numpy(), abs=1e-5)
    assert "Objective against queries" in engine.report(result, tmp_path).read_text()


def test_a_climb_rests_at_the_first_step_that_meets_the_objective(lenet):
    free = engine.spoof(lenet, 200, objective=margin, backend="delta")
    goal = float(free.objective.quantile(0.3))
    result = engine.spoof(lenet, 200, objective=margin, backend="delta", stop_at_objective=goal)
    assert result.queries.equal((free.objective_history < goal).sum(1).clamp(max=200))
    torch.testing.assert_close(result.history.confidence[:, -1], result.confidence)
    evolved = engine.cppn_fool(lenet, 20, 50, objective=margin, stop_at_objective=-20)
    assert evolved.queries[0] < 100
    assert (evolved.objective >= -20).all()


def test_success_is_the_users_own_test(lenet, tmp_path):
    def unflagged(logits, targets):
        return (logits.argmax(1) == targets) & (logits.logsumexp(1) > 4)

    plain = engine.spoof(lenet, 200, backend="delta")
    passed = torch.stack([unflagged(lenet(plain.images_at(step)), plain.targets) for step in range(201)], 1)
    assert 0 < passed[:, -1].sum() < plain.success.sum()
    engine.spoof(lenet, 200, backend="delta", success=unflagged).save(tmp_path)
    result = engine.Result.load(tmp_path)
    assert result.history.success.equal(passed)
    assert result.success.equal(passed[:, -1])
    assert result.first_success.equal(passed.byte().argmax(1).where(passed.any(1), -1))
    stopped = engine.spoof(lenet, 200, backend="delta", success=unflagged, stop_at="success")
    assert stopped.queries.equal(result.first_success.where(passed.any(1), 200))
    evolved = engine.cppn_fool(lenet, 10, 3, success=unflagged)
    assert evolved.success.equal(unflagged(evolved.logits, evolved.targets))


def by_hand(model, images, name):
    net = model.model
    second = net.second(net.first(images).relu())
    return {"second": second, "pool": net.pool(second.relu()), "spread": net(images)["spread"]}[name]


@pytest.mark.parametrize("name", ["second", "pool", "spread"])
@pytest.mark.parametrize("backend", ["delta", "eager"])
def test_an_objective_reads_a_layer_or_another_output(model, name, backend, device):
    options = {"targets": [0, 3], "objective": quiet, "features": name}
    steps = 60 if device.type == "cpu" else 8
    result = engine.spoof(model, steps, backend=backend, precision="fp32", device=device, **options)
    assert result.images.equal(engine.spoof(model, steps, backend="reference", device="cpu", **options).images)
    assert result.logits.shape == (2, 6)
    expected = quiet(result.logits, result.targets, {name: by_hand(model, result.images, name)})
    torch.testing.assert_close(result.objective.float(), expected)
    assert not any(part._forward_hooks for part in model.modules())


def test_map_elites_and_onnx_files_give_features(model, tmp_path):
    evolved = engine.direct_fool(model, 8, 3, objective=quiet, features="pool")
    expected = quiet(evolved.logits, evolved.targets, {"": by_hand(model, evolved.images, "pool")})
    torch.testing.assert_close(evolved.objective.float(), expected)
    both = Apply(lambda x, net: tuple(net(x).values()), model.model).eval()
    batch = ({0: torch.export.Dim.DYNAMIC},)
    file = tmp_path / "model.onnx"
    torch.onnx.export(both, (torch.rand(2, *SHAPE),), file, dynamic_shapes=batch, output_names=["logits", "spread"])
    results = [engine.spoof(own, 30, objective=quiet, features="spread") for own in (file, model)]
    assert results[0].images.equal(results[1].images)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"objective": quiet, "features": "secnd"}, "no output or layer named 'secnd': it has second"),
        ({"objective": quiet, "features": "relu"}, "runs 2 times"),
        ({"objective": margin, "features": "pool"}, r"function of \(logits, targets, features\)"),
        ({"features": "pool"}, "give one of those"),
        ({"stop_at_objective": 1}, "needs an objective"),
        ({"objective": margin, "stop_at_objective": float("nan")}, "finite"),
        ({"success": margin}, "booleans"),
    ],
)
def test_slips_are_named(model, options, words):
    with pytest.raises(SpoofError, match=words):
        engine.spoof(model, 5, **options)


def test_a_checkpoint_knows_its_success_test(lenet, tmp_path):
    engine.spoof(lenet, 5, success=lambda logits, targets: logits.amax(1) > 1, checkpoint=tmp_path)
    for other in (None, lambda logits, targets: logits.amin(1) > 1):
        with pytest.raises(SpoofError, match="success"):
            engine.spoof(lenet, 5, success=other, checkpoint=tmp_path)


def test_a_checkpoint_knows_a_threshold_that_no_sample_shows(lenet, tmp_path):
    def within(radius):
        return lambda logits, targets: (logits - 50).norm(dim=1) < radius

    for _ in range(2):
        engine.spoof(lenet, 5, success=within(8), checkpoint=tmp_path)
    with pytest.raises(SpoofError, match=r"numbers was 1, 50, 8, now 0\.01, 1, 50"):
        engine.spoof(lenet, 9, success=within(0.01), checkpoint=tmp_path)
