import json
import subprocess
import sys

import pytest
import torch
from networks import small_cnn
from PIL import Image

import engine
from engine.cli import main
from engine.models.labels import read_labels
from engine.models.lenet import build_lenet


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_run_gives_what_the_library_gives(capsys, lenet):
    assert main(["run", "lenet", "-T", "80", "--targets", "3, 7-8", "--seed", "2", "--progress"]) == 0
    saved = engine.Result.load("runs/lenet-spoof-seed2")
    assert torch.equal(saved.images, engine.spoof(lenet, 80, targets=[3, 7, 8], seed=2).images)
    printed = capsys.readouterr()
    assert saved.summary() in printed.out
    assert all(words in printed.err for words in ("queries/s", "median confidence", "left"))


def test_a_run_that_leaves_targets_unfooled_says_how_to_go_on(capsys):
    for steps, says in (("5", True), ("400", False)):
        assert main(["run", "lenet", "-T", steps, "--targets", "2,3"]) == 0
        assert ("with a larger T" in capsys.readouterr().out) == says


def test_own_weights_labels_normalisation_and_start_image(tmp_path):
    model = build_lenet(3)
    torch.save(model.state_dict(), "own.pt")
    (tmp_path / "names.txt").write_text("cat\ndog\nfox\n")
    Image.new("L", (28, 28), 51).save("grey.png")
    flags = "--weights own.pt --num-classes 3 --labels names.txt --mean 0.1 --std 0.3 --init grey.png --targets fox"
    assert main(["run", "lenet", "-T", "9", "--out", "run", *flags.split()]) == 0
    result = engine.Result.load("run")
    assert result.targets == 2
    assert (result.images_at(0) == 0.2).all()
    torch.testing.assert_close(result.logits, model((result.images - 0.1) / 0.3))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", b"\xef\xbb\xbfcat \r\ndog\r\n\r\n"),
        ("a.json", b'["cat", "dog"]'),
        ("a.json", b'{"1": "dog", "0": "cat"}'),
        ("a.json", b'{"dog": 1, "cat": 0}'),
        ("a.txt", b'{"0": ["cat"], "1": ["dog"]}'),
    ],
)
def test_label_files_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_labels(tmp_path / name) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run lenet -T 0", "T must be at least 1"),
        ("run lenet -T many", "invalid int"),
        ("run lenet --targets 10", "out of range"),
        ("run lenet --input-shape 3,28,28", "failed on images shaped"),
        ("run lenet --device cuda:99", "absent"),
        ("run lenet --out file/run", "cannot write"),
        ("run lenet --init file", "image file"),
        ("run lenet --labels absent", "cannot read class names"),
        ("run lenet --weights file", "file"),
        ("bench lenet --json file", "exists"),
        ("", "required"),
    ],
)
def test_bad_input_gets_one_line_and_a_failing_status(arguments, message, capsys, tmp_path):
    (tmp_path / "file").write_text("text")
    assert main(arguments.split()) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)


def test_a_folder_with_another_result_is_left_alone(capsys, tmp_path):
    engine.spoof(engine.Classifier(small_cnn(), (3, 12, 10)), 2).save("run")
    before = (tmp_path / "run" / "result.safetensors").read_bytes()
    assert main(["run", "lenet", "-T", "2000000000", "--out", "run"]) == 2
    assert (tmp_path / "run" / "result.safetensors").read_bytes() == before
    assert main(["run", "lenet", "-T", "5", "--out", "run", "--overwrite"]) == 0
    assert main(["run", "lenet", "-T", "5", "--out", "run", "--seed", "1"]) == 2
    assert "seed was 0, now 1" in capsys.readouterr().err


def test_a_checkpoint_does_not_license_replacing_someone_elses_result(lenet, tmp_path):
    arguments = ["run", "lenet", "-T", "5", "--out", "run"]
    assert main(arguments) == 0
    (tmp_path / "run" / "gallery.png").unlink()
    assert main(arguments) == 0
    assert (tmp_path / "run" / "gallery.png").exists()
    engine.spoof(lenet, 9, seed=5).save("run", overwrite=True)
    assert main(arguments) == 2
    assert engine.Result.load("run").config["seed"] == 5


def test_help_imports_nothing_heavy():
    code = "import sys, engine.cli\ntry: engine.cli.main(['run', '--help'])\nfinally: print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("False\n")


def test_bench_writes_its_figures(capsys, tmp_path):
    assert (
        main(
            [
                "bench",
                "lenet",
                "--rows",
                "loop,delta",
                "--seconds",
                "0.2",
                "--after",
                "50",
                "--json",
                "b.json",
            ]
        )
        == 0
    )
    loop, delta = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert all(figure > 0 for figure in (loop["early"]["rate"], delta["late"]["rate"], delta["peak_bytes"]))
    assert f"{delta['late']['rate']:,.1f}" in capsys.readouterr().out


def test_a_run_with_a_progress_bar_starts_no_other_process():
    script = "import engine, psutil; engine.spoof('lenet', 5, progress=True); print(psutil.Process().children())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
