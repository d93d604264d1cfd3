import inspect
import re
import subprocess
import sys

import pytest

import engine

FUNCTIONS = [name for name in engine.__all__ if inspect.isfunction(getattr(engine, name))]


@pytest.mark.parametrize("name", [*FUNCTIONS, "Checkpoint", "Classifier", "Incremental", "Scorer", "SpoofSearch"])
def test_help_explains_each_argument_and_no_other(name):
    public = getattr(engine, name)
    arguments = inspect.getdoc(public).partition("Args:")[2].partition("Returns:")[0]
    assert re.findall(r"^ {4}\**(\w+): ", arguments, re.MULTILINE) == list(inspect.signature(public).parameters)


def test_the_reference_has_every_public_name(tmp_path, request):
    pytest.importorskip("pdoc")
    subprocess.run([sys.executable, request.config.rootpath / "scripts" / "api.py", tmp_path], check=True)
    page = (tmp_path / "spoof_engine.html").read_text()
    assert all(f'id="{name}"' in page for name in [*FUNCTIONS, "Classifier", "Result.summary"])
