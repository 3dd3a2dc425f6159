import re
from typing import get_args

import msgspec
import pytest

from piecework.dashboard.wording import EVENTS
from piecework.engine.reserves import Reserves
from piecework.protocol import events
from piecework.protocol.attachments import digest
from piecework.protocol.instructions import CreateJob, FailJob, SubmitResult
from piecework.protocol.limits import DAY, MAX_INTEGER, MIB
from piecework.protocol.queries import ReportRun
from tests.dashboard.harness import CR, words
from tests.support.answers import answer


def test_the_overview_accounts_for_a_vault_and_charts_the_work(harness):
    harness.submitted(reward="3").approve()
    waiting = harness.alice.post("ask", reward="2.5")
    harness.box.advance(ms=3000)
    harness.client("w2").send("claim_job", job=waiting.id)
    harness.alice.send(
        "open_bidding", task=harness.alice.send("create_task", queue="default", kind="k", price=CR)["task"]
    )
    page = harness.visitor("alice").read()
    assert "Open 0 Claimed 1 Submitted 0 Disputed 0 Completed 1" in page
    assert "default 0 of 3 65.512 CR 2.5 60 3.006 0 0 0.006" in page
    assert "Supply 5,000 CR = 4,934.488 CR in wallets + 65.512 CR in vaults" in page
    assert all(figure in page for figure in ("1 job paid", "1.5s on average", "3 CR and 0 CR slashed"))


def test_each_visitor_is_told_what_needs_it(harness):
    harness.submitted()
    harness.submitted().dispute("no")
    harness.client("w2").send("withdraw_stake", queue="default", amount=11 * CR)
    alice = harness.visitor("alice").read()
    assert "1 result to review" in alice and "1 of your disputes is with the arbiters" in alice
    assert "1 dispute for your ruling" in harness.visitor("judge").read()
    assert "is 1 CR short of the minimum" in harness.visitor("w2").read()
    assert "Nothing is waiting for you" in harness.visitor("bob").read()


def test_records_show_open_and_lapsed_disputes(harness):
    (lapsing := harness.submitted()).dispute("no")
    harness.box.advance(ms=8 * DAY)
    harness.operator.send("expire_dispute", job=lapsing.id)
    for _ in range(2):
        harness.submitted().dispute("no")
    alice = harness.visitor("alice")
    assert "Your disputes2 open, 1 lapsed" in alice.read() and "0 ruled on, 2 open, 1 lapsed" in alice.read()
    assert re.search("Won Lost Open Lapsed .* 100% 3 of 3 0 0 2 1 ", alice.read("/creators?by=lapsed"))
    assert "0% 0 of 3 0% 0% 100% 2 open, 1 lapsed" in alice.read("/workers?by=disputed")


def test_reserves_stand_against_supply_in_a_backed_market(harness):
    alice = harness.visitor("alice")
    assert "Reserves" not in alice.read()
    market = harness.node.service().engine.market
    market.genesis = msgspec.structs.replace(market.genesis, vault=harness.address("vault"))
    assert "the reserves are unknown" in alice.read()
    owed = {"supply": 5 * CR, "uncollected": CR, "uncredited": 0, "frozen": False, "read_ms": harness.box.now}
    harness.node.reserves = Reserves(tokens=6 * CR, **owed)
    assert "holds all that the market owes" in alice.read()
    harness.node.reserves = Reserves(tokens=6 * CR - 1, **owed)
    assert "The vault lacks 0.000001 CR" in alice.read()


def test_the_largest_amount_keeps_every_digit(harness):
    harness.operator.send("mint", to=harness.address("judge"), amount=MAX_INTEGER - 5000 * CR)
    assert "Supply 18,446,744,073,709.551615 CR" in harness.visitor("alice").read()


def test_a_timeline_has_every_payment_and_outlives_its_job(harness):
    job = harness.alice.post("ask", "question", reward="2")
    harness.client("w2").send("claim_job", job=job.id)
    answer(harness.client("w2"), job.id, "out of memory", FailJob)
    harness.box.advance(ms=2000)
    harness.client("w1").send("claim_job", job=job.id)
    answer(harness.client("w1"), job.id, {"count": 2**70})
    job.approve()
    alice = harness.visitor("alice")
    page = alice.read("/jobs/1")
    assert all(text in page for text in ("question", f'"count": {2**70}', "out of memory", "Attempt2 of 4"))
    job.close()
    page = alice.read("/jobs/1")
    assert re.findall(r"[+\u2212][\d.]+ CR", page) == ["\u22122.002 CR", "+1.98 CR", "+0.02 CR", "+0.002 CR"]
    assert "It was closed" in page and "question" not in page


def test_every_event_of_a_job_or_a_task_has_words():
    of_wallets = {"burned", "sent", "withdrew", "staked", "minted", "received", "deposited", "unstaked"}
    every = {what for kind in (events.Debit, events.Credit, events.Note) for what in get_args(kind)}
    assert every - of_wallets == set(EVENTS)


def test_attachments_reach_only_those_who_may_read_them(harness):
    job = harness.submitted("private question", "private answer")

    def readers():
        found = set()
        for name in ("alice", "w1", "w2", "judge", "operator", "bob"):
            visitor = harness.visitor(name)
            pages = "".join(visitor.read(path) for path in ("/jobs/1", "/review", "/review?of=disputes"))
            files = [visitor.get(f"/files/jobs/1/{role}").status_code == 200 for role in ("payloads", "results")]
            assert files == ["private question" in pages, "private answer" in pages]
            found |= {name} if any(files) else set()
        return found

    assert readers() == {"alice", "w1"}
    job.dispute("wrong")
    assert readers() == {"alice", "w1", "judge"}


def test_large_attachments_are_cut_and_download_whole(harness):
    payload, result = "<script>" + "p" * 5 * MIB, b"<html>" + bytes(5 * MIB)
    harness.submitted(payload, result)
    alice = harness.visitor("alice")
    page = alice.get("/jobs/1").text
    assert len(page) < 30_000 and page.count("This is only its start") == 2 and "3c 68 74 6d 6c 3e 00" in page
    harness.submitted(payload, result)
    assert alice.read("/review").count("This is only its start") == 4
    for role, content in (("payloads", payload.encode()), ("results", result)):
        file = alice.get(f"/files/jobs/1/{role}")
        assert file.content == content
        assert file.headers["content-type"] == "application/octet-stream"
        assert file.headers["content-disposition"].startswith("attachment;")
    assert alice.get('/files/run.exe";x="/1/results').status_code == 404


def test_a_preview_shows_what_would_hide_or_is_malformed(harness):
    shown = {b"t" + "pay\u202e01\x1b[2J".encode(): r"pay\u202e01\x1b[2J", b't\xff{"a': r'\xff{"a', b'j{"b': '{"b'}
    for content in shown:
        job, attachment = harness.alice.post("ask", reward="1"), bytes(16) + content
        harness.client("w1").send("claim_job", job=job.id)
        harness.box.run(harness.client("w1")._inner.session.do(SubmitResult(job.id, digest(attachment)), attachment))
    page = harness.visitor("alice").read("/review")
    assert [text for text in shown.values() if text not in page] == []


def test_a_task_shows_its_bids_and_which_results_agree(harness):
    task = harness.alice.auction("render", "the scene", price="3", agree=2, bidding=60)
    results = {"w1": {"a": 1, "b": 2}, "w2": {"a": 1, "b": 3}, "w3": {"b": 2, "a": 1}}
    jobs = [harness.client(name).send("place_bid", task=task.id, price=2 * CR)["job"] for name in results]
    harness.alice.send("close_bidding", task=task.id)
    for job, (name, result) in zip(jobs, results.items(), strict=True):
        answer(harness.client(name), job, result)
    page = harness.visitor("alice").get("/tasks/1").text
    assert re.findall(r"Answer (\w), (\d) of 3", page) == [("A", "2"), ("B", "1"), ("A", "2")]
    assert [words(line) for line in re.findall("<mark>(.*?)</mark>", page)] == ["2", "3"]
    rival = harness.visitor("w2").read("/tasks/1")
    assert "the scene" in rival and '"b": 3' in rival and '"b": 2' not in rival and "Answer" not in rival
    assert "the scene" not in harness.visitor("bob").read("/tasks/1")
    assert "#1 bidding closed render" in harness.visitor("bob").read("/tasks?state=bidding_closed")


def test_lists_filter_and_page(harness):
    harness.alice.send_all([CreateJob("default", "even" if id % 2 == 0 else "odd", CR) for id in range(1, 121)])
    harness.client("w1").send("claim_job", job=7)
    alice = harness.visitor("alice")
    assert alice.job_ids("/jobs?kind=even&creator=") == list(range(120, 20, -2))
    older = re.search(r'rel="next" href="/dashboard(.*?)"', alice.get("/jobs?kind=even").text)[1]
    assert alice.job_ids(older.replace("&amp;", "&")) == list(range(20, 0, -2))
    assert alice.job_ids("/jobs?state=claimed") == alice.job_ids(f"/jobs?worker={harness.address('w1')}") == [7]
    assert alice.job_ids(f"/jobs?creator={harness.address('bob')}") == []


def test_search_takes_an_id_a_kind_an_address_or_a_key(harness):
    harness.alice.post("resize", reward="1")
    harness.alice.post("embed", reward="1", idempotency_key="row <7>")
    alice = harness.visitor("alice")
    found = {text: alice.job_ids(f"/search?q={text}") for text in ("1", "%232", "embed", "row <7>", "9" * 30, "none")}
    assert list(found.values()) == [[1], [2], [2], [2], [], []]
    assert f'/dashboard/keys/{harness.address("w1")}"' in alice.get(f"/search?q={harness.address('w1')}").text


def test_workers_and_creators_have_their_records(harness):
    harness.submitted(reward="2").approve()
    for worker_wins in (False, False, True):
        job = harness.submitted(reward="0.1")
        job.dispute()
        harness.client("judge").send("resolve_dispute", job=job.id, worker_wins=worker_wins)
    bob = harness.visitor("bob")
    assert "0 of 100 50% 2 of 4 0% 0% 75% 1 won, 2 lost 2.079 CR 2 CR 18 CR of 18" in bob.read("/workers")
    assert "2.1 CR 0.008 CR 4 75% 3 of 4 2 1 0 0" in bob.read("/creators")
    assert "75% 3 of 4 2 1 0 0" in bob.read(f"/keys/{harness.address('alice')}")


def test_an_arbiter_is_not_asked_twice(harness):
    arbiters = [harness.address(name) for name in ("judge", "j2", "j3")]
    harness.operator.send("create_queue", queue="panel", arbiters=arbiters, min_stake=0)
    harness.client("w1").send("register_worker", queue="panel", stake=0)
    for _ in range(2):
        harness.submitted(queue="panel").dispute()
    harness.client("judge").send("resolve_dispute", job=2, worker_wins=True)
    asked = {name: re.findall(r'id="case-(\d)', harness.visitor(name).get("/review").text) for name in ("judge", "j2")}
    assert asked == {"judge": ["1"], "j2": ["2", "1"]}


def test_approving_all_leaves_out_the_results_that_a_run_is_checking(harness):
    for _ in range(27):
        harness.submitted()
    run = {"id": "run", "queue": "default", "kind": "ask", "first_id": 26, "last_id": 27}
    harness.alice.read(ReportRun(at_ms=harness.box.now, **run))
    alice = harness.visitor("alice", signs=True)
    assert "Approve 25 of 27" in (page := alice.read("/review")) and page.count("Your run of this kind") == 2
    assert "still be checking 1 of these" in alice.post("/confirm", data={"action": "approve", "jobs": "25 26"}).text
    harness.alice.read(ReportRun(at_ms=harness.box.now + 1, state="stopped", **run))
    assert "Approve all 27" in alice.read("/review")


def test_a_decision_on_a_paid_job_says_that_it_was_paid(harness):
    harness.submitted().approve()
    dialog = harness.visitor("alice", signs=True).post("/confirm", data={"action": "approve", "jobs": "1"}).text
    assert "Nothing to sign Left out Job #1 has been paid." in words(dialog)


def test_a_live_page_is_sent_again_only_after_a_change(harness):
    alice = harness.visitor("alice")
    shown = {"piecework-shown": re.search(r'data-position="(\d+)"', alice.get("/jobs").text)[1]}
    assert alice.get("/jobs", headers=shown).status_code == 204
    harness.alice.post("ask", reward="1")
    assert alice.get("/jobs", headers=shown).status_code == 200


@pytest.mark.parametrize(
    ("status", "paths"),
    [
        (404, ["/jobs/0", "/jobs/99", "/tasks/99", "?queue=none", "/files/jobs/99/results", "/keys/x"]),
        (400, ["/jobs/x", f"/jobs/{2**64}", "/jobs?state=x", "/jobs?before=-1"]),
        (400, ["?span=1y", "/workers?start=x", "/review?before=x", "/files/jobs/1/jobs"]),
        (200, ["/search", "/search?q=%00%ff", f"/search?q={'x' * 5000}", "/workers?by=x&start=99", "/tasks"]),
        (200, ["/jobs?kind=%00", "/tasks?creator=x"]),
    ],
)
def test_a_strange_url_gets_a_page_that_says_so(harness, status, paths):
    alice = harness.visitor("alice")
    assert {path: alice.get(path).status_code for path in paths} == dict.fromkeys(paths, status)


def test_a_path_may_end_in_a_slash(harness):
    alice = harness.visitor("alice")
    assert [alice.read(path) for path in ("/", "/jobs/")] == [alice.read(path) for path in ("", "/jobs")]


def test_assets_are_cached_for_good_and_no_other_file_is_served(harness):
    guest = harness.guest()
    style = guest.get("/static/1/base.css").headers
    assert (style["content-type"], style["cache-control"]) == ("text/css; charset=utf-8", "max-age=31536000, immutable")
    assert [guest.get(f"/static/1/{name}").status_code for name in ("..%2Froutes.py", "vendor")] == [404, 404]


def test_a_timeline_gives_the_creator_only_its_own_deeds(harness):
    harness.operator.send("create_queue", queue="brief", arbiters=[harness.address("judge")], close_after_ms=DAY)
    first = harness.alice.post("ask", reward="1", queue="brief")
    second = harness.alice.post("merge", reward="1", queue="brief", after=[first])
    task = harness.alice.send("create_task", queue="brief", kind="k", price=CR)["task"]
    harness.alice.send("open_bidding", task=task)
    harness.alice.send("cancel_bid", task=task)
    first.cancel()
    first.close()
    harness.box.advance(ms=DAY + 1)
    harness.operator.send("close_job", job=second.id)
    harness.operator.send("close_task", task=task)
    alice = harness.visitor("alice")
    own, markets = (alice.read(f"/jobs/{job.id}") for job in (first, second))
    assert "You cancelled it" in own and "You closed the job" in own
    assert f"It was cancelled, as job {first.id} has no result. You got the reward back" in markets
    closed = "was closed, as its queue keeps finished work for 1d. You got the rent back"
    assert f"The job {closed}" in markets and f"The task {closed}" in alice.read(f"/tasks/{task}")
    assert "You cancelled" not in markets and "You closed" not in markets
    assert "No queue is called “breif”" in alice.read("/jobs?queue=breif")


def test_a_run_does_not_count_its_failures_as_done(harness):
    figures = {"total": 10, "done": 7, "failed": 3, "checks_bought": 2, "checks_passed": 2}
    harness.alice.read(ReportRun(id="run", at_ms=harness.box.now, queue="default", kind="ask", **figures))
    alice = harness.visitor("alice")
    for path in ("", "/runs", f"/run?creator={harness.address('alice')}&id=run"):
        assert "4 of 10 done, 3 failed" in (page := alice.read(path)) and "latest start" in page


def test_a_stage_is_judged_beside_its_inputs(harness):
    earlier = [harness.submitted(result=f"<b>part {number}</b>") for number in range(5)]
    for job in earlier:
        job.approve()
    stage = harness.submitted("join", "whole", after=earlier[::-1])
    alice = harness.visitor("alice")
    page = alice.read("/review")
    assert re.findall(r"Input from job #(\d).*?<b>part (\d)</b>", page) == [("5", "4"), ("4", "3"), ("3", "2")]
    assert "2 more inputs" in page and 'href="/dashboard/read/jobs/5/results' in alice.get("/review").text
    assert "<b>part 0</b>" in alice.read(f"/jobs/{stage.id}")
    assert "part 4" not in harness.visitor("judge").read(f"/jobs/{stage.id}")
    stage.dispute("wrong")
    assert "<b>part 4</b>" in harness.visitor("judge").read("/review")
    assert "part 4" not in harness.visitor("bob").read(f"/jobs/{stage.id}")
