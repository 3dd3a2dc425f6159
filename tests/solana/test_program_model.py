"""The compiled program against a Python model over random play, and against random bytes."""

import random
from collections import Counter

import pytest
from solders.instruction import Instruction

from piecework.solana.errors import Reason
from piecework.solana.tree import Tree
from tests.solana.bare_vault import (
    ALICE,
    DELAY,
    ESCAPE,
    HOLDERS,
    OK,
    START,
    TOKEN_INSUFFICIENT_FUNDS,
    WITNESSES,
    BareVault,
    altered,
    tree_of,
)

# Past 32 bits, where a compiler flag that is wrong for SBPF would show.
FUNDS = 2**60


class Model:
    """The design in plain terms: it lives through every second and slot, keeps whole trees and knows no hashes."""

    def __init__(self):
        self.tree, self.pending, self.frozen = Tree(), None, False
        self.now = self.since = self.due = START, 0
        self.deposited, self.paid = Counter(), Counter()

    @property
    def reserves(self):
        return self.deposited.total() - self.paid.total()

    def tokens(self, holder):
        return FUNDS - self.deposited[holder] + self.paid[holder]

    def wait(self, seconds, slots):
        """The seconds pass before the slots, as in a leap, and nothing may depend on that order."""
        for step in [(1, 0)] * seconds + [(0, 1)] * slots:
            self.now = self.now[0] + step[0], self.now[1] + step[1]
            is_in_time = self.pending and not has_passed(self.since, ESCAPE, self.due)
            if is_in_time and has_passed(self.due, 0, self.now):
                self.tree, self.pending, self.since, is_in_time = self.pending, None, self.due, False
            if not is_in_time and has_passed(self.since, ESCAPE, self.now):
                self.frozen, self.pending = True, None

    def deposit(self, holder, amount):
        if self.frozen:
            return Reason.FROZEN
        if amount > self.tokens(holder):
            return TOKEN_INSUFFICIENT_FUNDS
        self.deposited[holder] += amount
        return OK

    def propose(self, tree, signers):
        if len(set(signers) & set(WITNESSES)) < 2:
            return Reason.TOO_FEW_WITNESSES
        if self.frozen:
            return Reason.FROZEN
        if self.pending:
            return Reason.ROOT_PENDING
        if tree.root.position < self.tree.root.position:
            return Reason.STALE_ROOT
        self.pending, self.due = tree, (self.now[0] + DELAY, self.now[1] + 2 * DELAY)
        return OK

    def veto(self, tree, signer):
        if signer not in WITNESSES:
            return Reason.TOO_FEW_WITNESSES
        if tree is not self.pending:
            return Reason.NOT_PENDING
        self.pending, self.frozen = None, has_passed(self.since, ESCAPE, self.now)
        return OK

    def withdraw(self, holder, tree):
        if tree.balances != self.tree.balances:
            return Reason.BAD_PROOF
        return self._pay(holder, balance_in(tree, holder).withdrawn)

    def escape(self, holder, tree):
        if not self.frozen:
            return Reason.NOT_FROZEN
        if tree.balances != self.tree.balances:
            return Reason.BAD_PROOF
        total = self.deposited[holder]
        if balance := balance_in(tree, holder):
            total = balance.withdrawn + balance.exit_value + max(0, total - balance.credited)
        return Reason.OVERFLOW if total >= 2**64 else self._pay(holder, total)

    def _pay(self, holder, total):
        if total <= self.paid[holder]:
            return Reason.NOTHING_OWED
        if self.paid.total() + total - self.paid[holder] >= 2**64:
            return Reason.OVERFLOW
        if total - self.paid[holder] > self.reserves:
            return TOKEN_INSUFFICIENT_FUNDS
        self.paid[holder] = total
        return OK


def has_passed(start, seconds, now):
    return now[0] >= start[0] + seconds and now[1] >= start[1] + 2 * seconds


def balance_in(tree, holder):
    return next((balance for balance in tree.balances if balance.owner == holder.address), None)


def amount(rng):
    return rng.choice([rng.randrange(1, 100), 2**31, 2**32 - 1, rng.getrandbits(40), rng.getrandbits(61) + 1])


def random_tree(rng, position):
    def figure():
        return rng.choices([0, amount(rng), 2**64 - 1], [3, 12, 1])[0]

    return tree_of({one: (figure(), figure(), figure()) for one in rng.sample(HOLDERS, rng.randint(0, 5))}, position)


def move(rng, bare, model, trees):
    """One random move on both sides: its name, the program's outcome and the model's."""
    holder, tree = rng.choice(HOLDERS), rng.choice([model.tree, model.tree, model.tree, rng.choice(trees)])
    name = rng.choices(["wait", "deposit", "propose", "veto", "withdraw", "escape"], [4, 3, 4, 1, 4, 3])[0]
    if name == "deposit":
        size = amount(rng)
        return name, bare.send(bare.deposit(holder, size)), model.deposit(holder, size)
    if name == "propose":
        trees.append(tree := random_tree(rng, max(0, model.tree.root.position + rng.choice([-1, 0, 1, 2**33]))))
        signers = rng.choices([*WITNESSES, holder], k=rng.randint(1, 5))
        return name, bare.send(bare.propose(tree.root, signers)), model.propose(tree, signers)
    if name == "veto":
        signer = rng.choice([*WITNESSES, holder])
        tree = model.pending or tree
        return name, bare.send(bare.veto(tree.root, signer)), model.veto(tree, signer)
    if name == "withdraw" and balance_in(tree, holder):
        order = bare.withdraw(tree.prove(holder.address))
        return name, bare.send(order), model.withdraw(holder, tree)
    if name == "escape":
        return name, bare.send(bare.escape(holder, tree.prove(holder.address))), model.escape(holder, tree)
    to_freeze = model.since[0] + ESCAPE - model.now[0]
    edges = [to_freeze - DELAY - 1, to_freeze - DELAY, to_freeze - 1, to_freeze]
    seconds = max(1, rng.choice([1, DELAY - 1, DELAY] * 4 + [rng.choice(edges)]))
    to_last_slot = model.since[1] + 2 * ESCAPE - model.now[1]
    slots = max(1, rng.choice([2 * seconds] * 8 + [1, 2 * seconds - 1, 5 * seconds, to_last_slot - 2 * DELAY - 1]))
    return "wait", bare.wait(seconds, slots), model.wait(seconds, slots)


def test_the_program_and_the_model_agree():
    seen = set()
    for seed in range(20):
        rng, bare, model, trees = random.Random(seed), BareVault(funds=FUNDS), Model(), [Tree()]
        for step in range(150):
            name, outcome, expected = move(rng, bare, model, trees)
            assert outcome == expected, (seed, step, name)
            seen.add((name, outcome))
            state = bare.state()
            assert (state.root, state.root_since_s, state.frozen) == (model.tree.root, model.since[0], model.frozen)
            assert state.pending == (model.pending and model.pending.root)
            assert state.reserves == state.deposited - state.paid == model.reserves
        for holder in HOLDERS:
            receipt = bare.receipt(holder)
            assert (receipt.deposited, receipt.paid) == (model.deposited[holder], model.paid[holder])
            assert bare.tokens(holder) == model.tokens(holder)
    # Every outcome that the model has, and waiting.
    assert len(seen) == 23, sorted(map(str, seen))


def mangle(rng, data):
    at = rng.randrange(len(data))
    return rng.choice(
        [
            data[:at],
            data + rng.randbytes(rng.choice([1, 8, 32, 64])),
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            bytes([rng.randrange(8)]) + data[1:],
            data[:1] + rng.randbytes(len(data) - 1),
            bytes([rng.randrange(7)]) + rng.randbytes(rng.choice([0, 16, 72, 88, 120, 376, rng.randrange(700)])),
        ]
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_mangled_instructions_never_crash_the_program_or_take_tokens(frozen):
    rng, bare = random.Random(frozen), BareVault()
    bare.do(bare.deposit(ALICE, 500))
    tree = tree_of(dict.fromkeys(HOLDERS, (500, 10, 90)))
    bare.settle(tree.root)
    proof = tree.prove(ALICE.address)
    bare.do(bare.withdraw(proof))
    if frozen:
        bare.wait(ESCAPE)
        bare.do(bare.escape(ALICE, proof))
    paid = bare.state().paid
    orders = [bare.initialize(), bare.deposit(ALICE, 5), bare.propose(tree.root), bare.veto(tree.root)]
    orders += [bare.withdraw(proof), bare.escape(ALICE, proof)]
    pool = [meta for order in orders for meta in order.accounts]

    for attempt in range(1500):
        order = rng.choice(orders)
        order = altered(order, data=mangle(rng, order.data))
        if attempt % 5 == 0 and len(order.data) < 400:
            order = Instruction(bare.program, order.data, rng.choices(pool, k=rng.randrange(9)))
        outcome = bare.send(order)
        assert outcome in (OK, TOKEN_INSUFFICIENT_FUNDS, *Reason), (attempt, outcome)
    state = bare.state()
    assert (state.paid, state.reserves, state.root) == (paid, state.deposited - paid, tree.root)
