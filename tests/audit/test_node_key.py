"""A market of the last release has its keys replaced, and goes on."""

import asyncio

import pytest

from piecework.audit import AuditFailure, Auditor, sources
from piecework.local.home import KeyFileError, create_key
from piecework.protocol import instructions as i
from piecework.protocol.errors import Unavailable
from piecework.protocol.keys import Key
from piecework.protocol.log import sign_head
from piecework.protocol.queries import GetHead, GetReport, ListEvents, ListJobs
from tests.audit.scenes import save_key
from tests.audit.test_formats import unpacked
from tests.engine.rig import Rig, key, until


async def audit_served(rig, heads):
    loop = asyncio.get_running_loop()

    def read(query):
        return asyncio.run_coroutine_threadsafe(rig.read(query, "alice"), loop).result()

    def audit():
        sources.audit(sources.served_source(rig.engine.market.genesis, read), Auditor(), heads, lambda _: None)

    await asyncio.to_thread(audit)


async def test_the_node_goes_on_with_its_new_key_and_passes_the_audit(tmp_path, audit):
    database, new = unpacked("format-2-disputes.db", tmp_path), create_key("second")
    async with Rig(database) as rig:
        genesis, first = rig.engine.market.genesis, rig.engine
        heads = [(await rig.read(GetHead(10))).head]
        await rig.send("operator", i.RotateKey(key("successor").address, "operator"))
        heads.append((await rig.submit(rig.signed("successor", i.RotateKey(new.address, "node")))).head)
        with pytest.raises(Unavailable):
            await rig.read(GetHead())
        await until(lambda: rig.node.is_writer and rig.engine is not first)
        rig.wait(120_000)
        assert (await rig.read(ListJobs(states=("disputed",)))).jobs == [], "the crank runs with the new key"
        heads.append((await rig.read(GetHead())).head)
        assert [head.signer(genesis) for head in heads] == [genesis.node, genesis.node, new.address]
        assert (await rig.read(GetHead(10))).head.hash == heads[0].hash

    async with Rig(database) as rig:
        end = rig.engine.writer.position
        await audit_served(rig, heads)
        # Neither a stranger's key nor one that was replaced is the node's word on the last entry.
        await audit_served(rig, [sign_head(by, genesis, end, bytes(32)) for by in (key("node"), Key(bytes(32)))])
        for by, position in (key("node"), 10), (new, 10), (new, end + 1):
            with pytest.raises(AuditFailure, match="History was rewritten"):
                await audit_served(rig, [sign_head(by, genesis, position, bytes(32))])
    report = audit(database)
    assert (report["status"], report["not_rerun"], report["continued_from"]) == ("passed", 0, 0)


async def test_a_node_without_the_new_key_says_so_and_waits_for_it(database):
    async with Rig(database) as rig:
        await rig.send("operator", i.RotateKey(key("second").address, "node"))
        await until(lambda: rig.node.fault)
        assert isinstance(rig.node.fault, KeyFileError) and key("second").address in str(rig.node.fault)
        save_key("second")
        await until(lambda: rig.node.is_writer)
        assert rig.node.key.address == key("second").address


async def test_an_upgraded_market_reports_its_past(tmp_path):
    async with Rig(unpacked("format-2-disputes.db", tmp_path), crank=False) as rig:
        bob, workers = key("bob").address, rig.engine.market.workers.values()
        total = (await rig.read(GetReport(worker=bob))).total
        own = [worker for worker in workers if worker.address == bob]
        assert total.earned == sum(worker.earned for worker in own) > 0
        losses = (await rig.read(ListEvents(bob, "losses"))).moments
        assert total.slashed == sum(event.amount for moment in losses for event in moment.events) > 0
    async with Rig(unpacked("format-2.db", tmp_path), crank=False) as rig:
        assert (await rig.read(ListJobs(closed=True))).closed_jobs == [3]
