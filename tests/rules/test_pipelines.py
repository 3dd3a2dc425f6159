"""Rejections, waits, jobs that come after others, schedules, and the words for how work ended."""

import pytest

from piecework import rules
from piecework.protocol import instructions as i
from piecework.protocol.due import due_for_job
from piecework.protocol.queries import ListJobs, ListTasks
from piecework.protocol.wording import ending
from tests.rules.table import ARBITRATION, BIDDING, HASH, HOUR, RENT, SECOND, TIMEOUT, snapshot_of
from tests.rules.test_book import CREATORS, new_market, send

SCHEDULE = {"queue": "q", "name": "nightly", "kind": "k", "reward": 500, "budget": 1200, "cron": "0 3 * * *"}


def ended(t, *, job=0, task=0):
    read = t.box.client("cora").read
    [work] = read(ListJobs(ids=(job,))).jobs if job else read(ListTasks(ids=(task,))).tasks
    return ending(work, t.box.snapshot()["queues"]["q"]["terms"])


def test_a_lone_workers_rejection_is_final_at_once(t):
    t.open(t.wes)
    with t.moves(cora=-RENT):
        t.wes.fail_job(job=(job := t.claimed()), final=True)
    assert ended(t, job=job) == "rejected"


def test_a_rejection_leaves_others_a_chance_and_a_second_one_is_final(t):
    t.open(t.wes, t.wyn, t.wil)
    t.wes.fail_job(job=(job := t.claimed()), final=True)
    t.refuses("not_allowed", t.wes.claim_job, job=job)
    assert t.wes.claim_job(queue="q")["jobs"] == []
    assert t.wyn.claim_job(queue="q")["jobs"] == [job]
    t.wyn.fail_job(job=job, final=True)
    assert ended(t, job=job) == "rejected"


def test_a_rejected_job_waits_for_a_busy_worker_and_not_for_an_absent_one(t):
    t.open(t.wes, t.wyn)
    long = t.post(timeout_ms=HOUR)
    t.wyn.claim_job(queue="q")
    t.wes.fail_job(job=(job := t.claimed()), final=True)
    t.refuses("too_early", t.node.end_job, job=job)
    t.wait(60 * SECOND)
    t.node.end_job(job=job)
    assert t.job(job) == "open"
    t.wyn.submit_result(job=long, hash=HASH)
    t.wait(60 * SECOND + 1)
    with t.moves(cora=500):
        t.node.end_job(job=job)
    assert ended(t, job=job) == "rejected"


def test_a_wait_binds_only_the_stranger_that_asks_until_a_second_one_agrees(t):
    t.open(t.wes, t.wyn, t.wil, retry_backoff_ms=0, others_first=False)
    t.wes.fail_job(job=(job := t.claimed()), retry_after_ms=HOUR)
    assert t.wes.claim_job(queue="q")["jobs"] == []
    assert t.wyn.claim_job(queue="q")["jobs"] == [job]
    t.wyn.fail_job(job=job, retry_after_ms=SECOND)
    t.refuses("too_early", t.wil.claim_job, job=job)
    t.wait(SECOND)
    assert t.wyn.claim_job(queue="q")["jobs"] == [job]


def test_a_lone_worker_gets_a_job_again_after_its_wait(t):
    t.open(t.wes)
    t.wes.fail_job(job=(job := t.claimed()), retry_after_ms=HOUR)
    t.wait(HOUR - 1)
    assert t.wes.claim_job(queue="q")["jobs"] == []
    t.wait(1)
    assert t.wes.claim_job(queue="q")["jobs"] == [job]


def test_a_job_waits_until_all_before_it_are_completed_and_keeps_them_from_closing(t):
    t.open(t.wes)
    first, second = t.submitted(), t.submitted()
    t.cora.approve_result(job=first)
    t.box.checkpoint()
    last = t.post(after=[first, second, second])
    t.box.restart()
    t.refuses("too_early", t.wes.claim_job, job=last)
    assert t.wes.claim_job(queue="q")["jobs"] == []
    t.cora.approve_result(job=second)
    assert t.wes.claim_job(queue="q")["jobs"] == [last]
    t.wes.submit_result(job=last, hash=HASH)
    t.refuses("wrong_state", t.cora.close_job, job=first)
    t.cora.approve_result(job=last)
    t.cora.close_job(job=first)


def test_a_failure_cancels_and_refunds_all_that_comes_after(t):
    t.open(t.wes)
    root, other = t.claimed(max_retries=0), t.post()
    left, right = t.post(after=[root]), t.post(after=[root, other])
    last = t.post(after=[left, right])
    with t.moves(cora=4 * 500):
        t.wes.fail_job(job=root)
    assert [ended(t, job=job) for job in (root, other, last)] == ["failed", None, "a dependency failed"]
    t.refuses("wrong_state", t.post, after=[root])


def test_nobody_comes_after_a_result_that_it_may_not_read(t):
    t.open(t.wes)
    job = {"queue": "q", "kind": "k", "reward": 1, "after": [t.post()]}
    t.cora.grant(key=t.bot.address, can=["post"])
    t.refuses("not_allowed", t.wes.create_job, **job)
    t.refuses("not_allowed", t.bot.create_job, **job)


@pytest.mark.parametrize("earlier", [lambda id: id - 1, lambda id: 1], ids=["a chain", "a fan"])
def test_the_crank_finishes_a_cancellation_that_is_too_large_for_one_instruction(earlier):
    market, creator = new_market(), CREATORS[0]
    market.advance(1)
    send(
        market,
        creator,
        i.CreateJob("q", "k", 5),
        *(i.CreateJob("q", "k", 5, after=(earlier(id),)) for id in range(2, 2501)),
    )
    send(market, creator, i.CancelJob(1))
    assert market.queues["q"].jobs["cancelled"] <= 1001
    for now_ms in range(2, 7):
        market.advance(now_ms)
        due = [due_for_job(job, now_ms) for job in market.jobs.values()]
        rules.apply(market, market.node, list(filter(None, due)))
    assert (market.queues["q"].jobs["cancelled"], market.book.dependents) == (2500, {})


def fire(t, tick_ms=None):
    return t.node.fire_schedule(creator=t.cora.address, name="nightly", tick_ms=tick_ms or t.box.now)["job"]


def test_a_schedule_posts_one_job_for_a_tick_within_its_budget(t):
    t.open()
    with t.moves(cora=-1200 - 3 * RENT):
        t.cora.create_schedule(**SCHEDULE)
        t.cora.create_schedule(**SCHEDULE)
    t.refuses("key_conflict", t.cora.create_schedule, **SCHEDULE | {"budget": 500})
    t.refuses("too_early", fire, t=t, tick_ms=t.box.now + 1)
    for _ in range(2):
        t.wait(HOUR)
        with t.moves():
            assert t.job(fire(t), "creator", "schedule", "reward") == (t.cora.address, "nightly", 500)
        t.box.restart()
        t.refuses("too_late", fire, t=t)
    t.wait(HOUR)
    t.refuses("insufficient_funds", fire, t=t)
    t.box.checkpoint()
    with t.moves(cora=200 + RENT):
        t.cora.remove_schedule(name="nightly")


def test_a_schedule_counts_against_its_keys_cap_and_stops_with_the_grant(t):
    t.open()
    t.cora.grant(key=t.bot.address, can=["post"], cap=2000, expires_ms=t.box.now + HOUR)
    t.bot.create_schedule(**SCHEDULE)
    t.refuses("insufficient_funds", t.bot.create_schedule, **SCHEDULE | {"name": "another"})
    t.wait(HOUR + 1)
    t.refuses("not_allowed", fire, t=t)
    with t.moves(cora=1200 + 3 * RENT):
        t.cora.revoke(key=t.bot.address)
    assert not snapshot_of(t.box)["schedules"]


def test_the_last_attempt_says_how_a_job_ended(t):
    t.open(t.wes, t.wyn, retry_backoff_ms=0)
    t.wes.fail_job(job=(job := t.claimed(max_retries=1)), reason_hash=HASH)
    t.wyn.claim_job(job=job)
    t.wait(TIMEOUT + 1)
    t.node.reclaim_expired(job=job)
    assert (ended(t, job=job), t.job(job, "error_by")) == ("timed out", t.wes.address)

    t.wes.claim_job(job=(silent := t.post(max_retries=0, heartbeat_ms=10 * SECOND)), heartbeats=True)
    t.wait(10 * SECOND)
    t.node.reclaim_silent(job=silent)
    t.cora.cancel_job(job=(running := t.claimed()), running=True)
    t.ada.resolve_dispute(job=(lost := t.disputed()), worker_wins=False)
    lapsed, task = t.disputed(), t.bidding()
    t.wait(ARBITRATION + BIDDING)
    t.node.expire_dispute(job=lapsed)
    t.node.failed_bids(task=task)
    endings = [ended(t, job=job) for job in (silent, running, lost, lapsed)]
    assert endings == ["went silent", "cancelled while running", "lost a dispute", "dispute lapsed"]
    assert ended(t, task=task) == "too few bids"
