"""A queue's `close_after_ms` is kept, though finished jobs leave memory."""

import pytest

from piecework.protocol import instructions as i
from piecework.protocol.limits import MINUTE, SECOND
from piecework.protocol.queries import GetLog, ListJobs, ListTasks
from piecework.store.log import decode_entry
from tests.engine.rig import key

KEEP_MS = 20 * SECOND
JOB = i.CreateJob("brief", "kind", 1)


@pytest.fixture(autouse=True)
async def _brief_queue(rig):
    terms = {"min_stake": 10, "job_rent": 2, "close_after_ms": KEEP_MS}
    await rig.send("operator", i.CreateQueue("brief", (key("operator").address,), **terms))


async def left_after(rig, ms):
    await rig.node.service().catch_up()
    rig.wait(ms)
    for _ in range(4):
        rig.engine.persist_time()
    return [job.id for job in (await rig.read(ListJobs())).jobs]


async def test_finished_work_is_closed_on_time_across_a_restart(rig):
    for first in (1, 701):
        await rig.send("carol", *[JOB] * 700)
        await rig.send("carol", *map(i.CancelJob, range(first, first + 700)))
    live, forever = (await rig.send("carol", JOB)).job, (await rig.send("carol", i.CreateJob("q", "kind", 1))).job
    task = (await rig.send("carol", i.CreateTask("brief", "kind", 5))).task
    await rig.send("carol", i.OpenBidding(task), i.CancelBid(task), i.CancelJob(forever), i.CloseJob(7))
    assert len(await left_after(rig, KEEP_MS - SECOND)) == 100
    await rig.node.reload()
    assert list(rig.engine.market.jobs) == [live]

    assert await left_after(rig, 3 * SECOND) == [forever, live]
    assert (await rig.read(ListTasks())).tasks == rig.engine.store.database.query("SELECT 1 FROM closings") == []
    entries = [decode_entry(stored.body) for stored in (await rig.read(GetLog())).entries]
    assert not any(outcome.code for entry in entries for one in entry.transactions for outcome in one.outcomes)
    assert (await rig.audit()).accounts == rig.engine.market.accounts


async def test_a_job_stays_while_another_comes_after_it(rig):
    await rig.send("wanda", i.RegisterWorker("brief", 1000, 10))
    first = (await rig.send("carol", JOB)).job
    await rig.send("wanda", i.ClaimJob(first))
    await rig.deliver(first)
    await rig.send("carol", i.ApproveResult(first))
    await rig.node.service().catch_up()
    second = (await rig.send("carol", i.CreateJob("q", "kind", 1, after=(first,)))).job
    assert await left_after(rig, 2 * KEEP_MS) == [second, first]
    await rig.node.reload()
    await rig.send("carol", i.CancelJob(second))
    assert await left_after(rig, MINUTE) == [second]
