import json
import re
import shutil

import pytest

from benches import measured, publish


@pytest.mark.parametrize("page", publish.pages(), ids=lambda page: page.name)
def test_the_tables_are_those_of_the_data(page):
    assert publish.with_tables(page.read_text()) == page.read_text(), "run `make figures`"


def test_each_table_stands_once():
    shown = [found[2] for page in publish.pages() for found in publish.BLOCK.finditer(page.read_text())]
    assert sorted(shown) == sorted(path.stem for path in measured.DATA.glob("*.json"))


def test_the_chart_is_that_of_the_data():
    def labels(svg):  # the drawing itself changes with Matplotlib's version
        return re.findall(r">([^<]+)</text>", svg)

    assert "ResNet-50" in labels(publish.CHART.read_text())
    assert labels(publish.chart()) == labels(publish.CHART.read_text()), "run `make figures`"


def test_a_new_measurement_replaces_its_row_and_keeps_the_others_hardware(tmp_path, monkeypatch):
    monkeypatch.setenv("OUT", str(tmp_path))
    rows = [{"Model": "a", "Rate": 1234.5}, {"Model": "b", "Rate": 2.0}]
    earlier = {"command": "", "hardware": "An abacus", "versions": {"torch": "1.0+cpu"}, "rows": rows}
    (tmp_path / "rates.json").write_text(json.dumps([earlier]))
    measured.keep("rates", [{"Model": "b", "Rate": 0.012345}])
    table = publish.markdown("rates", tmp_path)
    assert table.splitlines()[2:5] == ["| a | 1,230 | 1 |", "| b | 0.0123 | 2 |", ""]
    assert "1: An abacus; torch 1.0. 2: " in table


def test_a_table_goes_stale_when_its_data_change(tmp_path, monkeypatch):
    shutil.copytree(measured.DATA, tmp_path, dirs_exist_ok=True)
    text = (publish.ROOT / "docs" / "performance.md").read_text()
    monkeypatch.setenv("OUT", str(tmp_path))
    row = measured.load("cnns")[0]["rows"][0]
    measured.keep("cnns", [row | {"Late": 2 * row["Late"]}])
    assert publish.with_tables(text, tmp_path) != text
