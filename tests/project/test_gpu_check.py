import json
import sys
import time

import pytest
import torch

import engine
from benches import small_models
from benches.gpu_check import FULL, Check, checks_in_order, perform
from benches.gpu_headline import lost_gain_of_climbs


def test_a_check_that_fails_or_hangs_is_a_line_of_the_table(tmp_path):
    def outcome(code, limit=60, deadline=60, program=sys.executable):
        return perform(Check("check", [program, "-c", code], limit), tmp_path / "log", time.monotonic() + deadline)

    assert outcome("print('fine')")[::2] == ("ok", "fine")
    assert outcome("1 / 0").verdict == "FAILED"
    assert outcome("import time; time.sleep(99)", limit=1).verdict == "TIMEOUT"
    assert outcome("import time; time.sleep(99)", deadline=1).verdict == "NOT RUN"
    assert outcome("print('late')", deadline=0).verdict == "NOT RUN"
    assert outcome("", program="no-such-sanitizer").verdict == "NOT RUN"
    assert "ZeroDivisionError" in (tmp_path / "log").read_text()


def test_a_row_that_bench_skipped_is_a_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("FIGURES", str(tmp_path / "figures.json"))
    (tmp_path / "bench.json").write_text(json.dumps({"rows": [{"skipped": "no fp8"}]}))
    command = [sys.executable, "-c", "", "--json", str(tmp_path / "bench.json")]
    outcome = perform(Check("fp8", command, 60), tmp_path / "log", time.monotonic() + 60)
    assert outcome[::2] == ("FAILED", "no fp8")
    assert json.loads((tmp_path / "figures.json").read_text()) == {"fp8": {"skipped": "no fp8"}}


def test_resnet_50_comes_first_and_alone(tmp_path):
    assert [check.name for check in checks_in_order(FULL, tmp_path)[0]] == ["spoof resnet50:random"]


@pytest.mark.parametrize(("sign", "least", "most"), [(1, 0, 1e-4), (-1, 1, 1e9)])
def test_the_headline_tells_right_decisions_from_wrong(sign, least, most):
    classifier = small_models.cnn()

    def objective(logits, targets):
        return sign * logits.log_softmax(1).gather(1, targets[:, None])[:, 0]

    result = engine.spoof(classifier, 100, targets=[1, 3], objective=objective, device="cpu")
    lost, proposals = lost_gain_of_climbs(result, classifier, torch.device("cpu"))
    assert least <= lost <= most
    assert proposals == 128
