import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from networks import small_cnn

import engine
from engine.cli import main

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


def test_the_input_defence_ends_in_a_comparison(run):
    comparison = run("examples/input_defence.py")["comparison"]
    assert list(comparison.differences) == [("defended", "lenet")]
    assert comparison.verdicts()[0] in Path("comparison/comparison.html").read_text()


@pytest.mark.hub
def test_zero_shot_clip_tells_colours_and_ends_in_a_comparison(pretrained):
    pytest.importorskip("open_clip")
    pretrained("timm/resnet18.a1_in1k")  # skips with no network
    example = runpy.run_path(str(ROOT / "examples" / "zero_shot_clip.py"))
    colours = torch.eye(3)[..., None, None].expand(3, 3, 224, 224)
    assert example["zero_shot"](["red wall", "green wall", "blue wall"])(colours).argmax(1).tolist() == [0, 1, 2]
    small = engine.Classifier(small_cnn(), (3, 12, 10), labels=example["TARGETS"], name="small")
    assert list(example["compare_with"](small, steps=1, seeds=1).differences) == [("CLIP", "small")]


def test_the_tutorial_runs_as_it_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    text = (ROOT / "docs" / "tutorial.md").read_text()
    models, script = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    Path("models.py").write_text(models)
    for command in re.findall(r"^spoof (.*)", text, re.MULTILINE):
        assert main(shlex.split(command)) == 0
    (verdict,) = engine.compare(["runs/baseline", "runs/defended"]).verdicts()
    assert "do not show" not in verdict
    assert verdict in capsys.readouterr().out
    try:
        exec(script, {})
    finally:
        sys.modules.pop("models", None)
    assert all(Path(name).exists() for name in ("runs/first/gallery.png", "report.html", "seven.png"))
