"""Models given as files: factories in projects with modules of their own, and archives that are never opened."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchscript
from torch import nn

import engine
from engine import Classifier, SpoofError

ROOT = Path(__file__).parents[2]
NETS = """
from torch import nn
from {module} import CLASSES

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(4, CLASSES))
"""
WRAPPED = """
import spoof_engine
from torch import nn

def build(num_classes=3):
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, num_classes))
    return spoof_engine.Classifier(net, (1, 4, 4), mean=0.25, std=0.5, labels=["ant", "bee", "cat"])

ready = build()
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def python(*arguments, cwd):
    subprocess.run([sys.executable, *arguments], cwd=cwd, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)


@pytest.mark.parametrize("factory", ["build", "ready"])
def test_a_factorys_classifier_keeps_its_names_shape_and_preprocessing(factory, tmp_path):
    write(tmp_path, {"wrapped.py": WRAPPED})
    classifier = Classifier(f"{tmp_path}/wrapped.py:{factory}")
    images = torch.rand(2, 1, 4, 4)
    assert isinstance(classifier.model, nn.Sequential)
    assert classifier.labels == ["ant", "bee", "cat"]
    torch.testing.assert_close(classifier(images), classifier.model((images - 0.25) / 0.5))


def test_options_and_weights_apply_to_a_factorys_classifier(tmp_path):
    write(tmp_path, {"wrapped.py": WRAPPED})
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))
    torch.save(net.state_dict(), tmp_path / "own.pt")
    classifier = Classifier(f"{tmp_path}/wrapped.py:build", mean=0.5, std=2, weights=tmp_path / "own.pt")
    images = torch.rand(2, 1, 4, 4)
    torch.testing.assert_close(classifier(images), net((images - 0.5) / 2))


@pytest.mark.parametrize(
    ("module", "own", "nets"),
    [
        ("engine", "engine.py", "nets.py"),
        ("engine.models", "engine/models.py", "nets.py"),  # the library has a module of that name too
        ("engine", "engine.py", "zoo/nets.py"),
    ],
)
def test_a_model_file_gets_its_projects_engine_and_the_caller_keeps_the_library(
    module, own, nets, tmp_path, monkeypatch
):
    write(tmp_path, {own: "CLASSES = 7", nets: NETS.format(module=module)})
    if "/" in own:
        write(tmp_path, {"engine/__init__.py": ""})
    monkeypatch.chdir(tmp_path)
    path = list(sys.path)
    assert Classifier(f"{nets}:build", (1, 2, 2)).num_classes == 7
    from engine.models import classifier

    assert sys.modules["engine"] is engine
    assert classifier.Classifier is Classifier
    assert sys.path == path


def test_two_projects_do_not_share_a_module_by_its_name(tmp_path):
    for classes in (3, 5, 3):
        write(tmp_path / str(classes), {"sizes.py": f"CLASSES = {classes}", "nets.py": NETS.format(module="sizes")})
        assert Classifier(f"{tmp_path}/{classes}/nets.py:build", (1, 2, 2)).num_classes == classes


def test_the_command_runs_where_engine_is_the_projects(tmp_path):
    write(tmp_path, {"engine.py": "CLASSES = 3", "nets.py": NETS.format(module="engine")})
    command = "-m spoof_engine run nets.py:build --input-shape 1,2,2 -T 3 --device cpu --backend eager --out run"
    python(*command.split(), cwd=tmp_path)
    assert engine.Result.load(tmp_path / "run").targets.tolist() == [0, 1, 2]


@pytest.mark.parametrize(("first", "second"), [("engine", "spoof_engine"), ("spoof_engine", "engine")])
def test_both_names_give_the_same_objects(first, second, tmp_path):
    code = f"""
import {first}.cli.options, {second}.cli.options, {second}.errors, {first}.errors, sys
assert engine is spoof_engine and engine.SpoofError is spoof_engine.errors.SpoofError
assert sys.modules["engine.cli.options"] is sys.modules["spoof_engine.cli.options"]
assert "torch" not in sys.modules
"""
    python("-c", code, cwd=tmp_path)


def test_a_missing_module_is_missing_under_the_alias():
    with pytest.raises(ModuleNotFoundError, match=r"'engine\.absent'"):
        import engine.absent  # noqa: F401


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", ["model.pt", "model.torchscript", "model.pt2"])
def test_an_archive_is_called_what_it_is(name, tmp_path):
    net, path = nn.Sequential(nn.Flatten(), nn.Linear(4, 3)), tmp_path / name
    if name.endswith("pt2"):
        torch.export.save(torch.export.export(net, (torch.rand(2, 1, 2, 2),)), path)
        message = r"torch\.export program.*torch\.export\.load\("
    else:
        torchscript.script(net).save(path)
        message = r"TorchScript model.*torch\.jit\.load\("
    with pytest.raises(SpoofError, match=message):
        Classifier(path)
    with pytest.raises(SpoofError, match=message):
        Classifier("lenet", weights=path)
