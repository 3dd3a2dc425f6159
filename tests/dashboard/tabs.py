"""The few things that both browsers can be told to do, so that one test runs in each."""

import json
from contextlib import suppress

from playwright.sync_api import Error

from tests.support.processes import eventually


class Tab:
    """A subclass has `goto`, `resize` and `evaluate`, which gives None if the script throws or its page goes away."""

    def wait_for(self, expression):
        eventually(lambda: self.evaluate(f"document.readyState === 'complete' && ({expression})"), timeout=20)

    def each(self, selector, expression):
        """The value of `expression` for each element `it`."""
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(it => {expression})")

    def texts(self, selector):
        return [" ".join(text.split()) for text in self.each(selector, "it.innerText") or ()]

    def text(self, selector="main"):
        return " ".join(self.texts(selector))

    def expect(self, selector, text):
        with suppress(AssertionError):
            eventually(lambda: text in self.text(selector), timeout=20)
        assert text in self.text(selector)

    def click(self, selector):
        found = f"document.querySelector({json.dumps(selector + ':not(:disabled)')})"
        self.wait_for(found + " !== null")
        self.evaluate(f"{found}.click()")

    def follow(self, selector):
        """Click, and wait for the page that this leads to."""
        self.evaluate("window.isLeft = true")
        self.click(selector)
        self.wait_for("!window.isLeft")

    def fill(self, selector, text):
        self.wait_for(f"document.querySelector({json.dumps(selector)}) !== null")
        self.each(selector, f"(it.value = {json.dumps(text)}, it.dispatchEvent(new Event('input', {{bubbles: true}})))")

    def log_in(self, harness, name):
        code = harness.ask_for_link(name, signs=True).json()["code"]
        self.goto(f"{harness.url}/login#{code}")
        harness.grant_offered(name, code)
        self.wait_for(f"main.dataset.account === '{harness.address(name)}'")


class ChromiumTab(Tab):
    def __init__(self, page):
        self.page, self.goto = page, page.goto

    def resize(self, width, height):
        self.page.set_viewport_size({"width": width, "height": height})

    def evaluate(self, expression):
        with suppress(Error):
            return self.page.evaluate(expression)
