"""A commit costs nothing for the waiting readers that it does not concern."""

import asyncio

import pytest

from piecework.protocol import instructions as i
from piecework.protocol.queries import GetChanges
from tests.engine.rig import Rig, key

WANDA, WALT, CAROL = (key(name).address for name in ("wanda", "walt", "carol"))


@pytest.fixture
async def rig(tmp_path):
    async with Rig(str(tmp_path / "market.db")) as rig:
        await rig.register()
        yield rig


async def waiting(rig, **filters):
    query = GetChanges(rig.engine.writer.position, **filters)
    reader = asyncio.create_task(rig.engine.writer.feed.wait(query, 60))
    await asyncio.sleep(0)
    return reader


async def finish(rig, id):
    await rig.deliver(id)
    await rig.send("carol", i.ApproveResult(id))


@pytest.mark.parametrize(
    "filters",
    [{"worker": WALT}, {"worker": WALT, "creator": CAROL}, {"queue": "other"}, {"queue": "other", "creator": CAROL}],
    ids="+".join,
)
async def test_a_reader_sleeps_through_the_whole_life_of_another_job(rig, filters):
    reader = await waiting(rig, **filters)
    await finish(rig, id := await rig.claimed_job())
    await rig.send("carol", i.CloseJob(id))
    assert reader.cancel()


@pytest.mark.parametrize("filters", [{"states": ("disputed",)}, {"only": "tasks"}], ids="+".join)
async def test_a_reader_sleeps_through_states_that_it_did_not_ask_for(rig, filters):
    reader = await waiting(rig, **filters)
    await finish(rig, await rig.claimed_job())
    assert reader.cancel()


async def test_a_workers_reader_hears_of_a_job_that_becomes_its_own_and_of_its_close(rig):
    id = await rig.claimed_job()
    await rig.send("wanda", i.FailJob(id))
    rig.wait(1000)
    heard = []
    for name, instruction in [
        ("walt", i.ClaimJob(id)),
        ("walt", i.SubmitResult(id, bytes(32))),
        ("carol", i.ApproveResult(id)),
        ("carol", i.CloseJob(id)),
    ]:
        query = GetChanges(rig.engine.writer.position, worker=WALT, wait_ms=20_000)
        reader = asyncio.create_task(rig.read(query))
        await asyncio.sleep(0)
        await (rig.deliver(id, name) if isinstance(instruction, i.SubmitResult) else rig.send(name, instruction))
        changes = await reader
        heard += [job.state for job in changes.jobs] + changes.gone_jobs
    assert heard == ["claimed", "submitted", "completed", id]
    assert (await rig.read(GetChanges(3, worker=WANDA))).jobs == []
