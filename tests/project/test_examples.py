import runpy
from pathlib import Path

import pytest
import torch

import engine

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(ROOT / name), run_name="__main__")


@pytest.mark.parametrize("name", ["own_checkpoint", "onnx_file", "ask_tell"])
def test_examples_that_fool_their_model(run, name):
    result = run(f"examples/{name}.py")["result"]
    assert result.success.all()
    assert (result.history.confidence[:, -1] > result.history.confidence[:, 0]).all()


def test_the_own_loop_makes_the_librarys_images(run, lenet):
    names = run("examples/own_loop.py")
    expected = engine.spoof(lenet, 300, device="cpu", backend="eager", speculation=1)
    assert torch.equal(names["images"].cpu(), expected.images)


def test_the_adapted_search_gets_past_the_detector(run):
    names = run("examples/energy_detector.py")
    assert names["caught"](names["adapted"]) == 0 < names["caught"](names["plain"])
    assert names["adapted"].success.all()


def test_make_run_falls_back_to_lenet_with_no_network(run, monkeypatch, capsys):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(SystemExit, match="0"):
        run("scripts/demo.py")
    assert "No network" in capsys.readouterr().out
    assert len(list(Path("runs").glob("*/images/*.png"))) == 10


def test_spoof_on_the_scorer_makes_the_librarys_images(run, lenet):
    assert torch.equal(run("examples/own_attack.py")["images"], engine.spoof(lenet, 300, device="cpu").images)


@pytest.mark.hub
def test_another_librarys_attack_is_scored_as_differences(run, pretrained):
    pytest.importorskip("art")
    pretrained("timm/resnet18.a1_in1k")
    names = run("examples/other_library.py")
    assert names["fast"].incremental_share > 0.8
    images = torch.from_numpy(names["adversarial"])
    torch.testing.assert_close(names["fast"](images), names["model"](images), atol=1e-3, rtol=0)
