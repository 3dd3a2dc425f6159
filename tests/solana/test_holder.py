"""Deposits and withdrawals that are cut short at every step, and proofs from whatever is left."""

import asyncio
import itertools
import math

import pytest

from piecework.client.connection import Connection
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import CreditDeposit
from piecework.protocol.units import Token
from piecework.solana import holder as holder_module
from piecework.solana.chain import Chain
from piecework.solana.documents import dump_leaves, dump_proof
from piecework.solana.errors import BadLeaves, VaultError
from piecework.solana.holder import Holder
from piecework.solana.proofs import Proofs
from piecework.solana.tree import Balance, Tree
from piecework.solana.vault import Vault
from tests.solana.bare_vault import ALICE, BOB
from tests.solana.scripted_market import DELAY_S, NODE


class Crash(BaseException):
    """Nothing catches it, so the code stops where it stands."""


class Crasher:
    """Crashes just before or just after a step that changes something on the chain, in the market or on disk."""

    def __init__(self, monkeypatch):
        self.left = math.inf
        for owner, name in (Chain, "_broadcast"), (Chain, "submit"), (Connection, "send_lasting"):
            monkeypatch.setattr(owner, name, self._around(getattr(owner, name)))
        write = holder_module.write_record
        monkeypatch.setattr(holder_module, "write_record", lambda *given: (self.step(), write(*given), self.step()))

    def step(self):
        self.left -= 1
        if self.left == 0:
            raise Crash

    def _around(self, call):
        async def guarded(*arguments, **options):
            self.step()
            answer = await call(*arguments, **options)
            self.step()
            return answer

        return guarded

    async def crashes_at(self, step, action):
        self.left = step
        try:
            await action()
        except Crash:
            return True
        finally:
            self.left = math.inf
        return False


@pytest.fixture
def crasher(monkeypatch):
    return Crasher(monkeypatch)


@pytest.fixture
async def holder(scripted, tmp_path):
    (tmp_path / "published").mkdir()
    proofs = Proofs(scripted.vault, ALICE.address, None, [str(tmp_path / "published")])
    return Holder(
        scripted.vault, ALICE, Token("USD", 0), await scripted.connection(ALICE), proofs, 0.01, lambda _: None
    )


@pytest.fixture
async def bridge(scripted):
    """Credits Alice's final deposits."""

    async def credit():
        node = await scripted.connection(NODE)
        while not done.is_set():
            account = scripted.engine.market.accounts.get(ALICE.address)
            if (total := (await scripted.vault.receipt(ALICE.address)).deposited) > (
                account.credited if account else 0
            ):
                await node.commit([CreditDeposit(ALICE.address, total)])
            await asyncio.sleep(0.01)

    done = asyncio.Event()
    crediting = asyncio.create_task(credit())
    yield
    done.set()
    await crediting


def wallet(scripted):
    return scripted.engine.market.accounts[ALICE.address].wallet


async def deposit(holder, amount):
    async with holder.deposit(amount):
        pass


async def take_effect(scripted, tmp_path):
    tree = await scripted.mark()
    (tmp_path / "published" / f"leaves-{tree.root.digest.hex()}.json").write_bytes(dump_leaves(tree))
    await scripted.post(tree)
    scripted.rpc.advance(DELAY_S)


async def test_a_deposit_that_crashes_at_any_step_is_made_once(scripted, holder, bridge, crasher):
    async def run():
        async with holder.deposit(10):
            crasher.step()

    for step in itertools.count(1):
        crashed = await crasher.crashes_at(step, run)
        if crashed:
            await run()
        assert (wallet(scripted), scripted.rpc.tokens(ALICE, scripted.mint)) == (10 * step, 1000 - 10 * step)
        if not crashed:
            break
    # A transaction that is dropped and sent again adds steps.
    assert step >= 8


async def test_a_deposit_on_a_lost_fork_is_sent_again(scripted, holder, bridge, crasher):
    scripted.rpc.lag_s = math.inf
    assert await crasher.crashes_at(5, lambda: deposit(holder, 10))
    assert scripted.rpc.tokens(ALICE, scripted.mint) == 990
    with pytest.raises(Refused, match="piecework vault deposit 10"):
        await deposit(holder, 20)

    again = asyncio.create_task(deposit(holder, 10))
    await asyncio.sleep(0.2)
    with pytest.raises(VaultError, match="another process"):
        await deposit(holder, 10)
    scripted.rpc.roll_back()
    scripted.rpc.lag_s = 0
    await again
    assert (wallet(scripted), scripted.rpc.tokens(ALICE, scripted.mint)) == (10, 990)


async def test_a_stale_node_does_not_make_an_earlier_deposit_pass_for_a_new_one(scripted, holder, bridge):
    scripted.rpc.stick("/behind")
    await deposit(holder, 10)
    async with Chain(f"{scripted.rpc.url}/behind", poll_s=0.001) as chain:
        holder._vault = await Vault.open(chain, scripted.vault.address)
        with pytest.raises(VaultError, match="does not show"):
            await deposit(holder, 10)
    assert not holder.is_depositing


async def test_what_is_refused_leaves_nothing_under_way(scripted, holder, bridge):
    with pytest.raises(Refused, match="has 1000"):
        await deposit(holder, 1001)
    await deposit(holder, 10)
    for amount in 11, 12:
        with pytest.raises(Refused, match="the withdrawal needs"):
            async with holder.withdraw(amount, wait=False):
                pass
    assert wallet(scripted) == 10


async def test_a_withdrawal_that_crashes_at_any_step_is_paid_once(scripted, holder, crasher, tmp_path):
    await scripted.deposit(ALICE, 1000)

    async def run():
        async with holder.withdraw(10, wait=False):
            crasher.step()

    await run()
    # Each call debits one withdrawal, and collects the one before it.
    for step in itertools.count(1):
        await take_effect(scripted, tmp_path)
        crashed = await crasher.crashes_at(step, run)
        if crashed:
            await run()
        assert (wallet(scripted), scripted.rpc.tokens(ALICE, scripted.mint)) == (990 - 10 * step, 10 * step)
        if not crashed:
            break
    assert step >= 12


async def test_a_proof_comes_from_any_good_copy_and_is_kept(scripted, tmp_path):
    tree = Tree([Balance(ALICE.address, 5, 0, 5), Balance(BOB.address, 7, 0, 7)], position=3)
    copies = {
        "damaged": dump_leaves(tree).replace(b'"7"', b'"8"'),
        "old": dump_leaves(Tree(tree.balances[:1])),
        "bobs": dump_proof(tree.prove(BOB.address)),
        "good": dump_leaves(tree),
    }
    for name, text in copies.items():
        (tmp_path / name).write_bytes(text)

    def proof(*names):
        return Proofs(scripted.vault, ALICE.address, None, [str(tmp_path / name) for name in names]).under(tree.root)

    with pytest.raises(BadLeaves, match="--leaves"):
        await proof("missing", "damaged", "old", "bobs")
    assert await proof("missing", *copies) == tree.prove(ALICE.address)
    assert await proof() == tree.prove(ALICE.address)
