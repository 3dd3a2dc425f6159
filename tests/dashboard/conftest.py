import shutil
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from urllib.parse import urlparse

import pytest
from playwright.sync_api import expect, sync_playwright

from piecework.testing import Sandbox
from tests.dashboard.firefox import running_firefox
from tests.dashboard.harness import Harness
from tests.dashboard.tabs import ChromiumTab

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # A name for this machine that a browser does not take for a secure context.
    "--host-resolver-rules=MAP market.test 127.0.0.1",
]
OWN_HOSTS = ("127.0.0.1", "market.test", None)
PATIENCE_MS = 20_000

_running = ExitStack()


@cache
def _playwright():
    expect.set_options(timeout=PATIENCE_MS)
    _running.callback(_playwright.cache_clear)
    return _running.enter_context(sync_playwright())


def _program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not on the PATH")


@cache
def _chromium():
    path = _program("chromium", "chromium-browser")
    _running.callback(_chromium.cache_clear)
    # Playwright turns the back-forward cache off, though every user has it on.
    options = {"args": FLAGS, "ignore_default_args": ["--disable-back-forward-cache"]}
    return _running.enter_context(_playwright().chromium.launch(executable_path=path, **options))


@cache
def _firefox():
    _running.callback(_firefox.cache_clear)
    return _running.enter_context(running_firefox(_program("firefox-esr", "firefox")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    """Each browser serves all of this folder. Playwright has to stop after that, as it keeps an event loop running."""
    try:
        return (yield)
    finally:
        if nextitem is None or nextitem.path.parent != Path(__file__).parent:
            _running.close()


@pytest.fixture
def firefox():
    """Opens a tab. All of them share one profile."""
    with ExitStack() as tabs:
        yield lambda: tabs.enter_context(closing(_firefox()()))


@pytest.fixture(params=["chromium", "firefox"])
def tab(request, new_page, firefox):
    return firefox() if request.param == "firefox" else ChromiumTab(new_page())


@pytest.fixture
def new_page():
    """Opens a page in a new profile. A script's error, a blocked asset or a request to another host fails the test."""
    problems = []

    def new_page(**options):
        context = contexts.enter_context(_chromium().new_context(**options))
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda failure: problems.append(failure.error))
        context.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        context.on("request", lambda sent: urlparse(sent.url).hostname in OWN_HOSTS or problems.append(sent.url))
        return context.new_page()

    with ExitStack() as contexts:
        yield new_page
    assert problems == []


@pytest.fixture
def harness(new_page):
    with Sandbox() as box, ExitStack() as cleanup:
        yield Harness(box, cleanup, new_page)
