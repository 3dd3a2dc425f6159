"""What becomes of a job whose holder promised heartbeats."""

import pytest

from piecework.engine.outages import COMEBACK_MS
from piecework.engine.silence import SHORTEST_SILENCE_MS
from piecework.protocol import instructions as i
from piecework.protocol.http import OFFLINE_MS
from piecework.protocol.limits import HOUR
from piecework.protocol.queries import SendHeartbeat
from tests.engine.rig import TIMEOUT_MS, key

HEARTBEAT_MS = 30_000
# The time that it takes to notice a claim, and to check on a holder.
SLACK_MS = 750


@pytest.fixture
def database(in_memory):
    return in_memory


async def held(rig, timeout_ms=HOUR, heartbeat_ms=HEARTBEAT_MS, holder="one", heartbeats=True, queue="q"):
    id = (await rig.send("carol", i.CreateJob(queue, "kind", 100, timeout_ms, heartbeat_ms=heartbeat_ms))).job
    await rig.send("wanda", i.ClaimJob(id, holder=holder, heartbeats=heartbeats))
    return id


async def beat(rig, *started, holders=("one",), name="wanda"):
    return await rig.read(SendHeartbeat("q", holders, started=started), name)


async def fate(rig, id):
    """The job's state, its retries, and whether its worker was slashed."""
    job = await rig.job(id)
    return job.state, job.retry_count, any(worker.slashed for worker in rig.engine.market.workers.values())


HELD, RELEASED, RECLAIMED = ("claimed", 0, False), ("open", 0, False), ("open", 1, True)


async def assert_ends_after(rig, id, ms, ending):
    rig.run(ms - 1)
    assert await fate(rig, id) == HELD
    rig.run(SLACK_MS)
    assert await fate(rig, id) == ending
    await rig.audit()


async def test_a_started_job_is_reclaimed_after_its_heartbeat_of_silence(rig):
    id = await held(rig)
    await beat(rig, id)
    for _ in range(2):
        rig.run(20_000)
        await beat(rig, id)
    await assert_ends_after(rig, id, HEARTBEAT_MS, RECLAIMED)


async def test_a_job_that_was_never_started_goes_back_for_nothing(rig):
    await assert_ends_after(rig, await held(rig), OFFLINE_MS, RELEASED)


async def test_a_job_that_a_live_holder_never_starts_is_released_at_its_deadline(rig):
    id = await held(rig, TIMEOUT_MS)
    await beat(rig)
    await assert_ends_after(rig, id, TIMEOUT_MS + 1, RELEASED)


async def test_heartbeats_do_not_excuse_a_missed_deadline(rig):
    id = await held(rig, TIMEOUT_MS)
    await beat(rig, id)
    await beat(rig)
    await assert_ends_after(rig, id, TIMEOUT_MS + 1, RECLAIMED)


@pytest.mark.parametrize("options", [{"heartbeats": False}, {"heartbeat_ms": 0}])
async def test_silence_counts_only_where_it_was_asked_for_and_promised(rig, options):
    id = await held(rig, **options)
    await beat(rig, id)
    rig.wait(10 * HEARTBEAT_MS)
    assert await fate(rig, id) == HELD


async def test_a_heartbeat_that_is_shorter_than_the_workers_pace_is_no_trap(rig):
    await rig.send("operator", i.CreateQueue("quick", (key("operator").address,), min_stake=10, min_timeout_ms=100))
    await rig.send("wanda", i.RegisterWorker("quick", 1000))
    id = await held(rig, heartbeat_ms=100, queue="quick")
    await beat(rig, id)
    await assert_ends_after(rig, id, SHORTEST_SILENCE_MS, RECLAIMED)


async def test_only_its_own_holder_keeps_a_job(rig):
    id = await held(rig)
    await beat(rig, id)
    rig.run(10_000)
    assert (await beat(rig, id, holders=("two",))).stop == (await beat(rig, id, name="walt")).stop == [id]
    await assert_ends_after(rig, id, HEARTBEAT_MS - 10_000, RECLAIMED)


@pytest.mark.parametrize("how", ["claim", "heir"])
async def test_a_holder_is_also_heard_through_its_claims_and_its_heir(rig, how):
    id = await held(rig)
    await beat(rig, id)
    rig.run(10_000)
    if how == "claim":
        await rig.send("wanda", i.ClaimJob(queue="q", holder="one", heartbeats=True))
    else:
        assert (await beat(rig, id, holders=("two", "one"))).stop == []
    await assert_ends_after(rig, id, HEARTBEAT_MS, RECLAIMED)


async def test_a_new_claim_by_the_same_holder_has_not_started(rig):
    id = await held(rig)
    await beat(rig, id)
    await rig.send("wanda", i.ReleaseJob(id), i.ClaimJob(id, holder="one", heartbeats=True))
    await assert_ends_after(rig, id, OFFLINE_MS, RELEASED)


async def test_an_outage_is_not_silence(rig):
    rig.wait(COMEBACK_MS)
    id = await held(rig)
    await beat(rig, id)
    rig.jump(HOUR // 2)
    rig.engine.persist_time()
    await assert_ends_after(rig, id, HEARTBEAT_MS + COMEBACK_MS, RECLAIMED)


async def test_after_a_restart_a_job_that_may_have_started_gets_its_whole_heartbeat_and_no_slash(rig):
    id = await held(rig)
    rig.jump(HOUR // 2)
    await rig.node.reload()
    await assert_ends_after(rig, id, HEARTBEAT_MS + COMEBACK_MS, RELEASED)


async def test_a_job_that_was_won_at_auction_is_watched_too(rig):
    order = i.CreateTask("q", "kind", 100, seats=1, min_results=1, timeout_ms=HOUR, heartbeat_ms=HEARTBEAT_MS)
    task = (await rig.send("carol", order)).task
    await rig.send("carol", i.OpenBidding(task))
    id = (await rig.send("wanda", i.PlaceBid(task, 50, holder="one", heartbeats=True))).job
    await rig.send("carol", i.CloseBidding(task))
    await beat(rig, id)
    await assert_ends_after(rig, id, HEARTBEAT_MS, ("expired", 0, True))


async def test_a_worker_is_told_what_to_stop(rig):
    running, cancelled, given_back = [await held(rig) for _ in range(3)]
    await rig.send("carol", i.CancelJob(cancelled, running=True))
    await rig.send("wanda", i.FailJob(given_back))
    rig.engine.writer.checkpointer.write_all()
    reply = await beat(rig, running, cancelled, given_back, 999)
    assert (reply.stop, reply.cancelled) == ([cancelled, given_back, 999], [cancelled])


async def test_more_jobs_than_fit_a_transaction_all_go_back(rig):
    await rig.send("operator", i.Mint(key("wanda").address, 10**6))
    await rig.send("wanda", i.AddStake("q", 10**6), i.UpdateWorker("q", 2000))
    for _ in range(2):
        await rig.send("carol", *[i.CreateJob("q", "kind", 1, HOUR)] * 600)
        await rig.send("wanda", i.ClaimJob(queue="q", limit=600, holder="one", heartbeats=True))
    assert rig.engine.market.queues["q"].jobs["claimed"] == 1200
    rig.run(OFFLINE_MS + 2 * SLACK_MS)
    assert rig.engine.market.queues["q"].jobs["open"] == 1200
