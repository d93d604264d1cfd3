"""A defence in front of a model, as the tutorial builds one."""

import torch
import torch.nn.functional as F
from networks import small_cnn
from torch import nn

import engine

SHAPE = (3, 12, 10)


class Rounded(nn.Module):
    def forward(self, images):
        return (7 * images).round() / 7


class Eroded(nn.Module):
    """On black, it removes any one change."""

    def forward(self, images):
        return -F.max_pool2d(-images, 3, 1, 1)


def test_a_nested_classifier_keeps_the_delta_path_and_normalises_after_the_defence():
    network = small_cnn().eval()
    defended = engine.Classifier(nn.Sequential(Rounded(), engine.Classifier(network, SHAPE, 0.4, 0.2)), SHAPE)
    result = engine.spoof(defended, 40, backend="delta", device="cpu")
    assert "dense from" not in result.config["backend_reason"]
    assert result.accepted.any()
    assert torch.equal(result.images, engine.spoof(defended, 40, backend="reference", device="cpu").images)
    torch.testing.assert_close(result.logits, network((Rounded()(result.images) - 0.4) / 0.2).detach())


def test_climbs_that_never_move_are_pointed_out(lenet):
    defended = engine.Classifier(nn.Sequential(Eroded(), lenet), lenet.input_shape, name="eroded")
    runs = {model.name: engine.run_seeds(model, 2, T=300, targets=[2, 3, 7]) for model in (lenet, defended)}
    assert "3 of 3 climbs accepted next to no change" in runs["eroded"][0].summary()
    assert "To go on" not in runs["eroded"][0].summary()
    assert "accepted next to no change" not in runs["lenet"][0].summary()
    comparison = engine.compare(runs)
    (note,) = (note for note in comparison.notes if "accepted next to no change" in note)
    assert note.startswith("6 climbs on eroded")
    assert comparison.differences["eroded", "lenet"]["mean final confidence"].low == -1
