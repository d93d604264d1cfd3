"""An attack that was stopped leaves fewer rows than it was given images, or none."""

import csv
import json

import pytest
import torch

from engine import Adversarial


def adversarial(model, rows, targeted=True, **more):
    config = {"attack": "pgd", "targeted": targeted, "iterations": 7, "model": model.describe(), **more}
    config |= {"activation": "softmax", "device": "cpu", "backend": "eager", "precision": "fp32"}
    config["timings"] = {"setup": 0.1, "search": 0.2}
    classes = torch.arange(rows)
    images = torch.zeros(rows, *model.input_shape)
    distances = torch.ones(rows)
    return Adversarial(images, classes, classes + 1, torch.eye(10)[:rows], distances, distances, model.labels, config)


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize("targeted", [True, False])
@pytest.mark.parametrize(
    ("stopped", "cause"), [("signal", "an interruption"), ("callback", "the callback"), ("error", "an error")]
)
def test_a_stopped_attack_is_shown_and_saved(lenet, rows, targeted, stopped, cause, tmp_path):
    found = adversarial(lenet, rows, targeted, stopped=stopped)
    assert len(found) == rows
    assert (f"succeeds on {2 if targeted else 0} of 2" if rows else "finished no image") in repr(found)
    assert f"Stopped early, by {cause}." in found.summary().splitlines()
    found.save(tmp_path)
    assert len(list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))) == rows
    assert len(list(tmp_path.rglob("*.png"))) == rows
    assert json.loads((tmp_path / "config.json").read_text())["stopped"] == stopped


@pytest.mark.parametrize("config", [{}, {"stopped": None}])
def test_a_whole_attack_is_not_said_to_have_stopped(lenet, config):
    assert "Stopped" not in adversarial(lenet, 2, **config).summary()
