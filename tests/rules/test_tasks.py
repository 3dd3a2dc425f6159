"""Bidding tasks. The price is 100 and there are three seats, unless an example says otherwise."""

import pytest

from piecework.protocol.instructions import OpenBidding, ResetAcceptingBidsToCreated
from tests.rules.table import BIDDING, FUNDS, HASH, RENT, REVIEW, STAKE, TIMEOUT

ESCROW = 3 * (100 + RENT)


def seats(t, task):
    return [(bid.job, bid.price) for bid in t.task(task, "bids")]


def test_each_winner_is_paid_its_own_bid(t):
    t.open(t.wes, t.wyn)
    with t.moves(cora=-RENT):
        task = t.created(min_results=2)
    t.refuses("wrong_state", t.wes.place_bid, task=task, price=1)
    with t.moves(cora=-ESCROW):
        t.cora.open_bidding(task=task)
    dear = t.wes.place_bid(task=task, price=100, holder="rack-1")["job"]
    t.refuses("too_few_bids", t.cora.close_bidding, task=task)
    cheap = t.wyn.place_bid(task=task, price=60)["job"]
    with t.moves(cora=ESCROW - 160 - 2 * RENT):
        t.cora.close_bidding(task=task)
    assert t.job(dear, "state", "max_retries", "holder") == ("claimed", 0, "rack-1")

    t.wes.submit_result(job=dear, hash=HASH)
    t.refuses("wrong_state", t.sam.mark_as_submitted, task=task)
    t.refuses("wrong_state", t.sam.mark_as_failed, task=task)
    t.wyn.submit_result(job=cheap, hash=HASH)
    t.refuses("wrong_state", t.sam.mark_as_failed, task=task)
    t.refuses("wrong_state", t.cora.complete_task, task=task)
    t.sam.mark_as_submitted(task=task)
    t.refuses("not_allowed", t.wes.complete_task, task=task)
    with t.moves(wes=100, wyn=60):
        t.cora.complete_task(task=task)

    t.box.checkpoint()
    t.box.restart()
    with t.moves(cora=3 * RENT):
        t.cora.close_task(task=task)
    assert t.box.snapshot()["jobs"] == t.box.snapshot()["tasks"] == {}
    assert t.created() == task + 1


def test_only_the_creator_steers_a_task(t):
    t.open(t.wes)
    idle, task = t.created(), t.bidding()
    t.wes.place_bid(task=task, price=1)
    for send in (t.wes.open_bidding, t.wes.close_task):
        t.refuses("not_allowed", send, task=idle)
    for send in (t.wes.close_bidding, t.wes.cancel_bid, t.operator.reset_accepting_bids_to_created):
        t.refuses("not_allowed", send, task=task)
    for send in (t.cora.open_bidding, t.cora.close_task, t.cora.reset_failed_bids_to_created):
        t.refuses("wrong_state", send, task=task)
    t.cora.cancel_bid(task=task)
    t.refuses("not_allowed", t.wes.reset_failed_bids_to_created, task=task)


def test_a_round_needs_enough_seats_and_their_escrow(t):
    t.open()
    task = t.created(min_results=2)
    t.refuses("invalid", t.cora.open_bidding, task=task, seats=1)
    t.refuses("insufficient_funds", t.cora.open_bidding, task=task, price=FUNDS // 3)
    t.cora.open_bidding(task=task, price=40, seats=2)
    t.cora.reset_accepting_bids_to_created(task=task)
    with t.moves(cora=-2 * (40 + RENT)):
        t.cora.open_bidding(task=task)


def test_a_task_has_a_hundred_rounds(t):
    t.open()
    task = t.created()
    outcomes = t.box.client("cora").send_all([OpenBidding(task), ResetAcceptingBidsToCreated(task)] * 100)
    assert not any(outcome.code for outcome in outcomes)
    t.refuses("wrong_state", t.cora.open_bidding, task=task)


def test_a_lower_bid_unseats_the_latest_of_the_highest_and_lowers_the_ceiling(t):
    t.open(t.wes, t.wyn, t.wil)
    task = t.bidding(seats=2)
    t.refuses("bid_too_high", t.wes.place_bid, task=task, price=101)
    first, second = (worker.place_bid(task=task, price=90)["job"] for worker in (t.wes, t.wyn))
    t.refuses("bid_too_high", t.wil.place_bid, task=task, price=90)
    third = t.wil.place_bid(task=task, price=1)["job"]
    assert seats(t, task) == [(first, 90), (third, 1)]
    assert second not in t.box.snapshot()["jobs"]
    t.refuses("not_found", t.wyn.withdraw_bid, task=task)

    t.wil.withdraw_bid(task=task)
    t.refuses("bid_too_high", t.wil.place_bid, task=task, price=91)
    t.wyn.place_bid(task=task, price=90)


def test_a_seated_bidder_only_goes_lower_and_then_counts_as_the_latest(t):
    t.open(t.wes, t.wyn, t.wil)
    task = t.bidding(seats=2)
    own, rival = t.wes.place_bid(task=task, price=90)["job"], t.wyn.place_bid(task=task, price=5)["job"]
    t.refuses("bid_too_high", t.wes.place_bid, task=task, price=90)
    t.wes.withdraw_stake(queue="q", amount=STAKE - 200)
    assert t.wes.place_bid(task=task, price=5)["job"] == own
    assert t.job(own, "reward", "slash") == (5, 200)

    newcomer = t.wil.place_bid(task=task, price=4)["job"]
    assert seats(t, task) == [(rival, 5), (newcomer, 4)]


def test_a_bid_takes_a_slot_and_stake_as_a_claim_does(t):
    t.open(t.wes, t.wyn)
    task, other = t.bidding(seats=1), t.bidding()
    t.refuses("not_registered", t.cora.place_bid, task=task, price=1)
    t.wyn.place_bid(task=task, price=50)
    t.wes.place_bid(task=other, price=50)
    t.refuses("at_capacity", t.wes.place_bid, task=task, price=1)
    t.refuses("at_capacity", t.wes.claim_job, queue="q")
    t.refuses("stake_in_use", t.wes.deregister_worker, queue="q")
    t.wes.withdraw_bid(task=other)
    t.wes.withdraw_stake(queue="q", amount=1001)
    t.refuses("stake_too_low", t.wes.place_bid, task=task, price=1)


def test_after_the_window_anyone_closes_the_bidding(t):
    t.open(t.wes, t.wyn, t.wil)
    task = t.bidding()
    t.wait(BIDDING)
    job = t.wes.place_bid(task=task, price=80)["job"]
    t.wyn.place_bid(task=task, price=80)
    t.refuses("not_allowed", t.sam.close_bidding, task=task)
    t.wait(1)
    t.refuses("too_late", t.wil.place_bid, task=task, price=1)
    t.refuses("wrong_state", t.sam.failed_bids, task=task)
    t.wyn.withdraw_bid(task=task)
    t.sam.close_bidding(task=task)
    t.refuses("wrong_state", t.wes.withdraw_bid, task=task)
    t.refuses("wrong_state", t.cora.cancel_bid, task=task)
    t.wait(TIMEOUT)
    t.wes.submit_result(job=job, hash=HASH)


@pytest.mark.parametrize(
    ("op", "state"),
    [("failed_bids", "cancelled"), ("cancel_bid", "cancelled"), ("reset_accepting_bids_to_created", "created")],
)
def test_unwinding_frees_the_bidders_and_keeps_only_the_rent(t, op, state):
    t.open(t.wes)
    task = t.bidding(min_results=2)
    job = t.wes.place_bid(task=task, price=80)["job"]
    t.refuses("too_early", t.sam.failed_bids, task=task)
    t.wait(BIDDING + 1)
    with t.moves(cora=ESCROW - RENT):
        getattr(t.cora, op)(task=task)
    assert (t.task(task), t.job(job), t.worker(t.wes, "active")) == (state, "cancelled", 0)
    with t.moves(cora=2 * RENT):
        t.cora.close_task(task=task)


def test_a_tasks_job_is_not_claimed_cancelled_or_closed_alone(t):
    t.open(t.wes, t.wyn)
    job = t.wes.place_bid(task=t.bidding(), price=80)["job"]
    t.box.restart()
    assert t.wyn.claim_job(queue="q")["jobs"] == []
    for send in (t.wyn.claim_job, t.cora.cancel_job, t.cora.close_job):
        t.refuses("part_of_task", send, job=job)


def test_results_stand_from_round_to_round(t):
    t.open(t.wes, t.wyn, t.wil)
    task, (delivered, missed, returned) = t.awarded(t.wes, t.wyn, t.wil, min_results=2)
    t.wes.submit_result(job=delivered, hash=HASH)
    with t.moves(cora=80):
        t.wil.fail_job(job=returned)
    t.wait(TIMEOUT + 1)
    with t.moves(cora=80 + 160, sam=40):
        t.sam.reclaim_expired(job=missed)
    t.refuses("wrong_state", t.sam.mark_as_submitted, task=task)
    t.sam.mark_as_failed(task=task)
    t.refuses("wrong_state", t.cora.close_task, task=task)

    t.cora.reset_failed_bids_to_created(task=task)
    t.cora.open_bidding(task=task, seats=1)
    t.refuses("already_delivered", t.wes.place_bid, task=task, price=1)
    second = t.wyn.place_bid(task=task, price=100)["job"]
    t.cora.close_bidding(task=task)
    t.wyn.submit_result(job=second, hash=HASH)
    t.sam.mark_as_submitted(task=task)
    t.wait(REVIEW + 1)
    with t.moves(wes=80, wyn=100):
        t.sam.approve_result(job=delivered)
        t.sam.approve_result(job=second)
        t.sam.complete_task(task=task)


def test_a_lost_dispute_can_fail_a_submitted_task(t):
    t.open(t.wes)
    task, (job,) = t.awarded(t.wes)
    t.wes.submit_result(job=job, hash=HASH)
    t.cora.dispute_result(job=job)
    t.sam.mark_as_submitted(task=task)
    t.refuses("wrong_state", t.cora.complete_task, task=task)
    t.ada.resolve_dispute(job=job, worker_wins=False)
    t.refuses("wrong_state", t.cora.complete_task, task=task)
    t.sam.mark_as_failed(task=task)

    t.cora.reset_failed_bids_to_created(task=task)
    t.cora.open_bidding(task=task)
    t.refuses("already_delivered", t.wes.place_bid, task=task, price=1)


def test_tasks_have_keys_of_their_own(t):
    t.open()
    t.post(idempotency_key="k")
    task = t.created(idempotency_key="k", payload_hash=HASH)
    t.box.checkpoint()
    t.box.restart()
    with t.moves():
        assert t.created(idempotency_key="k", payload_hash=HASH, price=5) == task
    t.refuses("key_conflict", t.created, idempotency_key="k")
    t.cora.close_task(task=task)
    assert t.created(idempotency_key="k") != task
