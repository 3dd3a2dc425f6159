"""How a witness holds the log to the clock, through outages and upgrades."""

import shutil

import pytest
from msgspec.structs import replace

from piecework import rules
from piecework.client.connection import Connection
from piecework.engine.lease_renewal import LeaseRenewal
from piecework.engine.snapshot import log_snapshot_if_rules_changed
from piecework.protocol.instructions import ClaimJob, CreateJob, CreateQueue, RegisterWorker, Withdraw
from piecework.protocol.queries import GetLog
from piecework.solana.files import vault_folder
from tests.solana.bare_vault import ALICE
from tests.solana.local_rpc import Faults
from tests.solana.scripted_market import DELAY_S, OPERATOR

DELAY_MS = DELAY_S * 1000


@pytest.fixture
async def scripted(scripted):
    await scripted.deposit(ALICE, 100)
    await scripted.watch()
    return scripted


@pytest.fixture
def pass_a_delay(scripted, monkeypatch):
    """Moves the chain's clock and the witness's, and not the server's."""
    # A leap would move the witness's clock as well.
    scripted.rpc.faults = Faults(halts=0)
    monkeypatch.setattr("piecework.solana.witness.follower.clocks_ms", lambda state: (state.now_s * 1000,) * 2)
    return lambda: scripted.rpc.advance(DELAY_S)


async def set_the_server_right(scripted):
    scripted.clock.catch_up((await scripted.vault.state(final=False)).now_s * 1000)


async def test_a_clock_that_ran_ahead_is_not_forgiven_when_the_chain_catches_up(scripted):
    scripted.clock.catch_up(scripted.clock.now_ms() + 3 * DELAY_S * 1000)
    await scripted.send(ALICE, Withdraw(1))
    await scripted.watch()
    scripted.rpc.advance(3 * DELAY_S)
    scripted.restart_witness()
    tree = await scripted.mark()
    assert "ahead of the chain's clock" in await scripted.objection(tree)
    assert not await scripted.survives(tree)


async def test_a_backdated_entry_is_a_fault_and_one_that_was_made_while_the_witness_was_away_is_not(
    scripted, pass_a_delay
):
    await scripted.send(ALICE, Withdraw(1))
    pass_a_delay()
    await set_the_server_right(scripted)
    scripted.restart_witness()
    assert await scripted.objection(await scripted.mark()) is None
    pass_a_delay()
    await scripted.watch()
    await scripted.watch()
    assert "behind the chain's clock" in await scripted.objection(await scripted.mark())


async def test_a_server_that_never_admits_to_the_end_of_its_log_gets_no_old_mark_signed(
    scripted, pass_a_delay, monkeypatch
):
    read = Connection.read

    async def overstate(connection, query):
        page = await read(connection, query)
        return replace(page, head=replace(page.head, position=10**9)) if isinstance(query, GetLog) else page

    monkeypatch.setattr(Connection, "read", overstate)
    pass_a_delay()
    tree = await scripted.mark()
    assert await scripted.objection(tree) == "its mark is too old."
    assert not await scripted.survives(tree)


async def test_a_witness_follows_an_idle_market_through_an_upgrade(scripted, pass_a_delay, monkeypatch):
    pass_a_delay()
    await set_the_server_right(scripted)
    await scripted.watch()
    await scripted.watch()
    with monkeypatch.context() as server_only:
        server_only.setattr(rules, "VERSION", rules.VERSION + 1)
        scripted.embedded.thread.run(scripted.server.reload())
    await scripted.watch()
    assert "restart the witness with that release" in scripted.witness.report().alarm

    monkeypatch.setattr(rules, "VERSION", rules.VERSION + 1)
    scripted.restart_witness()
    tree = await scripted.mark()
    assert await scripted.objection(tree) is None
    assert await scripted.survives(tree)


async def test_a_new_witness_starts_at_the_first_entry_of_an_upgraded_market(scripted, monkeypatch):
    monkeypatch.setattr(rules, "EARLIER_VERSIONS", (rules.VERSION,))
    monkeypatch.setattr(rules, "VERSION", rules.VERSION + 1)
    scripted.embedded.thread.run(scripted.server.reload())
    shutil.rmtree(vault_folder(scripted.vault.address, "witness"))
    scripted.restart_witness()
    assert await scripted.objection(await scripted.mark()) is None


@pytest.mark.parametrize("crashes_after_the_snapshot", [False, True])
async def test_the_outage_of_an_upgrade_moves_deadlines(scripted, monkeypatch, crashes_after_the_snapshot):
    await scripted.send(OPERATOR, CreateQueue("free", (OPERATOR.address,), min_stake=0, job_rent=0))
    for instruction in RegisterWorker("free", 0), CreateJob("free", "echo", 1), ClaimJob(job=1):
        await scripted.send(ALICE, instruction)

    async def upgrade():
        engine = scripted.engine
        scripted.clock.catch_up(scripted.clock.now_ms() + DELAY_MS)
        monkeypatch.setattr(rules, "VERSION", rules.VERSION + 1)
        if crashes_after_the_snapshot:
            LeaseRenewal(engine.store, scripted.clock, "").renew()
            log_snapshot_if_rules_changed(engine.store, engine.market, engine.writer, scripted.clock)
        await scripted.server.reload()

    scripted.embedded.thread.run(upgrade())
    assert scripted.engine.market.totals.outage_ms >= DELAY_MS
