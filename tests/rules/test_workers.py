"""Stakes, slots and the order in which jobs are claimed."""

from tests.rules.table import FUNDS, HASH, STAKE, TIMEOUT


def test_a_stake_goes_in_and_comes_out(t):
    t.open()
    t.refuses("stake_too_low", t.cora.register_worker, queue="q", stake=999)
    t.refuses("insufficient_funds", t.cora.register_worker, queue="q", stake=FUNDS + 1)
    with t.moves(cora=-1100):
        t.cora.register_worker(queue="q", stake=1000)
        t.cora.add_stake(queue="q", amount=300)
        t.cora.withdraw_stake(queue="q", amount=200)
    t.refuses("already_exists", t.cora.register_worker, queue="q", stake=1000)
    t.refuses("insufficient_funds", t.cora.add_stake, queue="q", amount=FUNDS)
    t.refuses("insufficient_funds", t.cora.withdraw_stake, queue="q", amount=1101)
    with t.moves(cora=1100):
        t.cora.deregister_worker(queue="q")

    for send, fields in (
        (t.cora.add_stake, {"amount": 1}),
        (t.cora.withdraw_stake, {"amount": 1}),
        (t.cora.update_worker, {"max_active": 2}),
        (t.cora.deregister_worker, {}),
        (t.cora.claim_job, {}),
    ):
        t.refuses("not_registered", send, queue="q", **fields)


def test_the_slash_of_an_unsettled_job_stays_staked(t):
    t.open(t.wes)
    job = t.disputed()
    t.refuses("stake_in_use", t.wes.deregister_worker, queue="q")
    t.refuses("stake_in_use", t.wes.withdraw_stake, queue="q", amount=STAKE - 199)
    t.wes.withdraw_stake(queue="q", amount=STAKE - 200)
    t.ada.resolve_dispute(job=job, worker_wins=True)
    t.wes.deregister_worker(queue="q")


def test_a_slash_is_fixed_at_the_claim_and_capped_by_the_reward(t):
    t.open(t.wes, max_active=3)
    first, dust = t.claimed(), t.claimed(reward=3)
    t.wes.add_stake(queue="q", amount=1009)
    assert [t.job(job, "slash") for job in (first, dust, t.claimed())] == [200, 30, 300]


def test_the_cap_can_be_lifted(t):
    t.open(t.wes, slash_cap_bps=None)
    assert t.job(t.claimed(reward=1), "slash") == 200


def test_a_slash_takes_no_more_than_is_left(t):
    t.open(t.wes, slash_rate_bps=7500)
    first, second = t.disputed(), t.disputed()
    with t.moves(cora=2 * 500 + STAKE):
        t.ada.resolve_dispute(job=first, worker_wins=False)
        t.ada.resolve_dispute(job=second, worker_wins=False)
    assert t.worker(t.wes, "stake", "slashed") == (0, STAKE)


def test_claims_stop_at_the_workers_own_limit(t):
    t.open(t.wes, max_active=2)
    jobs = [t.post() for _ in range(4)]
    assert t.wes.claim_job(queue="q", limit=9, holder="rack-1")["jobs"] == jobs[:2]
    assert t.job(jobs[0], "holder") == "rack-1"
    t.refuses("at_capacity", t.wes.claim_job, queue="q")

    t.wes.update_worker(queue="q", max_active=1, only_raise=True)
    assert t.worker(t.wes, "max_active") == 2
    t.wes.update_worker(queue="q", max_active=1)
    t.wes.submit_result(job=jobs[0], hash=HASH)
    t.refuses("at_capacity", t.wes.claim_job, job=jobs[2])
    t.wes.update_worker(queue="q", max_active=2, only_raise=True)
    t.wes.claim_job(job=jobs[2])


def test_claims_stop_when_the_free_stake_is_below_the_minimum(t):
    t.open(t.wes, max_active=9, slash_rate_bps=2500)
    jobs = [t.post() for _ in range(4)]
    # The free stake is 2,000, then 1,500, then exactly the minimum.
    assert t.wes.claim_job(queue="q", limit=9)["jobs"] == jobs[:3]
    assert "stake add 0.0005" in t.refuses("stake_too_low", t.wes.claim_job, queue="q")
    t.wes.submit_result(job=jobs[0], hash=HASH)
    assert t.wes.claim_job(queue="q")["jobs"] == jobs[3:]


def test_the_best_job_is_by_reward_then_priority_then_age(t):
    t.open(t.wes, max_active=9, min_stake=0)
    cheap, old, young, urgent = t.post(1, priority=255), t.post(5), t.post(5, kind="b"), t.post(5, priority=1)
    other, later, cancelled = t.post(9, kind="c"), t.post(8, not_before=t.box.now + 50), t.post(7)
    t.cora.cancel_job(job=cancelled)
    t.box.restart()

    assert t.wes.claim_job(queue="q", kinds=["k", "b"], min_reward=5, limit=9)["jobs"] == [urgent, old, young]
    assert t.wes.claim_job(queue="q", kinds=[])["jobs"] == []
    t.wait(49)
    t.refuses("too_early", t.wes.claim_job, job=later)
    t.wait(1)
    assert t.wes.claim_job(queue="q", limit=9)["jobs"] == [other, later, cheap]
    assert t.wes.claim_job(queue="q")["jobs"] == []


def test_the_record_leaves_out_a_workers_own_jobs_and_outlives_its_stake(t):
    t.open(t.wes, max_active=4, min_stake=0)
    for creator in (t.cora, t.wes):
        order = {"queue": "q", "kind": "k", "reward": 9, "timeout_ms": TIMEOUT, "max_retries": 0}
        good, bad, returned, missed = (creator.create_job(**order)["job"] for _ in range(4))
        t.wes.claim_job(queue="q", limit=4)
        t.wes.submit_result(job=good, hash=HASH)
        t.wes.submit_result(job=bad, hash=HASH)
        t.wes.fail_job(job=returned)
        creator.approve_result(job=good)
        creator.dispute_result(job=bad)
        t.ada.resolve_dispute(job=bad, worker_wins=False)
        t.wait(TIMEOUT + 1)
        creator.reclaim_expired(job=missed)
    t.wes.deregister_worker(queue="q")
    t.wes.register_worker(queue="q", stake=0)
    assert t.worker(t.wes, "completed", "given_back", "expired", "disputes_lost") == (1, 1, 1, 1)
