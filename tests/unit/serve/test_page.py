"""The search page in Chromium, against the HTTP application in this process."""

import base64
import re
import shutil
import socket
import threading

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from helpers import synthetic_data
from helpers.workspace import API_KEY, MARKUP

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
DISPATCH_FILE_EVENT = """([type, data]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(data), (character) => character.charCodeAt(0))], "query.png"));
    const EventClass = type == "drop" ? DragEvent : ClipboardEvent;
    document.dispatchEvent(new EventClass(type, {dataTransfer: files, clipboardData: files}));
}"""
PHONE_VIEWPORT = {"width": 375, "height": 700}

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def service_url(app):
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        url = f"http://127.0.0.1:{server_socket.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[server_socket]], daemon=True)
        thread.start()
        yield url
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def browser(service_url):
    """Chromium. It starts after the service, whose setup cannot use `asyncio.run` while Playwright runs its loop."""
    executable = shutil.which("chromium")
    if not executable:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, service_url):
    """The page after its API key was entered. A script error or a request to another host fails the test."""
    script_errors, requested_urls = [], []
    with browser.new_context(viewport=PHONE_VIEWPORT) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: script_errors.append(error))
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(service_url)
        expect(page.get_by_role("status")).to_contain_text("needs its API key")
        page.keyboard.type(f"{API_KEY}\n")
        expect(page.get_by_role("status")).to_contain_text("Search 73 items")
        yield page
    assert script_errors == []
    assert [url for url in requested_urls if not url.startswith((service_url, "data:"))] == []


def test_search_paging_and_similar_items_work_by_keyboard_on_a_phone(page):
    cards = page.get_by_role("listitem")
    page.keyboard.type("a blue bar at the left\n")
    expect(cards).to_have_count(24)
    expect(cards.first).to_contain_text("blue")
    expect(cards.first.locator("img")).to_have_js_property("naturalWidth", 32)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    page.get_by_role("button", name="Show more").press("Enter")
    expect(cards).to_have_count(48)
    cards.first.get_by_role("button").press("Enter")
    expect(page).to_have_url(re.compile(r"\?item=blue"))
    expect(cards.first).to_contain_text("1.000")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("a blue bar at the left")
    page.locator("summary").press("Enter")
    expect(page.locator("#history")).to_contain_text("promoted")


def test_url_restores_the_query_and_markup_is_escaped(page):
    page.get_by_role("searchbox").fill("red")
    page.get_by_label("Texts").check()
    page.get_by_label("label").select_option(MARKUP)
    expect(page.get_by_role("listitem")).to_have_count(1)
    page.goto(page.url)
    expect(page.get_by_role("listitem").locator("p")).to_have_text([MARKUP])
    assert page.title() == "Crossray"
    page.get_by_label("price up to").fill("3")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Nothing passes these filters.")


@pytest.mark.parametrize("event_type", ["drop", "paste"])
def test_dropped_or_pasted_image_is_searched(page, event_type):
    image = base64.b64encode(synthetic_data.draw_bar_image("green", "top", 9999)).decode()
    page.evaluate(DISPATCH_FILE_EVENT, [event_type, image])
    expect(page.get_by_role("listitem").first).to_contain_text("green")


def test_errors_are_shown_in_the_status_line(page):
    page.locator("#file").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"junk"})
    expect(page.get_by_role("status")).to_contain_text("not an image")
    page.context.set_offline(True)
    page.get_by_role("searchbox").press("Enter")
    expect(page.get_by_role("status")).to_contain_text("cannot be reached")


def test_api_reference_loads_without_other_hosts(page, service_url):
    page.set_extra_http_headers({"Authorization": f"Bearer {API_KEY}"})
    page.goto(f"{service_url}/docs")
    expect(page.locator('[data-path="/v1/search/batch"]')).to_be_visible()
