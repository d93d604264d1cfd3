import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from agreement import assert_equal_results
from networks import small_classifier, small_cnn
from PIL import Image
from safetensors.torch import save_file

import engine
from engine import Result, SpoofError

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("options", [{}, {"levels": None, "init": "random"}, {"levels": 7, "init": "white"}])
def test_saving_loses_nothing(options, tmp_path):
    result = engine.spoof(small_classifier(), 40, **options)
    result.save(tmp_path / "new" / "run")
    loaded = Result.load(tmp_path / "new" / "run")
    assert_equal_results(loaded, result)
    assert torch.equal(loaded.images_at(17), result.images_at(17))
    assert loaded.summary() == result.summary()


@pytest.mark.parametrize("shape", [(1, 9, 7), (2, 9, 7), (3, 9, 7)])
def test_a_saved_png_gives_the_reported_confidence(shape, tmp_path):
    classifier = small_classifier(shape)
    result = engine.spoof(classifier, 60, init="random")
    result.save(tmp_path)
    pixels = torch.tensor(np.array([Image.open(path) for path in sorted((tmp_path / "images").iterdir())]))
    images = (pixels.permute(0, 3, 1, 2) if shape[0] == 3 else torch.stack(pixels.chunk(shape[0], 2), 1)) / 255
    assert torch.equal(images, result.images)
    with (tmp_path / "results.csv").open() as file:
        reported = [float(row["confidence"]) for row in csv.DictReader(file)]
    assert classifier(images).softmax(1).diagonal().tolist() == pytest.approx(reported, abs=1e-5)


def test_class_names_stay_text(tmp_path):
    labels = ["=SUM(A1)", "../../escape", "a,b\n\x1b[2J", "猫", "", "x" * 500]
    result = engine.spoof(engine.Classifier(small_cnn(), (3, 12, 10), labels=labels), 2)
    result.save(tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert len(list((tmp_path / "run" / "images").iterdir())) == 6
    with (tmp_path / "run" / "results.csv").open(newline="", encoding="utf-8") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["'=SUM(A1)", *labels[1:]]
    assert "\x1b" not in result.summary()
    assert Result.load(tmp_path / "run").labels == labels


def test_a_folder_is_overwritten_only_when_asked_and_keeps_other_files(tmp_path):
    classifier = small_classifier()
    engine.spoof(classifier, 2, targets=[0] * 101).save(tmp_path)
    assert (tmp_path / "gallery-2.png").exists()
    (tmp_path / "images" / "mine.png").write_text("mine")
    second = engine.spoof(classifier, 2, targets=[3])
    with pytest.raises(SpoofError, match="exists"):
        second.save(tmp_path)
    assert len(Result.load(tmp_path)) == 101
    second.save(tmp_path, overwrite=True)
    assert sorted(path.name for path in tmp_path.rglob("*.png")) == [
        "0000_class3.png",
        "gallery.png",
        "mine.png",
    ]


def test_damaged_and_newer_files_are_refused(tmp_path):
    engine.spoof(small_classifier(), 2).save(tmp_path)
    path = tmp_path / "result.safetensors"
    whole = path.read_bytes()
    for data, message in ((whole[:-9], "damaged"), (whole[:-1] + b"\x07", "checksum")):
        path.write_bytes(data)
        with pytest.raises(SpoofError, match=message):
            Result.load(tmp_path)
    save_file({}, path, {"kind": "result", "format": "2"})
    with pytest.raises(SpoofError, match="upgrade"):
        Result.load(tmp_path)
    with pytest.raises(SpoofError, match="no saved result"):
        Result.load(tmp_path / "absent")


@pytest.mark.parametrize("name", ["spoof", "cppn"])
def test_what_format_1_stored_still_opens_and_resumes(name, lenet, tmp_path):
    """Never write these files again: they stand for those that users have."""
    shutil.copytree(STORED / f"format-1-{name}", tmp_path, dirs_exist_ok=True)
    stored = Result.load(tmp_path)
    torch.testing.assert_close(stored.logits, lenet(stored.images), atol=1e-4, rtol=0)
    if name == "spoof":
        assert torch.equal(stored.images_at(40), stored.images)
        resumed = engine.spoof(lenet, 40, targets=[3, 7], checkpoint=tmp_path, device="cpu")
    else:
        assert torch.equal(engine.render_cppn(stored.genomes, 28), stored.images)
        resumed = engine.cppn_fool(lenet, 10, 20, targets=[3, 7], checkpoint=tmp_path, device="cpu")
    assert torch.equal(resumed.images, stored.images)
    assert resumed.config["timings"]["search"] >= stored.config["timings"]["search"]


def test_a_checkpoint_of_0_2_0_goes_on_past_a_final_softmax(lenet, tmp_path, caplog):
    shutil.copytree(STORED / "0.2.0-softmax-spoof", tmp_path, dirs_exist_ok=True)
    model = engine.Classifier(torch.nn.Sequential(lenet.model, torch.nn.Softmax(1)), lenet.input_shape)
    with caplog.at_level("INFO", "engine"):
        resumed = engine.spoof(model, 80, targets=[3, 7], checkpoint=tmp_path, device="cpu")
    assert "Resuming from the checkpoint at step 40" in caplog.text
    assert torch.equal(resumed.images, engine.spoof(lenet, 80, targets=[3, 7], device="cpu").images)


def test_elites_that_0_2_0_scored_by_their_share_of_a_sum_are_not_lost_to_worse_ones(lenet, tmp_path):
    shutil.copytree(STORED / "0.2.0-sigmoids-cppn", tmp_path, dirs_exist_ok=True)
    model = engine.Classifier(lambda x: lenet(x).sigmoid(), lenet.input_shape, outputs="probabilities")
    options = {"population": 10, "targets": [3, 7], "device": "cpu"}
    stored = engine.cppn_fool(model, generations=5, checkpoint=shutil.copytree(tmp_path, tmp_path / "copy"), **options)
    extended = engine.cppn_fool(model, generations=6, checkpoint=tmp_path, **options)
    torch.testing.assert_close(stored.confidence, lenet(stored.images)[[0, 1], [3, 7]].sigmoid())
    assert (extended.confidence >= stored.confidence).all()


def test_a_search_saved_in_format_1_goes_on(lenet):
    search = engine.SpoofSearch.load(STORED / "format-1-search.safetensors")
    for _ in range(20):
        search.tell(lenet(search.ask()))
    assert torch.equal(search.result().images, Result.load(STORED / "format-1-spoof").images)


def test_a_classifier_saved_in_format_1_gives_the_same_scores():
    model = engine.Classifier(STORED / "format-1-classifier")
    assert (model.labels, model.retraining["natural_images"]) == (["a", "b", "c", "fooling"], 36)
    logits = model(torch.arange(64.0).view(1, 1, 8, 8) / 63)[0]
    assert logits.tolist() == pytest.approx([0.1758, 0.3642, 0.0789, -26.6150], abs=1e-3)


def test_a_transfer_study_saved_in_format_1_opens_and_resumes(tmp_path):
    shutil.copytree(STORED / "format-1-transfer", tmp_path, dirs_exist_ok=True)
    stored, images = engine.Transfer.load(tmp_path), Result.load(STORED / "format-1-cppn").images
    assert "2 of 2 photographs are kept" in stored.summary()
    resumed = engine.transfer(images, ["lenet"] * 2, attacks="pgd", pgd={"epsilon": 0.5}, checkpoint=tmp_path)
    assert (resumed.records.pop("last_said") == -2).all()  # which that format did not keep
    torch.testing.assert_close(resumed.records, stored.records)
    assert resumed.config["id"] == stored.config["id"]
