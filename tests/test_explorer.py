"""The explorer in real Chromium. ORT_WEB names the folder of the npm package onnxruntime-web."""

import json
import os
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import fit, rows, shake, tiny
from playwright.sync_api import expect, sync_playwright

from pyro_vae import export
from pyro_vae.export.page import CDN, RUNTIME_VERSION

CHROMIUM, RUNTIME = shutil.which("chromium"), os.environ.get("ORT_WEB")
MARKUP = '</script><img src=x onerror="document.title=1"><!-- {{settings}} &amp;'
SHAPE = (1, 6, 5)
pytestmark = pytest.mark.skipif(
    not (CHROMIUM and RUNTIME), reason="the explorer's tests need chromium, and ORT_WEB set to onnxruntime-web"
)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=offline)


def visit(browser, path, cdn=False):
    """Open the page on a phone. No request leaves the browser: the CDN is played by the local copy."""

    def serve(route):
        if cdn and route.request.url.startswith(CDN):
            file = Path(RUNTIME, "dist", route.request.url.removeprefix(CDN))
            kind = "application/wasm" if file.suffix == ".wasm" else "text/javascript"
            route.fulfill(path=file, content_type=kind, headers={"Access-Control-Allow-Origin": "*"})
        else:
            route.abort()

    page = browser.new_page(viewport={"width": 360, "height": 740})
    page.route(re.compile("^https?:"), serve)
    page.goto(path.as_uri())
    expect(page.locator("#status")).not_to_contain_text("Loading", timeout=60_000)
    return page


def canvas(page):
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    data = page.evaluate("[...picture.getContext('2d').getImageData(0, 0, picture.width, picture.height).data]")
    return torch.tensor(data[::4]).reshape(SHAPE) / 255


@pytest.mark.parametrize("cdn", [True, False])
def test_the_canvas_shows_what_pytorch_decodes(browser, cdn, tmp_path):
    assert json.loads(Path(RUNTIME, "package.json").read_text())["version"] == RUNTIME_VERSION
    vae, data = shake(tiny("maf", shape=SHAPE)), (rows(40, SHAPE), torch.arange(40) % 2)
    options = {"title": MARKUP, "class_names": [MARKUP, "b"], "runtime": None if cdn else RUNTIME}
    page = visit(browser, export.explorer(vae, tmp_path / "page.html", data, **options), cdn)
    assert page.title() == page.inner_text("h1") == page.inner_text("#legend li") == MARKUP
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.get_by_label("X", exact=True).fill("1.2")
    page.get_by_label("Y", exact=True).fill("-0.5")
    page.keyboard.press("ArrowRight")
    expected = vae.decoder(torch.tensor([1.2, -0.48])).mean
    torch.testing.assert_close(canvas(page), expected, atol=0.003, rtol=0)

    point = lambda: [float(text) for text in page.locator("output").all_inner_texts()]  # noqa: E731
    page.locator("#map").hover()
    page.mouse.down()
    page.locator("#map").hover(position={"x": 20, "y": 20})
    page.mouse.up()
    dragged = point()
    assert dragged[0] < -1 and dragged[1] > 1
    page.locator("#map").press("ArrowDown")
    assert point()[1] < dragged[1]
    page.get_by_role("button").press("Enter")
    torch.testing.assert_close(canvas(page), vae.decoder(torch.tensor(point())).mean, atol=0.01, rtol=0)
    assert point()[0] != dragged[0]


def test_many_latents_classes_and_columns(browser, tmp_path):
    frame = pd.DataFrame(rows(decoder="gaussian").numpy(), columns=[MARKUP, *"bcdef"])
    vae, data = tiny(decoder="gaussian", latent=12, classes=2), (frame, torch.arange(40) % 2)
    fit(vae, data)
    page = visit(browser, export.explorer(vae, tmp_path / "page.html", data), cdn=True)
    active = vae.embed(data).var(0).argsort(descending=True)[:8]
    assert page.locator("label").all_inner_texts() == [*(f"z{k}" for k in active), "Class"]
    assert page.inner_text("th") == MARKUP
    page.select_option("select", "1")
    expected = vae.decoder(vae.embed(data).median(0).values, torch.tensor([0.0, 1])).mean
    assert list(map(float, page.locator("td").all_inner_texts())) == pytest.approx(expected.tolist(), abs=0.01)


def test_the_page_says_when_the_runtime_did_not_load(browser, tmp_path):
    page = visit(browser, export.explorer(tiny(shape=SHAPE), tmp_path / "page.html"))
    assert "did not load" in page.inner_text("#status") and page.get_by_role("button").is_disabled()
