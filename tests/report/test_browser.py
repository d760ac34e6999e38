"""The page in a real Chromium."""

import csv
import shutil

import pytest

from tests.report.pages import HOSTILE, made_up
from tests.tiers import leave_unit_tier
from trainer.report import write_report
from trainer.rundir.paths import RunDir

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"


@pytest.fixture(scope="module")
def browser():
    leave_unit_tier("starts a process")
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=_FLAGS, timeout=180_000)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def tab(browser):
    """With all that it has complained of, and asked for."""
    page, complaints, requests = browser.new_page(), [], []
    page.set_default_timeout(120_000)
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    return page, complaints, requests


@pytest.fixture
def visit(tab):
    """Opens a report, which must fit a phone, load nothing and raise no complaint."""
    page, complaints, requests = tab
    opened = []
    complaints.clear()
    requests.clear()

    def visit(path):
        opened.append(path.as_uri())
        page.set_viewport_size({"width": 360, "height": 800})
        page.goto(path.as_uri())
        assert page.evaluate(_OVERFLOW) == 0
        page.set_viewport_size({"width": 1200, "height": 800})
        assert page.locator("script").count() == 1
        assert page.locator("img").count() == 0
        return page

    yield visit
    assert complaints == []
    assert [url for url in requests if not url.startswith("data:")] == opened


def test_a_class_named_script_stays_text(classified, visit):
    page = visit(classified.report)
    assert page.locator(".matrix text").all_text_contents().count("<script>") == 2
    assert "<script>" in page.locator("td").all_inner_texts()


def test_importances_curves_and_worst_errors_are_drawn(classified, visit):
    page = visit(classified.report)
    assert page.locator(".importance td.text").all_inner_texts() == ["x", "y"]
    longest, other = (bar.bounding_box() for bar in page.locator(".importance rect").all())
    assert longest["width"] > max(300, other["width"])
    curves = page.locator("[data-name=roc], [data-name=precision_recall]").all()
    assert len(curves) == 6
    assert all(curve.bounding_box()["width"] > 100 for curve in curves)
    assert "<script>: AUC" in page.locator("figure", has_text="ROC").inner_text()
    assert page.locator("figure", has_text="Reliability").locator("circle").count() > 0


def test_hostile_names_stay_text_under_the_pointer_too(tmp_path, visit):
    run = made_up(tmp_path, name=HOSTILE, column=HOSTILE, classes=[HOSTILE, "<script>", "&lt;"])
    page = visit(write_report(run))
    assert page.inner_text("h1") == HOSTILE
    assert page.title() == f"{HOSTILE}: finished"
    assert {HOSTILE, "<script>", "&lt;"} <= set(page.locator("td").all_inner_texts())
    page.locator(".grid figure", has_text=HOSTILE).locator("[data-lines]").hover()
    assert HOSTILE in page.inner_text(".tip")
    assert page.evaluate("window.hacked") is None


def test_the_pointer_reads_a_value_off_the_curve(tmp_path, visit):
    page = visit(write_report(made_up(tmp_path)))
    page.locator(".wide .plot").hover()
    assert page.inner_text(".tip").split() == (
        ["train/loss", "0.05", "step", "20", "valid/loss", "0.1", "step", "20"]
    )


def test_the_pointer_finds_one_step_of_a_million(marathon, visit):
    page = visit(marathon.report)
    plot = page.locator(".wide .plot")
    plot.hover(position={"x": 0.123457 * plot.bounding_box()["width"], "y": 20})
    assert page.inner_text(".tip").split() == ["train/loss", "9", "step", "123,457"]


def test_the_page_follows_a_dark_screen_but_prints_light(tmp_path, visit):
    page = visit(write_report(made_up(tmp_path)))
    inks = []
    for media, scheme in [("screen", "dark"), ("print", "dark"), ("screen", "light")]:
        page.emulate_media(media=media, color_scheme=scheme)
        inks.append(page.evaluate("getComputedStyle(document.body).color"))
    assert inks[0] != inks[1] == inks[2]


def test_a_sweep_a_regression_and_a_failure_are_clean(swept, visit):
    directory = swept[0].path
    assert "Effect of each parameter" in visit(directory / "report.html").inner_text("main")
    assert "Residuals" in visit(directory / "optimizer.lr=1e-2,seed=0/report.html").inner_text(
        "main"
    )
    assert visit(directory / "optimizer.lr=1e30,seed=0/report.html").is_visible(".banner.bad")


def test_hostile_values_of_a_sweep_stay_text(tmp_path, visit):
    (tmp_path / ".sweep").touch()
    made_up(tmp_path / "a", name=HOSTILE)
    with (tmp_path / "results.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [
                ["data.label", "model.args.token", "status", "valid/loss", "directory", "reason"],
                ["<script>", "hunter2", "finished", 0.5, "a", ""],
                ["'=1+1", "hunter3", "failed", "", "b", HOSTILE],
            ]
        )
    page = visit(write_report(RunDir(tmp_path)))
    assert {"<script>", "=1+1", HOSTILE} <= set(page.locator("td").all_inner_texts())
    assert "hunter" not in page.content()
