"""Deciding in a browser: what is signed, and what happens when something fails."""

import dataclasses

from base58 import b58encode
from playwright.sync_api import expect

from piecework.protocol.keys import Key, short
from piecework.protocol.limits import HOUR, MINUTE
from tests.dashboard.steps import PHONE, go_back, paid, press, sign, states, submit_many, tick, ticked
from tests.dashboard.tabs import ChromiumTab
from tests.support.processes import eventually

MARKUP = '</pre><img src=x onerror="document.title=1"><script>document.title=1</script>'


def test_a_creator_reviews_and_an_arbiter_rules(harness):
    for number in range(5):
        harness.submitted(f"question {number}", MARKUP)
    page = harness.page("alice", "/review")
    expect(page.locator("#case-1 pre").last).to_have_text(MARKUP)
    press(page, "Approve: job 1")
    expect(page.get_by_role("dialog")).to_contain_text("This pays 1 CR")
    sign(page, "Approved job #1.")
    tick(page, 2, 3, 4)
    press(page, "Dispute selected")
    page.get_by_label("Your reason").fill("Not <b>an</b> answer, naïve a/b")
    sign(page, "Disputed jobs #4, #3, #2.")
    expect(page.locator(".case")).to_have_count(1)

    judge = harness.page("judge", "/review")
    expect(judge.locator("#case-2 pre")).to_have_text(["question 1", MARKUP, "Not <b>an</b> answer, naïve a/b"])
    press(judge, "For the worker: job 2")
    sign(judge, "Voted for the worker on job #2.")
    expect(judge.locator(".case")).to_have_count(2)
    judge.get_by_label("Select all").check()
    press(judge, "Rule for the creators")
    sign(judge, "Voted for the creator on jobs #4, #3.")
    expect(judge.get_by_text("No dispute is waiting")).to_be_visible()
    assert states(harness) == ["completed", "completed", "expired", "expired", "submitted"]


def test_ticks_stay_on_their_jobs_when_results_arrive_and_the_reader_comes_back(harness):
    submit_many(harness, 5)
    page = harness.page("alice")
    # Chromium keeps a page only until it has fetched something, which a page that is hidden does not do.
    page.add_init_script("Object.defineProperty(document, 'hidden', {value: true})")
    page.goto(f"{harness.url}/review")
    tick(page, 5, 4, 2)
    for count, is_from_cache in ((7, True), (9, False)):
        page.evaluate("window.isKept = true")
        page.get_by_role("link", name="#4").click()
        page.wait_for_url("**/jobs/4")
        submit_many(harness, 2)
        go_back(page)
        expect(page.locator(".case")).to_have_count(count)
        expect(page.locator("#selected")).to_have_text("3 selected")
        assert (ticked(page), page.evaluate("'isKept' in window")) == (["#5", "#4", "#2"], is_from_cache)
    press(page, "Approve selected")
    sign(page, "Approved jobs #5, #4, #2.")
    assert paid(harness) == [2, 4, 5]


def test_logging_out_revokes_a_key_that_no_script_could_export_and_back_signs_nothing(harness):
    harness.submitted()
    page = harness.page("alice", "/review")
    exported = """async () => {
        const keys = await import(new URL("key.js", document.querySelector("[type=module]").src));
        const { privateKey } = await keys.loadKey(main.dataset.market);
        const refusal = await crypto.subtle.exportKey("pkcs8", privateKey).catch((error) => error.name);
        return [refusal, keys.base58(Uint8Array.from({ length: 32 }, (_, index) => index < 2 ? 0 : index))];
    }"""
    assert page.evaluate(exported) == ["InvalidAccessError", b58encode(bytes([0, 0, *range(2, 32)])).decode()]
    other_tab = page.context.new_page()
    other_tab.add_init_script("Object.defineProperty(document, 'hidden', {value: true})")
    other_tab.goto(f"{harness.url}/review")
    press(other_tab, "Approve: job 1")

    page.goto(f"{harness.url}/jobs/1")
    press(page, "Log out")
    expect(page.get_by_role("heading", name="Log in")).to_be_visible()
    assert [grant.revoked for grant in harness.alice.grants()] == [True]
    for path in ("/jobs/1", "/review"):
        go_back(page)
        expect(page).to_have_url(harness.url + path)
        expect(page.get_by_role("heading", name="Log in")).to_be_visible()
    press(other_tab, "Sign and send")
    expect(other_tab.get_by_role("alert")).to_contain_text("no longer has the key")
    assert states(harness) == ["submitted"]


def test_a_signature_on_its_way_cannot_be_cancelled_and_its_outcome_is_told_on_any_page(harness):
    harness.submitted()
    page, held = harness.page("alice", "/review"), []
    page.route("**/v1/transactions", lambda route: held.append(route.request.post_data_json))
    press(page, "Approve: job 1")
    with page.expect_request("**/v1/transactions"):
        press(page, "Sign and send")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Close")).to_be_disabled()
    page.goto(f"{harness.url}/jobs")
    expect(page.locator("#notice")).to_contain_text("job #1 was signed and sent, and has no answer yet")
    harness.guest().request("POST", "/v1/transactions", json=held[0])
    expect(page.locator("#notice")).to_contain_text("Approved job #1.")


def test_a_dispute_that_cannot_be_sent_keeps_its_reason_and_counts_once(harness):
    harness.submitted()
    page, sent = harness.page("alice", "/review"), []
    press(page, "Dispute: job 1")
    page.get_by_label("Your reason").fill("Wrong language")
    harness.stop_server()
    press(page, "Sign and send")
    expect(page.get_by_role("alert")).to_contain_text("nothing was signed")
    press(page, "Go back")
    press(page, "Approve: job 1")
    expect(page.locator("#notice")).to_contain_text("The market did not answer")
    expect(page.locator("#pause")).to_have_text("Offline")

    harness.start_server(harness.port)
    page.reload()
    page.route("**/v1/transactions", lambda route: (sent.append(route.request.post_data), route.abort()))
    press(page, "Dispute: job 1")
    expect(page.get_by_label("Your reason")).to_have_value("Wrong language")
    press(page, "Sign and send")
    expect(page.get_by_role("alert")).to_contain_text("may or may not")
    press(page, "Send again")
    expect(page.get_by_role("alert")).to_contain_text("may or may not")
    assert sent[0] == sent[1]
    harness.box.advance(ms=2 * MINUTE)
    expect(page.get_by_role("alert")).to_contain_text("never reached the market")

    page.route("**/v1/transactions", lambda route: (route.fetch(), route.abort()))
    sign(page, "Disputed job #1.")
    assert "Wrong language" in harness.visitor("judge").read("/review")


def test_a_tab_follows_a_second_login_a_restart_and_the_end_of_its_grant(harness):
    harness.submitted()
    engine = harness.node.service().engine
    engine.settings = dataclasses.replace(engine.settings, public=True)
    page = harness.page("bob", "/review")
    press(page, "Live")
    key = harness.log_in(page.context.new_page(), "alice")
    expect(page.locator("#main")).to_have_attribute("data-account", harness.address("alice"))
    expect(page.locator(".case")).to_have_count(1)
    assert [grant.revoked for grant in harness.client("bob").grants()] == [True]

    page.goto(f"{harness.url}/jobs/1")
    harness.stop_server()
    harness.start_server(harness.port)
    press(page, "Approve: job 1")
    sign(page, "Approved job #1.")
    expect(page.locator("#rights")).to_contain_text("can spend 99 CR more")

    page.context.pages[1].close()
    harness.box.advance(ms=12 * HOUR + 1)
    expect(page.locator("#notice")).to_contain_text(f"{short(key)} has expired")
    expect(page.get_by_text("Reading as a guest")).to_be_visible()


def test_a_used_link_names_who_came_first_and_a_fresh_one_works_in_the_same_tab(harness):
    code, first = harness.ask_for_link("alice", signs=True).json()["code"], Key.generate()
    assert harness.guest().post("/login", data={"code": code, "token": harness.token(first)}).status_code == 202
    page = harness.new_page()
    page.goto(f"{harness.url}/login#{code}")
    expect(page.locator("#why")).to_contain_text(f"piecework revoke {first.address}")
    expect(page.get_by_text(f"piecework dashboard --url {harness.listener.url}")).to_be_visible()
    harness.log_in(page, "alice")

    plain = f"http://market.test:{harness.port}/dashboard"
    page.goto(f"{plain}/login#{harness.ask_for_link('alice', signs=True).json()['code']}")
    expect(page.locator("#why")).to_contain_text("plain HTTP")
    expect(page.get_by_text("--read-only")).to_be_visible()
    page.goto(f"{plain}/login#{harness.ask_for_link('alice').json()['code']}")
    expect(page.locator("#rights")).to_have_text("This session only reads.")


def test_an_open_overview_follows_the_first_job_and_names_the_span_that_its_charts_have(harness):
    page = harness.new_page()
    page.goto(f"{harness.url}/login#{harness.ask_for_link('alice').json()['code']}")
    expect(page.locator("#first-steps")).to_contain_text("piecework worker --kind wc")
    harness.submitted()
    for span in ("10m", "1h"):
        expect(page.locator(".spans [aria-current]")).to_have_text(span)
        expect(page.locator(".axis > :first-child")).to_have_text([f"{span} ago"] * 4)
        harness.box.advance(ms=11 * MINUTE)
    expect(page.locator("#first-steps")).to_have_count(0)


def test_a_busy_list_keeps_the_place_and_the_ticks_and_approves_as_many_as_it_says(harness):
    submit_many(harness, 40)
    page = harness.page("alice", "/review?before=16")

    def top(id):
        """None while the job is not on the page."""
        tops = ChromiumTab(page).each(f"#case-{id}", "Math.round(it.getBoundingClientRect().top)")
        return tops[0] if tops else None

    tick(page, 9, 8)
    press(page, "Approve: job 7")
    was = top(8)
    press(page, "Go back")
    press(page, "Approve: job 7")
    sign(page, "Approved job #7.")
    expect(page.locator("#case-7")).to_have_count(0)
    assert (ticked(page), top(8) - was, page.url.endswith("before=16")) == (["#9", "#8"], 0, True)

    page.goto(f"{harness.url}/review")
    tick(page, 20)
    was = top(20)
    page.get_by_role("link", name="#20").click()
    page.wait_for_url("**/jobs/20")
    submit_many(harness, 26)
    go_back(page)
    # The new results push job 20 off the first page, so the page that starts where the old one did is fetched.
    ChromiumTab(page).wait_for("location.search === '?before=41'")
    eventually(lambda: top(20) in range(was - 1, was + 2))
    assert ticked(page) == ["#20"]

    harness.submitted()
    expect(page.locator("#pause")).to_have_text("Holding")
    press(page, "Approve all 65")
    expect(page.get_by_role("dialog").get_by_role("heading")).to_have_text("Approve 65 jobs")
    sign(page, "Approved 65 jobs.")
    assert paid(harness) == list(range(1, 67))


def test_a_phone_approves_disputes_and_cancels_with_every_button_on_screen(harness):
    for _ in range(8):
        harness.submitted("w" * 500, {"long": "x" * 500}, reward="1.456789")
    running, waiting = (harness.alice.post("k" * 64, "scene", reward="2") for _ in range(2))
    harness.client("w2").send("claim_job", job=running.id)
    page = harness.page("alice", "/review", color_scheme="dark", **PHONE)

    def tap(name):
        button = page.get_by_role("button", name=name, exact=True)
        expect(button).to_be_in_viewport(ratio=1)
        button.tap()
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    for id, action, outcome in ((1, "Approve", "Approved"), (2, "Dispute", "Disputed")):
        tick(page, id)
        tap(f"{action} selected")
        tap("Sign and send")
        expect(page.locator("#notice")).to_contain_text(f"{outcome} job #{id}.")
        expect(page.locator(f"#case-{id}")).to_have_count(0)
    for job, cost in ((running, "You get 1 CR back. 1 CR is paid"), (waiting, "You get 2 CR back.")):
        page.goto(f"{harness.url}/jobs/{job.id}")
        tap(f"Cancel: job {job.id}")
        expect(page.get_by_role("dialog")).to_contain_text(cost)
        if job is waiting:
            # What was shown as free must not come to cost something.
            harness.client("w2").send("claim_job", job=job.id)
        sign(page, "The market refused 1" if job is waiting else "Cancelled")
    assert states(harness) == ["completed", "disputed", *["submitted"] * 6, "cancelled", "claimed"]

    def brightness():
        return int(page.evaluate(r"getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]"))

    assert brightness() < 50
    page.reload()
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    assert brightness() > 200
