"""Saving into a folder removes only what an earlier save wrote, and mends what is damaged."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import engine
from engine.cli import main
from engine.run.workers import Workers
from engine.studies.kept_runs import keep_run

STORED = Path(__file__).parents[1] / "stored"
COPIES = ("gallery-1-annotated.png", "gallery-2.png", "images/0000_class3_paper.png", "images/0007_class7.png")


def run(folder, *flags, steps=4):
    fixed = ["run", "lenet", "--targets", "3,5", "--backend", "eager", "--device", "cpu"]
    return main([*fixed, "-T", str(steps), "--out", str(folder), *flags])


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def add_copies(folder):
    (folder / "images").mkdir(exist_ok=True)
    for name in COPIES:
        (folder / name).write_text(name)


def pictures(folder):
    return {name for name in contents(folder) if name.endswith(".png")}


def test_the_users_pictures_outlast_an_extension_and_another_run(tmp_path):
    assert run(tmp_path) == 0
    add_copies(tmp_path)
    assert run(tmp_path, steps=6) == 0
    assert run(tmp_path, "--overwrite", "--targets", "1") == 0
    assert pictures(tmp_path) == {*COPIES, "gallery.png", "images/0000_class1.png"}
    assert all((tmp_path / name).read_text() == name for name in COPIES)


def test_adversarial_images_replace_only_their_own(lenet, tmp_path):
    found = engine.pgd(lenet, torch.rand(2, 1, 28, 28), targets=[1, 2], steps=1)
    dataclasses.replace(found, logits=torch.eye(10)[[1, 2]]).save(tmp_path)
    add_copies(tmp_path)
    dataclasses.replace(found, logits=torch.eye(10)[[3, 2]]).save(tmp_path, overwrite=True)
    assert pictures(tmp_path) == {*COPIES, "images/0000_class3.png", "images/0001_class2.png"}


def test_a_transfer_study_leaves_a_table_that_it_did_not_write(tmp_path):
    study = engine.Transfer.load(STORED / "format-1-transfer")
    study.save(tmp_path)
    assert not (tmp_path / "fooling.csv").exists()
    (tmp_path / "fooling.csv").write_text("mine")
    study.save(tmp_path, overwrite=True)
    assert (tmp_path / "fooling.csv").read_text() == "mine"


@pytest.mark.parametrize("name", ["config.json", "results.csv", "gallery.png", "images/0001_class5.png"])
@pytest.mark.parametrize("kept", [0, -20])
def test_a_damaged_view_is_written_again(name, kept, tmp_path):
    assert run(tmp_path) == 0
    whole = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(whole[:kept])
    assert run(tmp_path) == 0
    if name == "config.json":
        assert json.loads((tmp_path / name).read_text())["T"] == 4
    else:
        assert (tmp_path / name).read_bytes() == whole


def test_a_finished_run_is_left_as_the_user_has_it(tmp_path):
    assert run(tmp_path) == 0
    with (tmp_path / "results.csv").open("a") as table:
        table.write("my note\n")
    before = contents(tmp_path)
    assert run(tmp_path) == 0
    assert contents(tmp_path)["results.csv"] == before["results.csv"]


def test_a_studys_kept_run_is_mended_from_its_result(lenet, tmp_path):
    keep_run(tmp_path, "spoof", lenet, Workers(), T=3, targets=[2])
    before = contents(tmp_path)
    (tmp_path / "config.json").write_text("")
    keep_run(tmp_path, "spoof", lenet, Workers(), T=3, targets=[2])
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "result.safetensors", "config.json"])
def test_overwrite_spares_another_programs_files(name, tmp_path, capsys):
    if name == "config.json":
        (tmp_path / name).write_text('{"architecture": "resnet18"}')
    else:
        save_file({"weight": torch.ones(2)}, tmp_path / name, {"format": "pt"})
    before = (tmp_path / name).read_bytes()
    assert run(tmp_path, "--overwrite") == 2
    assert "did not write" in capsys.readouterr().err
    assert (tmp_path / name).read_bytes() == before


def test_a_saved_classifier_spares_weights_of_the_same_name(lenet, tmp_path):
    save_file({"weight": torch.ones(2)}, tmp_path / "classifier.safetensors")
    with pytest.raises(engine.SpoofError, match="did not write"):
        lenet.save(tmp_path, overwrite=True)


def test_pictures_beside_a_stored_result_are_told_apart(lenet, tmp_path):
    shutil.copy(STORED / "format-1-spoof" / "result.safetensors", tmp_path)
    first = int(engine.Result.load(tmp_path).targets[0])
    add_copies(tmp_path)
    (tmp_path / "images" / f"0000_class{first}.png").touch()
    other = (first + 1) % 10
    engine.spoof(lenet, 2, targets=[other]).save(tmp_path, overwrite=True)
    assert pictures(tmp_path) >= {*COPIES[:3], f"images/0000_class{other}.png"}
    assert not (tmp_path / "images" / f"0000_class{first}.png").exists()


@pytest.mark.parametrize("suffix", ["csv", "html"])
def test_reproduce_refuses_at_once_to_replace_the_users_file(suffix, tmp_path, capsys):
    mine = tmp_path / f"init.{suffix}"
    mine.write_text("my own figures")
    assert main(["reproduce", "init", "--models", "lenet", "--out", str(tmp_path)]) == 2
    assert f"{mine} exists" in capsys.readouterr().err
    assert contents(tmp_path) == {mine.name: b"my own figures"}
