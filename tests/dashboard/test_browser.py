"""Deciding in Chromium, from the login to the logout."""

from playwright.sync_api import expect

MARKUP = '</pre><img src=x onerror="document.title=1"><script>document.title=1</script>'


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def sign(page, outcome):
    press(page, "Sign and send")
    expect(page.locator("#notice")).to_contain_text(outcome)


def states(harness):
    return [job["state"] for job in harness.box.snapshot()["jobs"].values()]


def test_a_creator_reviews_and_an_arbiter_rules(harness):
    for number in range(5):
        harness.submitted(f"question {number}", MARKUP)
    page = harness.page("alice", "/review")
    expect(page.locator("#case-1 pre").last).to_have_text(MARKUP)
    press(page, "Approve: job 1")
    expect(page.get_by_role("dialog")).to_contain_text("This pays 1 CR")
    sign(page, "Approved job #1.")
    for id in (2, 3, 4):
        page.get_by_label(f"Select job {id}").check()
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
