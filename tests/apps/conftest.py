import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a URL in a new browser context.

    A request to any other URL, or an uncaught script error, fails the test.
    """
    pages, errors = [], []

    def open_url(base_url, width=1280):
        pages.append(page := browser.new_page(viewport={"width": width, "height": 1000}))
        page.route(
            lambda url: not url.startswith((base_url, "data:", "blob:")),
            lambda route: (errors.append(route.request.url), route.abort()),
        )
        page.on("pageerror", errors.append)
        page.goto(base_url)
        return page

    yield open_url
    for page in pages:
        page.close()
    assert errors == []
