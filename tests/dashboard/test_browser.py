"""The dashboard in Chromium, against a real server and real signers."""

import os
import shutil
import signal
import stat
import sys
from contextlib import ExitStack
from urllib.parse import urlparse

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.answers import answer
from tests.support.processes import eventually

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = '</pre><img src=x onerror="document.title=1"><script>document.title=1</script>'
PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not on the PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def market(site):
    """The key `default`, which is also the worker."""
    site.serve()
    with site.connect() as market:
        market.send("register_worker", queue="default", stake=20 * 10**6)
        yield market


@pytest.fixture
def open_page(browser, site):
    """Opens a link in a new profile. A script's error, a blocked asset or a request to another host fails the test."""
    problems = []

    def open_page(link, **options):
        context = contexts.enter_context(browser.new_context(**options))
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda sent: urlparse(sent.url).hostname in ("127.0.0.1", None) or problems.append(sent.url))
        page.goto(link)
        page.wait_for_url(f"{site.url}/dashboard")
        return page

    with ExitStack() as contexts:
        yield open_page
    assert problems == []


def signer_link(site, *arguments):
    signer = site.start("dashboard", "--no-open", *arguments)
    signer.wait_for("Leave this running")
    return signer.output.split()[0]


def submit(market, payload="question", result="answer", reward="1", kind="ask"):
    job = market.post(kind, payload, reward=reward)
    market.send("claim_job", job=job.id)
    answer(market, job.id, result)
    return job


def sign(page, site):
    page.get_by_role("button", name="Sign and send").click()
    page.wait_for_url(f"{site.url}/dashboard/**")


def test_a_creator_reviews_and_an_arbiter_rules(site, market, open_page):
    jobs = [submit(market, f"question {number}", MARKUP) for number in range(5)]
    page, sent = open_page(signer_link(site)), []
    page.on("request", lambda request: sent.append(request))
    page.locator("#attention").get_by_role("link", name="Review").click()
    payload, result = (page.locator("#case-1 pre").nth(side) for side in (0, 1))
    expect(result).to_have_text(MARKUP)
    assert payload.bounding_box()["y"] == result.bounding_box()["y"]

    page.get_by_role("link", name="Approve: job 1").click()
    expect(page.locator("#instructions pre").last).to_have_text(MARKUP)
    secret = page.evaluate("localStorage.secret")
    sign(page, site)
    for id in (2, 3, 4):
        page.get_by_label(f"Select job {id}").check()
    page.get_by_role("button", name="Dispute selected").click()
    page.get_by_label("Your reason").fill("Not <b>an</b> answer, naïve")
    sign(page, site)
    expect(page.locator(".case")).to_have_count(1)
    to_market = [str(request.all_headers()) + request.url for request in sent if request.url.startswith(site.url)]
    assert to_market and not any(secret in request for request in to_market)

    judge = open_page(signer_link(site, "--key", "operator"))
    judge.get_by_role("link", name="Rule", exact=True).click()
    expect(judge.locator("#case-2 pre")).to_have_text(["question 1", MARKUP, "Not <b>an</b> answer, naïve"])
    judge.get_by_role("link", name="For the worker: job 2").click()
    sign(judge, site)
    judge.get_by_label("Select all").check()
    judge.get_by_role("button", name="Rule for the creators").click()
    sign(judge, site)
    expect(judge.get_by_text("No dispute is waiting")).to_be_visible()
    assert [market.job(job.id).state for job in jobs] == ["completed", "completed", "expired", "expired", "submitted"]


def test_pages_are_live_and_work_by_keyboard(site, market, open_page, tmp_path):
    # A browser that only notes what it was asked to open.
    opener = tmp_path / "opener"
    opener.write_text(f"#!{sys.executable}\nimport sys\nprint('OPEN', sys.argv[1])\n")
    opener.chmod(stat.S_IRWXU)
    signer = site.start("dashboard", env=site.env | {"BROWSER": str(opener)})
    signer.wait_for("OPEN file://")
    page = open_page(signer.output.partition("OPEN ")[2].strip())

    def tab_to(locator):
        eventually(lambda: page.keyboard.press("Tab") or locator.evaluate("it => it === document.activeElement"))

    table = page.locator("#chart-held summary")
    tab_to(table)
    page.keyboard.press("Enter")
    job = submit(market)
    expect(page.locator("#attention")).to_contain_text("1 result to review")
    expect(table).to_be_focused()
    expect(page.locator("#chart-held table")).to_be_visible()

    page.keyboard.press("/")
    page.keyboard.type("ask\n")
    for name, url in (("#1", "**/jobs/1"), ("Approve: job 1", "**/confirm?*")):
        link = page.get_by_role("link", name=name)
        link.wait_for()
        tab_to(link)
        page.keyboard.press("Enter")
        page.wait_for_url(url)
    button = page.get_by_role("button", name="Sign and send")
    expect(button).to_be_enabled()
    tab_to(button)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("Job #1 completed")
    assert market.job(job.id).state == "completed"

    submit(market)
    page.goto(f"{site.url}/dashboard/review")
    page.get_by_label("Select job 2").check()
    expect(page.locator("#pause")).to_have_text("Holding")
    submit(market)
    page.get_by_label("Select job 2").uncheck()
    page.mouse.move(0, 0)
    expect(page.locator(".case")).to_have_count(2)

    os.kill(signer.pid, signal.SIGINT)
    assert signer.wait() in (0, 130) and "Traceback" not in signer.output
    site.processes[0].destroy()
    expect(page.locator("#pause")).to_have_text("Offline")


def test_every_page_fits_a_phone_in_both_themes(site, market, open_page):
    submit(market, "w" * 5000, {"long": "x" * 500}, reward="123.456789", kind="k" * 64)
    task = market.auction("t" * 64, "scene", price="1", bidding=3600)
    market.send("place_bid", task=task.id, price=5)
    link = site.run("dashboard", "--read-only").stdout.strip()
    page = open_page(link, viewport={"width": 360, "height": 740}, color_scheme="dark")
    paths = ["", "/jobs", "/jobs/1", "/tasks", "/tasks/1", "/workers", "/creators", f"/keys/{market.address}"]
    for path in [*paths, "/search?q=1", "/review"]:
        assert page.goto(f"{site.url}/dashboard{path}").ok
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
    expect(page.get_by_text("This session only reads")).to_be_visible()

    def brightness():
        return int(page.evaluate(r"getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]"))

    assert brightness() < 50
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    assert brightness() > 200
