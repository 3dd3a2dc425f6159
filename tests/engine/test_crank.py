"""What the node does by itself while every user is away, and that its own absence costs nobody."""

import pytest

from piecework.engine import clock
from piecework.engine.outages import COMEBACK_MS, OUTAGE_MS
from piecework.protocol import instructions as i
from piecework.protocol.queries import GetBalance
from tests.engine.rig import ARBITRATION_MS, REVIEW_MS, TIMEOUT_MS, key

BIDDING_MS = 8000


async def claimed(rig):
    return await rig.claimed_job()


async def submitted(rig):
    await rig.deliver(id := await claimed(rig))
    return id


async def disputed(rig):
    await rig.send("carol", i.DisputeResult(id := await submitted(rig)))
    return id


async def without_bids(rig):
    id = (await rig.send("carol", i.CreateTask("q", "kind", 100, timeout_ms=TIMEOUT_MS, bidding_ms=BIDDING_MS))).task
    await rig.send("carol", i.OpenBidding(id))
    return id


async def with_a_bid(rig):
    await rig.send("wanda", i.PlaceBid(id := await without_bids(rig), 70))
    return id


WAITS = pytest.mark.parametrize(
    ("arrange", "noun", "wait_ms", "before", "after"),
    [
        (claimed, "job", TIMEOUT_MS, "claimed", "open"),
        (submitted, "job", REVIEW_MS, "submitted", "completed"),
        (disputed, "job", ARBITRATION_MS, "disputed", "expired"),
        (without_bids, "task", BIDDING_MS, "accepting_bids", "cancelled"),
        (with_a_bid, "task", BIDDING_MS, "accepting_bids", "bidding_closed"),
    ],
)


async def assert_moves_after(rig, noun, id, wait_ms, before, after):
    rig.wait(wait_ms)
    assert (await getattr(rig, noun)(id)).state == before
    rig.wait(1)
    assert (await getattr(rig, noun)(id)).state == after


@WAITS
async def test_what_falls_due_is_cranked_and_no_sooner(rig, arrange, noun, wait_ms, before, after):
    await assert_moves_after(rig, noun, await arrange(rig), wait_ms, before, after)
    assert (await rig.audit()).totals.outage_ms == 0


@WAITS
async def test_a_restart_moves_every_deadline_by_the_outage_and_time_to_come_back(
    rig, arrange, noun, wait_ms, before, after
):
    rig.wait(COMEBACK_MS)
    id = await arrange(rig)
    rig.jump(3_600_000)
    await rig.node.reload()
    assert rig.engine.market.totals.outage_ms == 3_600_000 + COMEBACK_MS
    await assert_moves_after(rig, noun, id, wait_ms + COMEBACK_MS, before, after)


@pytest.mark.parametrize(("stall_ms", "moved_ms"), [(OUTAGE_MS, 0), (OUTAGE_MS + 1, OUTAGE_MS + 1 + COMEBACK_MS)])
async def test_only_a_long_stall_is_an_outage(rig, stall_ms, moved_ms):
    rig.wait(COMEBACK_MS)
    id = await claimed(rig)
    rig.jump(stall_ms)
    await rig.deliver(id)
    assert rig.engine.market.totals.outage_ms == moved_ms


async def test_restarts_cannot_move_deadlines_further_than_time_has_gone(rig):
    await claimed(rig)
    for _ in range(3):
        rig.jump(100)
        await rig.node.reload()
    assert (await rig.audit()).totals.outage_ms == 300


async def test_an_idle_market_logs_nothing_for_a_restart(rig):
    position = rig.engine.writer.position
    rig.jump(3_600_000)
    await rig.node.reload()
    assert rig.engine.writer.position == position


async def test_an_extended_deadline_is_the_one_that_counts(rig):
    id = await claimed(rig)
    rig.wait(1000)
    await rig.send("carol", i.ExtendDeadline(id, 7000))
    await assert_moves_after(rig, "job", id, TIMEOUT_MS + 6000, "claimed", "open")


async def test_a_stage_with_no_review_is_approved_as_soon_as_that_has_passed(rig):
    first = await rig.claimed_job(review_ms=0)
    later = (await rig.send("carol", i.CreateJob("q", "kind", 100, after=(first,)))).job
    await rig.deliver(first)
    rig.wait(1)
    assert (await rig.job(later)).waiting_for == 0


async def test_an_auction_ends_and_pays_with_its_creator_away(rig):
    id = await with_a_bid(rig)
    rig.wait(BIDDING_MS + 1)
    await rig.deliver((await rig.task(id)).jobs[0])
    rig.wait(REVIEW_MS + 1)
    rig.wait(1)
    assert (await rig.task(id)).state == "completed"
    assert (await rig.read(GetBalance(key("wanda").address))).workers[0].earned == 70


async def test_more_than_a_transaction_holds_can_fall_due_at_once(rig):
    await rig.send("wanda", i.UpdateWorker("q", 10_000), i.AddStake("q", 100_000))
    for _ in range(3):
        await rig.send("carol", *[i.CreateJob("q", "kind", 1, TIMEOUT_MS, max_retries=0)] * 900)
        await rig.send("wanda", i.ClaimJob(queue="q", limit=1000))
    rig.wait(TIMEOUT_MS + 1)
    rig.wait(1)
    rig.wait(1)
    assert (await rig.audit()).queues["q"].jobs["expired"] == 2700


def test_the_clock_follows_leaps_forward_and_ticks_on_through_steps_back(monkeypatch):
    class Machine:
        wall_ms, steady_ms = 5000, 0

        def time_ns(self):
            return self.wall_ms * 10**6

        def monotonic_ns(self):
            return self.steady_ms * 10**6

    monkeypatch.setattr(clock, "time", machine := Machine())
    market, seen = clock.Clock(), []
    for readings in [(5000, 0), (9000, 10), (1000, 20), (1010, 30)]:
        machine.wall_ms, machine.steady_ms = readings
        seen.append(market.now_ms())
    assert seen == [5000, 9000, 9010, 9020]
