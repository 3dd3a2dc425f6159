"""What depends on how a browser keeps forms, pages and keys, once more in Firefox."""

import dataclasses

from tests.dashboard.steps import paid, states, submit_many

SIGN, STATUS = "[data-part=sign]", "[data-part=status]"


def test_ticks_and_counts_survive_going_back_and_nothing_is_signed_after_a_logout(harness, firefox):
    submit_many(harness, 5)
    tab = firefox()
    tab.log_in(harness, "alice")
    tab.follow("#sections a[href$=review]")
    for id in (5, 4, 2):
        tab.click(f"#tick-{id}")
    tab.follow("#case-4 h2 a")
    submit_many(harness, 25)
    tab.evaluate("history.back()")
    tab.expect("#toolbar", "Approve all 30")
    tab.wait_for("document.querySelector('#case-2') !== null")
    assert tab.each(":checked", "it.id") == ["tick-5", "tick-4", "tick-2"]
    tab.click("#toolbar [data-action=approve]")
    tab.click(SIGN)
    tab.expect("#notice", "Approved jobs #5, #4, #2.")

    stale = firefox()
    stale.goto(f"{harness.url}/jobs/1")
    stale.click("[data-action=approve]")
    stale.wait_for(f"!document.querySelector('{SIGN}').disabled")
    tab.follow("#case-1 h2 a")
    tab.follow("#log-out")
    assert [grant.revoked for grant in harness.alice.grants()] == [True]
    tab.evaluate("history.back()")
    tab.wait_for("location.pathname.endsWith('/jobs/1') && !document.querySelector('#logged-out').hidden")
    # The other tab either has noticed, and shows the login page, or refuses to sign.
    stale.each(SIGN, "it.click()")
    stale.wait_for("/no longer has the key|For a new link/.test(document.body.innerText)")
    assert paid(harness) == [2, 4, 5]


def test_a_tab_outlasts_a_used_link_a_second_login_and_a_server_that_is_away(harness, firefox):
    harness.submitted()
    engine = harness.node.service().engine
    engine.settings = dataclasses.replace(engine.settings, public=True)
    link, tab = harness.ask_for_link("bob").json(), firefox()
    harness.guest().post("/login", data=link)
    tab.goto(f"{harness.url}/login#{link['code']}")
    tab.expect("#why", "has been used")
    tab.log_in(harness, "bob")
    tab.goto(f"{harness.url}/review")
    other = firefox()
    other.log_in(harness, "alice")
    other.close()
    tab.click("#case-1 [data-action=dispute]")
    tab.fill("[data-part=reason]", "Wrong language")
    harness.stop_server()
    tab.click(SIGN)
    tab.expect(STATUS, "nothing was signed")
    harness.start_server(harness.port)
    tab.click(SIGN)
    tab.expect("#notice", "Disputed job #1.")
    assert states(harness) == ["disputed"] and "Wrong language" in harness.visitor("judge").read("/review")
