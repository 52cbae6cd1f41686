"""The explorer in real Chromium. ORT_WEB names the folder of the npm package onnxruntime-web."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Student, fit, rows, shake, tiny
from playwright.sync_api import expect, sync_playwright
from sample_data import STEPS

from pyro_vae import VAE, export
from pyro_vae.export.page import CDN, RUNTIME_VERSION

CHROMIUM, RUNTIME = shutil.which("chromium"), os.environ.get("ORT_WEB")
MARKUP = '</script><img src=x onerror="document.title=1"><!-- {{settings}} &amp;'
SHAPE = (1, 6, 5)
LINES = """(elements) => elements.map((element) => {
    const range = new Range();
    range.selectNodeContents(element);
    return range.getClientRects().length;
})"""
pytestmark = pytest.mark.skipif(
    not (CHROMIUM and RUNTIME), reason="the explorer's tests need chromium, and ORT_WEB set to onnxruntime-web"
)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=offline)


def visit(browser, path, cdn=True, width=360, height=740):
    """Open the page on a phone. No request leaves the browser: the CDN is played by the local copy."""

    def serve(route):
        if cdn and route.request.url.startswith(CDN):
            file = Path(RUNTIME, "dist", route.request.url.removeprefix(CDN))
            kind = "application/wasm" if file.suffix == ".wasm" else "text/javascript"
            route.fulfill(path=file, content_type=kind, headers={"Access-Control-Allow-Origin": "*"})
        else:
            route.abort()

    page = browser.new_page(viewport={"width": width, "height": height}, has_touch=True)
    page.route(re.compile("^https?:"), serve)
    page.goto(path.as_uri())
    expect(page.locator("#status")).not_to_contain_text("Loading", timeout=60_000)
    return page


def canvas(page, shape=SHAPE):
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    data = page.evaluate("[...picture.getContext('2d').getImageData(0, 0, picture.width, picture.height).data]")
    return torch.tensor(data).reshape(*shape[1:], 4).permute(2, 0, 1)[: shape[0]] / 255


def press(page, name):
    page.get_by_role("button", name=name).press("Enter")


def shown(page):
    """The numbers beside the sliders."""
    return [float(text) for text in page.locator("output").all_inner_texts()]


def cells(page):
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    return page.locator("td").all_inner_texts()


def swipe(page, x, y, up):
    """A finger lands, moves so far up, and lifts."""
    touch = page.context.new_cdp_session(page)
    for kind, step in [("touchStart", 0), *(("touchMove", step) for step in range(1, 11))]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - up * step / 10}]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def middle(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def opened(browser, tmp_path, vae, data=None, **options):
    return visit(browser, export.explorer(vae, tmp_path / "page.html", data), **options)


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
    expected = vae.decoder(torch.tensor([1.2, -0.49])).mean
    torch.testing.assert_close(canvas(page), expected, atol=0.003, rtol=0)

    page.locator("#plane").hover()
    page.mouse.down()
    page.locator("#plane").hover(position={"x": 20, "y": 20})
    page.mouse.up()
    dragged = shown(page)
    assert dragged[0] < -1 and dragged[1] > 1
    page.locator("#map").press("ArrowDown")
    assert shown(page)[1] < dragged[1]
    press(page, "Draw")
    torch.testing.assert_close(canvas(page), vae.decoder(torch.tensor(shown(page))).mean, atol=0.01, rtol=0)
    assert shown(page)[0] != dragged[0]


def test_many_latents_classes_and_columns(browser, tmp_path):
    frame = pd.DataFrame(rows(decoder="gaussian").numpy(), columns=[MARKUP, *"bcdef"])
    vae, data = tiny(decoder="gaussian", latent=12, classes=2), (frame, torch.arange(40) % 2)
    fit(vae, data)
    page = opened(browser, tmp_path, vae, data)
    active = vae.embed(data).var(0).argsort(descending=True)
    assert page.locator("label").all_inner_texts() == ["Class", *(f"z{k}" for k in active)]
    assert page.inner_text("th") == MARKUP
    page.select_option("select", "1")
    expected = vae.decode(torch.tensor(shown(page))[active.argsort()], 1)[0]
    assert list(map(float, cells(page))) == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_sliders_show_every_draw_and_lead_back_to_the_first_picture(browser, tmp_path):
    page = opened(browser, tmp_path, shake(tiny("maf", shape=SHAPE, latent=16)))
    first, start = canvas(page), shown(page)
    settings = json.loads(page.locator("#settings").text_content())
    draws = torch.tensor(settings["draws"])[:, [slider["first"] for slider in settings["sliders"]]]
    every = """(count) => Array.from({length: count}, () => {
        document.querySelector("#draw").click();
        return [...document.querySelectorAll("input")].map((slider) => slider.valueAsNumber);
    })"""
    torch.testing.assert_close(torch.tensor(page.evaluate(every, len(draws))), draws, atol=0.051, rtol=0)
    assert not torch.equal(canvas(page), first)
    for slider, value in zip(page.get_by_role("slider").all(), start, strict=True):
        slider.fill(f"{value:g}")
    assert torch.equal(canvas(page), first)
    press(page, "Draw")
    drawn = shown(page)
    page.get_by_role("slider").first.press("End")
    press(page, "Reset")
    assert shown(page) == drawn


def test_numbers_stay_on_one_line_on_a_narrow_screen(browser, tmp_path):
    frame = pd.DataFrame(481.47 + rows(decoder="gaussian").numpy(), columns=["long_name_" * 12, *"bcdef"])
    vae = tiny(Student, decoder="gaussian")
    fit(vae, frame)
    vae.prior.log_scale.data += 0.7
    page = opened(browser, tmp_path, vae, width=320)
    page.get_by_label("X", exact=True).press("Home")
    assert shown(page)[0] < -10 and len(cells(page)) == 6
    assert page.locator("td, output").evaluate_all(LINES) == [1] * 8
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_on_a_phone_a_swipe_scrolls_and_the_marker_can_be_dragged(browser, tmp_path):
    page = opened(browser, tmp_path, tiny(shape=SHAPE), width=375, height=667)
    start, box = shown(page), page.locator("#map").bounding_box()
    swipe(page, box["x"] + 40, box["y"] + 220, 200)
    page.wait_for_function("scrollY + innerHeight >= document.documentElement.scrollHeight - 1")
    assert shown(page) == start
    swipe(page, *middle(page.locator("#marker")), -60)
    assert shown(page)[1] < start[1] - 1 and shown(page)[0] == pytest.approx(start[0], abs=0.1)

    page.get_by_label("Y", exact=True).press("End")
    for element in (page.locator("#picture"), page.get_by_label("Y", exact=True)):
        expect(element).to_be_in_viewport(ratio=0.99)
    assert (
        page.evaluate("([x, y]) => document.elementFromPoint(x, y - 8).id", middle(page.locator("#marker"))) == "marker"
    )
    page.locator("#map").tap(position={"x": 20, "y": box["height"] - 20})
    assert shown(page)[0] < -1 and shown(page)[1] < -1


def test_a_swipe_that_lands_on_a_slider_only_scrolls(browser, tmp_path):
    page = opened(browser, tmp_path, tiny(shape=SHAPE, latent=16), width=375, height=667)
    start, (x, y) = shown(page), middle(page.get_by_role("slider").nth(4))
    swipe(page, x + 50, y, 150)
    page.wait_for_function("scrollY > 100")
    assert shown(page) == start


def test_draws_come_in_turn_and_reset_keeps_the_choice(browser, tmp_path):
    vae = shake(tiny("pyramid", decoder="pixels", net="conv", shape=(1, 16, 16), latent=(5, 4, 4), classes=10), 0.02)
    page = opened(browser, tmp_path, vae)
    page.select_option("select", "7")
    pictures, number = [], page.get_by_label("Draw", exact=True)
    for _ in range(10):
        press(page, "Draw")
        pictures.append(canvas(page, (1, 16, 16)))
    assert len(torch.stack(pictures).unique(dim=0)) == 10
    for typed, meant in (("49", "12"), ("0", "1"), ("", "1"), ("2.5", "3")):
        number.fill(typed)
        number.blur()
        assert number.input_value() == meant
    page.get_by_label("channel 1").press("End")
    press(page, "Reset")
    assert page.input_value("select") == "7" and torch.equal(canvas(page, (1, 16, 16)), pictures[1])


def test_a_long_table_shows_every_row_in_whole_words(browser, tmp_path):
    frame = pd.DataFrame(rows(80, (14,), "gaussian").numpy()).add_prefix("the length of the flipper in millimetres ")
    frame["the_species_of_this_penguin_as_it_was_written_down"] = ["Adelie", "Chinstrap"] * 40
    page = opened(browser, tmp_path, VAE.from_data(frame, latent=2), width=375, height=667)
    assert len(cells(page)) == 15 and "typical" in page.inner_text("#status")
    assert page.evaluate("result.scrollHeight <= result.clientHeight && document.body.scrollWidth <= 375")
    assert page.locator("td").last.evaluate_all(LINES) == [1]
    page.get_by_label("Y", exact=True).tap()  # which fails if the table covers it


def test_a_series_is_shown_as_lines(browser, tmp_path):
    data, small = STEPS["series"]
    vae = VAE.from_data(data, **small)
    page = opened(browser, tmp_path, vae, data)
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    height = """() => {  // of the first channel's line, at the right edge
        const {data} = picture.getContext("2d").getImageData(639, 0, 1, 160);
        return [...data.keys()].filter((k) => k % 4 === 3 && data[k]).map((k) => k >> 2);
    }"""
    settings = json.loads(page.locator("#settings").text_content())
    for shift in (0, -0.2):
        page.get_by_label("z0").fill(str(shift))
        expect(page.locator("main")).to_have_attribute("aria-busy", "false")
        z, line = torch.tensor(settings["draws"][0]).reshape(-1, 3) + torch.tensor([shift, 0, 0]), settings["lines"][0]
        share = (vae.decode(z.flatten())[0][-1, 0] - line["low"]) / (line["high"] - line["low"])
        assert np.mean(page.evaluate(height)) == pytest.approx(160 * (0.95 - 0.9 * float(share)), abs=3)


def test_a_slider_of_the_outline_moves_the_grid_by_its_sketch(browser, tmp_path):
    shape = (1, 16, 16)
    vae = shake(tiny("pyramid", ("outlined", {"width": 8}), "pixels", "conv", shape=shape, latent=(3, (5, 4, 4))), 0.05)
    page = opened(browser, tmp_path, vae)
    assert page.get_by_role("slider").count() == 3
    page.get_by_label("outline 1").fill("0.5")
    z = torch.tensor(json.loads(page.locator("#settings").text_content())["draws"][0])
    z[81] += 0.5
    z[:80] += vae.prior.outline.sketch(z[None, 80:], None).flatten().detach()
    torch.testing.assert_close(canvas(page, shape), vae.decode(z)[0] / 255, atol=0.003, rtol=0)


def test_the_map_has_axes_and_leaves_the_browser_its_gestures(browser, tmp_path):
    page = opened(browser, tmp_path, tiny(shape=SHAPE))
    slider, start = page.get_by_label("X", exact=True), shown(page)
    assert page.locator("#axis-x span").all_inner_texts() == [
        slider.get_attribute("min"),
        "X",
        slider.get_attribute("max"),
    ]
    page.locator("#map").click(button="right", position={"x": 20, "y": 20})
    page.locator("#map").dispatch_event("keydown", {"key": "ArrowLeft", "altKey": True})
    assert shown(page) == start


def test_a_conditional_map_shows_the_chosen_class(browser, tmp_path):
    x = torch.cat([torch.zeros(20, *SHAPE), torch.ones(20, *SHAPE)])
    vae, data = shake(tiny(shape=SHAPE, classes=[7, 0]), 0.3), (x, [7] * 20 + [0] * 20)
    page, ends = opened(browser, tmp_path, vae, data), vae.embed(data)[[0, -1]].tolist()
    painted = """([x, y]) => {
        const [a, b] = document.querySelectorAll("input"), share = (v, s) => (v - s.min) / (s.max - s.min);
        return map.getContext("2d").getImageData(640 * share(x, a), 640 * (1 - share(y, b)), 1, 1).data[3] > 0;
    }"""
    page.get_by_label("X", exact=True).press("Home")  # so that the ring hides no dot
    for name, wanted in (("7", [True, False]), ("0", [False, True])):
        page.select_option("select", name)
        assert [page.evaluate(painted, end) for end in ends] == wanted and f"class {name}" in page.inner_text("#note")


@pytest.mark.parametrize("count", [26, 80])
def test_many_labels_get_colours_or_a_message(count, browser, tmp_path):
    page = opened(browser, tmp_path, tiny(), (rows(80), torch.arange(80) % count))
    colours = page.locator("#legend li").evaluate_all(
        "(all) => all.map((li) => getComputedStyle(li, '::before').color)"
    )
    assert len(set(colours)) == 26 if count == 26 else "80 different labels" in page.inner_text("#note")


def test_context_fields_have_their_names_and_few_digits(browser, tmp_path):
    context = pd.DataFrame({"dose": 1 / 3 + torch.randn(40).double().numpy(), "age": 40.0 + torch.arange(40).numpy()})
    fit(vae := tiny(decoder="gaussian", context=2), data := (rows(decoder="gaussian"), context))
    page = opened(browser, tmp_path, vae, data)
    dose = page.get_by_label("dose").input_value()
    assert len(dose) <= 6 and page.get_by_label("age").input_value() == "59"
    page.get_by_label("age").fill("70")
    expected = vae.decode(shown(page), [[float(dose), 70]])[0]
    assert list(map(float, cells(page))) == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_table_is_shown_with_its_names_categories_and_dates(browser, tmp_path):
    frame = pd.DataFrame({"kind": [MARKUP, "b"] * 40, "mass": (50 + rows(80, decoder="gaussian")[:, 0]).numpy()})
    frame = frame.astype({"mass": float}).round(1)
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(torch.randint(300, (80,)).numpy(), "D")
    fit(vae := VAE.from_data(frame, latent=2), frame, epochs=10)
    page = opened(browser, tmp_path, shake(vae), (frame, frame.kind))
    assert page.locator("th").all_inner_texts() == ["kind", "mass", "day"]
    for _ in range(5):
        press(page, "Draw")
        row = vae.decode(shown(page)).iloc[0]
        assert cells(page) == [row["kind"], f"{row['mass']:g}", f"{row['day']:%Y-%m-%d}"]


def test_a_colour_model_with_a_grid(browser, tmp_path):
    shape = (3, 16, 16)
    vae = shake(tiny("pyramid", decoder="pixels", net="conv", shape=shape, latent=(5, 4, 4)), 0.02)
    page = opened(browser, tmp_path, vae)
    assert "all 80 latents" in page.inner_text("#status") and page.get_by_role("slider").count() == 5
    page.get_by_label("Draw", exact=True).fill("3")
    page.get_by_label("channel 1").fill("0.5")
    z = torch.tensor(json.loads(page.locator("#settings").text_content())["draws"][2]).reshape(5, 4, 4)
    z[1] += 0.5
    torch.testing.assert_close(canvas(page, shape), vae.decode(z)[0] / 255, atol=0.003, rtol=0)


def test_the_page_says_when_the_runtime_did_not_load(browser, tmp_path):
    page = opened(browser, tmp_path, tiny(shape=SHAPE), cdn=False)
    assert "did not load" in page.inner_text("#status") and page.get_by_role("button", name="Draw").is_disabled()


def test_the_page_says_when_the_runtimes_server_hangs(browser, tmp_path):
    page = browser.new_page()
    page.clock.install()
    page.route(re.compile("^https?:"), lambda route: None)
    page.goto(export.explorer(tiny(), tmp_path / "page.html").as_uri(), wait_until="commit")
    expect(page).to_have_title("Latent space explorer")
    expect(page.locator("output").first).not_to_be_empty()
    page.clock.fast_forward(21_000)
    expect(page.locator("#status")).to_contain_text("no answer in 20 seconds")
