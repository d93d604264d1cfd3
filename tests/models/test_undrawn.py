import pytest
import torch
from torch import nn

from engine.models.undrawn import built_undrawn


def layers():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(4, 5), nn.Linear(5, 2))
    nn.init.kaiming_normal_(model[0].weight)
    nn.init.trunc_normal_(model[2].weight, std=0.02)
    return model


@pytest.mark.parametrize(("left_out", "builds"), [(None, 1), ("1.bias", 2), ("2.weight", 2)])
def test_a_model_is_as_if_its_weights_had_been_drawn_and_then_loaded(left_out, builds):
    saved = {name: value for name, value in layers().state_dict().items() if name != left_out}
    drew = []

    def build():
        model = layers()
        drew.append(not model[1].weight.isnan().any())
        model.load_state_dict(saved, strict=False)
        return model

    torch.manual_seed(1)
    ours = built_undrawn(build)
    assert drew == [False, True][:builds]
    torch.manual_seed(1)
    torch.testing.assert_close(ours.state_dict(), build().state_dict(), rtol=0, atol=0)
