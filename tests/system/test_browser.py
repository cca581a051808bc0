"""The playground and the HTML report, in headless Chromium.

Set the environment variable SCREENSHOTS to a directory to save a screenshot of each page.
"""

import json
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from dragoman.analysis.dataset import AnalysisDataset
from load.support.monitoring import get_metric_total
from support.helpers import INJECTION_TEXT, write_lines

pytestmark = pytest.mark.system

PHONE_OPTIONS = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
DESKTOP_OPTIONS = {"viewport": {"width": 1200, "height": 720}}
MAX_TAB_PRESSES = 20
CROSS_ORIGIN_SCRIPT = """async (url) => {
    const post = {method: "POST", body: '{"texts": ["Yes."]}'};
    const headers = {"Content-Type": "application/json"};
    const results = await Promise.allSettled([
        fetch(url + "/v1/translate", {...post, headers}),
        fetch(url + "/v1/translate", {...post, headers, mode: "no-cors"}),
        fetch(url + "/v1/models"),
    ]);
    return results.map((result) => result.value?.ok ?? false);
}"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_page(browser, request):
    """A function that opens a URL.

    The test fails on a script error, a dialog, a CSP violation, or a request outside that URL.
    """
    errors = []
    pages = []

    def open_page(url, **options):
        def check_console_message(message):
            if "Content Security" in message.text:
                errors.append(message.text)

        def check_request(page_request):
            if not page_request.url.startswith((url, "data:")):
                errors.append(page_request.url)

        page = browser.new_page(**options or DESKTOP_OPTIONS)
        pages.append(page)
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("console", check_console_message)
        page.on("request", check_request)
        page.goto(url)
        return page

    yield open_page
    for page in pages:
        if directory := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(directory, f"{request.node.name}.png"), full_page=True)
        page.close()
    assert errors == []


def enter_text(page, text):
    """Type `text` into the playground, and wait until its translation is displayed."""
    page.get_by_label("Text", exact=True).fill(text)
    expect(page.locator(".source").first).to_have_js_property("textContent", text)


def locate_card(page, model_name):
    return page.locator("article", has=page.get_by_role("heading", name=model_name))


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth") > page.viewport_size["width"]


def test_playground_shows_each_model_and_aligns_on_hover(open_page, server, remote_client):
    text = "😀 Good morning! 😀 The dog runs."
    page = open_page(server.url)
    enter_text(page, text)

    expect(page.locator("article h2")).to_have_text(["fixed-vector", "attention", "transformer"])
    expected = remote_client.translate(text, model="attention", alignment=True).translations[0]
    card = locate_card(page, "attention")
    expect(card.locator(".output")).to_have_text(expected.text)
    expect(card.locator(".score")).to_have_text(f"{expected.log_probability:.2f}")
    card.get_by_text("Hund").hover()
    expect(page.locator(".highlighted")).to_have_text(["Hund", "dog"])


def test_playground_sends_its_settings_and_shows_errors(open_page, server):
    page = open_page(server.url)
    page.get_by_label("Beam size").fill("12")
    expect(page.locator(".search").first).to_contain_text("beam, size 12")
    page.get_by_label("Beam size").fill("0")
    expect(page.get_by_role("status")).to_contain_text("Beam size:")
    for strategy in "greedy", "sample", "mbr":
        page.get_by_label("Strategy").select_option(strategy)
        expect(page.locator(".search").first).to_contain_text(strategy)
    page.get_by_label("Raw").check()
    page.get_by_label("Text", exact=True).fill("word " * 600)
    expect(page.get_by_role("status")).to_contain_text("601 tokens")
    page.get_by_label("Strategy").select_option("exact")
    enter_text(page, AnalysisDataset.load_demo().sources[16])
    expect(locate_card(page, "fixed-vector").locator(".flags")).to_contain_text("empty")


def test_playground_alignment_is_keyboard_accessible(open_page, server):
    page = open_page(server.url)
    enter_text(page, "The dog runs.")

    for _ in range(MAX_TAB_PRESSES):
        page.keyboard.press("Tab")
        if page.locator(".output:focus").count():
            break
    page.keyboard.press("ArrowRight")

    expect(locate_card(page, "attention").locator(".link")).to_contain_text("Hund ← dog")


def test_playground_fits_a_phone_and_aligns_on_tap(open_page, server):
    page = open_page(server.url, **PHONE_OPTIONS)
    enter_text(page, "The dog runs to https://example.org/" + "long" * 30)

    locate_card(page, "transformer").locator(".output").get_by_text("Hund").tap()

    expect(page.locator(".highlighted")).to_have_text(["Hund", "dog"])
    assert not has_horizontal_overflow(page)


def test_playground_snippets_run_and_escape_the_text(open_page, server, tmp_path):
    permissions = ["clipboard-read", "clipboard-write"]
    page = open_page(server.url, permissions=permissions, **DESKTOP_OPTIONS)
    enter_text(page, INJECTION_TEXT + ' $(touch ran) \\ """')
    expected_texts = page.locator(".output").all_text_contents()

    def run_snippet(button_label, interpreter):
        page.get_by_role("button", name=button_label).click()
        expect(page.get_by_role("status")).to_have_text("Copied.")
        code = page.evaluate("navigator.clipboard.readText()")
        return subprocess.check_output([interpreter, "-c", code], cwd=tmp_path, text=True)

    arms = json.loads(run_snippet("Copy as grpcurl", "sh"))["arms"]
    assert [arm["response"]["translations"][0]["text"] for arm in arms] == expected_texts
    python_output = run_snippet("Copy as Python", sys.executable)
    assert all(text in python_output for text in expected_texts)
    assert list(tmp_path.iterdir()) == []
    assert page.locator("main img").all() == []


def test_gateway_rejects_cross_origin_requests(browser, server, tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    other_site = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=other_site.serve_forever, daemon=True).start()
    initial_request_count = get_metric_total(server, "requests_total")
    page = browser.new_page()
    page.goto(f"http://127.0.0.1:{other_site.server_port}")

    successes = page.evaluate(CROSS_ORIGIN_SCRIPT, server.url)

    other_site.shutdown()
    assert successes == [False, False, False]
    assert get_metric_total(server, "requests_total") == initial_request_count


@pytest.mark.parametrize("page_options", [DESKTOP_OPTIONS, PHONE_OPTIONS], ids=["desktop", "phone"])
def test_report_is_self_contained_and_escapes_text(
    open_page, run_cli, server, remote_client, tmp_path, page_options
):
    sources = [*AnalysisDataset.load_demo().sources, INJECTION_TEXT]
    translations = remote_client.translate(sources, model="ensemble").translations
    references = [translation.text for translation in translations]
    source_path = write_lines(tmp_path / "en", sources)
    reference_path = write_lines(tmp_path / "de", references)
    report_path = tmp_path / "report.html"
    flags = ["--source", source_path, "--reference", reference_path, "--beam-sizes=1,4"]
    flags += ["--arm=fixed-vector", "--arm=attention", f"--system=_$<b>x={reference_path}"]
    run_cli("compare", *flags, "--server", server.address, "--report", report_path)

    page = open_page(report_path.as_uri(), **page_options)

    image_widths = page.evaluate("[...document.images].map((image) => image.naturalWidth)")
    assert len(image_widths) == 4  # Plots by length and by beam size, and two heat maps.
    assert all(image_widths)
    expect(page.get_by_text("<img src=x onerror=alert(1)>").first).to_be_visible()
    expect(page.get_by_text("530M target pieces")).to_be_visible()
    assert page.locator("mark").count()
    assert not page.locator("b").count()
    assert not has_horizontal_overflow(page)
