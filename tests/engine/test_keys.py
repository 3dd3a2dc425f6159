"""What granted keys and removed members may read, and how soon a revoked key stops."""

import asyncio

import pytest

from piecework.engine import log_allowance
from piecework.protocol import instructions as i
from piecework.protocol import queries as q
from piecework.protocol.credentials import prove_key
from piecework.protocol.errors import Refused
from piecework.protocol.paging import pages
from tests.engine.rig import key, until

CAROL, WANDA, WALT, MACHINE = (key(name).address for name in ("carol", "wanda", "walt", "machine"))


@pytest.fixture
def database(in_memory):
    return in_memory


async def waiting_claim(rig, name):
    envelope, before = rig.signed(name, i.ClaimJob(queue="q", holder="one")), len(rig.engine.waiting)
    envelope.wait_ms = 20_000
    claim = asyncio.create_task(rig.submit(envelope))
    await until(lambda: len(rig.engine.waiting) > before)
    return claim


async def post(rig, name="carol", **fields):
    return (await rig.send(name, i.CreateJob("q", "kind", 100, **fields))).job


async def test_a_key_learns_its_account_with_no_token_and_nobody_else_does(rig):
    await rig.send("wanda", i.Grant(MACHINE, ("work",)))
    await rig.send("operator", i.NameMember(WANDA, "wanda"))
    service, proof = rig.node.service(), prove_key(key("machine"))
    me = (await service.read(q.GetMarket(proof), None)).identity
    assert (me.key, me.account, me.name, me.grant.can, me.ended) == (MACHINE, WANDA, "wanda", ("work",), None)
    with pytest.raises(Refused):
        await service.read(q.GetMarket(prove_key(key("walt")).replace(WALT, MACHINE)), None)
    await rig.send("wanda", i.Revoke(MACHINE))
    assert "was revoked" in (await service.read(q.GetMarket(proof), None)).identity.ended


async def test_a_granted_key_waits_beats_and_is_listed_as_its_account(rig):
    await rig.send("wanda", i.Grant(MACHINE, ("work",)))
    claim = await waiting_claim(rig, "machine")
    assert (await rig.read(q.CountTakers("q", "kind", 100))).workers == [WANDA]
    job = await post(rig, workers=(WANDA,))
    assert (await claim).outcomes[0].jobs == [job]
    assert (await rig.read(q.SendHeartbeat("q", ("one",), started=(job,)), "machine")).stop == []
    assert [(one.address, one.running) for one in (await rig.read(q.ListPresence(), "machine")).workers] == [(WANDA, 1)]
    assert [grant.key for grant in (await rig.read(q.ListGrants(), "wanda")).grants] == [MACHINE]


@pytest.mark.parametrize("how", ["revoke", "expire"])
async def test_a_machine_is_offline_as_soon_as_its_key_has_ended(rig, how):
    await rig.send("wanda", i.Grant(MACHINE, ("work",), expires_ms=rig.clock.now_ms() + 3000))
    await rig.send("machine", i.ClaimJob(queue="q", holder="one"))
    await rig.read(q.SendHeartbeat("q", ("one",)), "machine")

    async def seen():
        (process,) = (await rig.read(q.ListPresence())).workers
        return process.online, (await rig.read(q.CountTakers("q", "kind", 100))).workers

    assert await seen() == (True, [WANDA])
    await rig.send("wanda", i.Revoke(MACHINE)) if how == "revoke" else rig.wait(3001)
    await post(rig)
    assert await seen() == (False, [])


async def test_a_key_speaks_for_its_account_only_within_its_rights(rig):
    await rig.send("wanda", i.Grant(MACHINE, ("read",)))
    for query in (q.SendHeartbeat("q", ("one",)), q.ReportRun(id="a", at_ms=0, queue="q", kind="k")):
        with pytest.raises(Refused, match="has no right"):
            await rig.read(query, "machine")


@pytest.mark.parametrize("how", ["revoke", "remove"])
async def test_a_waiting_claim_is_refused_at_once(rig, how):
    await rig.send("wanda", i.Grant(MACHINE, ("work",)))
    claim = await waiting_claim(rig, "machine")
    await (rig.send("wanda", i.Revoke(MACHINE)) if how == "revoke" else rig.send("operator", i.RemoveMember(WANDA)))
    assert (await asyncio.wait_for(claim, 10)).outcomes[0].code == "not_allowed"
    await rig.audit()


@pytest.mark.parametrize("how", ["revoke", "expire"])
async def test_a_key_that_has_ended_gets_nothing_more_and_logs_nothing(rig, how):
    await rig.send("wanda", i.Grant(MACHINE, ("work", "read"), expires_ms=rig.clock.now_ms() + 1000))
    claim = await waiting_claim(rig, "machine")
    stream = asyncio.create_task(rig.read(q.GetChanges(rig.engine.writer.position, wait_ms=20_000), "machine"))
    await asyncio.sleep(0)
    await rig.send("wanda", i.Revoke(MACHINE)) if how == "revoke" else rig.wait(1001)
    job = await post(rig)
    receipt = await claim
    assert (receipt.outcomes[0].code, receipt.committed_at, (await rig.job(job)).state) == ("not_allowed", None, "open")
    for reading in (stream, rig.read(q.ListQueues(), "machine")):
        with pytest.raises(Refused, match="the grant of key"):
            await reading


async def test_a_stolen_key_cannot_keep_its_owner_from_revoking_it(rig, monkeypatch):
    monkeypatch.setattr(log_allowance, "BURST_BYTES", 5000)
    await rig.node.reload()
    await rig.send("wanda", i.Grant(MACHINE, ("work",)))
    with pytest.raises(Refused, match="logged too much"):
        for _ in range(100):
            await rig.send("machine", i.ClaimJob(queue="q"))
    assert rig.engine.share(MACHINE) != rig.engine.share(WANDA)
    await rig.send("wanda", i.Revoke(MACHINE))
    with pytest.raises(Refused, match="logged too much"):
        await rig.send("wanda", i.Revoke(MACHINE))


async def test_a_removed_member_reads_only_its_own_records(rig):
    start = rig.engine.writer.position
    worked, others, posted = await rig.claimed_job(), await post(rig), await post(rig, "wanda")
    await rig.send("carol", i.CreateTask("q", "kind", 100))
    await rig.send("operator", i.RemoveMember(WANDA))

    async def ids(query):
        reply = await rig.read(query, "wanda")
        return {job.id for job in reply.jobs} | {f"task {task.id}" for task in reply.tasks}

    assert await ids(q.ListJobs(ids=(worked, others, posted))) == await ids(q.GetChanges(start)) == {worked, posted}
    assert (await ids(q.ListJobs()), await ids(q.ListJobs(worker=WANDA))) == ({posted}, {worked})
    assert await ids(q.ListTasks(ids=(1,))) == set()
    assert [one.address for one in (await rig.read(q.ListWorkers(), "wanda")).workers] == [WANDA]
    assert [one.address for one in (await rig.read(q.ListMembers(), "wanda")).members] == [WANDA]
    for own in (q.GetBalance(WANDA), q.GetHistory(job=worked), q.GetHistory(address=WANDA), q.ListQueues()):
        await rig.read(own, "wanda")
    for query in (
        *(q.ListJobs(creator=CAROL), q.ListJobs(keys=("k",), queue="q", creator=CAROL), q.GetBalance(CAROL)),
        *(q.GetHistory(job=others), q.GetHistory(address=CAROL), q.GetLog(), q.GetLedger(), q.ListKinds()),
    ):
        with pytest.raises(Refused, match="only its own"):
            await rig.read(query, "wanda")
    await rig.deliver(worked)


async def test_members_are_listed_in_pages_and_found_by_name(rig):
    await rig.send("operator", i.NameMember(WALT, "walt"))
    listed = [one.address async for page in pages(rig.read, q.ListMembers(limit=2)) for one in page.members]
    assert listed == sorted(key(name).address for name in ("operator", "node", "carol", "wanda", "walt"))
    for query in (q.ListMembers(name="walt"), q.ListMembers(named=True)):
        assert [(one.address, one.name) for one in (await rig.read(query)).members] == [(WALT, "walt")]


async def test_the_catalogue_has_what_is_wanted_offered_and_described(rig):
    await rig.claimed_job()
    first = await post(rig)
    rig.wait(3000)
    await rig.send("carol", i.CreateJob("q", "kind", 7), i.CreateJob("q", "kind", 999, after=(first,)))
    await rig.read(q.SendHeartbeat("q", ("one",), ("kind", "spare"), min_reward=5), "wanda")
    await rig.read(q.SendHeartbeat("q", ("one",)), "walt")
    await rig.send("operator", i.NameMember(CAROL, "carol"))
    await rig.send("carol", i.PublishKind("kind", "Counts words", example="{}"), i.PublishKind("idea"))
    wanted, spare, idea = (await rig.read(q.ListKinds())).kinds
    assert (wanted.open, wanted.running, wanted.lowest_pay, wanted.highest_pay) == (2, 1, 7, 100)
    assert (wanted.waited_ms, wanted.online, wanted.lowest_ask) == (3000, 2, 5)
    assert [(one.name, one.published.example) for one in wanted.published] == [("carol", None)]
    assert (spare.kind, spare.open, idea.kind, idea.queue) == ("spare", 0, "idea", None)
    assert (await rig.read(q.ListKinds(kind="kind"))).kinds[0].published[0].published.example == "{}"
    assert (await rig.read(q.ListKinds(limit=1))).more == 2
