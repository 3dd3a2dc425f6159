"""A witness through halts, stuck nodes, its own absence and a market that outgrows it."""

import time
from types import SimpleNamespace

import pytest

from piecework.protocol.instructions import Withdraw
from piecework.protocol.transactions import sign
from piecework.solana.chain import Chain
from piecework.solana.errors import VaultError
from piecework.solana.tree import Balance, Tree
from piecework.solana.vault import Vault
from piecework.solana.witness import follower, memory, view
from tests.solana.bare_vault import ALICE, BOB
from tests.solana.local_rpc import NO_FAULTS
from tests.solana.scripted_market import DELAY_S

THEFT = Tree([Balance(BOB.address, withdrawn=100)], position=1)
# A witness cannot tell this one from a true root until it has the whole log.
THEFT_BEYOND_THE_LOG = Tree([Balance(BOB.address, withdrawn=100)], position=10**6)


@pytest.fixture
async def scripted(scripted):
    await scripted.deposit(ALICE, 100)
    await scripted.watch()
    return scripted


@pytest.fixture
def own_clock(monkeypatch):
    """Set `ahead_s` to let time pass on the witness's machine alone."""
    clock = SimpleNamespace(ahead_s=0)
    clock.monotonic = lambda: time.monotonic() + clock.ahead_s
    clock.time_ns = lambda: time.time_ns() + clock.ahead_s * 10**9
    monkeypatch.setattr(view, "time", clock)
    return clock


async def pending(scripted):
    return (await scripted.vault.state(final=False)).pending


async def look_only_at_the_chain(scripted):
    """As a witness does that has not caught up with the log yet."""
    await scripted.witness.checks[2].once()


@pytest.mark.parametrize("slot_s", [0.4, 0.2])
@pytest.mark.parametrize("halt_after_s", [0, 600, 1500])
async def test_a_false_root_is_vetoed_whenever_the_chain_halts(scripted, slot_s, halt_after_s):
    await scripted.post(THEFT_BEYOND_THE_LOG)
    for passed_s in range(0, DELAY_S, 300):
        await look_only_at_the_chain(scripted)
        if passed_s == halt_after_s:
            scripted.rpc.halt(5 * DELAY_S)
        scripted.rpc.advance(300, slot_s)
    state = await scripted.vault.state()
    assert (state.root, state.pending) == (Tree().root, None)


async def test_a_true_root_whose_mark_was_made_before_a_halt_takes_effect(scripted):
    tree = await scripted.mark()
    await scripted.watch()
    scripted.rpc.halt(5 * DELAY_S)
    assert await scripted.objection(tree) is None
    assert await scripted.survives(tree)


async def test_a_witness_that_returns_late_catches_up_before_it_judges(scripted):
    tree = await scripted.mark()
    await scripted.post(tree)
    scripted.rpc.advance(DELAY_S * 9 // 10)
    scripted.restart_witness()
    await look_only_at_the_chain(scripted)
    await scripted.watch()
    scripted.rpc.advance(DELAY_S // 12)
    await scripted.watch()
    scripted.rpc.advance(DELAY_S // 10)
    assert (await scripted.vault.state()).root == tree.root


async def test_a_root_is_not_blamed_for_what_a_witness_was_not_there_to_relay(scripted, own_clock, monkeypatch):
    await scripted.witness.take_relay(sign(ALICE, scripted.vault.terms.market.hex(), None, [Withdraw(1)]))
    scripted.rpc.advance(DELAY_S)
    scripted.clock.catch_up(scripted.clock.now_ms() + DELAY_S * 1000)
    tree = await scripted.mark()
    own_clock.ahead_s = DELAY_S + 300
    monkeypatch.setattr(follower, "time", own_clock)
    scripted.restart_witness()
    assert await scripted.survives(tree)

    own_clock.ahead_s += DELAY_S
    scripted.clock.catch_up(own_clock.time_ns() // 10**6)
    assert "which was handed to this witness" in await scripted.objection(await scripted.mark())


async def test_a_witness_that_returns_late_and_keeps_crashing_still_vetoes(scripted):
    await scripted.post(THEFT_BEYOND_THE_LOG)
    scripted.rpc.advance(DELAY_S * 8 // 10)
    for _ in range(8):
        scripted.restart_witness()
        await look_only_at_the_chain(scripted)
        scripted.rpc.advance(DELAY_S // 50)
    assert await pending(scripted) is None
    assert (await scripted.vault.state()).root == Tree().root


async def test_a_stuck_node_raises_the_alarm_and_makes_no_true_root_seem_old(scripted, own_clock):
    scripted.rpc.faults = NO_FAULTS
    scripted.rpc.stick()
    await scripted.watch()
    assert scripted.witness.report().alarm is None
    own_clock.ahead_s = 61
    await scripted.watch()
    assert "no new slot" in scripted.witness.report().alarm

    scripted.rpc.advance(75 * 60)
    own_clock.ahead_s = 75 * 60
    scripted.clock.catch_up(own_clock.time_ns() // 10**6)
    tree = await scripted.mark()
    await scripted.watch()
    scripted.rpc.stick(is_stuck=False)
    assert await scripted.survives(tree)
    await scripted.watch()
    assert scripted.witness.report().alarm is None


async def test_a_node_that_moves_but_is_far_behind_raises_the_alarm(scripted, own_clock):
    own_clock.ahead_s = 100 * DELAY_S
    scripted.rpc.advance(1)
    await scripted.watch()
    assert "behind this machine's" in scripted.witness.report().alarm


async def test_a_second_node_gets_the_veto_through_while_the_first_is_stuck(scripted):
    rpc, honest = scripted.rpc, scripted.vault
    rpc.stick("/stuck")
    await scripted.post(THEFT)
    async with Chain(f"{rpc.url}/stuck,{rpc.url}", poll_s=0.01) as chain:
        scripted.vault = await Vault.open(chain, honest.address)
        scripted.restart_witness()
        rpc.advance(DELAY_S // 4)
        await scripted.watch()
    rpc.advance(DELAY_S)
    assert (await honest.state()).root == Tree().root


async def test_strangers_questions_cost_the_rpc_node_nothing(scripted):
    scripted.restart_witness(poll_s=600)
    await scripted.watch()
    asked = scripted.rpc.counts.total()
    for _ in range(50):
        assert (await scripted.witness.verdict(THEFT.root)).objection
    assert scripted.rpc.counts.total() == asked


async def test_at_its_memory_limit_a_witness_takes_in_nothing_more_and_still_vetoes(scripted, monkeypatch):
    limit = 2 * memory.peak_bytes()
    scripted.restart_witness(most_bytes=limit)
    await scripted.watch()
    assert scripted.witness.report().alarm is None

    monkeypatch.setattr(memory, "peak_bytes", lambda: limit * 0.8)
    assert await scripted.objection(await scripted.mark()) is None
    assert "over 75%" in scripted.witness.report().alarm

    monkeypatch.setattr(memory, "peak_bytes", lambda: limit + 1)
    position = scripted.witness.report().position
    assert not await scripted.survives(await scripted.mark())
    assert scripted.witness.report().position == position
    assert "--memory-mib" in scripted.witness.report().alarm
    with pytest.raises(VaultError, match="memory"):
        await scripted.witness.take_relay(sign(ALICE, scripted.vault.terms.market.hex(), None, [Withdraw(1)]))

    scripted.restart_witness(most_bytes=2 * limit)
    assert await scripted.survives(await scripted.mark())
