"""What the pages of a busy market say, in Chromium and in Firefox."""

from contextlib import ExitStack, closing
from urllib.parse import quote, unquote

import pytest

from piecework.protocol.keys import short
from piecework.testing import Sandbox
from tests.dashboard.busy_market import DIFFERENCES, FILE_NAME, LINK, MARKUP, SVG, BusyMarket
from tests.dashboard.harness import Harness
from tests.support.processes import Site

LISTS = ["", "/runs", "/jobs", "/tasks", "/schedules", "/kinds", "/workers", "/creators", "/members", "/review"]
# What reaches past the side of the screen, or is wider than its own box. A long kind in a list ends in dots.
CLIPPED = """[...document.querySelectorAll("header *, main *")].filter((it) => {
    const box = it.getBoundingClientRect();
    if (!box.width || it.closest("svg, pre, .unseen, details:not([open]), td.name")) return false;
    const isCut = getComputedStyle(it).overflowX !== "visible" && it.scrollWidth > it.clientWidth + 1;
    return box.left < 0 || box.right > document.documentElement.clientWidth + 1 || (isCut && !it.matches("input"));
}).map((it) => it.outerHTML.slice(0, 100))"""


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    with Sandbox() as box, ExitStack() as cleanup, closing(Site(tmp_path_factory.mktemp("busy"))) as site:
        yield BusyMarket(Harness(box, cleanup), site)


@pytest.fixture
def visit(market, tab):
    """Opens a page as `alice`, and returns its text."""

    def visit(path, selector="main"):
        tab.goto(market.harness.url + path)
        return tab.text(selector)

    tab.log_in(market.harness, "alice")
    return visit


def test_evidence_can_be_judged_on_the_page(market, tab, visit):
    visit("/review")
    case = {name: f"#case-{id}" for name, id in market.jobs.items()}
    assert len(tab.texts(".case")) == len(tab.texts(".case:has(figure:last-child :is(pre, img, audio))")) == 25
    assert '"name": "customer 79"' in tab.text(case["json"]) and "line 260" in tab.text(case["lines"])
    assert "naïve text" in tab.text(case["bytes"])
    tab.each(f"{case['image']} img", "it.scrollIntoView()")
    tab.wait_for(f"document.querySelector('{case['image']} img').naturalWidth === 40")
    tab.wait_for("document.querySelector('audio').duration === 2 && document.querySelector('video').videoWidth === 32")
    tab.follow(f"{case['large 0']} .cut a")
    tab.follow(".pager a[href*='at=']:not([rel])")
    assert tab.text("pre").endswith("word the end") and "That is the end" in tab.text()

    for name, (_, removed, added) in DIFFERENCES.items():
        verdict = visit(f"/tasks/{market.tasks[name]}", "#results h2 .aside")
        lines = [tab.texts(f".diff .{change} > :last-child") for change in ("removed", "added")]
        assert (verdict, lines) == ("2 different answers" if removed else "All 3 agree", [removed, added]), name


def test_a_download_has_the_right_name_and_is_never_a_page(market):
    alice, jobs = market.harness.visitor("alice"), market.jobs
    types = {"image": "image/png", "audio": "audio/wav"}
    ends = {"image": "png", "audio": "wav", "json": "json", "bytes": "txt", "svg": "txt"}
    files = {f"{jobs[name]}/results": (f"job-{jobs[name]}-result.{end}", types.get(name)) for name, end in ends.items()}
    files[f"{jobs['files']}/payloads?piece=1"] = (FILE_NAME, None)
    for path, (name, content_type) in files.items():
        headers = alice.get(f"/files/jobs/{path}").headers
        assert unquote(headers["content-disposition"]) == f"attachment; filename*=UTF-8''{name}"
        assert headers["content-type"] == (content_type or "application/octet-stream")
        assert headers["x-content-type-options"] == "nosniff" and "sandbox" in headers["content-security-policy"]


def test_pages_say_why_work_waits_and_how_it_ended(market, tab, visit):
    jobs = market.jobs
    assert "rows.txt running" in market.halfway and "0 of 20 done" in market.halfway
    assert "No worker for wordcount is online in queue default. Those online take word-count," in visit("")
    assert "Completed 17 Failed 8" in tab.text("#states")
    assert "16 of 20 done, 4 failed 0.16 CR" in tab.text("#runs")
    visit("/search?q=rows")
    tab.follow(".runs a")
    assert "4 items: " in tab.text("#failures") and "no such column" in tab.text("#failures")
    tab.follow("#failures a")
    assert "Failed after 1 attempt" in tab.text("#status")
    visit("/search?q=word-count")
    assert tab.texts("tbody .badge").count("completed") == 8

    assert visit(f"/jobs/{jobs['timed out']}", "figcaption").endswith("Error from w1, on attempt 1")
    assert "Timed out after 2 attempts" in tab.text("#status") and "longer --timeout" in tab.text("#status")
    assert "Attempt 1: w1 failed, and gave it back. Attempt 2: w2 missed the deadline." in tab.text("#status")
    visit("/jobs?state=expired")
    assert set(tab.texts("tbody .badge")) == {"failed", "timed out", "lost a dispute", "dispute lapsed"}
    assert "Too few bids" in visit(f"/tasks/{market.tasks['no bids']}", "#status")
    assert "Its deadline is in 1h 59m. 40%" in visit(f"/jobs/{jobs['running']}", "#status")
    assert "first line" in tab.text("#log") and f"#{jobs['later']} waits for others" in tab.text()


def test_records_show_who_is_online_each_loss_and_every_dispute(market, tab, visit):
    harness, jobs = market.harness, market.jobs
    visit("/workers")
    rows = dict(zip(tab.texts("tbody th"), tab.texts("tbody tr"), strict=True))
    assert sorted(rows) == ["w1", "w2", "w3"] and "online for a1" in rows["w1"] and "offline seen" in rows["w2"]
    assert "75% 1 lost, 1 open, 1 lapsed" in rows["w3"] and rows["w3"].endswith("3.8 CR 16.2 CR of 16.2")
    assert "100% 2 of 2 0 0 1 1" in visit("/creators")
    assert f"#{jobs['lost']} ask the creator lost a dispute" in visit(f"/keys/{harness.address('judge')}", "#rulings")

    for text in ("w3", short(harness.address("w3"))):
        visit("/jobs?state=expired")
        tab.fill("[name=worker]", text)
        tab.follow(".filters button")
        assert tab.texts("tbody th") == [f"#{jobs['lost']}", f"#{jobs['lapsed']}"]
    assert "No kind is called “word count”" in visit("/jobs?kind=word+count")
    assert "Back to the overview" in visit("/no/such/page")

    tab.log_in(harness, "w3")
    assert (
        "Today 0 0.495 CR 1.8 CR" in visit("/keys/w3", "#earnings") and "Last 30 days 0 0.495 CR 3.8 CR" in tab.text()
    )
    assert tab.texts("#losses tbody th") == [f"#{jobs['taken over']} ask", f"#{jobs['lost']} ask"]
    tab.follow("#losses tbody a")
    assert "You were slashed" in tab.text("#timeline") and "went to w1" in tab.text("#status")


def test_every_page_fits_a_phone_and_shows_what_strangers_wrote_as_text(market, tab, visit):
    jobs = market.jobs
    written = {
        f"/run?creator={market.harness.address('alice')}&id=odd": MARKUP,
        f"/jobs/{jobs['failed']}": MARKUP,
        f"/jobs/{jobs['lost']}": MARKUP,
        f"/jobs/{jobs['running']}": MARKUP,
        f"/jobs/{jobs['mistyped']}": SVG[:60],
        f"/jobs/{jobs['files']}": FILE_NAME,
        f"/read/jobs/{jobs['files']}/payloads?piece=1": MARKUP,
        f"/read/jobs/{jobs['svg']}/results": SVG,
        f"/tasks/{market.tasks['markup']}": SVG,
        f"/search?q={quote(SVG[:70])}": SVG[:70],
        "/keys/alice": MARKUP,
        "/keys/w1": MARKUP[:60],
        "/kinds/ask": LINK,
    }
    tab.resize(360, 740)
    for path, text in (dict.fromkeys(LISTS, "") | written).items():
        assert text in visit(path) and tab.text("#sections"), path
        assert tab.evaluate("'ran' in window || !!document.querySelector('.injected, [onfocus]')") is False, path
        assert tab.evaluate(CLIPPED) == [], path
