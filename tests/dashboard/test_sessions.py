import dataclasses

import pytest

from piecework.dashboard import sessions
from piecework.dashboard.sessions import LINK_MS, MOST_PER_ACCOUNT, SESSION_MS, Login, Secrets

PAGES = ["", "/jobs", "/jobs/1", "/tasks", "/workers", "/creators", "/search?q=1", "/review", "/files/jobs/1/payloads"]


def test_a_guest_sees_no_page(harness):
    harness.submitted()
    guest = harness.guest()
    for path in [*PAGES, f"/keys/{harness.address('alice')}"]:
        page = guest.get(path, headers={"piecework-shown": str(harness.node.service().engine.writer.position)})
        assert (page.status_code, "piecework dashboard" in page.text) == (401, True), path


def test_a_guest_of_a_public_market_sees_records_and_no_attachment(harness):
    harness.submitted("private question")
    engine = harness.node.service().engine
    engine.settings = dataclasses.replace(engine.settings, public=True)
    guest = harness.guest()
    assert "Reading as a guest" in guest.read()
    assert "private question" not in guest.read("/jobs/1")
    assert [guest.get(path).status_code for path in PAGES] == [200] * 7 + [401, 404]


def test_a_link_works_once(harness):
    link, first, second = harness.ask_for_link("alice").json(), harness.guest(), harness.guest()
    assert [visitor.post("/login", data=link).status_code for visitor in (first, second)] == [303, 401]
    assert [visitor.get().status_code for visitor in (first, second)] == [200, 401]


def test_links_and_sessions_expire(harness):
    link, alice = harness.ask_for_link("alice").json(), harness.visitor("alice")
    harness.box.advance(ms=LINK_MS + 1)
    assert harness.guest().post("/login", data=link).status_code == 401
    assert alice.get().status_code == 200
    harness.box.advance(ms=SESSION_MS)
    assert alice.get().status_code == 401


@pytest.mark.parametrize("https", [False, True])
def test_the_cookie_is_out_of_reach_of_scripts_and_other_sites(harness, https):
    cookie = (
        harness.guest().post("/login", data=harness.ask_for_link("alice", https=https).json()).headers["set-cookie"]
    )
    attributes = set(cookie.lower().split("; "))
    assert {"httponly", "samesite=lax", "path=/dashboard"} <= attributes
    assert ("secure" in attributes) == https


def test_logging_out_ends_the_session_on_the_server(harness):
    alice = harness.visitor("alice")
    kept = dict(alice.http.cookies)
    assert alice.post("/logout", headers={"sec-fetch-site": "cross-site"}).status_code == 403
    assert alice.get().status_code == 200
    alice.post("/logout")
    alice.http.cookies.update(kept)
    assert alice.get().status_code == 401


def test_only_a_member_who_signed_to_log_in_gets_a_link(harness):
    assert harness.ask_for_link("stranger").status_code == 403
    assert harness.ask_for_link("alice", purpose="read").status_code == 401
    assert harness.ask_for_link("alice", signer_port=1).status_code == 400
    assert harness.guest().post("/links", content=b"\xff").status_code == 400
    assert harness.guest().post("/links", content=b" " * 5000).status_code == 413


def test_sessions_are_bounded_and_an_account_displaces_only_its_own(monkeypatch):
    monkeypatch.setattr(sessions, "MOST_IN_ALL", 20)
    logins = Secrets(1000, lambda: 0)
    quiet = logins.issue(Login("key", "quiet", False, False))
    greedy = [logins.issue(Login(f"key {number}", "greedy", False, True)) for number in range(50)]
    assert logins.find(quiet)
    assert [secret for secret in greedy if logins.find(secret)] == greedy[-MOST_PER_ACCOUNT:]
    crowd = [logins.issue(Login("key", f"account {number}", False, False)) for number in range(50)]
    assert sum(logins.find(secret) is not None for secret in [quiet, *greedy, *crowd]) == 20


def test_pages_forbid_foreign_code_and_framing(harness):
    for page in (harness.visitor("alice").get(), harness.guest().get(), harness.guest().get("/login")):
        policy = page.headers["content-security-policy"]
        assert all(part in policy for part in ("default-src 'none'", "script-src 'self';", "frame-ancestors 'none'"))
        assert page.headers["cache-control"] == "no-store"


def test_a_removed_member_lands_on_its_own_account(harness):
    visitor = harness.visitor("alice")
    harness.operator.send("remove_member", member=harness.alice.address)
    assert "Log out" in visitor.read(follow_redirects=True)
