import os
import shutil

import pytest
from pages import CORPUS, ROOT, TINY, Run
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
    contexts, faults = [], []

    def show(path, fragment="", ready="true", size=(1280, 900), **options):
        viewport, permissions = {"width": size[0], "height": size[1]}, ["clipboard-read", "clipboard-write"]
        contexts.append(browser.new_context(viewport=viewport, offline=True, permissions=permissions, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("request", lambda sent: sent.url.startswith((path.as_uri(), "data:")) or faults.append(sent.url))
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        if ready == "true":
            page.on("console", lambda message: faults.append(message.text))
            page.on("pageerror", lambda error: faults.append(error.stack))
        page.goto(path.as_uri() + fragment)
        assert page.wait_for_selector("body[data-ready]").get_attribute("data-ready") == ready, faults
        return page

    yield show
    for context in contexts:
        context.close()
    assert faults == []


def run_job(tmp_path_factory, job, flags):
    return Run(tmp_path_factory.mktemp(job) / "out", job, "--model", TINY, "--input", CORPUS, *flags.split())


@pytest.fixture(scope="session")
def sweep(tmp_path_factory):
    """Every figure is exact, and two cells have both scopes."""
    return run_job(tmp_path_factory, "sweep", "--by domain --mode mask --scope token --confirm 2")


@pytest.fixture(scope="session")
def sampled(tmp_path_factory):
    """The samples are so small that some cells have none in a domain, and others are far from their exact figures."""
    return run_job(tmp_path_factory, "sweep", "--by domain --mode mask --scope token --samples 4 --confirm 6")


@pytest.fixture(scope="session")
def estimated(tmp_path_factory):
    return run_job(tmp_path_factory, "sweep", "--by domain --mode mask --method gradient --audit 8")


@pytest.fixture(scope="session")
def scored(tmp_path_factory):
    """Its text takes three pages, and its ablation leaves some slots empty."""
    probes = "--probe ablate --set ablate.cells=1:2 --set ablate.mode=route-around --probe route-dump"
    return run_job(tmp_path_factory, "score", probes)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    flags = ["--input", ROOT / "examples/prompts.jsonl", "--max-tokens", 24, "--ignore-eos"]
    return Run(tmp_path_factory.mktemp("reference") / "out", "record", "--model", TINY, *flags)


@pytest.fixture(scope="session")
def faulty(tmp_path_factory, reference):
    flags = ["--follow", reference.path, "--probe", "ablate", "--set", "ablate.cells=1:4"]
    return Run(tmp_path_factory.mktemp("faulty") / "out", "record", "--model", TINY, *flags)


@pytest.fixture(scope="session")
def explained(tmp_path_factory, reference, faulty):
    return Run(tmp_path_factory.mktemp("explain") / "out", "explain", reference.path, faulty.path)
