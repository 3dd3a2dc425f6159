"""What each instruction of the compiled program does, with the right accounts."""

import struct
from hashlib import sha256

import pytest
from msgspec.structs import replace
from solders.pubkey import Pubkey
from spl.token.instructions import freeze_account
from spl.token.models import FreezeAccountParams

from piecework.solana.accounts import MAX_ESCAPE_S, MAX_WITNESSES, Receipt
from piecework.solana.errors import Reason
from piecework.solana.tree import MAX_DEPTH, Tree
from tests.solana.bench import (
    ALICE,
    BOB,
    CAROL,
    DAVE,
    DELAY,
    ERIN,
    ESCAPE,
    FUNDS,
    HOLDERS,
    OK,
    PAYER,
    START,
    TOKEN_ACCOUNT_FROZEN,
    TOKEN_INSUFFICIENT_FUNDS,
    WITNESSES,
    Bench,
    altered,
    deep_proof,
    keys,
    tree_of,
)
from tests.solana.svm import pub, run

MOST = 2**64 - 1
FIRST, SECOND, THIRD = (key.public for key in WITNESSES)


def test_initialize_fixes_the_terms_once(bench):
    state = bench.state()
    assert (state.terms, state.root, state.pending, state.frozen) == (bench.terms, Tree().root, None, False)
    assert state.freezes_at_s == START + ESCAPE
    assert bench.send(bench.initialize()) == Reason.ALREADY_INITIALIZED


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, OK),
        ({"threshold": 3, "delay": 1, "escape": 10}, OK),
        ({"escape": MAX_ESCAPE_S}, OK),
        ({"witnesses": [FIRST, FIRST, THIRD]}, Reason.BAD_TERMS),
        ({"witnesses": [FIRST, THIRD, FIRST]}, Reason.BAD_TERMS),
        ({"witnesses": [bytes(32), SECOND, THIRD]}, Reason.BAD_TERMS),
        ({"count": 2}, Reason.BAD_TERMS),
        ({"count": 4}, Reason.BAD_TERMS),
        ({"count": 0, "witnesses": [], "threshold": 0}, Reason.BAD_TERMS),
        ({"count": 10, "witnesses": [key.public for key in keys("many", 9)]}, Reason.BAD_TERMS),
        ({"threshold": 0}, Reason.BAD_TERMS),
        ({"threshold": 4}, Reason.BAD_TERMS),
        ({"delay": 0}, Reason.BAD_TERMS),
        ({"delay": 101}, Reason.BAD_TERMS),
        ({"delay": 2**63}, Reason.BAD_TERMS),
        ({"escape": MAX_ESCAPE_S + 1}, Reason.BAD_TERMS),
        ({"escape": MOST}, Reason.BAD_TERMS),
    ],
)
def test_the_program_checks_terms_itself(change, expected):
    bench = Bench(initialize=False)
    given = {"delay": 60, "escape": 1000, "threshold": 2, "count": 3, "witnesses": [FIRST, SECOND, THIRD]} | change
    *numbers, witnesses = given.values()
    terms = struct.pack("<32x32sQQII288s", bytes(bench.mint.key), *numbers, b"".join(witnesses))
    bench.at.vault, _ = Pubkey.find_program_address([b"vault", sha256(terms).digest()], bench.program)
    bench.at.reserve, _ = Pubkey.find_program_address([b"reserve", bytes(bench.at.vault)], bench.program)
    assert bench.send(altered(bench.initialize(), data=b"\0" + terms)) == expected


def test_other_terms_cannot_take_a_vaults_address():
    bench = Bench(initialize=False)
    other = b"\0" + replace(bench.terms, threshold=1).pack()
    assert bench.send(altered(bench.initialize(), data=other)) == Reason.WRONG_ACCOUNT


def test_deposits_add_up(bench):
    bench.do(bench.deposit(ALICE, 300))
    bench.do(bench.deposit(ALICE, 200))
    bench.do(bench.deposit(BOB, 1))
    assert bench.receipt(ALICE) == Receipt(ALICE.address, deposited=500)
    assert (bench.tokens(ALICE), bench.state().reserves, bench.state().deposited) == (FUNDS - 500, 501, 501)


def test_a_deposit_needs_an_amount_the_tokens_and_the_current_total(bench):
    assert bench.send(bench.deposit(ALICE, 0)) == Reason.BAD_INSTRUCTION
    assert bench.send(bench.deposit(ALICE, FUNDS + 1)) == TOKEN_INSUFFICIENT_FUNDS
    order = bench.deposit(ALICE, 5)
    assert (bench.send(order), bench.send(order)) == (OK, Reason.STALE_DEPOSIT)
    assert bench.receipt(ALICE).deposited == bench.state().reserves == 5


def test_a_root_needs_a_threshold_of_distinct_witnesses(bench):
    root, (one, two, _) = tree_of({ALICE: (0, 0, 0)}).root, WITNESSES
    for signers in [], [one], [one, one], [one, ALICE], [one, PAYER, ALICE, BOB]:
        assert bench.send(bench.propose(root, signers)) == Reason.TOO_FEW_WITNESSES
    assert bench.send(bench.propose(root, [two, one])) == OK


def test_a_root_takes_effect_after_its_delay_without_any_call(bench):
    bench.do(bench.deposit(ALICE, 100))
    tree = tree_of({ALICE: (100, 40, 60)})
    bench.do(bench.propose(tree.root))
    bench.wait(DELAY - 1)
    assert (bench.state().pending, bench.state().pending_until_s) == (tree.root, START + DELAY)
    assert bench.send(bench.withdraw(tree.prove(ALICE.address))) == Reason.BAD_PROOF
    assert bench.send(bench.propose(tree.root)) == Reason.ROOT_PENDING
    bench.wait(1)
    assert (bench.state().root, bench.state().pending) == (tree.root, None)
    assert bench.send(bench.veto(tree.root)) == Reason.NOT_PENDING
    assert bench.send(bench.withdraw(tree.prove(ALICE.address))) == OK


def test_one_witness_stops_a_false_root_up_to_the_last_second(bench):
    bench.do(bench.deposit(ALICE, 100))
    theft = tree_of({BOB: (0, 100, 0)})
    bench.do(bench.propose(theft.root))
    bench.wait(DELAY - 1)
    assert bench.send(bench.veto(theft.root, ALICE)) == Reason.TOO_FEW_WITNESSES
    for other in replace(theft.root, position=2), replace(theft.root, head=FIRST), replace(theft.root, digest=FIRST):
        assert bench.send(bench.veto(other)) == Reason.NOT_PENDING
    assert (bench.send(bench.veto(theft.root)), bench.send(bench.veto(theft.root))) == (OK, Reason.NOT_PENDING)
    bench.wait(DELAY)
    assert bench.send(bench.withdraw(theft.prove(BOB.address))) == Reason.BAD_PROOF
    assert bench.state().freezes_at_s == START + ESCAPE


def test_positions_never_go_back_and_an_idle_market_stays_alive(bench):
    root = tree_of({ALICE: (0, 0, 0)}, position=7).root
    bench.settle(root)
    assert bench.send(bench.propose(replace(root, position=6))) == Reason.STALE_ROOT
    for _ in range(3):
        bench.wait(ESCAPE - DELAY - 1)
        bench.settle(root)
    assert bench.send(bench.deposit(ALICE, 1)) == OK


def test_withdrawals_pay_once_and_only_against_the_root_in_effect(bench):
    bench.do(bench.deposit(ALICE, 100))
    old, new = tree_of({ALICE: (100, 0, 70), BOB: (0, 30, 0)}), tree_of({ALICE: (100, 0, 50), BOB: (0, 45, 5)}, 2)
    bench.settle(old.root)
    order = bench.withdraw(old.prove(BOB.address), signer=PAYER)
    assert bench.send(order, order) == Reason.NOTHING_OWED
    assert (bench.send(order), bench.send(order)) == (OK, Reason.NOTHING_OWED)
    assert bench.send(bench.withdraw(old.prove(ALICE.address))) == Reason.NOTHING_OWED
    bench.settle(new.root)
    assert bench.send(order) == Reason.BAD_PROOF
    bench.do(bench.withdraw(new.prove(BOB.address)))
    assert (bench.tokens(BOB), bench.receipt(BOB).paid, bench.state().paid) == (FUNDS + 45, 45, 45)


def test_a_proof_with_any_byte_changed_is_refused(bench):
    bench.do(bench.deposit(ALICE, 100))
    tree = tree_of(dict.fromkeys(HOLDERS, (20, 10, 10)))
    bench.settle(tree.root)
    order = bench.withdraw(tree.prove(ALICE.address))
    for at in range(1, len(order.data)):
        data = bytearray(order.data)
        data[at] ^= 1
        assert bench.send(altered(order, data=bytes(data))) == (Reason.WRONG_OWNER if at <= 32 else Reason.BAD_PROOF)
    assert bench.send(altered(order, data=order.data[:-32])) == Reason.BAD_PROOF
    assert bench.send(altered(order, data=order.data + bytes(32))) == Reason.BAD_PROOF
    assert bench.send(altered(order, data=order.data + b"\0")) == Reason.BAD_INSTRUCTION
    assert bench.send(order) == OK


def test_the_vault_freezes_for_good_at_the_escape_time(bench):
    bench.do(bench.deposit(ALICE, 100))
    order = bench.escape(ALICE, Tree().prove(ALICE.address))
    bench.wait(ESCAPE - 1)
    assert bench.send(order) == Reason.NOT_FROZEN
    bench.wait(1)
    assert bench.send(bench.deposit(BOB, 1)) == bench.send(bench.propose(Tree().root)) == Reason.FROZEN
    assert (bench.send(order), bench.send(order)) == (OK, Reason.NOTHING_OWED)
    assert bench.tokens(ALICE) == FUNDS
    bench.wait(-ESCAPE)
    assert bench.send(bench.deposit(BOB, 1)) == bench.send(bench.propose(Tree().root)) == Reason.FROZEN


@pytest.mark.parametrize(("spare_s", "takes_effect"), [(1, True), (0, False)])
def test_a_root_pending_near_the_freeze_has_one_fate_however_late_anybody_looks(bench, spare_s, takes_effect):
    bench.do(bench.deposit(ALICE, 100))
    tree = tree_of({ALICE: (100, 0, 60), BOB: (0, 0, 40)})
    bench.wait(ESCAPE - DELAY - spare_s)
    bench.do(bench.propose(tree.root))
    bench.wait(5 * ESCAPE)
    winner, loser = (tree, Tree()) if takes_effect else (Tree(), tree)
    assert (bench.state().root, bench.state().pending) == (winner.root, None)
    assert bench.send(bench.escape(ALICE, loser.prove(ALICE.address))) == Reason.BAD_PROOF
    bench.do(bench.escape(ALICE, winner.prove(ALICE.address)))
    assert bench.receipt(ALICE).paid == (60 if takes_effect else 100)


def test_everybody_escapes_and_the_vault_is_empty(bench):
    for holder in HOLDERS:
        bench.do(bench.deposit(holder, 100))
    # Alice is before the first leaf, Carol between the two and Erin after the last. 30 of Dave's is not credited.
    tree = tree_of({BOB: (100, 25, 15), DAVE: (70, 10, 120)})
    bench.settle(tree.root)
    bench.do(bench.withdraw(tree.prove(BOB.address)))
    bench.wait(ESCAPE)
    for holder in HOLDERS:
        bench.do(bench.escape(holder, tree.prove(holder.address)))
    assert bench.send(bench.withdraw(tree.prove(DAVE.address))) == Reason.NOTHING_OWED
    assert [bench.receipt(holder).paid for holder in (ALICE, BOB, CAROL, DAVE, ERIN)] == [100, 40, 100, 160, 100]
    assert bench.state().reserves == 0


@pytest.mark.parametrize("members", [[CAROL], [ALICE, ERIN], [BOB, DAVE], [BOB, CAROL, DAVE], HOLDERS])
def test_only_one_leaf_serves_each_holder(bench, members):
    """A holder that has lost its money must not get its deposit back by passing as absent."""
    for holder in HOLDERS:
        bench.do(bench.deposit(holder, 100))
    tree = tree_of(dict.fromkeys(members, (100, 0, 1)))
    bench.settle(tree.root)
    bench.wait(ESCAPE)
    for holder in HOLDERS:
        right = tree.prove(holder.address)
        for proof in Tree().prove(holder.address), *(tree.prove(member.address) for member in members):
            if proof.leaf != right.leaf:
                assert bench.send(bench.escape(holder, proof)) == Reason.BAD_PROOF
        bench.do(bench.escape(holder, right))
        assert bench.receipt(holder).paid == (1 if holder in members else 100)


@pytest.mark.parametrize("leaf", [(0, MOST, 1), (100, 2**63, 2**63), (0, MOST - 50, 0), (0, 0, MOST)])
def test_the_sums_of_an_escape_do_not_wrap(bench, leaf):
    bench.do(bench.deposit(ALICE, 100))
    tree = tree_of({ALICE: leaf})
    bench.settle(tree.root)
    bench.wait(ESCAPE)
    assert bench.send(bench.escape(ALICE, tree.prove(ALICE.address))) == Reason.OVERFLOW


def test_the_total_of_deposits_does_not_wrap():
    bench = Bench(funds=0)
    bench.mint.give(pub(ALICE), MOST)
    bench.do(bench.deposit(ALICE, MOST))
    tree = tree_of({ALICE: (MOST, 2**32, MOST - 2**33), BOB: (0, 2**32, 0)})
    bench.settle(tree.root)
    for holder in ALICE, BOB:
        bench.do(bench.withdraw(tree.prove(holder.address)))
        assert bench.send(bench.deposit(holder, 1)) == Reason.OVERFLOW
    bench.wait(ESCAPE)
    bench.do(bench.escape(ALICE, tree.prove(ALICE.address)))
    assert (bench.tokens(ALICE), bench.state().reserves) == (MOST - 2**32, 0)


def test_a_payment_that_the_token_refuses_is_still_owed(bench):
    bench.do(bench.deposit(ALICE, 100))
    tree = tree_of({ALICE: (100, 100, 0), BOB: (0, 101, 0)})
    bench.settle(tree.root)
    mint = bench.mint
    order = FreezeAccountParams(
        program_id=mint.program, account=mint.account_of(pub(ALICE)), mint=mint.key, authority=pub(mint.authority)
    )
    run(bench.svm, [freeze_account(order)], mint.authority)
    assert bench.send(bench.withdraw(tree.prove(ALICE.address))) == TOKEN_ACCOUNT_FROZEN
    assert bench.send(bench.withdraw(tree.prove(BOB.address))) == TOKEN_INSUFFICIENT_FUNDS
    assert bench.receipt(ALICE).paid == bench.receipt(BOB).paid == bench.state().paid == 0


def test_the_deepest_proof_and_the_most_witnesses_fit_a_transaction():
    """`Bench.send` asserts the limit."""
    bench = Bench(witnesses=keys("witness", MAX_WITNESSES), threshold=MAX_WITNESSES)
    bench.do(bench.deposit(ALICE, 100))
    proof = deep_proof(BOB, (0, 30, 70), MAX_DEPTH)
    bench.settle(proof.root)
    assert bench.size == 1148
    bench.do(bench.withdraw(proof, signer=PAYER))
    assert bench.size == 1226
    assert bench.result.compute_units_consumed() < 100_000
    bench.wait(ESCAPE)
    bench.do(bench.escape(BOB, proof), payer=BOB)
    assert (bench.size, bench.tokens(BOB)) == (1226, FUNDS + 100)
