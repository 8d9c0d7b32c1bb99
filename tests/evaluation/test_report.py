import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hst_jax.evaluation.report.examples import choose_examples
from tests.evaluation.drawing import bar, folder_flags

MARKUP = "<b id=injected>&amp;\" x='"
# The colour of the worst case, halfway down and at a share of its width.
COLOUR_AT = """share => {
    const image = document.querySelector(".cases img");
    const canvas = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
    canvas.drawImage(image, 0, 0);
    return [...canvas.getImageData(share * image.naturalWidth, image.naturalHeight / 2, 1, 1).data];
}"""


@pytest.fixture
def report(tmp_path, run_eval):
    truths = {MARKUP: bar(0, 10), "fair": bar(0, 20), "good": bar(0, 20)}
    masks = {MARKUP: bar(30, 40), "fair": bar(10, 30), "good": bar(0, 20)}
    maps = {name: Image.fromarray(mask * 200 + 20) for name, mask in masks.items()}
    run_eval(*folder_flags(tmp_path, maps, truths))
    return tmp_path / "eval/report.html"


def test_file_names_are_escaped(report):
    assert "&lt;b id=injected&gt;" in report.read_text()
    assert "<b id=injected" not in report.read_text()


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30))
def test_examples_are_distinct_and_ordered(dice):
    chosen = choose_examples(dice)
    indices = [index for group in chosen.values() for index in group]
    assert len(set(indices)) == len(indices)
    assert dice[chosen["Worst"][0]] == min(dice)
    assert dice[chosen.get("Best", chosen["Worst"])[0]] == max(dice)


@pytest.mark.full
def test_report_in_chromium(report):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium")
    requests, errors = [], []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(report.as_uri())

        assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
        assert not errors
        text = page.inner_text("body")
        for expected in (MARKUP, "0.5000 [0.0000, 1.0000]", "Protocol standard", "Calibration"):
            assert expected in text
        assert page.locator("#injected").count() == 0
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == 6
        assert all(widths)
        red, green, *_ = page.evaluate(COLOUR_AT, 0.12)
        assert green > red + 30
        red, green, *_ = page.evaluate(COLOUR_AT, 0.88)
        assert red > green + 30
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
