import copy
import dataclasses

import pytest
import torch
from agreement import assert_same_climbs
from digits import digits, write_digits
from networks import Apply
from torch import nn

import engine
from engine import SpoofError
from engine.cli import main
from engine.studies.retrain.last_layer import Layer, train_layer


@pytest.fixture(scope="module")
def runs(lenet):
    return [engine.spoof(lenet, 300, seed=seed, backend="delta", device="cpu") for seed in range(6)]


@pytest.fixture(scope="module")
def retrained(lenet, runs):
    return engine.retrain(lenet, runs, digits(115), validation=digits(20, first=200), epochs=3)


def test_the_reported_figures_are_those_of_the_new_model(retrained, lenet):
    record, (images, labels) = retrained.retraining, digits(20, first=200)
    for name, model in (("accuracy_before", lenet), ("accuracy_after", retrained)):
        assert record[name] == pytest.approx(float((model(images / 255).argmax(1) == labels).float().mean()))
    assert record["accuracy_after"] >= record["accuracy_before"] - 0.005
    assert (record["fooling_images"], record["held_out_images"], record["trained"]) == (50, 10, "the last layer")
    assert record["recall"] >= 0.9
    fresh = engine.spoof(lenet, 300, seed=99)
    assert (retrained(fresh.images).argmax(1) == 10).float().mean() >= 0.9


def test_only_the_last_layer_of_a_copy_changes(retrained, lenet):
    before, after = engine.Classifier("lenet").model.state_dict(), retrained.model.state_dict()
    assert [name for name in before if not before[name].equal(after[name])] == ["head.weight", "head.bias"]
    assert all(tensor.equal(before[name]) for name, tensor in lenet.model.state_dict().items())


def test_it_loads_by_path_and_stays_on_the_delta_path(retrained, tmp_path):
    retrained.save(tmp_path)
    loaded = engine.Classifier(tmp_path)
    assert loaded.summary() == retrained.summary()
    result = engine.spoof(tmp_path, 200, backend="delta", device="cpu")
    assert_same_climbs(result, engine.spoof(retrained, 200, backend="reference", device="cpu"), retrained)


def test_the_fooling_class_is_a_target_only_by_request(retrained):
    assert engine.spoof(retrained.model, 1).targets.tolist() == list(range(10))
    assert engine.direct_fool(retrained, 2, 1).targets.tolist() == list(range(10))
    assert engine.spoof(retrained, 1, targets="fooling").targets.tolist() == [10]


def test_a_second_round_adds_no_class(retrained, tmp_path):
    retrained.save(tmp_path)
    again = engine.retrain(tmp_path, "spoof", digits(5), fooling_images=20, attack_options={"T": 300}, epochs=3)
    assert again.labels == retrained.labels
    assert again.retraining["recall"] > 0.5


def test_with_some_classes_missing_the_others_scores_are_untouched(lenet, runs):
    images, labels = digits(20)
    model = engine.retrain(lenet, runs, (images[labels < 3], labels[labels < 3]), epochs=2)
    assert model.retraining["trained"] == "the fooling class's row"
    torch.testing.assert_close(model(images / 255)[:, :10], lenet(images / 255))


def test_training_does_not_trade_accuracy_for_noise():
    """Few images for the width: the old rows would learn noise."""
    centres, labels = 0.12 * torch.randn(3, 600), torch.arange(3).repeat(800)
    natural, fooling = centres[labels] + torch.randn(2400, 600), torch.randn(100, 600) + 1
    start = Layer(torch.cat([centres, torch.zeros(1, 600)]), torch.zeros(4))
    layer, *_ = train_layer(start, natural, labels, torch.arange(2400), fooling, epochs=3, seed=0, device="cpu")
    fresh, rows = centres[labels] + torch.randn(2400, 600), torch.arange(2400)
    assert layer.accuracy(fresh, labels, rows) >= start.accuracy(fresh, labels, rows) - 0.01


def test_no_image_is_both_trained_on_and_held_out(lenet, runs):
    twin = dataclasses.replace(runs[0], config=runs[0].config | {"id": "another"})
    record = engine.retrain(lenet, [runs[0], twin], digits(2), held_out=0.5, epochs=1).retraining
    assert (record["fooling_images"], record["held_out_images"]) == (5, 5)


def test_validation_images_are_not_trained_on(lenet, runs):
    record = engine.retrain(lenet, runs, digits(5), validation=digits(2), epochs=1).retraining
    assert (record["natural_images"], record["validation_images"]) == (30, 20)


def test_a_convolutional_head_behind_a_softmax(lenet, runs):
    head = nn.Conv2d(500, 10, 1)
    head.load_state_dict({"weight": lenet.model.head.weight[..., None, None], "bias": lenet.model.head.bias})
    body = copy.deepcopy(lenet.model[:-1])
    model = Apply(lambda x, body, head: head(body(x)[..., None, None]).flatten(1).softmax(1), body, head).train()
    with torch.inference_mode():
        retrained = engine.retrain(engine.Classifier(model, (1, 28, 28)), runs, digits(20), epochs=3)
    assert (retrained(runs[0].images).argmax(1) == 10).all()
    assert model.training


def test_bad_requests_are_refused(lenet, runs):
    images, labels = digits(10)
    no_last_layer = engine.Classifier(nn.Sequential(lenet.model, nn.ReLU()), (1, 28, 28))
    for model, fooling, natural, message in (
        (engine.Classifier(lenet.model.forward, (1, 28, 28)), runs, digits(2), "needs a torch module"),
        (no_last_layer, runs, digits(2), "one last linear layer"),
        (lenet, runs, (images, (labels + 1) % 10), "shifted by one"),
        (lenet, runs, images, "need labels"),
        (lenet, [], digits(2), "no run"),
        (lenet, "no/such/run", digits(2), "does not exist"),
        (lenet, dataclasses.replace(runs[0], images=torch.rand(10, 3, 8, 8)), digits(2), "are shaped"),
    ):
        with pytest.raises(SpoofError, match=message):
            engine.retrain(model, fooling, natural)
    with pytest.raises(SpoofError, match="validation images are the natural ones"):
        engine.retrain(lenet, runs, digits(2), validation=digits(2))
    with pytest.raises(SpoofError, match="cannot set steps"):
        engine.retrain(lenet, "spoof", digits(2), attack_options={"steps": 3})


def test_the_command_keeps_its_fooling_runs_and_its_model(tmp_path, capsys):
    command = [
        "retrain",
        "lenet",
        "--natural",
        str(write_digits(tmp_path / "digits", 6)),
        "--out",
        str(tmp_path / "new"),
    ]
    command += ["-T", "100", "--fooling-images", "25", "--epochs", "2"]
    assert main(command) == 0
    assert "held-out fooling images" in capsys.readouterr().out
    made = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("result.safetensors")}
    assert len(made) == 3
    assert main(command) == 2
    assert main([*command, "--overwrite"]) == 0
    assert {file: file.stat().st_mtime_ns for file in tmp_path.rglob("result.safetensors")} == made
    assert main(["run", str(tmp_path / "new"), "-T", "5", "--out", str(tmp_path / "run")]) == 0
    assert len(engine.Result.load(tmp_path / "run")) == 10


@pytest.mark.hub
def test_a_real_model_keeps_its_names_preprocessing_and_fast_path(pretrained, tmp_path):
    model = pretrained("timm/resnet18.a1_in1k")
    photos = nn.functional.interpolate(torch.rand(6, 3, 5, 5), 224, mode="bilinear")
    fooling = engine.spoof(model, 20, targets=range(6), backend="delta")
    engine.retrain(model, fooling, (photos, model(photos).argmax(1)), epochs=20).save(tmp_path)
    loaded = engine.Classifier(tmp_path)
    assert (loaded.labels[84], loaded.labels[1000], loaded.mean) == ("peacock", "fooling", model.mean)
    torch.testing.assert_close(loaded(photos)[:, :1000], model(photos), rtol=1e-4, atol=1e-4)
    result = engine.spoof(loaded, 4, targets=[84], backend="delta")
    assert "dense from" not in result.config["backend_reason"]
    assert result.predicted == 1000
