import os
import shutil

import pytest
from pages import CORPUS, TINY, Run
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="session")
def browser():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.fail("these tests need chromium on PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser):
    """Opens a report, and fails the test if the page fetches anything, logs anything, or opens a dialog."""
    context = browser.new_context(viewport={"width": 1280, "height": 900}, offline=True)
    context.set_default_timeout(20_000)
    faults = []

    def show(path, ready="true"):
        page = context.new_page()
        page.on("request", lambda sent: sent.url.startswith((path.as_uri(), "data:")) or faults.append(sent.url))
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        if ready == "true":
            page.on("console", lambda message: faults.append(message.text))
            page.on("pageerror", lambda error: faults.append(error.stack))
        page.goto(path.as_uri())
        assert page.wait_for_selector("body[data-ready]").get_attribute("data-ready") == ready, faults
        return page

    yield show
    context.close()
    assert faults == []


@pytest.fixture(scope="session")
def sweep(tmp_path_factory):
    flags = ["--by", "domain", "--mode", "mask", "--scope", "token", "--confirm", 2]
    return Run(tmp_path_factory.mktemp("sweep") / "out", "sweep", "--model", TINY, "--input", CORPUS, *flags)
