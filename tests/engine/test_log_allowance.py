"""Waste stops reaching the log once its sender's allowance is spent, and honest work never meets the limit."""

import asyncio
import os
from contextlib import suppress
from itertools import count

import pytest

from piecework.engine import log_allowance
from piecework.protocol import instructions as i
from piecework.protocol.errors import Refused
from piecework.protocol.limits import MINUTE
from piecework.protocol.transactions import sign
from piecework.testing import Sandbox
from tests.engine.rig import Rig, key, until

BURST = 64 * 1024
CAROL, WANDA = key("carol").address, key("wanda").address
HASH = bytes(32)


@pytest.fixture(autouse=True)
def _small_burst(monkeypatch):
    monkeypatch.setattr(log_allowance, "BURST_BYTES", BURST)


@pytest.fixture
def box():
    with Sandbox() as box:
        queue = i.CreateQueue("q", (key("judge").address,), min_stake=10, job_rent=2, retry_backoff_ms=0)
        credit = [i.Mint(key(name).address, 10**9) for name in ("carol", "wanda", "walt")]
        done(box, "operator", [queue, *credit])
        for name in ("carol", "wanda", "walt"):
            done(box, name, [i.RegisterWorker("q", 10**6, 10_000)])
        yield box


def done(box, name, instructions):
    return [outcome.accepted() for outcome in box.send_once(name, instructions)]


def post(box, number, name="carol", **options):
    return [outcome.job for outcome in done(box, name, [i.CreateJob("q", "kind", 5, **options)] * number)]


def junk(number=100):
    return [i.AddStake(os.urandom(32).hex(), 1) for _ in range(number)]


def until_busy(step):
    def steps():
        for _ in range(2000):
            step()

    with pytest.raises(Refused, match="logged too much") as caught:
        steps()
    assert caught.value.code == "busy"


def spend_allowance(box, name):
    until_busy(lambda: box.send_once(name, junk(1000)))


def post_cancel_close(box):
    ids = post(box, 100)
    done(box, "carol", [*map(i.CancelJob, ids), *map(i.CloseJob, ids)])


def claim_and_give_back(box):
    post(box, 1, "walt", max_retries=100)
    for _ in range(10):
        (claim,) = done(box, "carol", [i.ClaimJob(queue="q")])
        done(box, "carol", [i.FailJob(*claim.jobs)])


def bid_and_withdraw(box):
    if not box.snapshot()["tasks"]:
        done(box, "walt", [i.CreateTask("q", "kind", 5), i.OpenBidding(1)])
    done(box, "carol", [i.PlaceBid(1, 5), i.WithdrawBid(1)] * 50)


def rounds_of_its_own(box):
    (made,) = done(box, "carol", [i.CreateTask("q", "kind", 5)])
    one_round = [i.OpenBidding(made.task), i.PlaceBid(made.task, 5), i.ResetAcceptingBidsToCreated(made.task)]
    box.send_once("carol", [*one_round * 20, i.CloseTask(made.task), *junk(20)])


def sending(*instructions):
    return lambda box: box.send_once("carol", instructions)


WASTE = {
    "refused": lambda box: box.send_once("carol", junk()),
    "junk beside a success": lambda box: box.send_once("carol", [i.UpdateWorker("q", 5), *junk()]),
    "refusals beside a success": sending(i.UpdateWorker("q", 5), *map(i.CancelJob, range(1, 500))),
    "empty claims": sending(i.ClaimJob(queue="q")),
    "a repeated key": sending(*[i.CreateJob("q", "kind", 5, idempotency_key="k")] * 100),
    "update_worker": sending(*[i.UpdateWorker("q", 5)] * 100),
    "transfers to itself": sending(*[i.Transfer(CAROL, 1)] * 100),
    "lone transfers": sending(i.Transfer(WANDA, 1)),
    "burns with memos": lambda box: box.send_once("carol", [i.Burn(1, os.urandom(100).hex())]),
    "block and unblock": sending(*[i.SetBlock(WANDA, True), i.SetBlock(WANDA, False)] * 50),
    "stake in and out": sending(*[i.AddStake("q", 1), i.WithdrawStake("q", 1)] * 50),
    "post, cancel, close": post_cancel_close,
    "claim and give back": claim_and_give_back,
    "bid and withdraw": bid_and_withdraw,
    "rounds of its own": rounds_of_its_own,
}


@pytest.mark.parametrize("waste", WASTE.values(), ids=list(WASTE))
def test_waste_is_turned_away_and_others_are_not(box, waste):
    before = box.log_bytes()
    until_busy(lambda: waste(box))
    assert box.log_bytes() - before < 4 * BURST
    post(box, 1, "wanda")


def test_what_is_turned_away_is_not_logged_and_time_brings_the_allowance_back(box, caplog):
    spend_allowance(box, "carol")
    before = box.log_bytes()
    until_busy(lambda: post(box, 1))
    assert box.log_bytes() == before
    assert [record.address for record in caplog.records if record.name == "piecework.allowance"] == [CAROL]
    box.advance(ms=MINUTE)
    assert post(box, 1) == [1]


def test_keys_that_are_not_members_share_one_allowance(box):
    ids = iter(post(box, 100))
    done(box, "wanda", [i.ClaimJob(queue="q", limit=100)])
    box.advance(ms=6 * MINUTE)
    before, names = box.log_bytes(), map(str, count())
    until_busy(lambda: box.send_once(next(names), [i.ReclaimExpired(next(ids)), *junk()]))
    assert box.log_bytes() - before < 2 * BURST


@pytest.mark.parametrize("name", ["operator", "node"])
def test_the_markets_own_keys_are_not_limited(box, name):
    for _ in range(5):
        box.send_once(name, junk(1000))
    assert box.log_bytes() > 4 * BURST


def test_a_member_with_no_allowance_left_settles_its_jobs_and_takes_its_money_out(box):
    ids = post(box, 6)
    done(box, "wanda", [i.ClaimJob(queue="q", limit=4)])
    done(box, "wanda", [i.SubmitResult(ids[0], HASH), i.SubmitResult(ids[1], HASH)])
    for name in ("carol", "wanda", "judge"):
        spend_allowance(box, name)
        # Instructions of the right type that cannot succeed do not use up the reserve.
        until_busy(lambda name=name: box.send_once(name, [i.UpdateWorker("q", 9), *map(i.CancelJob, range(7, 999))]))

    done(box, "carol", [i.ApproveResult(ids[0]), i.DisputeResult(ids[1]), i.SetBlock(key("walt").address, True)])
    done(box, "judge", [i.ResolveDispute(ids[1], worker_wins=False)])
    done(box, "carol", [i.CancelJob(ids[5]), i.CloseJob(ids[0])])
    done(box, "carol", [i.DeregisterWorker("q"), i.Transfer(WANDA, 7), i.Burn(7)])
    done(box, "wanda", [i.SubmitResult(ids[2], HASH), i.FailJob(ids[3]), i.UpdateWorker("q", 9), i.ClaimJob(ids[4])])
    done(box, "wanda", [i.WithdrawStake("q", 7)])


def test_the_reserve_for_settling_takes_nothing_new_and_runs_out_on_refusals(box):
    (open_id,) = post(box, 1)
    ids = post(box, 100)
    done(box, "wanda", [*map(i.ClaimJob, ids)])
    spend_allowance(box, "carol")
    spend_allowance(box, "wanda")
    with pytest.raises(Refused, match="logged too much"):
        box.send_once("carol", [i.CancelJob(open_id), i.CreateJob("q", "kind", 5)])
    before = box.log_bytes()
    until_busy(lambda: box.send_once("wanda", [i.SubmitResult(id, os.urandom(32), attempt=9) for id in ids]))
    assert box.log_bytes() - before < 2 * BURST


def test_jobs_sent_one_step_at_a_time_pay_for_themselves_and_for_empty_claims(box):
    for _ in range(150):
        (id,) = post(box, 1)
        done(box, "wanda", [i.ClaimJob(queue="q")])
        done(box, "wanda", [i.SubmitResult(id, os.urandom(32))])
        done(box, "wanda", [i.ClaimJob(queue="q")])
        box.send_once("carol", [i.CancelJob(id)])
        done(box, "carol", [i.ApproveResult(id)])
        done(box, "carol", [i.CloseJob(id)])
    assert box.log_bytes() > 2 * BURST


def test_a_worker_can_poll_three_times_a_second_for_ever(box):
    for _ in range(200):
        for _ in range(3):
            done(box, "wanda", [i.ClaimJob(queue="q", kinds=("kind",), holder="process-1")])
        box.advance(ms=1000)
    assert box.log_bytes() > 2 * BURST


def test_a_large_batch_is_posted_again_after_a_restart_and_then_cancelled_and_closed(box):
    def keyed():
        return i.CreateJob("q", "kind", 5, idempotency_key=os.urandom(16).hex(), payload_hash=os.urandom(32))

    batches = [[keyed() for _ in range(1000)] for _ in range(5)]
    for batch in batches:
        done(box, "carol", batch)
    box.restart()
    for batch in [*reversed(batches)] * 5:
        assert all(outcome.existing for outcome in done(box, "carol", batch))
    until_busy(lambda: done(box, "carol", batches[0]))

    box.restart()
    for instruction in (i.CancelJob, i.CloseJob):
        for first in range(1, 5000, 1000):
            done(box, "carol", [*map(instruction, range(first, first + 1000))])
    assert post(box, 1) == [5001]


def test_a_creator_can_try_again_and_again_to_cancel_jobs_that_are_claimed(box):
    ids = post(box, 1000)
    done(box, "wanda", [i.ClaimJob(queue="q", limit=1000)])
    for _ in range(25):
        assert {outcome.code for outcome in box.send_once("carol", [*map(i.CancelJob, ids)])} == {"wrong_state"}


def test_a_worker_can_lose_every_bid(box):
    for task in range(1, 300):
        done(box, "carol", [i.CreateTask("q", "kind", 5), i.OpenBidding(task)])
        assert box.send_once("wanda", [i.PlaceBid(task, 6)])[0].code == "bid_too_high"


async def spend_on_rig(rig, name):
    with suppress(Refused):
        for _ in range(10):
            await rig.submit(rig.signed(name, *junk(1000)))


async def test_a_transaction_that_was_turned_away_commits_once_when_it_is_sent_again(rig):
    earlier, later = (rig.signed("carol", i.CreateJob("q", "kind", 5)) for _ in range(2))
    first = await rig.submit(earlier)
    await spend_on_rig(rig, "carol")
    assert (await rig.submit(earlier)).outcomes == first.outcomes
    with pytest.raises(Refused, match="logged too much"):
        await rig.submit(later)
    rig.wait(50_000)
    assert [(await rig.submit(later)).outcomes[0].job for _ in range(2)] == [2, 2]
    await rig.audit()


async def test_a_claim_that_was_waiting_is_not_served_past_the_allowance(rig):
    envelope = rig.signed("wanda", i.ClaimJob(queue="q"))
    envelope.wait_ms = 20_000
    waiting = asyncio.create_task(rig.submit(envelope))
    await until(lambda: rig.engine.waiting)
    await spend_on_rig(rig, "wanda")
    await rig.send("carol", i.CreateJob("q", "kind", 5))
    with pytest.raises(Refused, match="logged too much"):
        await waiting
    assert (await rig.job(1)).state == "open"
    assert rig.engine.allowance.turned_away == {WANDA: 2}


async def test_what_a_witness_relays_is_logged_whatever_the_allowance():
    async with Rig(":memory:") as rig:
        rig.engine.witnesses = [witness := key("witness").address]
        await spend_on_rig(rig, "carol")
        lasting = sign(key("carol"), rig.engine.market.genesis.id, None, junk(1))
        with pytest.raises(Refused, match="logged too much"):
            await rig.node.service().submit(lasting, CAROL)
        assert (await rig.node.service().submit(lasting, witness)).committed_at
