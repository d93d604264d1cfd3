import base64
import dataclasses
import io
import os
import shutil

import matplotlib as mpl
import numpy as np
import pytest
import torch
from digits import digits, first_sibling
from PIL import Image

import engine
from engine import SpoofError
from engine.cli import main
from engine.reporting.groups import Pool

mpl.use("agg")

HOSTILE = ["</script><img src=x onerror=alert(1)>", "=1+1", r"$\frac$", "_hidden", "../up", "孔雀", *"6789"]
HOSTILE_MODEL = r"<b id=injected>$\x$</b>"


@pytest.fixture(scope="module")
def runs():
    model = engine.Classifier("lenet", labels=HOSTILE)
    model.name = HOSTILE_MODEL
    return [*(engine.spoof(model, 120, seed=seed) for seed in range(2)), engine.cppn_fool(model, 20, 5)]


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", *["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def choose(browser, menu, value):
    browser.find_element("css selector", f"#{menu} option[value='{value}']").click()


def test_the_page_works_in_a_browser_and_names_stay_text(browser, runs, tmp_path):
    sibling = engine.Classifier(first_sibling(), (1, 28, 28))
    sibling.name = HOSTILE_MODEL
    study = engine.transfer(digits(1), ["lenet", sibling], attacks="pgd", pgd={"epsilon": 0.3, "steps": 10})
    browser.get(engine.report([*runs, study], tmp_path / "page.html").as_uri())
    assert texts(browser, "#tables td:first-child") == [HOSTILE_MODEL] * 2
    assert HOSTILE_MODEL in texts(browser, "#transfer th")
    assert not texts(browser, "#injected, img[src=x]")
    assert texts(browser, "#count") == ["30 of 30 images"]

    choose(browser, "group", 0)
    choose(browser, "sort", "-confidence")
    shown = [float(text.partition("%")[0]) for text in texts(browser, "#tiles .fooled, #tiles .missed")]
    confidence = torch.cat([run.confidence for run in runs[:2]]).sort(descending=True).values
    assert shown == pytest.approx((100 * confidence).tolist(), abs=0.006)

    browser.find_element("id", "search").send_keys("ONERROR\n")
    assert texts(browser, "#tiles b") == [f"0 {HOSTILE[0]}"] * 2
    picture = browser.find_element("css selector", "#tiles img")
    assert picture.value_of_css_property("image-rendering") == "pixelated"
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(picture.get_attribute("src").partition(",")[2]))))
    assert any(torch.tensor(pixels).div(255).equal(run.images[0, 0]) for run in runs[:2])
    picture.click()
    assert browser.find_element("css selector", "#zoom img").size["width"] % 28 == 0

    loaded = (
        "Promise.all([...document.images].map(i => (i.loading = 'eager', i.decode().then(() => i.src.slice(0, 5)))))"
    )
    assert set(browser.execute_script(f"return {loaded}")) == {"data:"}
    assert browser.get_log("browser") == []


def test_a_comparisons_page_shows_its_curves_and_names_stay_text(browser, runs, tmp_path):
    engine.compare({HOSTILE_MODEL: runs[:2], HOSTILE[0]: runs[2]}).save(tmp_path)
    browser.get((tmp_path / "comparison.html").as_uri())
    assert {HOSTILE_MODEL, HOSTILE[0]} < set(texts(browser, "th"))
    assert not texts(browser, "#injected, img[src=x]")
    assert browser.execute_script("return document.querySelector('.chart').naturalWidth") > 0
    assert browser.get_log("browser") == []


def test_the_success_curve_counts_first_successes(runs):
    queries, shares = engine.plot.success(runs[:2]).axes[0].lines[0].get_data()
    first = torch.cat([run.first_success for run in runs[:2]])
    assert shares == pytest.approx([float(((first >= 0) & (first <= spent)).double().mean()) for spent in queries])


def test_a_thousand_classes_come_a_page_at_a_time(browser, tmp_path):
    model = engine.Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 1000)), (3, 4, 4))
    runs = [engine.spoof(model, 5, seed=seed, backend="eager") for seed in range(2)]
    browser.get(engine.report(runs, tmp_path).as_uri())
    assert len(texts(browser, "#tiles figure")) == 60
    browser.find_element("id", "more").click()
    assert len(texts(browser, "#tiles figure")) == 120
    assert "1,000 images are left out" in texts(browser, "#gallery > .note")[0]
    browser.find_element("id", "search").send_keys("tinca")
    assert texts(browser, "#tiles b") == ["0 tench"]


def test_the_command_finds_runs_at_any_depth_and_spares_other_files(runs, tmp_path, capsys):
    for number, run in enumerate(runs):
        run.save(tmp_path / "runs" / "deep" / str(number))
    assert {file.parent.name for file in tmp_path.rglob("0*.png")} == {"images"}
    page, other = tmp_path / "page.html", tmp_path / "thesis.html"
    other.write_text("mine")
    for _ in range(2):
        assert main(["report", str(tmp_path / "runs"), str(tmp_path / "runs" / "deep" / "0"), "--out", str(page)]) == 0
    assert page.read_text().count('"synonyms"') == 30
    assert main(["report", str(tmp_path / "runs"), "--out", str(other)]) == 2
    assert other.read_text() == "mine"
    assert main(["report", str(tmp_path / "runs" / "deep" / "0" / "images")]) == 2
    assert "no saved result" in capsys.readouterr().err


def test_only_runs_that_differ_in_their_seed_are_pooled(runs):
    def variant(**changes):
        return dataclasses.replace(runs[1], config=runs[1].config | changes | {"id": str(changes)})

    other_weights = runs[1].config["model"] | {"weights_sha256": "0123456789"}
    groups = Pool(
        [runs[0], variant(precision="fp16"), variant(screened=True, sieve=True), variant(model=other_weights)]
    ).groups()
    assert [len(group.runs) for group in groups] == [2, 1, 1]
    assert [group.marks() for group in groups] == [["mixed precisions (fp16, fp32)"], ["screened"], []]
    assert "screened" in groups[1].attack
    sieved, grouped = Pool([variant(screened=True, sieve=True), variant(screened=True)]).groups()
    assert grouped.marks() == ["screened in groups"]
    assert sieved.attack != grouped.attack
    assert groups[2].model.endswith("weights 01234567")


def test_a_trial_or_a_stopped_run_does_not_dilute_the_others(runs):
    model = engine.Classifier("lenet", labels=HOSTILE)
    model.name = HOSTILE_MODEL
    trial, stopped = (
        engine.spoof(model, 120, targets=[0, 1]),
        engine.spoof(model, 120, seed=5, callback=lambda _: True, callback_every=0),
    )
    whole, cut = Pool([*runs[:2], trial, stopped]).groups()
    assert whole.metrics()["mean confidence"] == pytest.approx(
        Pool(runs[:2]).groups()[0].metrics()["mean confidence"], abs=1e-4
    )
    assert "stopped early" in cut.title


def test_functions_are_told_apart_by_their_scores(lenet):
    def run(scale, seed):
        return engine.spoof(engine.Classifier(lambda x: scale * lenet.model(x), (1, 28, 28)), 2, seed=seed)

    assert [len(group.runs) for group in Pool([run(1, 0), run(1, 1), run(2, 2)]).groups()] == [2, 1]


def test_the_curves_show_the_median_and_quartiles_against_queries(runs):
    figure = engine.plot.curves({"_ours": runs[:2], r"$\x$": runs[2]})
    figure.savefig(io.BytesIO(), format="pdf")
    (spoof, cppn), band = figure.axes[0].lines, figure.axes[0].collections[0].get_paths()[0].vertices
    by_class = (runs[0].history.confidence + runs[1].history.confidence).numpy() / 2
    assert spoof.get_ydata() == pytest.approx(np.median(by_class, 0), abs=1e-6)
    assert np.unique(band[band[:, 0] == 120, 1]) == pytest.approx(np.quantile(by_class[:, -1], [0.25, 0.75]))
    assert cppn.get_xdata()[-1] == 20 * 5 / 10
    assert figure.axes[0].get_legend().get_texts()[0].get_text() == "_ours"


@pytest.mark.filterwarnings("ignore:Glyph")
def test_the_other_figures_show_the_runs_own_values(runs):
    heat, climb, tiles = (
        engine.plot.heat_map(runs[0]),
        engine.plot.progress(runs[0], 2, [0, 40]),
        engine.plot.gallery(runs[2], 7),
    )
    for figure in (heat, climb, tiles):
        figure.savefig(io.BytesIO())
    assert np.array(heat.axes[0].images[0].get_array()[:, -1]) == pytest.approx(runs[0].confidence.numpy())
    assert torch.tensor(climb.axes[1].images[0].get_array()).div(255).equal(runs[0].images_at(40)[2, 0])
    assert climb.axes[1].get_title() == f"step 40\n{runs[0].history.confidence[2, 40]:.2%}"
    assert sum(len(ax.images) for ax in tiles.axes) == 7
    with pytest.raises(SpoofError, match="one setting"):
        engine.plot.heat_map(runs)
    with pytest.raises(SpoofError, match="only SPOOF"):
        engine.plot.progress(runs[2])


def test_a_result_shows_itself_in_a_notebook(runs):
    html = runs[0]._repr_html_()
    assert html.count("<img") == 10
    assert "Fooling-ASR" in html
    assert "<b id" not in html
