"""What a witness signs, vetoes and relays, against a server that the test plays."""

import math

import pytest
from msgspec.structs import replace
from solders.account import Account

from piecework import File, rules
from piecework.protocol.attachments import digest, pack
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import (
    AddStake,
    CreateJob,
    CreateSchedule,
    CreditDeposit,
    Grant,
    RotateKey,
    SubmitResult,
    Transfer,
    Withdraw,
)
from piecework.protocol.transactions import sign
from piecework.solana.accounts import RECEIPT_LAYOUT, Addresses
from piecework.solana.documents import load_leaves
from piecework.solana.errors import Reason, VaultError, VaultRefused
from piecework.solana.files import vault_folder
from piecework.solana.tree import Balance, Tree
from piecework.solana.witness import relays
from piecework.solana.witness.relays import MOST_PER_SIGNER
from tests.solana.bare_vault import ALICE, BOB, CAROL, PAYER
from tests.solana.scripted_market import DELAY_S, HONEST, NODE, OPERATOR, OTHERS
from tests.solana.svm import pub


@pytest.fixture
async def scripted(scripted):
    await scripted.deposit(ALICE, 100)
    await scripted.watch()
    return scripted


def lasting(scripted, key, instruction):
    return sign(key, scripted.vault.terms.market.hex(), None, [instruction])


async def test_it_signs_the_true_root_and_keeps_its_leaves(scripted):
    tree = await scripted.mark()
    await scripted.watch()
    proposal = await scripted.vault.draft(tree.root, PAYER.address, [HONEST.address, OTHERS[0].address])
    endorsements = {
        HONEST.address: await scripted.witness.endorse(proposal),
        OTHERS[0].address: scripted.vault.endorse(proposal, OTHERS[0]),
    }
    await scripted.vault.propose(proposal, PAYER, endorsements)
    scripted.restart_witness()
    for _ in range(2):
        await scripted.watch()
        scripted.rpc.advance(DELAY_S // 2)
    assert (await scripted.vault.state()).root == tree.root

    # Later marks push out all leaves but those that the vault can ask for.
    for _ in range(10):
        await scripted.send(ALICE, Withdraw(1))
        await scripted.mark()
    await scripted.watch()
    kept = [load_leaves(path.read_bytes()) for path in vault_folder(scripted.vault.address).rglob("leaves-*")]
    assert len(kept) == 9
    assert [Balance(ALICE.address, 100, 0, 100)] in [one.balances for one in kept]
    report = scripted.witness.report()
    assert report.alarm is None
    assert report.is_about(scripted.vault)
    assert not replace(report, now_s=report.now_s + 1).is_about(scripted.vault)


async def test_it_neither_signs_nor_lets_pass_other_balances_or_another_head(scripted):
    true = (await scripted.mark()).root
    moved = Tree([Balance(ALICE.address, 100), Balance(BOB.address, 0, 100)], position=true.position, head=true.head)
    other_head = Tree([Balance(ALICE.address, 100, 0, 100)], position=true.position, head=bytes(32))
    for tree in moved, other_head:
        await scripted.watch()
        with pytest.raises(Refused, match="not what the log gives"):
            await scripted.witness.endorse(await scripted.vault.draft(tree.root, PAYER.address, [HONEST.address]))
        assert not await scripted.survives(tree)


async def test_an_old_true_root_cannot_be_posted_for_ever(scripted):
    tree = await scripted.mark()
    assert await scripted.survives(tree)
    await scripted.send(ALICE, Withdraw(100))
    assert "too old" in await scripted.objection(tree)
    await scripted.post(tree)
    scripted.rpc.advance(DELAY_S // 4)
    await scripted.watch()
    assert (await scripted.vault.state()).pending is None


async def test_a_credit_needs_a_final_deposit(scripted):
    scripted.rpc.lag_s = math.inf
    await scripted.send(NODE, CreditDeposit(BOB.address, 50))
    tree = await scripted.mark()
    assert "for final deposits of 0" in await scripted.objection(tree)
    scripted.rpc.lag_s = 0
    assert not await scripted.survives(tree)

    await scripted.vault.deposit(BOB, 50)
    assert await scripted.survives(await scripted.mark())


async def test_a_final_deposit_must_be_credited(scripted):
    await scripted.vault.deposit(BOB, 50)
    await scripted.watch()
    scripted.rpc.advance(DELAY_S)
    scripted.restart_witness()
    tree = await scripted.mark()
    assert f"lacks a final deposit by {BOB.address}" in await scripted.objection(tree)
    assert not await scripted.survives(tree)

    await scripted.send(NODE, CreditDeposit(BOB.address, 50))
    assert await scripted.survives(await scripted.mark())


async def test_a_log_that_breaks_the_rules_gives_no_root(scripted):
    scripted.engine.market.accounts[ALICE.address].wallet += 900
    await scripted.send(ALICE, Withdraw(1000))
    tree = await scripted.mark()
    assert "the audit failed" in await scripted.objection(tree)
    assert not await scripted.survives(tree)


async def test_an_entry_that_claims_other_rules_is_not_passed_over(scripted, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rules, "VERSION", rules.VERSION + 1)
        await scripted.send(ALICE, Withdraw(1))
    assert "of the rules" in await scripted.objection(await scripted.mark())


async def test_forged_receipts_are_found(scripted):
    at = Addresses(scripted.vault.program, scripted.vault.terms)
    with scripted.rpc.svm() as svm:
        forged = RECEIPT_LAYOUT.pack(2, bytes(at.vault), BOB.public, 100, 0)
        svm.set_account(at.receipt(pub(BOB)), Account(10**7, forged, at.program))
    await scripted.send(NODE, CreditDeposit(BOB.address, 100))
    scripted.restart_witness()
    tree = await scripted.mark()
    assert "the receipts add up to 200" in await scripted.objection(tree)
    assert not await scripted.survives(tree)


async def test_a_false_root_that_got_through_raises_the_alarm_and_a_theft_stops_all_roots(scripted):
    theft = Tree([Balance(BOB.address, withdrawn=60)], position=1)
    await scripted.post(theft)
    scripted.rpc.advance(DELAY_S)
    assert await scripted.objection(await scripted.mark()) is None
    assert "the root in effect is false" in scripted.witness.report().alarm

    await scripted.vault.withdraw(BOB, theft.prove(BOB.address))
    assert f"has paid {BOB.address} 60" in await scripted.objection(await scripted.mark())


async def test_a_false_root_from_beyond_the_log_shuts_out_true_ones(scripted):
    await scripted.post(Tree([Balance(BOB.address, withdrawn=60)], position=10**9))
    scripted.rpc.advance(DELAY_S)
    with pytest.raises(VaultRefused) as caught:
        await scripted.post(await scripted.mark())
    assert caught.value.reason == Reason.STALE_ROOT


async def test_the_least_balance_pays_for_a_veto_in_every_quarter_delay_until_the_freeze(scripted):
    def lamports(new=None):
        with scripted.rpc.svm() as svm:
            if new:
                svm.set_account(pub(HONEST), Account(new, b"", svm.get_account(pub(HONEST)).owner))
            return svm.get_balance(pub(HONEST))

    before = lamports()
    await scripted.post(Tree([Balance(BOB.address, withdrawn=60)], position=1))
    await scripted.watch()
    assert lamports() == before
    scripted.rpc.advance(DELAY_S // 4)
    await scripted.watch()
    assert (await scripted.vault.state()).pending is None

    with scripted.rpc.svm() as svm:
        rent = svm.minimum_balance_for_rent_exemption(0)
    # With slots of 200 ms a quarter of the delay passes 2.5 times as fast, and a busy chain can make one veto dear.
    least = rent + (before - lamports()) * 10 * scripted.vault.terms.escape_after_s // DELAY_S + 500_000
    lamports(least)
    await scripted.watch()
    assert scripted.witness.report().alarm is None
    lamports(least - 1)
    await scripted.watch()
    assert "needs 0.01819088 SOL" in scripted.witness.report().alarm


async def test_one_inconsistent_read_of_the_chain_is_got_over(scripted, monkeypatch):
    state = await scripted.vault.state()

    async def wrong(**_):
        return replace(state, deposited=state.deposited + 1)

    tree = await scripted.mark()
    with monkeypatch.context() as patch:
        patch.setattr(scripted.vault, "state", wrong)
        assert "the receipts add up to 100" in await scripted.objection(tree)
    assert await scripted.survives(tree)


async def test_a_restart_does_not_veto_a_root_that_was_found_true(scripted, monkeypatch):
    tree = await scripted.mark()
    await scripted.watch()
    await scripted.post(tree)
    scripted.rpc.advance(DELAY_S // 2)

    async def unanswered():
        raise VaultError("the scan has not come back.")

    monkeypatch.setattr(scripted.vault, "receipts", unanswered)
    scripted.restart_witness()
    await scripted.watch()
    assert (await scripted.vault.state()).pending == tree.root
    assert "yet to compare" in await scripted.objection(await scripted.mark())


async def test_others_cannot_fill_a_witness_so_that_it_takes_nothing_from_a_member(scripted, monkeypatch):
    monkeypatch.setattr(relays, "MOST_IN_ALL", 2)
    for _ in range(2):
        await scripted.witness.take_relay(lasting(scripted, OPERATOR, Withdraw(1)))
    scripted.restart_witness()
    await scripted.watch()
    large = sign(ALICE, scripted.vault.terms.market.hex(), None, [Transfer(BOB.address, 1)] * 100)
    with pytest.raises(Refused, match="at most 4,096 bytes"):
        await scripted.witness.take_relay(large)

    await scripted.witness.take_relay(lasting(scripted, ALICE, Withdraw(40)))
    for key in ALICE, OPERATOR:
        with pytest.raises(Refused, match="waiting for the server"):
            await scripted.witness.take_relay(lasting(scripted, key, Withdraw(1)))
    await scripted.witness.relaying.once()
    assert (await scripted.mark()).balances == [Balance(ALICE.address, 100, 40, 60)]


async def test_it_rations_what_it_relays_for_one_key(scripted):
    def large():
        return lasting(scripted, ALICE, AddStake("x" * 600_000, 1))

    for _ in range(2):
        await scripted.witness.take_relay(large())
    with pytest.raises(Refused, match="bytes a second"):
        await scripted.witness.take_relay(large())
    await scripted.witness.take_relay(lasting(scripted, OPERATOR, Withdraw(1)))
    scripted.rpc.advance(100)
    await scripted.witness.take_relay(large())


async def test_no_root_passes_until_a_relayed_transaction_is_logged(scripted):
    await scripted.witness.take_relay(lasting(scripted, ALICE, Withdraw(40)))
    # One that arrives just before a mark must not stop that root, or a stream of them would stop all.
    assert await scripted.survives(await scripted.mark())

    scripted.restart_witness()
    censored = await scripted.mark()
    assert "which was handed to this witness" in await scripted.objection(censored)
    assert not await scripted.survives(censored)

    # Far more than the five minutes that other transactions live have passed for the server too.
    scripted.clock.catch_up(scripted.clock.now_ms() + DELAY_S * 1000)
    for _ in range(2):
        await scripted.witness.relaying.once()
    tree = await scripted.mark()
    assert tree.balances == [Balance(ALICE.address, 100, 40, 60)]
    assert await scripted.survives(tree)


async def test_a_replaced_key_can_hold_up_no_root_and_its_successor_can_relay(scripted):
    await scripted.witness.take_relay(lasting(scripted, OPERATOR, Withdraw(1)))
    await scripted.send(OPERATOR, RotateKey(CAROL.address, "operator"))
    await scripted.witness.relaying.once()
    scripted.rpc.advance(DELAY_S)
    assert await scripted.survives(await scripted.mark())

    with pytest.raises(Refused, match="was replaced"):
        await scripted.witness.take_relay(lasting(scripted, OPERATOR, Withdraw(1)))
    await scripted.send(ALICE, Transfer(OPERATOR.address, 10))
    await scripted.witness.take_relay(lasting(scripted, CAROL, Withdraw(4)))
    await scripted.witness.relaying.once()
    tree = await scripted.mark()
    assert tree.prove(CAROL.address).balance == Balance(CAROL.address, 0, 4, 6)
    assert await scripted.survives(tree)


async def test_a_lasting_transaction_commits_once_and_a_replay_binds_nobody(scripted):
    envelope, alice = lasting(scripted, ALICE, Withdraw(10)), await scripted.connection(ALICE)
    first = await alice.send_lasting(envelope)
    await scripted.mark()
    await scripted.watch()
    scripted.embedded.thread.run(scripted.server.service().catch_up())
    scripted.embedded.thread.run(scripted.server.reload())
    assert (await alice.send_lasting(envelope)).committed_at == first.committed_at

    scripted.restart_witness()
    await scripted.witness.take_relay(envelope)
    scripted.rpc.advance(DELAY_S)
    tree = await scripted.mark()
    assert tree.balances == [Balance(ALICE.address, 100, 10, 90)]
    assert await scripted.survives(tree)


async def test_a_server_that_logs_a_lasting_transaction_twice_fails_the_audit(scripted, monkeypatch):
    envelope, alice = lasting(scripted, ALICE, Withdraw(10)), await scripted.connection(ALICE)
    monkeypatch.setattr(scripted.engine.writer.committed, "find", lambda *_, **__: None)
    monkeypatch.setattr(scripted.engine.writer.committed, "note", lambda _: None)
    await alice.send_lasting(envelope)
    scripted.embedded.thread.run(scripted.server.service().catch_up())
    await alice.send_lasting(envelope)
    await scripted.watch()
    assert "in the log twice" in scripted.witness.report().alarm


async def test_nothing_that_an_honest_server_could_not_log_is_taken(scripted, tmp_path):
    market, good = scripted.vault.terms.market.hex(), lasting(scripted, ALICE, Withdraw(1))
    await scripted.send(ALICE, Grant(BOB.address, ("post",)))
    await scripted.watch()
    (tmp_path / "clip").write_bytes(bytes(10**6))
    with_file = pack(File(tmp_path / "clip"))
    posts_file = lasting(scripted, ALICE, CreateJob("default", "k", 1, payload_hash=digest(with_file)))
    for envelope, code in [
        (sign(ALICE, market, scripted.clock.now_ms() + 60_000, [Withdraw(1)]), "invalid"),
        (sign(ALICE, market, 0, [Withdraw(1)]), "invalid"),
        (sign(ALICE, "00" * 32, None, [Withdraw(1)]), "wrong_market"),
        (replace(good, signature=bytes(64)), "bad_signature"),
        (replace(good, attachments=[b"short"]), "invalid"),
        (lasting(scripted, CAROL, Withdraw(1)), "not_allowed"),
        (lasting(scripted, ALICE, SubmitResult(1, bytes(32))), "invalid"),
        (lasting(scripted, BOB, CreateJob("default", "k", 1)), "not_allowed"),
        (lasting(scripted, ALICE, CreateSchedule("default", "s", "k", 1, 1, cron="0 0 31 2 *")), "invalid"),
        (replace(posts_file, attachments=[bytes(with_file)]), "invalid"),
    ]:
        with pytest.raises(Refused) as caught:
            await scripted.witness.take_relay(envelope)
        assert caught.value.code == code

    # What the rules refuse is logged with its refusal, so that is taken.
    for _ in range(MOST_PER_SIGNER):
        await scripted.witness.take_relay(lasting(scripted, ALICE, Transfer(CAROL.address, 1)))
    with pytest.raises(Refused, match="waiting for the server"):
        await scripted.witness.take_relay(good)
    await scripted.witness.relaying.once()
    scripted.rpc.advance(DELAY_S)
    assert await scripted.survives(await scripted.mark())
    await scripted.witness.take_relay(good)
