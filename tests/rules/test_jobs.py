"""A job's life, with the sums worked by hand. `wes` stakes 2,000, so the slash is 200."""

from tests.rules.table import ARBITRATION, DAY, FUNDS, HASH, HOUR, RENT, REVIEW, SECOND, STAKE, TIMEOUT


def test_a_job_is_escrowed_paid_and_closed(t):
    t.open(t.wes, fee_bps=250)
    with t.moves(cora=-999 - RENT):
        job = t.submitted(999)
    t.refuses("wrong_state", t.cora.close_job, job=job)
    with t.moves(wes=975, operator=24):
        t.cora.approve_result(job=job)
    t.refuses("wrong_state", t.cora.approve_result, job=job)

    t.box.checkpoint()
    t.box.restart()
    t.refuses("not_allowed", t.wes.close_job, job=job)
    with t.moves(cora=RENT):
        t.cora.close_job(job=job)
    t.refuses("not_found", t.cora.close_job, job=job)
    assert t.post() == job + 1


def test_a_job_needs_its_reward_and_its_rent(t):
    t.open()
    assert "rent" in t.refuses("insufficient_funds", t.post, reward=FUNDS - RENT + 1)
    t.post(FUNDS - RENT)


def test_only_an_open_job_is_cancelled_and_only_by_its_creator(t):
    t.open(t.wes, t.wyn)
    job = t.claimed()
    t.refuses("wrong_state", t.cora.cancel_job, job=job)
    t.refuses("wrong_state", t.wyn.claim_job, job=job)
    t.wes.fail_job(job=job)
    t.refuses("not_allowed", t.operator.cancel_job, job=job)
    with t.moves(cora=500):
        t.cora.cancel_job(job=job)
    assert t.job(job) == "cancelled"


def test_a_key_stands_for_its_job_until_that_is_closed(t):
    t.open(t.wes)
    job = t.post(idempotency_key="k", payload_hash=HASH)
    t.cora.cancel_job(job=job)
    t.box.checkpoint()
    t.box.restart()
    with t.moves():
        assert t.post(idempotency_key="k", payload_hash=HASH, priority=9) == job
    for other in ({"reward": 501}, {"kind": "other"}, {"payload_hash": None}):
        t.refuses("key_conflict", t.post, **{"idempotency_key": "k", "payload_hash": HASH} | other)
    assert t.wes.create_job(queue="q", kind="k", reward=1, idempotency_key="k")["job"] != job
    t.cora.close_job(job=job)
    assert t.post(501, idempotency_key="k") != job


def test_a_result_is_in_time_up_to_the_deadline_itself(t):
    t.open(t.wes, t.wyn, max_active=2)
    punctual, late = t.claimed(), t.claimed()
    t.wait(TIMEOUT)
    t.refuses("too_early", t.sam.reclaim_expired, job=late)
    t.refuses("not_allowed", t.wyn.submit_result, job=punctual, hash=HASH)
    t.refuses("not_allowed", t.cora.fail_job, job=punctual)
    t.wes.submit_result(job=punctual, hash=HASH)
    t.refuses("wrong_state", t.wes.submit_result, job=punctual, hash=HASH)
    t.wait(1)
    t.refuses("too_late", t.wes.submit_result, job=late, hash=HASH)
    t.refuses("too_late", t.wes.fail_job, job=late)
    t.refuses("too_late", t.cora.extend_deadline, job=late, by_ms=DAY)
    t.refuses("wrong_state", t.sam.reclaim_expired, job=punctual)


def test_the_creator_extends_a_deadline_to_thirty_days_from_now_at_most(t):
    t.open(t.wes)
    t.refuses("wrong_state", t.cora.extend_deadline, job=t.post(), by_ms=1)
    job = t.claimed()
    t.refuses("not_allowed", t.wes.extend_deadline, job=job, by_ms=1)
    t.refuses("invalid", t.cora.extend_deadline, job=job, by_ms=30 * DAY - TIMEOUT + 1)
    t.cora.extend_deadline(job=job, by_ms=30 * DAY - TIMEOUT)
    t.wait(30 * DAY)
    t.wes.submit_result(job=job, hash=HASH)


def test_every_missed_deadline_is_slashed_and_the_last_returns_the_reward(t):
    t.open(t.wes, crank_reward_bps=3333)
    job = t.claimed(max_retries=1)
    t.wait(TIMEOUT + 1)
    with t.moves(sam=66, cora=134):
        t.sam.reclaim_expired(job=job)
    assert t.job(job, "state", "retry_count", "worker") == ("open", 1, None)

    assert t.wes.claim_job(queue="q")["jobs"] == [job]
    t.wait(TIMEOUT + 1)
    with t.moves(sam=59, cora=121 + 500):
        t.sam.reclaim_expired(job=job)
    assert (t.job(job), t.worker(t.wes, "stake")) == ("expired", STAKE - 200 - 180)
    t.sam.transfer(to=t.cora.address, amount=125)


def test_giving_back_is_free_and_the_wait_doubles_up_to_an_hour(t):
    t.open(t.wes, retry_backoff_ms=1000 * SECOND)
    job = t.claimed()
    for wait_ms in (1000 * SECOND, 2000 * SECOND, HOUR):
        with t.moves():
            t.wes.fail_job(job=job, reason_hash=HASH)
        t.wait(wait_ms - 1)
        assert t.wes.claim_job(queue="q")["jobs"] == []
        t.wait(1)
        assert t.wes.claim_job(queue="q")["jobs"] == [job]
    with t.moves(cora=500):
        t.wes.fail_job(job=job)
    assert (t.job(job), t.worker(t.wes, "stake")) == ("expired", STAKE)


def test_a_charge_for_giving_back_goes_to_the_operator(t):
    t.open(t.wes, fail_slash_bps=1250)
    job = t.claimed()
    with t.moves(operator=25):
        t.wes.fail_job(job=job)
    assert t.worker(t.wes, "stake") == STAKE - 25


def test_a_late_process_cannot_answer_for_a_newer_claim(t):
    t.open(t.wes, retry_backoff_ms=0)
    job = t.claimed()
    t.wes.fail_job(job=job, attempt=1)
    t.wes.claim_job(job=job)
    t.refuses("stale_attempt", t.wes.submit_result, job=job, hash=HASH, attempt=1)
    t.refuses("stale_attempt", t.wes.fail_job, job=job, attempt=1)
    t.wes.submit_result(job=job, hash=HASH, attempt=2)


def test_after_the_review_anyone_pays_and_nobody_disputes(t):
    t.open(t.wes)
    short, usual = t.submitted(review_ms=0), t.submitted()
    t.refuses("not_allowed", t.wes.dispute_result, job=usual)
    t.wait(1)
    t.wes.approve_result(job=short)
    t.wait(REVIEW - 1)
    t.refuses("not_allowed", t.wes.approve_result, job=usual)
    t.wait(1)
    t.refuses("too_late", t.cora.dispute_result, job=usual)
    with t.moves(wes=500):
        t.sam.approve_result(job=usual)


def test_a_dispute_needs_a_result_and_the_bond(t):
    t.open(t.wes, dispute_bond_bps=10_000)
    t.refuses("wrong_state", t.cora.dispute_result, job=t.post())
    t.refuses("insufficient_funds", t.cora.dispute_result, job=t.submitted(FUNDS // 2))


def test_a_worker_that_wins_is_paid_and_gets_the_bond(t):
    t.open(t.wes, dispute_bond_bps=1000, fee_bps=1000)
    job = t.submitted(509)
    t.refuses("wrong_state", t.ada.resolve_dispute, job=job, worker_wins=True)
    with t.moves(cora=-50):
        t.cora.dispute_result(job=job, reason_hash=HASH)
    t.refuses("wrong_state", t.cora.approve_result, job=job)
    t.refuses("not_allowed", t.operator.resolve_dispute, job=job, worker_wins=True)
    with t.moves(wes=459 + 50, operator=50):
        t.ada.resolve_dispute(job=job, worker_wins=True)
    assert t.job(job) == "completed"


def test_a_creator_that_wins_a_panel_gets_reward_bond_and_slash(t):
    t.open(t.wes, dispute_bond_bps=1000, arbiters=[t.ada.address, t.abe.address, t.ash.address])
    job = t.disputed()
    with t.moves():
        t.ada.resolve_dispute(job=job, worker_wins=False)
        t.abe.resolve_dispute(job=job, worker_wins=True)
    t.box.restart()
    t.refuses("already_voted", t.ada.resolve_dispute, job=job, worker_wins=False)
    t.wait(ARBITRATION)
    with t.moves(cora=500 + 50 + 200):
        t.ash.resolve_dispute(job=job, worker_wins=False)
    assert t.job(job, "state", "retry_count") == ("expired", 0)


def test_a_dispute_with_no_ruling_is_split(t):
    t.open(t.wes, dispute_bond_bps=1000, fee_bps=1000)
    t.refuses("wrong_state", t.sam.expire_dispute, job=t.submitted())
    job = t.disputed(501)
    t.wait(ARBITRATION)
    t.refuses("too_early", t.sam.expire_dispute, job=job)
    t.wait(1)
    t.refuses("too_late", t.ada.resolve_dispute, job=job, worker_wins=False)
    with t.moves(cora=250 + 50, wes=226, operator=25):
        t.sam.expire_dispute(job=job)
    assert (t.job(job), t.worker(t.wes, "stake")) == ("expired", STAKE)
