"""Reports, and the lists of closed work, losses and rulings."""

import random

import pytest

from piecework.protocol import instructions as i
from piecework.protocol.errors import Refused
from piecework.protocol.limits import MINUTE
from piecework.protocol.queries import GetHistory, GetReport, ListEvents, ListJobs, ListQueues, ListTasks
from piecework.protocol.tally import Tally, merged
from piecework.store import store as store_module
from piecework.store import tallies
from piecework.store.database import Write
from piecework.store.sqlite import IN_MEMORY
from piecework.store.store import Store
from tests.engine.rig import TIMEOUT_MS, key

CAROL, WANDA, WALT, OPERATOR = (key(name).address for name in ("carol", "wanda", "walt", "operator"))


async def completed(rig, **options):
    id = await rig.claimed_job(**options)
    await rig.deliver(id)
    await rig.send("carol", i.ApproveResult(id))
    return id


async def test_a_report_has_exactly_its_period_and_outlives_jobs_and_restarts(rig):
    start_ms = rig.clock.now_ms()
    await rig.send("carol", i.CloseJob(await completed(rig)))
    await rig.node.reload()
    rig.wait(MINUTE)
    await completed(rig)
    await rig.claimed_job(max_retries=0)
    rig.run(TIMEOUT_MS + 1000)

    by_minute = await rig.read(GetReport(since_ms=start_ms, step_ms=MINUTE, by=("worker",), worker=WANDA), "walt")
    paid = {"completed": 1, "spent": 100, "earned": 100}
    assert [(row.start_ms, row.worker, row.kind, row.tally) for row in by_minute.rows] == [
        (start_ms, WANDA, None, Tally(**paid)),
        (start_ms + MINUTE, WANDA, None, Tally(**paid, expired=1, slashes=1, slashed=100, compensation=80)),
    ]
    assert (await rig.read(GetReport(until_ms=start_ms + MINUTE))).total == Tally(posted=1, **paid)
    cut = await rig.read(GetReport(by=("worker",), limit=1))
    assert ([row.worker for row in cut.rows], cut.more, cut.total.posted) == ([WANDA], 1, 3)


@pytest.mark.parametrize("most_summed", [10**6, 400])
def test_any_period_is_the_sum_of_its_entries(monkeypatch, most_summed):
    monkeypatch.setattr(tallies, "_PARTS", 4)
    monkeypatch.setattr(tallies, "_MOST_SUMMED_BYTES", most_summed)
    dice, entries, store = random.Random(5), [], Store.open(IN_MEMORY, create=True)
    store.prepare()
    for _ in range(70):
        for _ in range(count := dice.randint(1, 3)):
            time_ms = (entries[-1][0] if entries else 0) + dice.randrange(3)
            entries.append((time_ms, {("q", f"kind {dice.randrange(9)}", "c", "w"): Tally(spent=dice.randrange(99))}))
        tallies.TallyTable(store.database).append(write := Write(), entries[-count:])
        store.database.write(write)
        for since, until in (0, 999), sorted(dice.sample(range(time_ms + 2), 2)):
            step = dice.choice([7, 1000])
            found = list(store.tallies.between(since, until, lambda ms, step=step: ms // step))
            for period in range(time_ms // step + 1):
                expected = (part for ms, part in entries if since <= ms < until and ms // step == period)
                assert merged(part for ms, part in found if ms // step == period) == merged(expected)
    store.close()


async def test_closed_work_is_listed_only_when_asked_for(rig):
    closed, kept = await completed(rig, idempotency_key="a"), await completed(rig)
    task = (await rig.send("carol", i.CreateTask("q", "kind", 100))).task
    await rig.send("carol", i.CloseJob(closed), i.CloseTask(task))
    await rig.node.reload()

    assert [job.id for job in (await rig.read(ListJobs())).jobs] == [kept]
    assert (await rig.read(ListJobs(ids=(closed,)))).jobs == (await rig.read(ListTasks())).tasks == []
    for where in {"worker": WANDA, "states": ("completed",)}, {"ids": (kept, closed, 99)}:
        page = await rig.read(ListJobs(closed=True, include=("payloads", "results"), **where))
        assert ([job.id for job in page.jobs], page.closed_jobs) == ([kept, closed], [closed])
        assert list(page.payloads) == list(page.results) == [kept]
    assert (page.jobs[1].state, page.jobs[1].close_ms) == ("completed", rig.clock.now_ms())
    assert (await rig.read(ListTasks(closed=True, creator=CAROL))).closed_tasks == [task]
    (queue,) = (await rig.read(ListQueues())).queues
    assert (queue.jobs["completed"], queue.closed_jobs, queue.closed_tasks) == (1, {"completed": 1}, {"created": 1})


async def test_the_oldest_closed_jobs_leave_the_list_and_stay_in_the_report(rig, monkeypatch):
    monkeypatch.setattr(store_module, "CLOSED_KEPT", 2)
    for _ in range(4):
        await rig.send("carol", i.CloseJob(await completed(rig)))
    assert (await rig.read(ListJobs(closed=True))).closed_jobs == [4, 3]
    assert (await rig.read(GetReport())).total.completed == 4


async def test_losses_and_rulings_come_newest_first(rig):
    for _ in range(3):
        await rig.deliver(id := await rig.claimed_job())
        await rig.send("carol", i.DisputeResult(id))
        await rig.send("operator", i.ResolveDispute(id, worker_wins=id == 2))

    async def listed(address, about, **page):
        found = await rig.read(ListEvents(address, about, **page))
        return [event.job for moment in found.moments for event in moment.events], found.next

    assert await listed(WANDA, "losses") == ([3, 1], None)
    jobs, before = await listed(OPERATOR, "rulings", limit=2)
    assert (jobs, await listed(OPERATOR, "rulings", before=before)) == ([3, 2], ([1], None))


@pytest.mark.parametrize("database", [IN_MEMORY])
async def test_a_removed_member_finds_only_its_own(rig):
    await rig.send("carol", i.CloseJob(id := await completed(rig)))
    await rig.send("operator", i.RemoveMember(WALT), i.RemoveMember(WANDA))
    assert (await rig.read(GetReport(creator=CAROL), "walt")).total == Tally()
    assert (await rig.read(GetReport(), "wanda")).total.earned == 100
    page = await rig.read(ListJobs(ids=(id,), closed=True), "walt")
    assert page.jobs == page.closed_jobs == []
    assert (await rig.read(GetHistory(job=id), "wanda")).moments
    for query in GetReport(party=CAROL), ListEvents(WANDA, "losses"), GetHistory(job=id):
        with pytest.raises(Refused, match="only its own"):
            await rig.read(query, "walt")
