"""How a witness holds the log to the clock, through outages and upgrades."""

import pytest
from msgspec.structs import replace

from piecework import rules
from piecework.client.connection import Connection
from piecework.engine.lease import Heartbeat
from piecework.engine.snapshot import log_snapshot_if_rules_changed
from piecework.protocol.instructions import ClaimJob, CreateJob, CreateQueue, RegisterWorker, Withdraw
from piecework.protocol.queries import GetLog
from tests.solana.bench import ALICE
from tests.solana.stage import DELAY_S, OPERATOR

DELAY_MS = DELAY_S * 1000


@pytest.fixture
async def stage(stage):
    await stage.deposit(ALICE, 100)
    await stage.watch()
    return stage


@pytest.fixture
def pass_a_delay(stage, monkeypatch):
    """Moves the chain's clock and the witness's, and not the server's."""
    monkeypatch.setattr("piecework.solana.witness.follower._clocks_ms", lambda state: (state.now_s * 1000,) * 2)
    return lambda: stage.node.advance(DELAY_S)


async def set_the_server_right(stage):
    stage.clock.catch_up((await stage.vault.state(final=False)).now_s * 1000)


async def test_a_clock_that_ran_ahead_is_not_forgiven_when_the_chain_catches_up(stage):
    stage.clock.catch_up(stage.clock.now_ms() + 3 * DELAY_S * 1000)
    await stage.send(ALICE, Withdraw(1))
    await stage.watch()
    stage.node.advance(3 * DELAY_S)
    stage.restart_witness()
    tree = await stage.mark()
    assert "ahead of the chain's clock" in await stage.objection(tree)
    assert not await stage.survives(tree)


async def test_a_backdated_entry_is_a_fault_and_one_that_was_made_while_the_witness_was_away_is_not(
    stage, pass_a_delay
):
    await stage.send(ALICE, Withdraw(1))
    pass_a_delay()
    await set_the_server_right(stage)
    stage.restart_witness()
    assert await stage.objection(await stage.mark()) is None
    pass_a_delay()
    await stage.watch()
    await stage.watch()
    assert "behind the chain's clock" in await stage.objection(await stage.mark())


async def test_a_server_that_never_admits_to_the_end_of_its_log_gets_no_old_mark_signed(
    stage, pass_a_delay, monkeypatch
):
    read = Connection.read

    async def overstate(connection, query):
        page = await read(connection, query)
        return replace(page, head=replace(page.head, position=10**9)) if isinstance(query, GetLog) else page

    monkeypatch.setattr(Connection, "read", overstate)
    pass_a_delay()
    tree = await stage.mark()
    assert await stage.objection(tree) == "its mark is too old."
    assert not await stage.survives(tree)


async def test_a_witness_follows_an_idle_market_through_an_upgrade(stage, pass_a_delay, monkeypatch):
    pass_a_delay()
    await set_the_server_right(stage)
    await stage.watch()
    await stage.watch()
    with monkeypatch.context() as server_only:
        server_only.setattr(rules, "VERSION", rules.VERSION + 1)
        stage.embedded.thread.run(stage.server.reload())
    await stage.watch()
    assert "restart the witness with that release" in stage.witness.report().alarm

    monkeypatch.setattr(rules, "VERSION", rules.VERSION + 1)
    stage.restart_witness()
    tree = await stage.mark()
    assert await stage.objection(tree) is None
    assert await stage.survives(tree)


@pytest.mark.parametrize("crashes_after_the_snapshot", [False, True])
async def test_the_outage_of_an_upgrade_moves_deadlines(stage, monkeypatch, crashes_after_the_snapshot):
    await stage.send(OPERATOR, CreateQueue("free", (OPERATOR.address,), min_stake=0, job_rent=0))
    for instruction in RegisterWorker("free", 0), CreateJob("free", "echo", 1), ClaimJob(job=1):
        await stage.send(ALICE, instruction)

    async def upgrade():
        engine = stage.engine
        stage.clock.catch_up(stage.clock.now_ms() + DELAY_MS)
        monkeypatch.setattr(rules, "VERSION", rules.VERSION + 1)
        if crashes_after_the_snapshot:
            Heartbeat(engine.store, stage.clock, "").beat()
            log_snapshot_if_rules_changed(engine.store, engine.market, engine.writer, stage.clock)
        await stage.server.reload()

    stage.embedded.thread.run(upgrade())
    assert stage.engine.market.totals.outage_ms >= DELAY_MS
