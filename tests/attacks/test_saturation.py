"""A final softmax that has saturated must not make a model look robust."""

import pytest
import torch
import torch.nn.functional as F
import torchscript
from networks import Apply, small_cnn
from torch import nn

import engine
from engine import Classifier
from engine.reporting.groups import Pool

SHAPE = (3, 12, 10)
IMAGES = torch.rand(6, *SHAPE, generator=torch.Generator().manual_seed(1))
ENDINGS = {
    "module": lambda model: nn.Sequential(model, nn.Softmax(1)),
    "reshaped": lambda model: Apply(lambda x, cnn: F.softmax(cnn(x)[:, :, None], 1).flatten(1).double(), model),
    "in a dict": lambda model: Apply(lambda x, cnn: {"probs": cnn(x).softmax(-1)}, model),
    "logarithm": lambda model: Apply(lambda x, cnn: (cnn(x).softmax(1) + 1e-12).log(), model),
    "clamped": lambda model: Apply(lambda x, cnn: cnn(x).softmax(1).clamp(min=1e-7, max=1), model),
    "two steps": lambda model: Apply(lambda x, cnn: cnn(x).log_softmax(1).exp(), model),
    "scripted": lambda model: torchscript.script(nn.Sequential(model, nn.Softmax(1))),
    "frozen": lambda model: torchscript.freeze(torchscript.script(nn.Sequential(model, nn.Softmax(1)).eval())),
    "exported": lambda model: torch.export.export(nn.Sequential(model, nn.Softmax(1)), (IMAGES,)).module(),
}

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


@pytest.fixture
def confident():
    """On a black image, class 0 leads by over 200, so the others' probabilities are exactly 0."""
    model = small_cnn().requires_grad_(False)
    model[-1].weight *= 200
    model[-1].bias[0] += 600
    assert model(torch.zeros(1, *SHAPE)).softmax(1)[0, 1:].eq(0).all()
    return model


@pytest.mark.parametrize("ending", ENDINGS)
def test_spoof_and_pgd_attack_what_goes_into_it(confident, ending):
    bare, capped = Classifier(confident, SHAPE), Classifier(ENDINGS[ending](confident), SHAPE)
    result = engine.spoof(capped, 30, device="cpu")
    assert torch.equal(result.images, engine.spoof(bare, 30, device="cpu").images)
    assert not result.no_signal.any()
    assert engine.pgd(capped, IMAGES, targets=range(6), epsilon=0.5, steps=20).success.all()


@pytest.mark.parametrize(
    "attack",
    [
        lambda model: engine.spoof(model, 30, backend="reference"),
        lambda model: engine.spoof(model, 30, backend="delta", precision="fp32"),
        lambda model: engine.spoof(model, 30, backend="onnx", device="cpu"),
        lambda model: engine.direct_fool(model, population=8, generations=4),
        lambda model: engine.cppn_fool(model, population=8, generations=4),
        lambda model: engine.cw(model, IMAGES, targets=range(6), steps=10, searches=1),
        lambda model: engine.pgd(model, IMAGES, labels=0, steps=5, backend="eager", precision="fp32"),
    ],
)
def test_every_attack_and_path_gives_the_bare_models_images(confident, attack):
    capped = attack(Classifier(ENDINGS["module"](confident), SHAPE))
    assert torch.equal(capped.images, attack(Classifier(confident, SHAPE)).images)


def test_a_gradient_attack_sees_through_a_callables_softmax(confident):
    service = Classifier(lambda x: confident(x).softmax(1), SHAPE, outputs="probabilities")
    assert engine.pgd(service, IMAGES, targets=range(6), epsilon=0.5, steps=20).success.all()


def test_a_ceiling_on_the_confidence_is_part_of_the_model():
    model = small_cnn()
    capped = Apply(lambda x, cnn: cnn(x).softmax(1).clamp(max=0.95), model)
    result = engine.spoof(Classifier(capped, SHAPE, outputs="probabilities"), 1_000, targets=[0])
    assert result.confidence.item() == pytest.approx(0.95)


def test_a_climb_with_no_signal_is_not_a_failure(confident, caplog):
    service = Classifier(lambda x: confident(x).softmax(1).numpy(), SHAPE, outputs="probabilities")
    result = engine.spoof(service, 5, targets=[0, 1, 2])
    assert result.no_signal.tolist() == [False, True, True]
    assert "2 of 3 searches had no signal" in caplog.text
    assert "Fooling-ASR 100.0% (1 of 1)" in result.summary()
    (group,) = Pool(result).groups()
    assert group.metrics()["Fooling-ASR"] == 1
    assert group.marks() == ["no signal in 2 of 3 climbs"]


def test_a_run_with_no_signal_at_all_can_be_saved_and_reported(confident, tmp_path):
    service = Classifier(lambda x: confident(x).softmax(1).numpy(), SHAPE, outputs="probabilities")
    engine.spoof(service, 5, targets=[1, 2]).save(tmp_path / "run")
    assert engine.Result.load(tmp_path / "run").no_signal.all()
    engine.report(tmp_path / "run", tmp_path / "report.html")
    assert "no signal in 2 of 2 climbs" in (tmp_path / "report.html").read_text()


def test_pgd_and_a_transfer_study_say_where_an_ensembles_probabilities_gave_no_gradient(confident):
    confident[-1].weight[1] = 0.999 * confident[-1].weight[0]  # a rival, so that there is some gradient
    confident[-1].bias[1] = confident[-1].bias[0]
    mean = Apply(lambda x, cnn: (cnn(x).softmax(1) + cnn(x.flip(3)).softmax(1)) / 2, confident)
    images = torch.cat([torch.zeros(1, *SHAPE), IMAGES])
    model = Classifier(mean, SHAPE, outputs="probabilities")
    found = engine.pgd(model, images, targets=2, epsilon=1 / 255, steps=2)
    assert found.no_signal.tolist() == (mean(found.images)[:, 2] < 1.2e-38).tolist()
    assert found.no_signal[0]
    assert "had no signal" in found.summary()
    with pytest.raises(engine.SpoofError, match="had no signal"):
        engine.transfer(list(images), [model, model], attacks="pgd", pgd={"steps": 1, "epsilon": 1 / 255})
