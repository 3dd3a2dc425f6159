"""Steps that the tests of deciding in a browser share."""

from playwright.sync_api import expect

from tests.support.processes import eventually

PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


def press(page, name):
    button = page.get_by_role("button", name=name, exact=True)
    button.wait_for()
    # A button is there a moment before the script that listens to it.
    eventually(lambda: page.evaluate("document.readyState") == "complete")
    button.click()


def sign(page, outcome):
    press(page, "Sign and send")
    expect(page.locator("#notice")).to_contain_text(outcome)


def states(harness):
    return [job["state"] for job in harness.box.snapshot()["jobs"].values()]


def tick(page, *ids):
    for id in ids:
        page.get_by_label(f"Select job {id}", exact=True).check()


def ticked(page):
    return page.evaluate("[...document.querySelectorAll('.case:has(:checked) h2 a')].map(link => link.textContent)")


def go_back(page):
    """Playwright's own `go_back` waits for a load, and a page from the back-forward cache has none."""
    page.evaluate("setTimeout(() => history.back())")


def submit_many(harness, count):
    for _ in range(count):
        harness.submitted()


def paid(harness):
    return [id for id, state in enumerate(states(harness), 1) if state == "completed"]
