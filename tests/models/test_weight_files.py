"""Checkpoints as training scripts write them."""

import argparse
import collections
import copyreg
import datetime
import functools
import pathlib
import weakref

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from engine import Classifier, SpoofError
from engine.models.lenet import build_lenet
from engine.models.unpickling import read_checkpoint
from engine.models.weights import load_weights


def network(blocks=1):
    features = nn.Sequential(*(layer for _ in range(blocks) for layer in (nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))))
    net = nn.Sequential(collections.OrderedDict(features=features, flat=nn.Flatten(), head=nn.Linear(8, 3)))
    net(torch.rand(4, 2, 2, 2))  # moves the running statistics
    return net.eval()


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def assert_loads(path, net, into=None):
    model, images = into or network(), torch.rand(3, 2, 2, 2)
    load_weights(model, pathlib.Path(path))
    assert torch.equal(model(images), net(images))


LAYOUTS = {
    "a prefix of several parts": lambda s: under("learner.student.module.", s),
    "beside a loss's weights": lambda s: {"state_dict": under("cnn.", s) | {"criterion.weight": torch.ones(3)}},
    "under unusual keys": lambda s: {"run": {"best": s}, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}},
    "in a tuple": lambda s: (s, 12),
    "wrappers inside": lambda s: {k.replace("features.", "features.module._orig_mod."): v for k, v in s.items()},
    "numbers among the tensors": lambda s: {**s, "epoch": 3, "accuracy": np.float32(0.5)},
    "without step counts": lambda s: {k: v for k, v in s.items() if "num_batches" not in k},
    "beside a wider teacher": lambda s: {"student": s, "teacher": {k: torch.zeros(9) for k in s}},
    "beside settings": lambda s: {
        "model": s,
        "args": argparse.Namespace(data=pathlib.Path("data"), sizes=range(3), mean=np.ones(3)),
        "history": collections.defaultdict(list, loss=[np.float64(1), np.int64(2), np.bool_(True)]),
        "generator": np.random.get_state(),
        "date": datetime.datetime.now(datetime.UTC),
        "version": torch.__version__,
        "schedule": {"milestones": collections.Counter([30, 60]), "seen": {1}, "shape": torch.Size([2])},
        "placement": (torch.device("cpu"), torch.float16),
    },
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_found(layout, zipped, tmp_path):
    net = network()
    torch.save(LAYOUTS[layout](net.state_dict()), tmp_path / "saved.pt", _use_new_zipfile_serialization=zipped)
    assert_loads(tmp_path / "saved.pt", net)


def test_a_wrapped_model_takes_plain_weights(tmp_path):
    net, wrapped = network(), network()
    wrapped.features = nn.Sequential(collections.OrderedDict(module=wrapped.features))
    save_file(net.state_dict(), tmp_path / "saved.safetensors")
    assert_loads(tmp_path / "saved.safetensors", net, wrapped)


@pytest.mark.parametrize(
    ("layout", "places"),
    [
        (lambda a, b: {"model": a, "model_ema": under("module.", b)}, ("model", "model_ema.module")),
        (lambda a, b: {"state_dict": under("net.", a) | under("ema.", b)}, ("state_dict.net", "state_dict.ema")),
        (lambda a, b: a | under("module.", b), (".", "module")),
    ],
)
def test_two_sets_of_weights_are_listed_and_either_can_be_named(layout, places, tmp_path):
    nets, path = (network(), network()), tmp_path / "saved.pt"
    torch.save(layout(*(net.state_dict() for net in nets)), path)
    with pytest.raises(SpoofError, match=f"under '{places[0]}', '{places[1]}': .*weights="):
        load_weights(network(), path)
    for place, net in zip(places, nets, strict=True):
        assert_loads(f"{path}:{place}", net)
    with pytest.raises(SpoofError, match="not under 'other'"):
        load_weights(network(), pathlib.Path(f"{path}:other"))


def test_the_place_is_part_of_the_option(tmp_path):
    net, digits = build_lenet(), torch.rand(2, 1, 28, 28)
    torch.save({"model": build_lenet().state_dict(), "ema": net.state_dict()}, tmp_path / "saved.pt")
    torch.testing.assert_close(Classifier("lenet", weights=f"{tmp_path}/saved.pt:ema")(digits), net(digits))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda: under("net.", network(blocks=2).state_dict()), r"Unexpected.*features\.2\.weight"),
        (lambda: under("net.", network().features.state_dict(prefix="features.")), r"Missing.*head\.weight"),
        (lambda: {"other.weight": torch.ones(2)}, "no state dict of this model"),
        (network, r"pickled objects \(torch\.nn\..*Sequential\)"),
    ],
)
def test_another_models_file_is_refused(saved, message, tmp_path):
    torch.save(saved(), tmp_path / "saved.pt")
    with pytest.raises(SpoofError, match=message):
        load_weights(network(), tmp_path / "saved.pt")


def test_layers_that_ask_for_their_version_load(tmp_path):
    net, model = torchvision.models.mnasnet0_5(num_classes=2), torchvision.models.mnasnet0_5(num_classes=2)
    torch.save(net.state_dict(), tmp_path / "saved.pt")
    load_weights(model, tmp_path / "saved.pt")
    torch.testing.assert_close(model.state_dict(), net.state_dict())


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_runs_and_torchs_allowed_names_are_as_they_were(zipped, tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    net = network()
    save = functools.partial(torch.save, _use_new_zipfile_serialization=zipped)
    save({"model": net.state_dict(), "args": argparse.Namespace(hook=Writes())}, tmp_path / "code.pt")
    save({"model": net.state_dict(), "best": np.float64(1)}, tmp_path / "plain.pt")
    with torch.serialization.safe_globals([argparse.Namespace, np.dtype]):
        before = set(torch.serialization.get_safe_globals())
        with pytest.raises(SpoofError, match="could run code"):
            load_weights(net, tmp_path / "code.pt")
        assert_loads(tmp_path / "plain.pt", net)
        assert set(torch.serialization.get_safe_globals()) == before
    assert not (tmp_path / "ran").exists()


def save_as_before_torch_1_6(value, path):
    torch.save(value, path, _use_new_zipfile_serialization=False)


def test_an_old_file_keeps_each_tensors_type_and_layout(tmp_path):
    values = torch.randn(4, 6) * 50
    types = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.bool)
    saved = {str(dtype): values.to(dtype) for dtype in types}
    saved |= {"view": values[1:, ::2].T, "scalar": values[2, 3], "empty": torch.ones(0), "learnt": nn.Parameter(values)}
    save_as_before_torch_1_6(saved, tmp_path / "old.pt")
    torch.testing.assert_close(read_checkpoint(tmp_path / "old.pt"), saved, rtol=0, atol=0)


def test_an_old_files_tensors_are_freed_without_the_collector(tmp_path):
    save_as_before_torch_1_6({"weight": torch.ones(3)}, tmp_path / "old.pt")
    weight = weakref.ref(read_checkpoint(tmp_path / "old.pt")["weight"])
    assert weight() is None


def test_parameters_as_torch_0_3_pickled_them(tmp_path, monkeypatch):
    def reduce(parameter, _):
        return copyreg.__newobj__, (nn.Parameter,), (parameter.data, None, None, True, False)

    net = network()
    with monkeypatch.context() as patch:
        patch.setattr(nn.Parameter, "__reduce_ex__", reduce)
        save_as_before_torch_1_6(net.state_dict(keep_vars=True), tmp_path / "old.pt")
    assert_loads(tmp_path / "old.pt", net)


def test_an_old_file_that_is_cut_short_or_holds_a_whole_model_is_refused(tmp_path):
    path = tmp_path / "old.pt"
    save_as_before_torch_1_6({"weight": torch.ones(3)}, path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(SpoofError, match=r"cannot read|damaged|pickled objects"):
            read_checkpoint(path)
    save_as_before_torch_1_6(network(), path)
    with pytest.raises(SpoofError, match=r"pickled objects \(torch\.nn\..*Sequential\)"):
        read_checkpoint(path)


def test_torchvisions_own_weights_load_from_an_old_file_and_run_no_code(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    net = torchvision.models.squeezenet1_1().eval()
    path = tmp_path / "hub" / "checkpoints" / torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.split("/")[-1]
    path.parent.mkdir(parents=True)
    save_as_before_torch_1_6(net.state_dict(), path)
    torch.testing.assert_close(Classifier("squeezenet1_1").model.state_dict(), net.state_dict())
    save_as_before_torch_1_6(net, path)
    with pytest.raises(SpoofError, match="could run code"):
        Classifier("squeezenet1_1")
