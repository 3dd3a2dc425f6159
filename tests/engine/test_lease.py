"""Several nodes on one database, all on the test's event loop."""

import asyncio
import threading
import time
from contextlib import AsyncExitStack, closing

import pytest

from piecework.engine import engine, lease_renewal
from piecework.engine.clock import Clock
from piecework.engine.node import MarketHeld
from piecework.local.home import KeyFileError
from piecework.protocol import instructions as i
from piecework.protocol.errors import Unavailable
from piecework.protocol.queries import GetChanges, GetLedger
from piecework.store import postgres as postgres_module
from piecework.store.database import StoreError
from piecework.store.store import Store
from tests.engine.rig import Rig, key, until


@pytest.fixture
async def start():
    async with AsyncExitStack() as stack:
        yield lambda database, **options: stack.enter_async_context(Rig(database, clock=Clock(), **options))


def named_writer(rig):
    with pytest.raises(Unavailable) as raised:
        rig.node.service()
    return raised.value.writer


async def test_a_second_server_on_sqlite_is_told_of_the_first(start, tmp_path):
    await start(str(tmp_path / "market.db"), url="http://first")
    with pytest.raises(MarketHeld, match="Connect to it at http://first"):
        await start(str(tmp_path / "market.db"))


async def test_a_node_with_the_wrong_key_does_not_start(start, database):
    await (await start(database)).node.close()
    with pytest.raises(KeyFileError, match=key("node").address):
        await start(database, node_key=key("other"))


async def test_nodes_that_start_together_found_one_market(start, postgres):
    url = postgres.new_market()
    rigs = await asyncio.gather(*(start(url, url=f"http://node{number}") for number in range(4)))
    (writer,) = [rig for rig in rigs if rig.node.founded]
    await until(lambda: all(named_writer(rig) == writer.node.settings.url for rig in rigs if rig is not writer))


async def test_markets_in_one_database_are_apart(start, postgres):
    rigs = [await start(postgres.new_market()) for _ in range(3)]
    for burned, rig in enumerate(rigs, 1):
        await rig.send("carol", i.Burn(burned))
        await rig.node.reload()
    assert [3 * 10**6 - (await rig.read(GetLedger())).totals.supply for rig in rigs] == [1, 2, 3]


async def test_a_load_that_outlasts_the_lease_keeps_it(start, postgres, monkeypatch):
    recover, loads = engine.recover, []

    def recover_slowly(*arguments):
        loads.append(arguments)
        time.sleep(2.5)
        return recover(*arguments)

    monkeypatch.setattr(engine, "recover", recover_slowly)
    monkeypatch.setattr(lease_renewal, "RENEW_MS", 50)
    monkeypatch.setattr(postgres_module, "SILENCE_S", 1.5)
    url = postgres.new_market()
    rigs = await asyncio.gather(start(url), start(url))
    assert (len(loads), sum(rig.node.is_writer for rig in rigs)) == (1, 1)


async def test_a_standby_that_started_before_the_market_says_at_once_that_its_key_is_wrong(
    start, postgres, monkeypatch, caplog
):
    recover, loading, go_on = engine.recover, threading.Event(), threading.Event()

    def recover_later(*arguments):
        loading.set()
        go_on.wait(60)
        return recover(*arguments)

    monkeypatch.setattr(engine, "recover", recover_later)
    url = postgres.new_market()
    founder = asyncio.create_task(start(url))
    await until(loading.is_set)
    await start(url, node_key=key("other"))
    go_on.set()
    writer = await founder
    await until(lambda: f"not {key('other').address}" in caplog.text)
    assert writer.node.is_writer


async def test_a_standby_does_not_serve_what_a_newer_release_wrote(start, postgres, caplog):
    url = postgres.new_market()
    writer, standby = await start(url), await start(url)
    writer.engine.store.database.query("UPDATE market SET format = format + 1 RETURNING id")
    await writer.node.close()
    await until(lambda: "Upgrade Piecework" in caplog.text)
    assert not standby.node.is_writer


async def test_a_deposed_writer_that_has_not_noticed_misleads_nobody(start, postgres):
    url = postgres.new_market()
    old = await start(url)
    envelope, service = old.signed("carol", i.Burn(1)), old.node.service()
    position = service.engine.writer.position
    with pytest.raises(Unavailable, match="you have seen"):
        old.node.service(position + 1)
    with closing(Store.open(url)) as rival:
        ((session,),) = service.engine.store.database.query("SELECT pg_backend_pid()")
        rival.database.query("SELECT pg_terminate_backend(?::int, 30000)", session)
        assert rival.database.try_lease()
        with pytest.raises(Unavailable):
            await service.read(GetChanges(position + 1), key("carol").address)
        with pytest.raises(Unavailable):
            await service.submit(envelope, None)
        assert rival.log.last()[0] == position


async def test_a_node_that_is_closed_while_it_reconnects_leaves_no_connection(database, monkeypatch):
    open_store, opened, may_finish = Store.open, [], threading.Event()

    def open_slowly(location, *, create):
        opened.append(open_store(location, create=create))
        may_finish.wait()
        return opened[0]

    async with Rig(database) as rig:
        monkeypatch.setattr(Store, "open", open_slowly)
        rig.engine.stop()
        await until(lambda: opened)
        asyncio.get_running_loop().call_later(0.05, may_finish.set)

    with pytest.raises(StoreError):
        opened[0].database.query("SELECT 1")
