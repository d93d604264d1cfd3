import pytest
import torch
from networks import NETWORKS, SHAPE, Apply, small_classifier
from torch import nn

import engine
from engine import SpoofError
from engine.store import read_store, write_store


class Awkward(nn.Module):
    """Tied weights, a constant, a no_grad block, sizes in arithmetic, and probabilities in a dict."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(216, 5, bias=False)
        self.second.weight, self.gain = self.first.weight, torch.rand(8)

    def forward(self, x):
        with torch.no_grad():
            ramp = torch.arange(8, device=x.device) * self.gain
        x = self.second(self.first(x.reshape(x.shape[0] * 27, 8)).relu_()) + ramp
        return {"extra": x.sum(), "probs": self.head(x.view(-1, 216)).softmax(1)}


@pytest.mark.parametrize("build", [NETWORKS["residual"], NETWORKS["mobile"], NETWORKS["tail"], Awkward])
def test_a_saved_classifier_loads_by_path_without_its_code(build, tmp_path):
    given = engine.Classifier(build(), SHAPE, mean=0.4, std=0.3, labels=list("abcde"))
    given.save(tmp_path)
    loaded = engine.Classifier(tmp_path)
    assert (loaded.describe() | {"outputs": given.reading.kind}, loaded.labels) == (given.describe(), given.labels)
    assert list(loaded.model.state_dict()) == list(given.model.state_dict())
    for count in (1, 5):
        images = torch.rand(count, *SHAPE)
        torch.testing.assert_close(loaded(images), given(images))
    with pytest.raises(SpoofError, match="exists"):
        given.save(tmp_path)


def test_a_model_that_branches_on_its_input_is_refused(tmp_path):
    model = Apply(lambda x, head: head(x.flatten(1) if x.max() > 2 else -x.flatten(1)), nn.Linear(216, 5))
    with pytest.raises(SpoofError, match="cannot be exported"):
        engine.Classifier(model, SHAPE).save(tmp_path)


@pytest.mark.parametrize(
    "step",
    [
        ["aten.from_file.default", ["any file"], {}],
        ["aten.manual_seed.default", [1], {}],
        ["aten._reshape_alias.default", [{"value": 0}, [9], [9]], {}],
        ["operator.call", [{"value": 0}], {}],
        ["aten.add.overloads", [], {}],
        ["aten.relu.default", [{"tensor": "forward.__globals__"}], {}],
        ["aten.to.dtype", [{"value": 0}, {"torch": "load"}], {}],
    ],
)
def test_a_file_can_name_only_tensor_operations(step, tmp_path):
    small_classifier().save(tmp_path)
    tensors, notes = read_store(file := tmp_path / "classifier.safetensors", "classifier")
    write_store(file, "classifier", tensors, notes | {"steps": [*notes["steps"], step]})
    with pytest.raises(SpoofError, match="not a model that can be run"):
        engine.Classifier(tmp_path)


def test_a_saved_transformer_keeps_its_own_path(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.models.VisionTransformer(16, 4, num_classes=5, embed_dim=32, depth=2, num_heads=2)
    engine.Classifier(model, (3, 16, 16)).save(tmp_path)
    before, after = (
        engine.spoof(given, 40, targets=[1], screen="groups", device="cpu")
        for given in (engine.Classifier(model, (3, 16, 16)), tmp_path)
    )
    assert after.images.equal(before.images)
    assert after.accepted > 0
