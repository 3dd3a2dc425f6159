"""A vault of the first release's program, whose bytes are in fixtures/: tokens can leave it, and none may enter."""

import os
from pathlib import Path

import pytest

from piecework.protocol.instructions import CreditDeposit, Withdraw
from piecework.solana import backing, instructions
from piecework.solana.accounts import Addresses, Terms
from piecework.solana.errors import UnsafeVault
from piecework.solana.tree import Balance, Tree
from piecework.solana.vault import Vault
from tests.solana import scripted_market
from tests.solana.bare_vault import ALICE, BOB, PAYER
from tests.solana.local_rpc import Faults
from tests.solana.scripted_market import DELAY_S, NODE, OPERATOR, ScriptedMarket
from tests.solana.svm import pub
from tests.solana.vaults import install_program

CODE = (Path(__file__).parent / "fixtures/first_vault.sbpf").read_bytes()


async def first_vault(rpc, chain, mint, witnesses):
    """Made as the first release made it, which then founded a market on it."""
    terms = Terms(
        market=os.urandom(32), mint=mint.address, witnesses=tuple(key.address for key in witnesses), threshold=2
    )
    at = Addresses(install_program(rpc, CODE), terms)
    await chain.send([instructions.initialize(at, pub(PAYER), terms)], PAYER)
    return await Vault.open(chain, str(at.vault))


@pytest.fixture
async def scripted(rpc, chain, tmp_path, monkeypatch):
    # This program cannot tell a halt from the passing of time.
    rpc.faults = Faults(halts=0)
    async with ScriptedMarket() as scripted:
        with monkeypatch.context() as as_released:
            as_released.setattr(scripted_market, "new_vault", first_vault)
            as_released.setattr(Vault, "verify", Vault.require_sound)
            await scripted.open(rpc, chain, str(tmp_path / "market.db"))
            await scripted.deposit(ALICE, 100)
            await scripted.vault.deposit(BOB, 7)
        yield scripted


async def test_its_witnesses_go_on_and_its_holders_withdraw_and_escape(scripted):
    vault, rpc = scripted.vault, scripted.rpc
    await scripted.send(NODE, CreditDeposit(BOB.address, 7))
    await scripted.send(ALICE, Withdraw(40))
    assert not await scripted.survives(Tree([Balance(BOB.address, withdrawn=107)], position=10**6))
    tree = await scripted.mark()
    assert await scripted.objection(tree) is None
    assert await scripted.survives(tree)
    assert await vault.withdraw(ALICE, tree.prove(ALICE.address)) == 40

    rpc.halt(vault.terms.escape_after_s + DELAY_S)
    assert [await vault.escape(key, tree.prove(key.address)) for key in (ALICE, BOB)] == [60, 7]
    assert [rpc.tokens(key, scripted.mint) for key in (ALICE, BOB)] == [1000, 1000]


async def test_it_takes_no_deposit_market_or_further_vault(scripted):
    vault, sent = scripted.vault, len(scripted.rpc.cluster.outcomes)
    for attempt in (
        vault.deposit(ALICE, 1),
        backing.founding(vault, OPERATOR, NODE, "USD"),
        Vault.create(vault.chain, vault.program, vault.terms, PAYER),
    ):
        with pytest.raises(UnsafeVault, match="take no more deposits"):
            await attempt
    assert len(scripted.rpc.cluster.outcomes) == sent
    # The first release's own `vault deposit` goes by this.
    await scripted.watch()
    assert "take no more deposits" in scripted.witness.report().alarm
