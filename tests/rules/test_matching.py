"""Who may take which work, and in what order."""

import pytest

from piecework.protocol.queries import GetBalance, ListJobs, ListTasks
from piecework.rules import matching
from piecework.rules.matching import AT_WORK_MS
from tests.rules.table import ARBITRATION, FUNDS, HASH, SECOND, TIMEOUT


def claim(worker, limit=10, **fields):
    return worker.claim_job(queue="q", limit=limit, **fields)["jobs"]


def second_creator(t):
    t.operator.mint(to=t.cy.address, amount=FUNDS)
    return lambda reward=500, kind="k": t.cy.create_job(queue="q", kind=kind, reward=reward, timeout_ms=TIMEOUT)["job"]


@pytest.mark.parametrize("how", ["workers", "exclude", "block"])
def test_a_creator_keeps_its_jobs_and_auctions_from_an_account(t, how):
    t.open(t.wes, t.wyn, max_active=9)
    fields = {"workers": {"workers": [t.wyn.address]}, "exclude": {"exclude": [t.wes.address]}, "block": {}}[how]
    job, task = t.post(**fields), t.bidding(**fields)
    if how == "block":
        t.cora.set_block(worker=t.wes.address, blocked=True)
    t.box.restart()

    assert claim(t.wes) == []
    t.refuses("not_allowed", t.wes.claim_job, job=job)
    t.refuses("conflict_of_interest", t.wes.place_bid, task=task, price=50)
    t.wyn.place_bid(task=task, price=50)
    assert claim(t.wyn) == [job]


def test_an_account_that_may_not_bid_cannot_read_the_payload(t):
    t.open(t.wes, t.wyn)
    task = t.box.client("cora").auction("k", "secret", price="0.0001", queue="q").id
    seat = t.wes.place_bid(task=task, price=50)["job"]

    def sees(name):
        queries = ListTasks(ids=(task,), include=("task_payloads",)), ListJobs(ids=(seat,), include=("task_payloads",))
        return [bool(t.box.client(name).read(query).task_payloads) for query in queries]

    assert sees("wes") == [True, True]
    t.cora.set_block(worker=t.wes.address, blocked=True)
    assert (sees("wes"), sees("wyn")) == ([False, False], [True, False])
    t.cora.close_bidding(task=task)
    assert sees("wes") == [False, True]


def test_a_block_covers_one_creator_and_lets_held_work_finish(t):
    t.open(t.wes, max_active=9)
    held, waiting, others = t.claimed(), t.post(), second_creator(t)()
    for _ in range(2):
        t.cora.set_block(worker=t.wes.address, blocked=True)
    assert t.box.client("wes").read(GetBalance(t.cora.address)).blocked == [t.wes.address]
    assert claim(t.wes) == [others]
    t.wes.submit_result(job=held, hash=HASH)
    with t.moves(wes=500):
        t.cora.approve_result(job=held)
    t.cora.set_block(worker=t.wes.address, blocked=False)
    assert claim(t.wes) == [waiting]


def test_lists_of_accounts_are_checked_and_bounded(t, monkeypatch):
    t.open(t.wes, t.wyn)
    for wrong in ({"workers": []}, {"workers": ["0" * 44]}, {"exclude": ["0" * 44]}, {"exclude": [t.wes.address] * 33}):
        t.refuses("invalid", t.post, **wrong)
        t.refuses("invalid", t.created, **wrong)
    t.refuses("not_found", t.cora.set_block, worker=t.sam.address, blocked=True)
    t.refuses("not_allowed", t.sam.set_block, worker=t.wes.address, blocked=True)
    monkeypatch.setattr(matching, "MAX_BLOCKED", 1)
    t.cora.set_block(worker=t.wes.address, blocked=True)
    t.refuses("at_capacity", t.cora.set_block, worker=t.wyn.address, blocked=True)


def test_a_worker_avoids_a_creator_or_one_of_its_kinds(t):
    t.open(t.wes, max_active=9)
    bad, good, others = t.post(), t.post(kind="good"), second_creator(t)()
    t.refuses("not_allowed", t.wes.claim_job, job=bad, avoid=[t.cora.address])
    assert claim(t.wes, avoid=[t.cora.address]) == [others]
    assert claim(t.wes, avoid_kinds=[[t.cora.address, "k"]]) == [good]


def test_a_newcomer_gains_room_with_each_completed_job(t):
    t.open(t.wes, t.cora, max_active=20, min_stake=0, slash_rate_bps=0)
    jobs = [t.post(newcomer_limit=2) for _ in range(12)]

    def work(**fields):
        taken = claim(t.wes, **fields)
        for job in taken:
            t.wes.submit_result(job=job, hash=HASH)
        return taken

    assert work() == jobs[:2]
    t.cora.dispute_result(job=jobs[0])
    t.box.restart()
    t.refuses("at_capacity", t.wes.claim_job, job=jobs[5])
    plain = t.post()
    assert work() == [plain]
    t.cora.approve_result(job=jobs[1])
    assert work() == jobs[2:4]
    t.ada.resolve_dispute(job=jobs[0], worker_wins=False)
    assert work() == jobs[4:5]
    assert claim(t.cora) == jobs[5:]


def test_creators_take_turns_at_equal_reward_whatever_their_priority_or_kinds(t):
    t.open(t.wes, t.wyn, max_active=9, min_stake=0)
    flood, post = [t.post(priority=255, kind=kind) for kind in "aabbcc"], second_creator(t)
    urgent = t.post(501)
    small, cheap = [post(), post(), post()], post(499)

    assert claim(t.wes, 2) == [urgent, small[0]]
    t.box.restart()
    assert claim(t.wyn, 1) == [flood[0]]
    t.box.checkpoint()
    t.box.restart()
    assert claim(t.wyn) == [small[1], flood[1], small[2], *flood[2:], cheap]


def test_turns_in_one_kind_do_not_cost_a_creator_its_turns_in_another(t):
    t.open(t.wes, t.wyn, max_active=9)
    post = second_creator(t)
    flood, mine = [post(), post()], t.post()
    t.post(kind="fast")
    assert claim(t.wes, 1, kinds=["k"]) == flood[:1]
    assert claim(t.wyn, 1, kinds=["fast"])
    assert claim(t.wes, 1, kinds=["k"]) == [mine]


def test_without_fair_shares_priority_and_age_decide(t):
    t.open(t.wes, max_active=9, fair_share=False)
    old, newer, urgent = t.post(), second_creator(t)(), [t.post(priority=1), t.post(priority=1)]
    assert claim(t.wes) == [*urgent, old, newer]


def test_a_failed_job_is_left_to_another_account_that_is_at_work(t):
    t.open(t.wes, t.wyn, max_active=9)
    job = t.claimed(1)
    t.wes.fail_job(job=job)
    for _ in range(3):
        assert [t.post()] == claim(t.wyn, 1, kinds=["k"])
        t.wait(AT_WORK_MS)
        t.box.restart()
        assert claim(t.wes) == []
        t.refuses("too_early", t.wes.claim_job, job=job)
    t.wait(1)
    assert claim(t.wes) == [job]
    t.wes.fail_job(job=job)
    t.wait(2 * SECOND)
    assert claim(t.wyn) == [job]
    t.wyn.fail_job(job=job)
    t.wait(4 * SECOND)
    assert claim(t.wes) == [job]
    assert t.job(job, "failed_by") == (t.wes.address, t.wyn.address)


@pytest.mark.parametrize("why", ["kind", "reward", "excluded", "denied", "terms"])
def test_a_retry_does_not_wait_for_a_worker_that_would_not_take_it(t, why):
    t.open(t.wes, t.wyn, others_first=why != "terms")
    job = t.claimed(1, exclude=[t.wyn.address] * (why == "excluded"))
    t.wes.fail_job(job=job)
    t.post(kind="other")
    assert claim(t.wyn, **{"kind": {"kinds": ["other"]}, "reward": {"min_reward": 2}}.get(why, {}))
    t.operator.set_access(queue="q", worker=t.wyn.address, allowed=why != "denied")
    t.wait(SECOND)
    assert claim(t.wes) == [job]


def lapse(t, *jobs):
    t.wait(ARBITRATION + 1)
    for job in jobs:
        t.ada.expire_dispute(job=job)


def test_lapsed_disputes_pay_a_worker_at_most_its_stake_until_it_has_earned_that(t):
    t.open(t.wes, dispute_bond_bps=10_000)
    jobs = [t.disputed(1500) for _ in range(4)]
    assert t.worker(t.wes, "disputes_open") == 4
    with t.moves(wes=2000, cora=2 * 6000 - 2000):
        lapse(t, *jobs)
    t.cora.approve_result(job=t.submitted(300))
    job = t.disputed(1500)
    with t.moves(wes=300, cora=3000 - 300):
        lapse(t, job)
    t.cora.approve_result(job=t.submitted(9000))
    assert t.worker(t.wes, "lapse_pay", "disputes_open", "disputes_lapsed") == (0, 0, 5)


@pytest.mark.parametrize(("cap_bps", "paid"), [(5000, 100), (None, 4500)])
def test_the_cap_on_lapsed_disputes_is_a_multiple_of_the_slash(t, cap_bps, paid):
    t.open(t.wes, lapse_cap_bps=cap_bps)
    job = t.disputed(9000)
    with t.moves(wes=paid, cora=9000 - paid):
        lapse(t, job)


def test_a_workers_own_jobs_do_not_lift_the_cap(t):
    t.open(t.wes)
    lapse(t, t.disputed(9000))
    own = t.wes.create_job(queue="q", kind="k", reward=9000)["job"]
    t.wes.claim_job(job=own)
    t.wes.submit_result(job=own, hash=HASH)
    t.wes.approve_result(job=own)
    assert t.worker(t.wes, "lapse_pay") == 2000
