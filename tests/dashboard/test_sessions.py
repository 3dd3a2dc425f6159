import dataclasses

import pytest

from piecework.dashboard import sessions
from piecework.dashboard.sessions import LINK_MS, MOST_PER_KEY, SESSION_MS, Login, Passes

PAGES = ["", "/jobs", "/jobs/1", "/tasks", "/workers", "/creators", "/search?q=1", "/review", "/files/jobs/1/payloads"]


def test_a_guest_sees_no_page(bench):
    bench.submitted()
    guest = bench.guest()
    for path in [*PAGES, f"/keys/{bench.address('alice')}"]:
        page = guest.get(path, headers={"piecework-shown": str(bench.node.service().engine.writer.position)})
        assert (page.status_code, "piecework dashboard" in page.text) == (401, True), path


def test_a_guest_of_a_public_market_sees_records_and_no_attachment(bench):
    bench.submitted("private question")
    engine = bench.node.service().engine
    engine.settings = dataclasses.replace(engine.settings, public=True)
    guest = bench.guest()
    assert "Reading as a guest" in guest.read()
    assert "private question" not in guest.read("/jobs/1")
    assert [guest.get(path).status_code for path in PAGES] == [200] * 7 + [401, 404]


def test_a_link_works_once(bench):
    link, first, second = bench.ask_for_link("alice").json(), bench.guest(), bench.guest()
    assert [visitor.post("/login", data=link).status_code for visitor in (first, second)] == [303, 401]
    assert [visitor.get().status_code for visitor in (first, second)] == [200, 401]


def test_links_and_sessions_expire(bench):
    link, alice = bench.ask_for_link("alice").json(), bench.visitor("alice")
    bench.box.advance(ms=LINK_MS + 1)
    assert bench.guest().post("/login", data=link).status_code == 401
    assert alice.get().status_code == 200
    bench.box.advance(ms=SESSION_MS)
    assert alice.get().status_code == 401


@pytest.mark.parametrize("https", [False, True])
def test_the_cookie_is_out_of_reach_of_scripts_and_other_sites(bench, https):
    cookie = bench.guest().post("/login", data=bench.ask_for_link("alice", https=https).json()).headers["set-cookie"]
    attributes = set(cookie.lower().split("; "))
    assert {"httponly", "samesite=lax", "path=/dashboard"} <= attributes
    assert ("secure" in attributes) == https


def test_logging_out_ends_the_session_on_the_server(bench):
    alice = bench.visitor("alice")
    kept = dict(alice.http.cookies)
    assert alice.post("/logout", headers={"sec-fetch-site": "cross-site"}).status_code == 403
    assert alice.get().status_code == 200
    alice.post("/logout")
    alice.http.cookies.update(kept)
    assert alice.get().status_code == 401


def test_only_a_member_who_signed_to_log_in_gets_a_link(bench):
    assert bench.ask_for_link("stranger").status_code == 403
    assert bench.ask_for_link("alice", purpose="read").status_code == 401
    assert bench.ask_for_link("alice", signer_port="evil.test").status_code == 400
    assert bench.guest().post("/links", content=b"\xff").status_code == 400
    assert bench.guest().post("/links", content=b" " * 5000).status_code == 413


def test_sessions_are_bounded_and_a_key_displaces_only_its_own(monkeypatch):
    monkeypatch.setattr(sessions, "MOST_IN_ALL", 20)
    passes = Passes(1000, lambda: 0)
    quiet = passes.issue(Login("quiet", False, None))
    greedy = [passes.issue(Login("greedy", False, None)) for _ in range(50)]
    assert passes.find(quiet)
    assert [secret for secret in greedy if passes.find(secret)] == greedy[-MOST_PER_KEY:]
    crowd = [passes.issue(Login(f"key {number}", False, None)) for number in range(50)]
    assert sum(passes.find(secret) is not None for secret in [quiet, *greedy, *crowd]) == 20


def test_pages_forbid_foreign_code_and_framing(bench):
    for page in (bench.visitor("alice").get(), bench.guest().get(), bench.guest().get("/login")):
        policy = page.headers["content-security-policy"]
        assert all(part in policy for part in ("default-src 'none'", "script-src 'self';", "frame-ancestors 'none'"))
        assert page.headers["cache-control"] == "no-store"
