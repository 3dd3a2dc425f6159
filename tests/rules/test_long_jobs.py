"""Heartbeats, releasing, cancelling a running job, and needs."""

import pytest

from piecework.protocol.costs import cost_of
from piecework.protocol.fields import meets
from piecework.protocol.limits import MAX_OWN_RELEASES, MINUTE
from piecework.protocol.queries import ListJobs
from piecework.rules import retries
from tests.rules.table import HASH, HOUR, STAKE, TIMEOUT


def promised(t, **fields):
    job = t.post(**{"timeout_ms": HOUR} | fields)
    t.wes.claim_job(job=job, heartbeats=True, holder="one")
    return job


def test_silence_is_a_missed_deadline_and_an_extension_does_not_put_it_off(t):
    t.open(t.wes)
    job = promised(t)
    t.cora.extend_deadline(job=job, by_ms=HOUR)
    t.wait(2 * MINUTE - 1)
    t.refuses("too_early", t.node.reclaim_silent, job=job)
    t.wait(1)
    t.refuses("not_allowed", t.cora.reclaim_silent, job=job)
    with t.moves(cora=160, node=40):
        t.node.reclaim_silent(job=job)
    assert t.job(job, "state", "retry_count", "heartbeats") == ("open", 1, False)
    assert t.worker(t.wes, "stake", "expired") == (STAKE - 200, 1)


def test_no_heartbeats_are_owed_unless_the_job_asks_and_the_worker_promises(t):
    t.open(t.wes, max_active=2)
    unpromised, unasked = t.claimed(timeout_ms=HOUR), promised(t, heartbeat_ms=0)
    t.wait(30 * MINUTE)
    for job in (unpromised, unasked):
        t.refuses("not_allowed", t.node.reclaim_silent, job=job)
    t.refuses("not_allowed", t.node.release_job, job=unpromised)


def test_a_heartbeat_is_no_shorter_than_the_least_timeout(t):
    t.open(min_timeout_ms=5 * MINUTE)
    assert t.job(t.post(timeout_ms=HOUR), "heartbeat_ms") == 5 * MINUTE
    t.refuses("invalid", t.post, timeout_ms=HOUR, heartbeat_ms=MINUTE)
    t.refuses("invalid", t.created, timeout_ms=HOUR, heartbeat_ms=MINUTE)


def test_a_release_costs_nothing_and_only_the_node_may_be_late(t):
    t.open(t.wes)
    job = promised(t, max_retries=0)
    t.refuses("not_allowed", t.cora.release_job, job=job)
    t.refuses("stale_attempt", t.wes.release_job, job=job, holder="another")
    t.wait(HOUR + 1)
    t.refuses("too_late", t.wes.release_job, job=job)
    with t.moves():
        t.node.release_job(job=job, attempt=1, holder="one")
    assert t.job(job, "state", "retry_count", "failed_by") == ("open", 0, ())
    assert t.worker(t.wes, "stake", "given_back", "expired", "active") == (STAKE, 0, 0, 0)


def test_one_account_cannot_release_for_ever_or_use_up_the_releases_of_another(t):
    t.open(t.wes, t.wyn, fail_slash_bps=5000, others_first=False)
    job = t.post(max_retries=0)
    for worker in [t.wes] * MAX_OWN_RELEASES + [t.wyn]:
        worker.claim_job(job=job)
        with t.moves():
            worker.release_job(job=job)
    t.wes.claim_job(job=job)
    with t.moves(operator=100, cora=500):
        t.wes.release_job(job=job)
    assert (t.job(job), t.worker(t.wes, "given_back")) == ("expired", 1)


def test_many_accounts_cannot_either_and_the_last_one_loses_nothing(t, monkeypatch):
    monkeypatch.setattr(retries, "MAX_RELEASES", 1)
    t.open(t.wes, t.wyn, fail_slash_bps=5000)
    job = t.post(max_retries=0)
    for worker in (t.wes, t.wyn):
        worker.claim_job(job=job)
        worker.release_job(job=job)
    assert (t.job(job), t.worker(t.wyn, "stake", "given_back")) == ("expired", (STAKE, 0))


def test_holding_a_job_for_long_costs_what_giving_it_back_does(t):
    t.open(t.wes, fail_slash_bps=5000)
    job = promised(t)
    t.wait(MINUTE + 1)
    with t.moves(operator=100):
        t.wes.release_job(job=job)
    assert t.job(job, "state", "retry_count") == ("open", 0)


def test_a_released_job_of_a_task_ends_without_a_mark(t):
    t.open(t.wes)
    task, [job] = t.awarded(t.wes)
    with t.moves(cora=80):
        t.wes.release_job(job=job)
    assert (t.job(job), t.task(task, "released_by")) == ("expired", (t.wes.address,))
    assert t.worker(t.wes, "stake", "given_back") == (STAKE, 0)


@pytest.mark.parametrize(("bps", "paid"), [(5000, 250), (10_000, 501), (0, 0)])
def test_cancelling_a_running_job_pays_the_queues_share(t, bps, paid):
    t.open(t.wes, cancel_pay_bps=bps)
    job = t.claimed(501)
    t.refuses("wrong_state", t.cora.cancel_job, job=job)
    t.refuses("not_allowed", t.wes.cancel_job, job=job, running=True)
    with t.moves(**{name: amount for name, amount in {"wes": paid, "cora": 501 - paid}.items() if amount}):
        t.cora.cancel_job(job=job, running=True)
    t.refuses("wrong_state", t.wes.submit_result, job=job, hash=HASH)
    assert (t.job(job), t.worker(t.wes, "stake", "active")) == ("cancelled", (STAKE, 0))
    [record] = t.box.client("cora").read(ListJobs(ids=(job,))).jobs
    assert cost_of(record, t.box.snapshot()["queues"]["q"]["terms"]) == paid


def test_a_delivered_or_overdue_job_cannot_be_cancelled(t):
    t.open(t.wes)
    t.refuses("wrong_state", t.cora.cancel_job, job=t.submitted(), running=True)
    job = t.claimed()
    t.wait(TIMEOUT + 1)
    t.refuses("too_late", t.cora.cancel_job, job=job, running=True)


@pytest.mark.parametrize(
    ("offers", "fits"),
    [
        ({"gpu": "a100", "gb": 40, "more": 1}, True),
        ({"gpu": "a100", "gb": 40.5}, True),
        ({"gpu": "a100", "gb": 39.5}, False),
        ({"gpu": "a100", "gb": "40"}, False),
        ({"gpu": 100, "gb": 40}, False),
        ({"gpu": "b200", "gb": 40}, False),
        ({"gb": 40}, False),
        (None, False),
    ],
)
def test_text_is_equal_and_a_number_is_at_least(offers, fits):
    assert meets(offers, {"gpu": "a100", "gb": 40}) is fits
    assert meets(offers, None)


def test_needs_hold_for_claims_by_id_and_for_bids(t):
    t.open(t.wes, max_active=2)
    job, task = t.post(needs={"gb": 40}), t.bidding(needs={"gb": 40})
    t.refuses("not_allowed", t.wes.claim_job, job=job, offers={"gb": 8})
    t.refuses("conflict_of_interest", t.wes.place_bid, task=task, price=80)
    t.wes.claim_job(job=job, offers={"gb": 80})
    seat = t.wes.place_bid(task=task, price=80, offers={"gb": 80}, heartbeats=True)["job"]
    assert t.job(seat, "needs", "heartbeats", "heartbeat_ms") == ({"gb": 40}, True, 2 * MINUTE)
    for needs in ({"gb": float("nan")}, {"gb": True}, {"a b": 1}, {f"n{n}": 1 for n in range(17)}):
        t.refuses("invalid", t.post, needs=needs)
