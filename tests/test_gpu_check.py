import sys
import time

from benches.gpu_check import Check, perform, timed_checks, untimed_checks
from engine.cli import main


def test_a_check_that_fails_or_hangs_is_a_line_of_the_table(tmp_path):
    def line(code, deadline=60):
        return perform(Check("check", [sys.executable, "-c", code], 5), tmp_path, time.monotonic() + deadline).split()

    assert line("print('fine')")[1::3] == ["ok", "fine"]
    assert line("1 / 0")[1] == "FAILED"
    assert line("import time; time.sleep(99)")[1] == "TIMEOUT"
    assert line("print('late')", deadline=0)[1:3] == ["NOT", "RUN"]


def test_its_spoof_commands_are_valid(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = [
        check.command[3:] for check in (*untimed_checks(), *timed_checks(tmp_path)) if check.command[2] == "engine"
    ]
    assert len(commands) == 11
    for subcommand, _, *options in commands:
        assert main([subcommand, "lenet", *options, "--device", "cuda:99"]) == 2
        assert "absent" in capsys.readouterr().err
