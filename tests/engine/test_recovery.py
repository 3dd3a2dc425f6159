import random
from contextlib import contextmanager

import pytest

from piecework.audit import Auditor
from piecework.engine import checkpoint
from piecework.protocol import instructions as i
from piecework.protocol.attachments import ROLES, digest, pack, unpack
from piecework.protocol.errors import Refused, Unavailable
from piecework.protocol.queries import GetChanges, GetFate, GetLedger, ListJobs, ListTasks
from piecework.protocol.transactions import transaction_id
from piecework.store.database import StoreError
from tests.engine.rig import WORKERS, Rig, key, until

KEYS = ("a", "b", "c")


async def play(rig, dice):
    """One transaction: a few instructions that may well be refused, aimed at the newest jobs and tasks."""
    totals, hash = rig.engine.market.totals, digest(b"")
    job, task = max(1, totals.last_job - dice.randrange(3)), max(1, totals.last_task - dice.randrange(2))
    name, choices = dice.choice(
        [
            ("carol", [i.CreateJob("q", "k", 50, max_retries=1, idempotency_key=dice.choice([*KEYS, None]))]),
            ("carol", [i.ApproveResult(job), i.CancelJob(job), i.CloseJob(job), i.CloseJob(dice.randint(1, job))]),
            ("carol", [i.CloseJob(job), i.CreateJob("q", "k", 50, idempotency_key=dice.choice(KEYS))]),
            ("carol", [i.CreateTask("q", "k", 50, idempotency_key=dice.choice([*KEYS, None])), i.OpenBidding(task)]),
            ("carol", [i.CloseBidding(task), i.MarkAsSubmitted(task), i.CompleteTask(task), i.CloseTask(task)]),
            ("carol", [i.CancelBid(task), i.ResetFailedBidsToCreated(task), i.CloseTask(dice.randint(1, task))]),
            (dice.choice(WORKERS), [i.ClaimJob(queue="q"), i.SubmitResult(job, hash), i.FailJob(job)]),
            (dice.choice(WORKERS), [i.PlaceBid(task, dice.randint(1, 50)), i.SubmitResult(job, hash)]),
        ]
    )
    await rig.submit(rig.signed(name, *dice.choices(choices, k=dice.randint(1, 4))))


async def assert_serves(rig, truth):
    ledger = await rig.read(GetLedger())
    assert ledger.totals == truth.totals
    assert {account.address: account for account in ledger.accounts} == truth.accounts
    assert ledger.queues == list(truth.queues.values())
    assert sorted(ledger.workers, key=repr) == sorted(truth.workers.values(), key=repr)
    everything = tuple(range(1, 1000))
    assert {job.id: job for job in (await rig.read(ListJobs(ids=everything))).jobs} == truth.jobs
    assert {task.id: task for task in (await rig.read(ListTasks(ids=everything))).tasks} == truth.tasks
    keyed = await rig.read(ListJobs(keys=KEYS, queue="q", creator=key("carol").address))
    assert {job.id for job in keyed.jobs} == {job.id for job in truth.jobs.values() if job.idempotency_key}


@pytest.fixture
def entry_by_entry(monkeypatch):
    monkeypatch.setattr(checkpoint, "_SLICE_RECORDS", 0)


async def test_recovery_at_every_checkpoint_position(database, entry_by_entry):
    dice = random.Random(1)
    async with Rig(database, crank=False) as rig:
        await rig.register()
        for _ in range(60):
            await play(rig, dice)
        truth, positions = await rig.audit(), []
        while position := rig.engine.writer.checkpointer.first_unwritten:
            positions.append(position)
            rig.engine.writer.checkpointer.write_slice(lag_s=0)
            await rig.node.reload()
            await assert_serves(rig, truth)
        assert positions == list(range(1, 64))


@pytest.mark.parametrize("seed", range(2))
async def test_play_goes_on_alike_through_checkpoints_and_crashes(database, monkeypatch, seed):
    dice, auditor = random.Random(seed), Auditor()
    async with Rig(database, crank=False) as rig:
        await rig.register()
        for _ in range(30):
            for _ in range(dice.randint(1, 20)):
                await play(rig, dice)
            monkeypatch.setattr(checkpoint, "_SLICE_RECORDS", dice.randint(0, 50))
            rig.engine.writer.checkpointer.write_slice(lag_s=0)
            rig.jump(1000)
            if dice.random() < 0.5:
                await rig.node.reload()
            await assert_serves(rig, await rig.audit(auditor))


async def test_finished_jobs_leave_memory_and_can_still_be_used(rig):
    finished, live = await rig.claimed_job(idempotency_key="once"), await rig.claimed_job()
    await rig.deliver(finished)
    await rig.send("carol", i.ApproveResult(finished))
    market = rig.engine.market
    await rig.node.service().catch_up()
    assert (list(market.jobs), market.keys) == ([live], {})

    job = await rig.job(finished)
    with pytest.raises(Refused) as refusal:
        await rig.send("carol", i.CreateJob("q", "kind", 100, idempotency_key="once"), i.ApproveResult(finished))
    assert (job.state, refusal.value.code) == ("completed", "key_conflict")
    assert (list(market.jobs), market.keys) == ([live], {})


async def test_attachments_survive_a_crash_and_are_deleted_on_close(rig):
    id, error, reason = await rig.claimed_job(), pack("it broke"), pack("it is wrong")
    await rig.send("wanda", i.FailJob(id, reason_hash=digest(error)), attachments=[error])
    rig.wait(1000)
    await rig.send("wanda", i.ClaimJob(id))
    await rig.deliver(id)
    await rig.send("carol", i.DisputeResult(id, digest(reason)), attachments=[reason])
    await rig.send("operator", i.ResolveDispute(id, True))
    await rig.node.reload()
    page = await rig.read(ListJobs(ids=(id,), include=ROLES))
    kept = [unpack(role[id]) for role in (page.payloads, page.results, page.errors, page.reasons)]
    assert kept == ["payload", "result", "it broke", "it is wrong"]

    await rig.send("carol", i.CloseJob(id))
    assert [rig.engine.store.database.query(f"SELECT id FROM {role}") for role in ROLES] == [[]] * len(ROLES)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("later_ms", [0, 600_000])
async def test_a_transaction_sent_again_after_a_crash_gets_its_first_outcome(rig, checkpointed, later_ms):
    envelope = rig.signed("carol", i.CreateJob("q", "kind", 100), i.CancelJob(99))
    first = await rig.submit(envelope)
    rig.jump(later_ms)
    await rig.send("carol", i.Burn(1))
    if checkpointed:
        await rig.node.service().catch_up()
    await rig.node.reload()
    second = await rig.submit(envelope)
    assert (second.outcomes, second.committed_at) == (first.outcomes, first.committed_at)
    assert rig.engine.market.totals.last_job == 1


async def test_never_stays_never_under_a_writer_whose_clock_is_behind(database):
    async with Rig(database) as rig:
        envelope = rig.signed("carol", i.Burn(1))
        question = GetFate(transaction_id(envelope.message).hex(), rig.clock.now_ms() + 60_000)
        assert (await rig.read(question)).status == "pending"
        rig.jump(60_001)
        assert (await rig.read(question)).status == "never"
    async with Rig(database) as behind:
        await until(lambda: behind.node.is_writer)
        with pytest.raises(Refused, match="expired"):
            await behind.submit(envelope)


@pytest.mark.parametrize("committed", [False, True])
async def test_a_commit_that_reports_failure_is_settled_by_sending_again(rig, monkeypatch, committed):
    envelope, database = rig.signed("carol", i.CreateJob("q", "kind", 100)), rig.engine.store.database
    writing, before = database.writing, rig.engine.writer.position

    @contextmanager
    def fail(changes):
        if committed:
            with writing(changes) as is_under_way:
                yield is_under_way
        raise StoreError("the connection was lost")

    monkeypatch.setattr(database, "writing", fail)
    with pytest.raises(Unavailable):
        await rig.submit(envelope)
    with pytest.raises(Unavailable):
        await rig.read(GetLedger())
    await until(lambda: rig.node.is_writer)
    assert len((await rig.read(GetChanges(before))).jobs) == committed
    assert (await rig.submit(envelope)).outcomes[0].job == 1
    assert list((await rig.audit()).jobs) == [1]


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("reloaded", [False, True])
async def test_a_freed_key_stays_free(rig, stored, reloaded):
    order = i.CreateJob("q", "kind", 100, idempotency_key="a")
    await rig.send("carol", order)
    if stored:
        await rig.node.service().catch_up()
    await rig.send("carol", i.CancelJob(1), i.CloseJob(1))
    await rig.send("carol", order)
    await rig.send("carol", i.CancelJob(2), i.CloseJob(2))
    if reloaded:
        await rig.node.reload()
    await rig.node.service().catch_up()

    assert rig.engine.store.database.query("SELECT id FROM idempotency_keys") == []
