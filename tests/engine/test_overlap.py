"""The writer goes on working while PostgreSQL does. Nobody may see the difference."""

import threading
from contextlib import closing

import psycopg
import pytest

from piecework.engine import checkpoint
from piecework.protocol import instructions as i
from piecework.protocol.errors import Unavailable
from piecework.protocol.queries import ListJobs
from piecework.store.store import Store
from tests.engine.rig import Rig, until

MANY = [i.CreateJob("q", "kind", 1)] * 1000


@pytest.fixture(autouse=True)
def _many_jobs_make_a_large_entry(monkeypatch):
    monkeypatch.setattr("piecework.engine.writer._SLOWLY_WRITTEN_BYTES", 8192)


@pytest.fixture
def database(postgres):
    return postgres.new_market()


@pytest.fixture
def other_client(rig, postgres):
    ((schema,),) = rig.engine.store.database.query("SELECT current_schema()::text")
    with psycopg.connect(postgres.url, options=f"-c search_path={schema}") as connection:
        yield connection


async def test_a_list_waits_until_the_checkpoint_is_committed(rig, other_client):
    await rig.read(ListJobs())
    await rig.send("carol", MANY[0])
    # This holds up the checkpoint, and no reader.
    other_client.execute("LOCK TABLE jobs IN SHARE MODE")
    release = threading.Timer(0.3, other_client.commit)
    release.start()

    listed = await rig.read(ListJobs())

    release.join()
    assert [job.id for job in listed.jobs] == [1]


async def test_nothing_of_a_large_commit_that_fails_reaches_the_tables(rig, database, other_client, monkeypatch):
    await rig.send("carol", MANY[0])
    envelope, position = rig.signed("carol", *MANY), rig.engine.writer.position
    other_client.execute(f"ALTER TABLE log ADD CONSTRAINT closed CHECK (position <= {position})")
    other_client.commit()
    with monkeypatch.context() as overdue:
        overdue.setattr(checkpoint, "LAG_S", 0.0)
        for commit in rig.engine.writer.checkpointer._unwritten:
            commit.made_at -= 60
        with pytest.raises(Unavailable):
            await rig.submit(envelope)

    with closing(Store.open(database)) as store:
        assert (store.log.last()[0], store.records()) == (position, None)
    other_client.execute("ALTER TABLE log DROP CONSTRAINT closed")
    other_client.commit()
    await until(lambda: rig.node.is_writer)
    assert [outcome.job for outcome in (await rig.submit(envelope)).outcomes] == list(range(2, 1002))


async def test_a_slice_that_is_written_during_a_commit_survives_a_crash(database, monkeypatch):
    async with Rig(database) as rig:
        await rig.send("carol", *MANY)
        for commit in rig.engine.writer.checkpointer._unwritten:
            commit.made_at -= 60
        monkeypatch.setattr(checkpoint, "LAG_S", 30.0)
        await rig.send("carol", *[i.CancelJob(id) for id in range(1, 901)])
        assert rig.engine.writer.checkpointer.first_unwritten == rig.engine.writer.position

        await rig.node.reload()

        listed = (await rig.read(ListJobs(limit=1000))).jobs
        assert {job.id: job for job in listed} == (await rig.audit()).jobs


async def test_a_task_that_a_slow_commit_revives_stays_in_memory(rig, monkeypatch):
    task = (await rig.send("carol", i.CreateTask("q", "kind", 5))).task
    await rig.node.service().catch_up()
    monkeypatch.setattr(checkpoint, "LAG_S", 0.0)
    checkpointer = rig.engine.writer.checkpointer
    note = checkpointer.note

    def note_late(commit):
        commit.made_at -= 60
        note(commit)

    monkeypatch.setattr(checkpointer, "note", note_late)

    await rig.send("carol", i.OpenBidding(task), *MANY[1:])

    assert rig.engine.market.tasks[task].state == "accepting_bids"
