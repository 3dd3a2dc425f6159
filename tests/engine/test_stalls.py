"""Stalls that are too short to be outages."""

import time

import pytest

from piecework.engine import outages
from piecework.engine.clock import Clock
from piecework.protocol import instructions as i
from piecework.protocol.queries import SendHeartbeat
from tests.engine.rig import TIMEOUT_MS, Rig, key


@pytest.fixture
def database(in_memory):
    return in_memory


@pytest.fixture
def rig(rig):
    rig.clock.stall_ms = Clock.stall_ms
    return rig


@pytest.mark.parametrize(("start_ms", "end_ms"), [(6700, 10_500), (9500, 10_100), (5100, 10_001)])
async def test_a_result_that_a_stall_held_up_is_in_time(rig, start_ms, end_ms):
    id = await rig.claimed_job()
    rig.run(start_ms)
    rig.jump(end_ms - start_ms)
    # The engine's timer fires before the request is read.
    rig.engine.persist_time()
    rig.run(250)
    await rig.deliver(id)
    assert (await rig.audit()).queues["q"].slashed == 0


async def test_a_stall_that_harms_nobody_is_not_logged(rig):
    id = await rig.claimed_job()
    rig.jump(3000)
    await rig.deliver(id)
    rig.run(TIMEOUT_MS)
    assert rig.engine.market.totals.outage_ms == 0


async def test_time_still_passes_on_a_server_whose_every_step_is_slow(rig):
    id = await rig.claimed_job()
    rig.wait(2 * TIMEOUT_MS, hop_ms=300)
    assert (await rig.job(id)).state == "open"


async def test_stalls_are_not_silence(rig):
    id = (await rig.send("carol", i.CreateJob("q", "kind", 100, heartbeat_ms=10_000))).job
    await rig.send("wanda", i.ClaimJob(id, holder="one", heartbeats=True))
    await rig.read(SendHeartbeat("q", ("one",), started=(id,)), "wanda")
    rig.wait(40_000, hop_ms=4000)
    assert (await rig.job(id)).state == "claimed"


async def test_a_blocked_event_loop_slashes_nobody(tmp_path):
    async with Rig(str(tmp_path / "real.db"), clock=Clock()) as rig:
        await rig.send("operator", i.CreateQueue("quick", (key("operator").address,), min_stake=10, min_timeout_ms=100))
        await rig.send("wanda", i.RegisterWorker("quick", 1000))
        id = (await rig.send("carol", i.CreateJob("quick", "kind", 100, 600))).job
        await rig.send("wanda", i.ClaimJob(id))
        time.sleep(0.8)
        await rig.deliver(id)


async def test_an_outage_of_the_stored_files_moves_deadlines_up_to_a_limit(rig, monkeypatch):
    monkeypatch.setattr(outages, "LONGEST_FILE_OUTAGE_MS", 3 * TIMEOUT_MS)
    id = await rig.claimed_job()
    for halves, is_held in ((7, True), (2, False)):
        for _ in range(halves):
            rig.engine.outages.note_files_away(0)
            rig.run(TIMEOUT_MS // 2)
        assert ((await rig.job(id)).state == "claimed") is is_held
    await rig.audit()
