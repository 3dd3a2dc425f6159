"""What each instruction of the compiled program does, with the right accounts."""

import struct
from hashlib import sha256

import pytest
from msgspec.structs import replace
from solders.pubkey import Pubkey

from piecework.solana import instructions
from piecework.solana.accounts import MAX_ESCAPE_S, MAX_WITNESSES, Receipt
from piecework.solana.errors import Reason
from piecework.solana.tree import MAX_DEPTH, Tree
from tests.solana.bare_vault import (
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
    BareVault,
    altered,
    deep_proof,
    keys,
    tree_of,
)
from tests.solana.svm import held, pub

MOST = 2**64 - 1
FIRST, SECOND, THIRD = (key.public for key in WITNESSES)


def test_initialize_fixes_the_terms_once(bare):
    state = bare.state()
    assert (state.terms, state.root, state.pending, state.frozen) == (bare.terms, Tree().root, None, False)
    assert state.freezes_at.s == START + ESCAPE
    assert bare.send(bare.initialize()) == Reason.ALREADY_INITIALIZED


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
    bare = BareVault(initialize=False)
    given = {"delay": 60, "escape": 1000, "threshold": 2, "count": 3, "witnesses": [FIRST, SECOND, THIRD]} | change
    *numbers, witnesses = given.values()
    terms = struct.pack("<32x32sQQII288s", bytes(bare.mint.key), *numbers, b"".join(witnesses))
    bare.at.vault, _ = Pubkey.find_program_address([b"vault", sha256(terms).digest()], bare.program)
    bare.at.reserve, _ = Pubkey.find_program_address([b"reserve", bytes(bare.at.vault)], bare.program)
    assert bare.send(altered(bare.initialize(), data=b"\0" + terms)) == expected


def test_other_terms_cannot_take_a_vaults_address():
    bare = BareVault(initialize=False)
    other = b"\0" + replace(bare.terms, threshold=1).pack()
    assert bare.send(altered(bare.initialize(), data=other)) == Reason.WRONG_ACCOUNT


def test_deposits_add_up(bare):
    bare.do(bare.deposit(ALICE, 300))
    bare.do(bare.deposit(ALICE, 200))
    bare.do(bare.deposit(BOB, 1))
    assert bare.receipt(ALICE) == Receipt(ALICE.address, deposited=500)
    assert (bare.tokens(ALICE), bare.state().reserves, bare.state().deposited) == (FUNDS - 500, 501, 501)


def test_a_deposit_needs_an_amount_the_tokens_and_the_current_total(bare):
    assert bare.send(bare.deposit(ALICE, 0)) == Reason.BAD_INSTRUCTION
    assert bare.send(bare.deposit(ALICE, FUNDS + 1)) == TOKEN_INSUFFICIENT_FUNDS
    order = bare.deposit(ALICE, 5)
    assert (bare.send(order), bare.send(order)) == (OK, Reason.STALE_DEPOSIT)
    assert bare.receipt(ALICE).deposited == bare.state().reserves == 5


def test_a_root_needs_a_threshold_of_distinct_witnesses(bare):
    root, (one, two, _) = tree_of({ALICE: (0, 0, 0)}).root, WITNESSES
    for signers in [], [one], [one, one], [one, ALICE], [one, PAYER, ALICE, BOB]:
        assert bare.send(bare.propose(root, signers)) == Reason.TOO_FEW_WITNESSES
    assert bare.send(bare.propose(root, [two, one])) == OK


def test_a_root_takes_effect_after_its_delay_without_any_call(bare):
    bare.do(bare.deposit(ALICE, 100))
    tree = tree_of({ALICE: (100, 40, 60)})
    bare.do(bare.propose(tree.root))
    bare.wait(DELAY - 1)
    assert (bare.state().pending, bare.state().pending_until_s) == (tree.root, START + DELAY)
    assert bare.send(bare.withdraw(tree.prove(ALICE.address))) == Reason.BAD_PROOF
    assert bare.send(bare.propose(tree.root)) == Reason.ROOT_PENDING
    bare.wait(1)
    assert (bare.state().root, bare.state().pending) == (tree.root, None)
    assert bare.send(bare.veto(tree.root)) == Reason.NOT_PENDING
    assert bare.send(bare.withdraw(tree.prove(ALICE.address))) == OK


def test_one_witness_stops_a_false_root_up_to_the_last_second(bare):
    bare.do(bare.deposit(ALICE, 100))
    theft = tree_of({BOB: (0, 100, 0)})
    bare.do(bare.propose(theft.root))
    bare.wait(DELAY - 1)
    assert bare.send(bare.veto(theft.root, ALICE)) == Reason.TOO_FEW_WITNESSES
    for other in replace(theft.root, position=2), replace(theft.root, head=FIRST), replace(theft.root, digest=FIRST):
        assert bare.send(bare.veto(other)) == Reason.NOT_PENDING
    assert (bare.send(bare.veto(theft.root)), bare.send(bare.veto(theft.root))) == (OK, Reason.NOT_PENDING)
    bare.wait(DELAY)
    assert bare.send(bare.withdraw(theft.prove(BOB.address))) == Reason.BAD_PROOF
    assert bare.state().freezes_at.s == START + ESCAPE


@pytest.mark.parametrize("leap_s", [DELAY, 3 * ESCAPE])
def test_a_leap_of_the_clock_neither_ends_the_veto_window_nor_freezes_the_vault(bare, leap_s):
    bare.do(bare.deposit(ALICE, 100))
    theft, true = tree_of({BOB: (0, 100, 0)}), tree_of({ALICE: (100, 100, 0)})
    bare.do(bare.propose(theft.root))
    bare.wait(leap_s, slots=2 * DELAY - 1)
    assert bare.send(bare.withdraw(theft.prove(BOB.address))) == Reason.BAD_PROOF
    assert bare.send(bare.escape(ALICE, Tree().prove(ALICE.address))) == Reason.NOT_FROZEN
    bare.do(bare.veto(theft.root))
    bare.settle(true.root)
    bare.do(bare.withdraw(true.prove(ALICE.address)))
    assert not bare.state().frozen


def test_fast_slots_do_not_shorten_the_veto_window(bare):
    root = tree_of({BOB: (0, 100, 0)}).root
    bare.do(bare.propose(root))
    bare.wait(DELAY - 1, slots=10 * ESCAPE)
    assert bare.send(bare.veto(root)) == OK


def test_only_the_holder_collects_its_withdrawal(bare):
    bare.do(bare.deposit(ALICE, 100))
    tree = tree_of({ALICE: (100, 40, 60)})
    bare.settle(tree.root)
    proof, side_account = tree.prove(ALICE.address), bare.mint.open_side_account(pub(ALICE))
    for destination, reason in (side_account, Reason.WRONG_OWNER), (bare.mint.account_of(pub(BOB)), Reason.BAD_PROOF):
        assert bare.send(instructions.withdraw(bare.at, pub(BOB), destination, proof)) == reason
    bare.do(instructions.withdraw(bare.at, pub(ALICE), side_account, proof))
    assert held(bare.svm, side_account) == 40


def test_positions_never_go_back_and_an_idle_market_stays_alive(bare):
    root = tree_of({ALICE: (0, 0, 0)}, position=7).root
    bare.settle(root)
    assert bare.send(bare.propose(replace(root, position=6))) == Reason.STALE_ROOT
    for _ in range(3):
        bare.wait(ESCAPE - DELAY - 1)
        bare.settle(root)
    assert bare.send(bare.deposit(ALICE, 1)) == OK


def test_withdrawals_pay_once_and_only_against_the_root_in_effect(bare):
    bare.do(bare.deposit(ALICE, 100))
    old, new = tree_of({ALICE: (100, 0, 70), BOB: (0, 30, 0)}), tree_of({ALICE: (100, 0, 50), BOB: (0, 45, 5)}, 2)
    bare.settle(old.root)
    order = bare.withdraw(old.prove(BOB.address))
    assert bare.send(order, order) == Reason.NOTHING_OWED
    assert (bare.send(order), bare.send(order)) == (OK, Reason.NOTHING_OWED)
    assert bare.send(bare.withdraw(old.prove(ALICE.address))) == Reason.NOTHING_OWED
    bare.settle(new.root)
    assert bare.send(order) == Reason.BAD_PROOF
    bare.do(bare.withdraw(new.prove(BOB.address)))
    assert (bare.tokens(BOB), bare.receipt(BOB).paid, bare.state().paid) == (FUNDS + 45, 45, 45)


def test_a_proof_with_any_byte_changed_is_refused(bare):
    bare.do(bare.deposit(ALICE, 100))
    tree = tree_of(dict.fromkeys(HOLDERS, (20, 10, 10)))
    bare.settle(tree.root)
    order = bare.withdraw(tree.prove(ALICE.address))
    for at in range(1, len(order.data)):
        data = bytearray(order.data)
        data[at] ^= 1
        assert bare.send(altered(order, data=bytes(data))) == Reason.BAD_PROOF
    assert bare.send(altered(order, data=order.data[:-32])) == Reason.BAD_PROOF
    assert bare.send(altered(order, data=order.data + bytes(32))) == Reason.BAD_PROOF
    assert bare.send(altered(order, data=order.data + b"\0")) == Reason.BAD_INSTRUCTION
    assert bare.send(order) == OK


def test_the_vault_freezes_for_good_at_the_escape_time(bare):
    bare.do(bare.deposit(ALICE, 100))
    order = bare.escape(ALICE, Tree().prove(ALICE.address))
    bare.wait(ESCAPE - 1)
    assert bare.send(order) == Reason.NOT_FROZEN
    bare.wait(1)
    assert bare.send(bare.deposit(BOB, 1)) == bare.send(bare.propose(Tree().root)) == Reason.FROZEN
    assert (bare.send(order), bare.send(order)) == (OK, Reason.NOTHING_OWED)
    assert bare.tokens(ALICE) == FUNDS
    bare.wait(-ESCAPE)
    assert bare.send(bare.deposit(BOB, 1)) == bare.send(bare.propose(Tree().root)) == Reason.FROZEN


@pytest.mark.parametrize(("spare_s", "takes_effect"), [(1, True), (0, False)])
def test_a_root_pending_near_the_freeze_has_one_fate_however_late_anybody_looks(bare, spare_s, takes_effect):
    bare.do(bare.deposit(ALICE, 100))
    tree = tree_of({ALICE: (100, 0, 60), BOB: (0, 0, 40)})
    bare.wait(ESCAPE - DELAY - spare_s)
    bare.do(bare.propose(tree.root))
    bare.wait(5 * ESCAPE)
    winner, loser = (tree, Tree()) if takes_effect else (Tree(), tree)
    assert (bare.state().root, bare.state().pending) == (winner.root, None)
    assert bare.send(bare.escape(ALICE, loser.prove(ALICE.address))) == Reason.BAD_PROOF
    bare.do(bare.escape(ALICE, winner.prove(ALICE.address)))
    assert bare.receipt(ALICE).paid == (60 if takes_effect else 100)


def test_everybody_escapes_and_the_vault_is_empty(bare):
    for holder in HOLDERS:
        bare.do(bare.deposit(holder, 100))
    # Alice is before the first leaf, Carol between the two and Erin after the last. 30 of Dave's is not credited.
    tree = tree_of({BOB: (100, 25, 15), DAVE: (70, 10, 120)})
    bare.settle(tree.root)
    bare.do(bare.withdraw(tree.prove(BOB.address)))
    bare.wait(ESCAPE)
    for holder in HOLDERS:
        bare.do(bare.escape(holder, tree.prove(holder.address)))
    assert bare.send(bare.withdraw(tree.prove(DAVE.address))) == Reason.NOTHING_OWED
    assert [bare.receipt(holder).paid for holder in (ALICE, BOB, CAROL, DAVE, ERIN)] == [100, 40, 100, 160, 100]
    assert bare.state().reserves == 0


@pytest.mark.parametrize("members", [[CAROL], [ALICE, ERIN], [BOB, DAVE], [BOB, CAROL, DAVE], HOLDERS])
def test_only_one_leaf_serves_each_holder(bare, members):
    """A holder that has lost its money must not get its deposit back by passing as absent."""
    for holder in HOLDERS:
        bare.do(bare.deposit(holder, 100))
    tree = tree_of(dict.fromkeys(members, (100, 0, 1)))
    bare.settle(tree.root)
    bare.wait(ESCAPE)
    for holder in HOLDERS:
        right = tree.prove(holder.address)
        for proof in Tree().prove(holder.address), *(tree.prove(member.address) for member in members):
            if proof.leaf != right.leaf:
                assert bare.send(bare.escape(holder, proof)) == Reason.BAD_PROOF
        bare.do(bare.escape(holder, right))
        assert bare.receipt(holder).paid == (1 if holder in members else 100)


@pytest.mark.parametrize("leaf", [(0, MOST, 1), (100, 2**63, 2**63), (0, MOST - 50, 0), (0, 0, MOST)])
def test_the_sums_of_an_escape_do_not_wrap(bare, leaf):
    bare.do(bare.deposit(ALICE, 100))
    tree = tree_of({ALICE: leaf})
    bare.settle(tree.root)
    bare.wait(ESCAPE)
    assert bare.send(bare.escape(ALICE, tree.prove(ALICE.address))) == Reason.OVERFLOW


def test_the_total_of_deposits_does_not_wrap():
    bare = BareVault(funds=0)
    bare.mint.give(pub(ALICE), MOST)
    bare.do(bare.deposit(ALICE, MOST))
    tree = tree_of({ALICE: (MOST, 2**32, MOST - 2**33), BOB: (0, 2**32, 0)})
    bare.settle(tree.root)
    for holder in ALICE, BOB:
        bare.do(bare.withdraw(tree.prove(holder.address)))
        assert bare.send(bare.deposit(holder, 1)) == Reason.OVERFLOW
    bare.wait(ESCAPE)
    bare.do(bare.escape(ALICE, tree.prove(ALICE.address)))
    assert (bare.tokens(ALICE), bare.state().reserves) == (MOST - 2**32, 0)


def test_a_payment_that_the_token_refuses_is_still_owed(bare):
    bare.do(bare.deposit(ALICE, 100))
    tree = tree_of({ALICE: (100, 100, 0), BOB: (0, 101, 0)})
    bare.settle(tree.root)
    bare.mint.freeze(bare.mint.account_of(pub(ALICE)))
    assert bare.send(bare.withdraw(tree.prove(ALICE.address))) == TOKEN_ACCOUNT_FROZEN
    assert bare.send(bare.withdraw(tree.prove(BOB.address))) == TOKEN_INSUFFICIENT_FUNDS
    assert bare.receipt(ALICE).paid == bare.receipt(BOB).paid == bare.state().paid == 0


def test_the_deepest_proof_and_the_most_witnesses_fit_a_transaction():
    """`BareVault.send` asserts the limit."""
    bare = BareVault(witnesses=keys("witness", MAX_WITNESSES), threshold=MAX_WITNESSES)
    bare.do(bare.deposit(ALICE, 100))
    proof = deep_proof(BOB, (0, 30, 70), MAX_DEPTH)
    bare.settle(proof.root)
    assert bare.size == 1148
    bare.do(bare.withdraw(proof), payer=BOB)
    assert bare.size == 1226
    assert bare.result.compute_units_consumed() < 100_000
    bare.wait(ESCAPE)
    bare.do(bare.escape(BOB, proof), payer=BOB)
    assert (bare.size, bare.tokens(BOB)) == (1226, FUNDS + 100)
