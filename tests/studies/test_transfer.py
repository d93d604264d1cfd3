import os
import signal
from pathlib import Path

import pytest
import torch
from digits import digits, first_sibling, sibling_of_lenet, write_digits
from launching import finish_under_torchrun
from networks import Apply
from torch import nn

import engine
from engine import SpoofError
from engine.attacks.gradient.descent import Descent
from engine.attacks.gradient.pgd import PGD
from engine.cli import main
from engine.evaluate.choose import choose
from engine.evaluate.gradient import gradient_backends
from engine.evaluate.job import Job
from engine.evaluate.placed import PlacedModel
from engine.models.modes import CPU, isolated
from engine.studies.transfer import photographs
from engine.studies.transfer.model_set import PAPER_MODELS

SHAPE = (1, 28, 28)
SMALL = {"attacks": "pgd", "pgd": {"epsilon": 0.3, "steps": 12}, "batch_size": 4, "device": "cpu"}
SIBLING = f"{Path(__file__).parents[1] / 'digits.py'}:first_sibling"


@pytest.fixture(scope="module")
def models(lenet):
    """The last has a normalisation of its own, which its first layer undoes."""
    rescaled = Apply(lambda x, model: model(0.25 * x + 0.5), sibling_of_lenet(2))
    return [lenet, engine.Classifier(first_sibling(), SHAPE), engine.Classifier(rescaled, SHAPE, 0.5, 0.25)]


def by_name(study):
    return {(study.names[photograph], *rest) for photograph, *rest in study.records["events"].tolist()}


def test_the_study_finds_what_a_plain_loop_finds(models):
    images, labels = digits(2)
    labels = labels.where(torch.arange(20) != 7, 0)
    study = engine.transfer((images, labels), models, **SMALL | {"batch_size": 1})
    expected = set()
    for row, name in enumerate(study.names):
        clean, label, target = images[int(name)][None] / 255, labels[int(name)], study.records["target"][row]
        kept = all(model(clean).argmax() == label for model in models)
        assert study.records["kept"][row] == kept
        assert target != label
        for source, model in enumerate(models * kept):
            with isolated():
                choice = choose(gradient_backends(clean), Job(PlacedModel(model, CPU), 1, 1), "auto", "auto")
                descent = Descent(clean, target[None], True, choice.evaluator, None, [0])
                said = [[int(m(it.images).argmax()) for m in models] for it in PGD(0.3, 12).iterate(descent)]
            for victim in {0, 1, 2} - {source}:
                counted = [
                    (step, s[victim]) for step, s in enumerate(said, 1) if s[source] == target and s[victim] != label
                ]
                for step, landed in counted[:1]:
                    rank = models[victim](clean)[0].argsort(descending=True).tolist().index(landed) + 1
                    expected.add((name, 0, source, victim, step, landed, rank))
    assert len(expected) > 30
    assert by_name(study) == expected


def test_with_no_labels_it_keeps_what_the_models_agree_on(models):
    images = torch.cat([digits(1)[0] / 255, torch.rand(30, *SHAPE).pow(9).mul(255).round() / 255])
    study = engine.transfer(images, models, **SMALL, sources=[1])
    said = torch.stack([model(images).argmax(1) for model in models])[:, list(map(int, study.names))]
    assert study.records["kept"].equal((said == said[0]).all(0))
    assert 0 < study.records["kept"].sum() < 40
    assert set(study.records["events"][:, 2].tolist()) == {1}


def test_an_interrupted_study_resumes_to_the_same_records(models, tmp_path, monkeypatch, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    options = SMALL | {
        "attacks": ["pgd", "cw"],
        "cw": {"steps": 15, "searches": 1, "learning_rate": 0.5, "constant": 10},
    }
    follow, batches, interrupt_at = photographs.FirstTransfers, [], None

    def counted(*arguments):
        batches.append(None)
        if len(batches) == interrupt_at:
            os.kill(os.getpid(), signal.SIGINT)
        return follow(*arguments)

    monkeypatch.setattr(photographs, "FirstTransfers", counted)
    whole = engine.transfer(digits(1), models, **options)
    needed = len(batches)
    interrupt_at = needed + 8
    with pytest.raises(KeyboardInterrupt):
        engine.transfer(digits(1), models, **options, checkpoint=tmp_path)
    resumed = engine.transfer(digits(1), models, **options, checkpoint=tmp_path)
    assert len(batches) == 2 * needed + 1
    torch.testing.assert_close(resumed.records, whole.records, rtol=0, atol=0)
    assert 1 in whole.records["events"][:, 1]
    with pytest.raises(SpoofError, match="pgd's steps was 12, now 13"):
        engine.transfer(digits(1), models, **options | {"pgd": {"epsilon": 0.3, "steps": 13}}, checkpoint=tmp_path)
    with pytest.raises(SpoofError, match="from other photographs"):
        engine.transfer(digits(1, first=5), models, **options, checkpoint=tmp_path)
    mended = digits(1)[0].clone(), digits(1)[1]
    mended[0][4] = digits(1, first=9)[0][4]
    interrupt_at, before = None, len(batches)
    again = engine.transfer(mended, models, **options, checkpoint=tmp_path)
    assert len(batches) - before == 6  # that one, for each attack and source
    assert by_name(again) != by_name(whole)


def test_a_dataset_with_a_random_transform_is_refused(models):
    class Shaken(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image | torch.randint(2, SHAPE, dtype=torch.uint8), label

    with pytest.raises(SpoofError, match="no random transform"):
        engine.transfer(Shaken(*digits(1)), models, **SMALL)


def test_work_is_kept_when_photographs_come_and_go_or_the_limit_rises(models, tmp_path):
    folder, options = write_digits(tmp_path / "digits", 2), SMALL | {"batch_size": 1, "sources": [0]}
    few = engine.transfer(folder, models, **options, limit=5, checkpoint=tmp_path / "out")
    assert few.records["kept"].sum() == 5
    write_digits(folder, 3)
    (folder / few.names[0]).unlink()
    more = engine.transfer(folder, models, **options, checkpoint=tmp_path / "out")
    assert len(more.names) == 29
    assert by_name(more) == by_name(engine.transfer(folder, models, **options))


def test_two_workers_give_the_one_worker_study(tmp_path, capsys):
    command = ["transfer", str(write_digits(tmp_path / "digits", 2)), "--models", "lenet", SIBLING, "--device", "cpu"]
    command += ["--input-shape", "1,28,28", "--attacks", "pgd", "--pgd-epsilon", "76/255", "--batch-size", "3", "--out"]
    assert finish_under_torchrun(2, *command, tmp_path / "two").count("Saved in") == 1
    for _ in range(2):
        assert main([*command, str(tmp_path / "one")]) == 0
    one, two = (engine.Transfer.load(tmp_path / name) for name in ("one", "two"))
    assert one.summary() in capsys.readouterr().out
    torch.testing.assert_close(one.records, two.records, rtol=0, atol=0)
    assert len((tmp_path / "two" / "transfers.csv").read_text().splitlines()) == 1 + len(two.records["events"]) > 10


def test_fooling_images_are_shown_to_each_model(models, lenet, tmp_path):
    results = [engine.spoof(lenet, 60), engine.cppn_fool(lenet, 20, 5)]
    for number, result in enumerate(results):
        result.save(tmp_path / "runs" / str(number))
    study = engine.transfer(results, models)
    assert study.records["landed"].equal(
        torch.stack([m(torch.cat([r.images for r in results])).argmax(1) for m in models], 1)
    )
    assert [row["same class"].value for row in study.tables()[0].rows[::3]] == [1, 1]  # on LeNet itself
    command = ["transfer", str(tmp_path / "runs"), "--models", f"lenet,{SIBLING}", "--input-shape", "1,28,28"]
    assert main([*command, "--out", str(tmp_path / "study")]) == 0
    assert engine.Transfer.load(tmp_path / "study").records["landed"].equal(study.records["landed"][:, :2])
    assert main(["report", str(tmp_path), "--out", str(tmp_path)]) == 0
    assert "What other models call" in (tmp_path / "report.html").read_text()


def test_a_model_of_another_size_is_resized_and_flagged(lenet):
    larger = engine.Classifier(nn.Sequential(nn.AvgPool2d(2), first_sibling()), (1, 56, 56))
    study = engine.transfer(digits(1), [lenet, larger], **SMALL)
    assert "resized for Sequential" in study.summary()
    assert set(study.records["events"][:, 2].tolist()) == {0, 1}


def test_bad_requests_are_refused(models, lenet):
    blind = engine.Classifier(lambda x: lenet.model(x).detach(), SHAPE)
    named = [engine.Classifier("lenet", labels=list(names)) for names in ("abcdefghij", "bacdefghij")]
    images, labels = digits(1)
    for given, panel, options, message in (
        (digits(1), named, {}, "different classes: class 0 is 'a' in one and 'b' in the other"),
        (digits(1), [lenet], {}, "at least two"),
        (digits(1), [lenet, blind], {}, "need gradients"),
        (digits(1), models, {"pgd": {"eps": 1}}, "no option eps"),
        (digits(1), models, {"attacks": "fgsm"}, "attacks must be among"),
        (digits(1), models, {"sources": ["vgg"]}, "must be one of"),
        ((images, (labels + 1) % 10), models, {}, "shifted by one"),
        ((images, (labels + 5) % 10), models, {}, "none that every model gets right"),
    ):
        with pytest.raises(SpoofError, match=message):
            engine.transfer(given, panel, **SMALL | options)
    assert len(engine.transfer(digits(1), [lenet, blind], **SMALL, sources=[0]).records["events"])


def test_the_papers_models_are_known_by_the_papers_names(monkeypatch, tmp_path):
    from torchvision import models

    asked = []

    def offline(url, *_, **__):
        asked.append(url)
        raise OSError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    for name in ("AlexNet", "SqueezeNet", "VGG-16", "ResNet-50", "DenseNet-121", "ViT-B/16", "ViT-L/16"):
        with pytest.raises(SpoofError, match="cannot download"):
            engine.Classifier(name)
    assert asked == [models.get_model_weights(name).IMAGENET1K_V1.url for name in PAPER_MODELS]
