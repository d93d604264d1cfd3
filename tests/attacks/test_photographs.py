import csv
import shutil

import pytest
import torch
from digits import digits, first_sibling, write_digits
from networks import small_classifier
from PIL import Image

import engine
from engine import SpoofError
from engine.attacks.spoof import state
from engine.cli import main
from engine.kernels.pixel import propose

SHAPE = (3, 12, 10)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def photographs(count=3):
    return torch.randint(256, (count, *SHAPE), generator=torch.Generator().manual_seed(1)) / 255


def table_in(folder, name="results.csv"):
    with (folder / name).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def by_hand(model, clean, label, steps, most):
    """The rule as the manual states it."""
    image = clean.clone()
    for step in range(steps):
        candidate = image.clone()
        changed = (image != clean).any(0).nonzero()
        if len(changed) == most:
            y, x = changed[step // 16 % most]
            candidate[:, y, x] = clean[:, y, x]
        index, value = propose(SHAPE, torch.tensor([label]), seed=0, step=step)
        candidate.view(-1)[index] = value
        before, after = model(torch.stack([image, candidate])).double().log_softmax(1)[:, label]
        image = candidate if after < before else image
    return image


@pytest.mark.parametrize("backend", ["reference", "eager", "delta"])
def test_trades_follow_the_stated_rule(backend):
    model, clean, labels = small_classifier(), photographs(), [0, 3, 5]
    result = engine.spoof(model, 200, init=clean, labels=labels, max_pixels=4, backend=backend, device="cpu")
    expected = torch.stack([by_hand(model, *row, 200, 4) for row in zip(clean, labels, strict=True)])
    assert result.images.equal(expected)
    assert result.pixels.tolist() == [4] * 3
    assert (result.accepted > 6).all()
    assert result.images_at(200).equal(expected)
    assert result.images_at(70)[1].equal(by_hand(model, clean[1], 3, 70, 4))


@pytest.mark.parametrize("backend", ["eager", "delta"])
def test_on_a_gpu(backend, gpu):
    mask = torch.rand(2, 1, 12, 10) < 0.5
    options = {"init": photographs(2), "labels": [1, 2], "max_pixels": 2, "mask": mask, "precision": "fp32"}
    there = engine.spoof(small_classifier(), 20, device=gpu, backend=backend, speculation=4, **options)
    assert there.images.equal(engine.spoof(small_classifier(), 20, device="cpu", **options).images)


def test_a_limited_run_resumes_and_no_other_takes_its_checkpoint(monkeypatch):
    monkeypatch.setattr(state, "SLICE", 64)
    model = small_classifier()
    limits = {"max_pixels": 5, "mask": torch.rand(3, 1, 12, 10) < 0.3}
    options = {"init": photographs(), "labels": 2, "device": "cpu", "backend": "delta"}
    engine.spoof(model, 100, checkpoint="run", **options, **limits)
    resumed = engine.spoof(model, 220, checkpoint="run", **options, **limits)
    assert resumed.images.equal(engine.spoof(model, 220, **options, **limits).images)
    resumed.save("run")
    assert engine.Result.load("run").images_at(220).equal(resumed.images)
    assert not ((resumed.images != photographs()) & ~limits["mask"]).any()
    for name in limits:
        with pytest.raises(SpoofError, match=f"{name} was"):
            engine.spoof(model, 300, checkpoint="run", **options, **limits | {name: None})


def test_a_paid_model_gets_no_query_for_a_trade():
    model, seen = small_classifier(), []
    paid = engine.Classifier(lambda images: seen.append(len(images)) or model(images), SHAPE)
    paid.refresh()
    counts = []
    for max_pixels in (None, 3):
        seen.clear()
        engine.spoof(paid, 100, init=photographs(), labels=1, max_pixels=max_pixels)
        counts.append(sum(seen))
    assert counts[0] == counts[1]


def test_a_mask_of_everything_changes_no_proposal(lenet):
    masked = engine.spoof(lenet, 60, targets=[1, 2], mask=torch.ones(28, 28))
    assert masked.images.equal(engine.spoof(lenet, 60, targets=[1, 2]).images)


def test_levels_apply_only_to_what_is_written():
    clean = photographs()
    result = engine.spoof(small_classifier(), 40, init=clean, targets=[0, 1, 2], levels=2)
    assert result.images_at(0).equal(clean)
    assert set(result.images[result.images != clean].tolist()) == {0, 1}


def test_an_untargeted_run_stops_at_success_and_counts_mistakes_apart(lenet, tmp_path):
    images, labels = digits(1)
    labels = labels.where(labels != 4, 9)
    wrong = lenet(images / 255).argmax(1) != labels
    result = engine.spoof(lenet, 3000, init=images / 255, labels=labels, stop_at="success")
    assert result.needed_no_attack.equal(wrong)
    assert wrong[4]
    assert (lenet(result.images).argmax(1) != labels).all()
    assert result.success.all()
    assert result.first_success.equal(result.queries)
    for row in (~wrong).nonzero()[:, 0].tolist():
        assert lenet(result.images_at(int(result.queries[row]) - 1, [row])).argmax() == labels[row]
    assert (result.history.confidence[~wrong].diff(dim=1) <= 1e-6).all()
    torch.testing.assert_close(result.history.confidence[:, -1], result.confidence)
    attacked = int((~wrong).sum())
    assert f"fooled {attacked} of {attacked} photographs (100.0%)" in result.summary()
    assert f"{10 - attacked} more were already misclassified" in result.summary()
    result.save("run")
    assert "already misclassified" in engine.report("run").read_text()
    with pytest.raises(SpoofError, match="untargeted"):
        engine.plot.curves(result)
    with Image.open("run/gallery.png") as gallery:
        assert gallery.width > gallery.height


def test_the_command_reads_a_folder_and_a_mask(lenet, tmp_path, capsys):
    write_digits(tmp_path / "digits", 1)
    mask = Image.new("L", (28, 28))
    mask.paste(255, (0, 0, 14, 28))
    mask.save("mask.png")
    flags = "--init digits --untargeted --mask mask.png --max-pixels 30 --levels 2 --stop-at success --out run"
    assert main(["run", "lenet", "-T", "400", *flags.split()]) == 0
    result, clean = engine.Result.load("run"), digits(1)[0] / 255
    assert result.targets.tolist() == list(range(10))
    assert result.images[..., 14:].equal(clean[..., 14:])
    rows = table_in(tmp_path / "run")
    assert [row["photograph"] for row in rows] == [f"{digit}/0.png" for digit in range(10)]
    assert [int(row["pixels"]) for row in rows] == (result.images != clean).sum((1, 2, 3)).tolist()
    assert 0 < result.pixels.max() <= 30
    assert "queries to success" in capsys.readouterr().out


def test_files_and_datasets(lenet, tmp_path):
    write_digits(tmp_path / "digits", 1)
    images, labels = digits(1)
    listed = engine.spoof(lenet, 30, init=["digits/3/0.png", tmp_path / "digits/8/0.png"], labels=True)
    assert listed.targets.equal(lenet(images[[3, 8]] / 255).argmax(1))
    dataset = torch.utils.data.TensorDataset(images[[3, 8]], listed.targets)
    assert engine.spoof(lenet, 30, init=dataset, labels=True).images.equal(listed.images)
    assert engine.spoof(lenet, 5, init="digits", targets=7).targets.tolist() == [7] * 10
    assert engine.spoof(lenet, 5, init="digits/3/0.png").targets.equal(labels)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"labels": [1, 2]}, "2 classes for 3 images"),
        ({"labels": 1, "targets": 2}, "not both"),
        ({"labels": 1, "init": "black"}, "give those as init"),
        ({"labels": 1, "mask": torch.zeros(12, 10)}, "mask is empty"),
        ({"labels": 1, "mask": torch.ones(3, 1, 12, 10) * torch.arange(3).view(3, 1, 1, 1).bool()}, "image 0 is empty"),
        ({"labels": 1, "mask": torch.ones(10, 12)}, "must be shaped"),
        ({"labels": 1, "mask": torch.ones(SHAPE)}, "each channel or for each image"),
        ({"labels": 1, "mask": torch.full((12, 10), 0.5)}, "only true and false"),
        ({"labels": 1, "max_pixels": 0}, "at least 1"),
        ({"labels": 1, "max_pixels": 5, "screen": True}, "leave out one"),
        ({"labels": 1, "init": torch.full((3, *SHAPE), torch.nan)}, "span nan"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(SpoofError, match=words):
        engine.spoof(small_classifier(), 5, **{"init": photographs()} | options)


@pytest.mark.parametrize(("attack", "options"), [("pgd", {"steps": 5}), ("cw", {"steps": 8, "searches": 1})])
def test_pgd_and_cw_as_commands(attack, options, lenet, tmp_path):
    write_digits(tmp_path / "digits", 1)
    command = [attack, "lenet", "digits", "--out", "run", *(f"--{name}={value}" for name, value in options.items())]
    assert main(command) == main(command) == 0
    images, labels = digits(1)
    saved, expected = engine.Adversarial.load("run"), getattr(engine, attack)(lenet, images, labels=labels, **options)
    for name in ("images", "classes", "clean_predicted", "logits", "l2", "linf", "success"):
        assert getattr(saved, name).equal(getattr(expected, name))
    assert table_in(tmp_path / "run")[3]["photograph"] == "3/0.png"
    assert main([*command, "--targets", "3"]) == 2


def test_one_kind_of_result_replaces_the_other_whole(lenet, tmp_path):
    engine.spoof(lenet, 5).save("run")
    engine.pgd(lenet, digits(1)[0][:2], labels=True, steps=1).save("run", overwrite=True)
    assert {file.name for file in (tmp_path / "run").iterdir()} == {
        "adversarial.safetensors", "config.json", "results.csv", "images"
    }  # fmt: skip
    assert len(list((tmp_path / "run/images").iterdir())) == 2


def test_the_transfer_rate_is_that_of_the_saved_images(lenet, tmp_path):
    models = [lenet, engine.Classifier(first_sibling(), (1, 28, 28))]
    options = {"attacks": "pgd", "pgd": {"epsilon": 0.2, "steps": 6}, "sources": [0]}
    engine.transfer(write_digits(tmp_path / "digits", 2), models, save_images="kept", **options).save("study")
    shutil.rmtree("digits")
    kept = [row for row in table_in(tmp_path / "study", "photographs.csv") if row["picture"]]
    files = [tmp_path / "kept/pgd-on-0-lenet" / row["picture"] for row in kept]
    images = engine.spoof(lenet, 1, init=files, targets=0).images_at(0)
    wrong = models[1](images).argmax(1) != torch.tensor([int(row["label"]) for row in kept])
    assert 0 < wrong.sum() < len(kept)
    rate = table_in(tmp_path / "study", "last_iterate.csv")[1]["misclassified"]
    assert float(rate) == pytest.approx(float(wrong.float().mean()), abs=1e-4)


def test_an_array_that_is_at_its_target_already_is_not_counted_as_fooled(lenet):
    result = engine.spoof(lenet, 1, init=digits(1)[0][[3, 8]], targets=3, max_pixels=3)
    assert "fooled 0 of 1 photographs; 1 more were already at their targets" in result.summary()
    assert "Fooling-ASR" not in engine.report(result).read_text()


def test_retraining_refuses_to_make_untargeted_images(lenet):
    with pytest.raises(SpoofError, match="untargeted"):
        engine.retrain(lenet, "spoof", digits(2), attack_options={"init": digits(1)[0], "labels": True})
