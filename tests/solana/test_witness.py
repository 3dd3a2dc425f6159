"""What a witness signs, vetoes and relays, against a server that the test plays."""

import math

import pytest
from msgspec.structs import replace
from solders.account import Account

from piecework import rules
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import CreditDeposit, SubmitResult, Transfer, Withdraw
from piecework.protocol.transactions import sign
from piecework.solana.accounts import RECEIPT_LAYOUT, Addresses
from piecework.solana.documents import load_leaves
from piecework.solana.errors import Reason, VaultError, VaultRefused
from piecework.solana.files import vault_folder
from piecework.solana.tree import Balance, Tree
from piecework.solana.witness import relays
from piecework.solana.witness.relays import MOST_PER_SIGNER
from tests.solana.bench import ALICE, BOB, CAROL, PAYER
from tests.solana.stage import DELAY_S, HONEST, NODE, OPERATOR, OTHERS
from tests.solana.svm import pub


@pytest.fixture
async def stage(stage):
    await stage.deposit(ALICE, 100)
    await stage.watch()
    return stage


def lasting(stage, key, instruction):
    return sign(key, stage.vault.terms.market.hex(), None, [instruction])


async def test_it_signs_the_true_root_and_keeps_its_leaves(stage):
    tree = await stage.mark()
    await stage.watch()
    proposal = await stage.vault.draft(tree.root, PAYER.address, [HONEST.address, OTHERS[0].address])
    endorsements = {
        HONEST.address: await stage.witness.endorse(proposal),
        OTHERS[0].address: stage.vault.endorse(proposal, OTHERS[0]),
    }
    await stage.vault.propose(proposal, PAYER, endorsements)
    stage.restart_witness()
    for _ in range(2):
        await stage.watch()
        stage.node.advance(DELAY_S // 2)
    assert (await stage.vault.state()).root == tree.root

    # Later marks push out all leaves but those that the vault can ask for.
    for _ in range(10):
        await stage.send(ALICE, Withdraw(1))
        await stage.mark()
    await stage.watch()
    kept = [load_leaves(path.read_bytes()) for path in vault_folder(stage.vault.address).rglob("leaves-*")]
    assert len(kept) == 9
    assert [Balance(ALICE.address, 100, 0, 100)] in [one.balances for one in kept]
    report = stage.witness.report()
    assert report.alarm is None
    assert report.is_about(stage.vault)
    assert not replace(report, now_s=report.now_s + 1).is_about(stage.vault)


async def test_it_neither_signs_nor_lets_pass_other_balances_or_another_head(stage):
    true = (await stage.mark()).root
    moved = Tree([Balance(ALICE.address, 100), Balance(BOB.address, 0, 100)], position=true.position, head=true.head)
    other_head = Tree([Balance(ALICE.address, 100, 0, 100)], position=true.position, head=bytes(32))
    for tree in moved, other_head:
        await stage.watch()
        with pytest.raises(Refused, match="not what the log gives"):
            await stage.witness.endorse(await stage.vault.draft(tree.root, PAYER.address, [HONEST.address]))
        assert not await stage.survives(tree)


async def test_an_old_true_root_cannot_be_posted_for_ever(stage):
    tree = await stage.mark()
    assert await stage.survives(tree)
    await stage.send(ALICE, Withdraw(100))
    assert "too old" in await stage.objection(tree)
    await stage.post(tree)
    stage.node.advance(DELAY_S // 4)
    await stage.watch()
    assert (await stage.vault.state()).pending is None


async def test_a_credit_needs_a_final_deposit(stage):
    stage.node.lag_s = math.inf
    await stage.send(NODE, CreditDeposit(BOB.address, 50))
    tree = await stage.mark()
    assert "for final deposits of 0" in await stage.objection(tree)
    stage.node.lag_s = 0
    assert not await stage.survives(tree)

    await stage.vault.deposit(BOB, 50)
    assert await stage.survives(await stage.mark())


async def test_a_final_deposit_must_be_credited(stage):
    await stage.vault.deposit(BOB, 50)
    await stage.watch()
    stage.node.advance(DELAY_S)
    stage.restart_witness()
    tree = await stage.mark()
    assert f"lacks a final deposit by {BOB.address}" in await stage.objection(tree)
    assert not await stage.survives(tree)

    await stage.send(NODE, CreditDeposit(BOB.address, 50))
    assert await stage.survives(await stage.mark())


async def test_a_log_that_breaks_the_rules_gives_no_root(stage):
    stage.engine.market.accounts[ALICE.address].wallet += 900
    await stage.send(ALICE, Withdraw(1000))
    tree = await stage.mark()
    assert "the audit failed" in await stage.objection(tree)
    assert not await stage.survives(tree)


async def test_an_entry_that_claims_other_rules_is_not_passed_over(stage, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rules, "VERSION", rules.VERSION + 1)
        await stage.send(ALICE, Withdraw(1))
    assert "of the rules" in await stage.objection(await stage.mark())


async def test_forged_receipts_are_found(stage):
    at = Addresses(stage.vault.program, stage.vault.terms)
    with stage.node.svm() as svm:
        forged = RECEIPT_LAYOUT.pack(2, bytes(at.vault), BOB.public, 100, 0)
        svm.set_account(at.receipt(pub(BOB)), Account(10**7, forged, at.program))
    await stage.send(NODE, CreditDeposit(BOB.address, 100))
    stage.restart_witness()
    tree = await stage.mark()
    assert "the receipts add up to 200" in await stage.objection(tree)
    assert not await stage.survives(tree)


async def test_a_false_root_that_got_through_raises_the_alarm_and_a_theft_stops_all_roots(stage):
    theft = Tree([Balance(BOB.address, withdrawn=60)], position=1)
    await stage.post(theft)
    stage.node.advance(DELAY_S)
    assert await stage.objection(await stage.mark()) is None
    assert "the root in effect is false" in stage.witness.report().alarm

    await stage.vault.withdraw(BOB, theft.prove(BOB.address))
    assert f"has paid {BOB.address} 60" in await stage.objection(await stage.mark())


async def test_a_false_root_from_beyond_the_log_shuts_out_true_ones(stage):
    await stage.post(Tree([Balance(BOB.address, withdrawn=60)], position=10**9))
    stage.node.advance(DELAY_S)
    with pytest.raises(VaultRefused) as caught:
        await stage.post(await stage.mark())
    assert caught.value.reason == Reason.STALE_ROOT


async def test_the_least_balance_pays_for_a_veto_in_every_quarter_delay_until_the_freeze(stage):
    def lamports(new=None):
        with stage.node.svm() as svm:
            if new:
                svm.set_account(pub(HONEST), Account(new, b"", svm.get_account(pub(HONEST)).owner))
            return svm.get_balance(pub(HONEST))

    before = lamports()
    await stage.post(Tree([Balance(BOB.address, withdrawn=60)], position=1))
    await stage.watch()
    assert lamports() == before
    stage.node.advance(DELAY_S // 4)
    await stage.watch()
    assert (await stage.vault.state()).pending is None

    with stage.node.svm() as svm:
        rent = svm.minimum_balance_for_rent_exemption(0)
    least = rent + (before - lamports()) * 4 * stage.vault.terms.escape_after_s // DELAY_S
    lamports(least)
    await stage.watch()
    assert stage.witness.report().alarm is None
    lamports(least - 1)
    await stage.watch()
    assert "needs 0.00425088 SOL" in stage.witness.report().alarm


async def test_one_inconsistent_read_of_the_chain_is_got_over(stage, monkeypatch):
    state = await stage.vault.state()

    async def wrong(**_):
        return replace(state, deposited=state.deposited + 1)

    tree = await stage.mark()
    with monkeypatch.context() as patch:
        patch.setattr(stage.vault, "state", wrong)
        assert "the receipts add up to 100" in await stage.objection(tree)
    assert await stage.survives(tree)


async def test_a_restart_does_not_veto_a_root_that_was_found_true(stage, monkeypatch):
    tree = await stage.mark()
    await stage.watch()
    await stage.post(tree)
    stage.node.advance(DELAY_S // 2)

    async def unanswered():
        raise VaultError("the scan has not come back.")

    monkeypatch.setattr(stage.vault, "receipts", unanswered)
    stage.restart_witness()
    await stage.watch()
    assert (await stage.vault.state()).pending == tree.root
    assert "yet to compare" in await stage.objection(await stage.mark())


async def test_others_cannot_fill_a_witness_so_that_it_takes_nothing_from_a_member(stage, monkeypatch):
    monkeypatch.setattr(relays, "MOST_IN_ALL", 2)
    for _ in range(2):
        await stage.witness.take_relay(lasting(stage, OPERATOR, Withdraw(1)))
    stage.restart_witness()
    await stage.watch()
    large = sign(ALICE, stage.vault.terms.market.hex(), None, [Transfer(BOB.address, 1)] * 100)
    with pytest.raises(Refused, match="at most 4,096 bytes"):
        await stage.witness.take_relay(large)

    await stage.witness.take_relay(lasting(stage, ALICE, Withdraw(40)))
    for key in ALICE, OPERATOR:
        with pytest.raises(Refused, match="waiting for the server"):
            await stage.witness.take_relay(lasting(stage, key, Withdraw(1)))
    await stage.witness.relaying.once()
    assert (await stage.mark()).balances == [Balance(ALICE.address, 100, 40, 60)]


async def test_no_root_passes_until_a_relayed_transaction_is_logged(stage):
    await stage.witness.take_relay(lasting(stage, ALICE, Withdraw(40)))
    # One that arrives just before a mark must not stop that root, or a stream of them would stop all.
    assert await stage.survives(await stage.mark())

    stage.restart_witness()
    censored = await stage.mark()
    assert "which was handed to this witness" in await stage.objection(censored)
    assert not await stage.survives(censored)

    # Far more than the five minutes that other transactions live have passed for the server too.
    stage.clock.catch_up(stage.clock.now_ms() + DELAY_S * 1000)
    for _ in range(2):
        await stage.witness.relaying.once()
    tree = await stage.mark()
    assert tree.balances == [Balance(ALICE.address, 100, 40, 60)]
    assert await stage.survives(tree)


async def test_a_lasting_transaction_commits_once_and_a_replay_binds_nobody(stage):
    envelope, alice = lasting(stage, ALICE, Withdraw(10)), await stage.connection(ALICE)
    first = await alice.send_lasting(envelope)
    await stage.mark()
    await stage.watch()
    stage.embedded.thread.run(stage.server.service().catch_up())
    stage.embedded.thread.run(stage.server.reload())
    assert (await alice.send_lasting(envelope)).committed_at == first.committed_at

    stage.restart_witness()
    await stage.witness.take_relay(envelope)
    stage.node.advance(DELAY_S)
    tree = await stage.mark()
    assert tree.balances == [Balance(ALICE.address, 100, 10, 90)]
    assert await stage.survives(tree)


async def test_a_server_that_logs_a_lasting_transaction_twice_fails_the_audit(stage, monkeypatch):
    envelope, alice = lasting(stage, ALICE, Withdraw(10)), await stage.connection(ALICE)
    monkeypatch.setattr(stage.engine.writer.committed, "find", lambda *_, **__: None)
    monkeypatch.setattr(stage.engine.writer.committed, "note", lambda _: None)
    await alice.send_lasting(envelope)
    stage.embedded.thread.run(stage.server.service().catch_up())
    await alice.send_lasting(envelope)
    await stage.watch()
    assert "in the log twice" in stage.witness.report().alarm


async def test_nothing_that_an_honest_server_could_not_log_is_taken(stage):
    market, good = stage.vault.terms.market.hex(), lasting(stage, ALICE, Withdraw(1))
    for envelope, code in [
        (sign(ALICE, market, stage.clock.now_ms() + 60_000, [Withdraw(1)]), "invalid"),
        (sign(ALICE, market, 0, [Withdraw(1)]), "invalid"),
        (sign(ALICE, "00" * 32, None, [Withdraw(1)]), "wrong_market"),
        (replace(good, signature=bytes(64)), "bad_signature"),
        (replace(good, attachments=[b"short"]), "invalid"),
        (lasting(stage, CAROL, Withdraw(1)), "not_allowed"),
        (lasting(stage, ALICE, SubmitResult(1, bytes(32))), "invalid"),
    ]:
        with pytest.raises(Refused) as caught:
            await stage.witness.take_relay(envelope)
        assert caught.value.code == code

    # What the rules refuse is logged with its refusal, so that is taken.
    for _ in range(MOST_PER_SIGNER):
        await stage.witness.take_relay(lasting(stage, ALICE, Transfer(CAROL.address, 1)))
    with pytest.raises(Refused, match="waiting for the server"):
        await stage.witness.take_relay(good)
    await stage.witness.relaying.once()
    stage.node.advance(DELAY_S)
    assert await stage.survives(await stage.mark())
    await stage.witness.take_relay(good)
