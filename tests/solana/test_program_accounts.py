"""The compiled program against missing signers and substituted accounts."""

import struct

import pytest
from msgspec.structs import replace
from solders.account import Account
from solders.instruction import AccountMeta, Instruction
from solders.pubkey import Pubkey
from solders.rent import Rent
from solders.sysvar import CLOCK
from spl.token.constants import TOKEN_2022_PROGRAM_ID

from piecework.solana.errors import Reason
from piecework.solana.tree import Balance, Tree
from tests.solana.bench import ALICE, BOB, CAROL, ESCAPE, FUNDS, OK, PAYER, Bench, altered, tree_of
from tests.solana.svm import SOL, Mint, pub

NAMES = ["initialize", "deposit", "propose", "veto", "withdraw", "escape"]
TRANSFERS = ["deposit", "withdraw", "escape"]
SIGNER, VAULT, RECEIPT, RESERVE, TOKENS = range(5)
TREE = tree_of({ALICE: (100, 40, 60), BOB: (100, 40, 60)})


def ready(name):
    """A bench, an instruction that would succeed on it, and the addresses of a second vault of the same token."""
    bench = Bench()
    terms, other = bench.terms, bench.at
    for holder in ALICE, BOB:
        bench.do(bench.deposit(holder, 100))
    bench.use(replace(terms, market=b"2" * 32))
    if name == "initialize":
        return bench, altered(bench.initialize(), SIGNER, pubkey=pub(ALICE)), other
    bench.do(bench.initialize())
    for holder in ALICE, BOB:
        bench.do(bench.deposit(holder, 100))
    bench.settle(TREE.root)
    if name == "veto":
        bench.do(bench.propose(TREE.root))
    if name == "escape":
        bench.wait(ESCAPE)
    orders = {
        "deposit": bench.deposit(ALICE, 5),
        "propose": bench.propose(TREE.root),
        "veto": bench.veto(TREE.root),
        "withdraw": bench.withdraw(TREE.prove(ALICE.address)),
        "escape": bench.escape(ALICE, TREE.prove(ALICE.address)),
    }
    return bench, orders[name], other


def copy_of(bench, key, owner=None):
    """The same bytes at another address."""
    account, address = bench.svm.get_account(key), Pubkey.new_unique()
    bench.svm.set_account(address, Account(SOL, account.data, owner or account.owner))
    return address


@pytest.mark.parametrize("name", NAMES)
def test_every_signature_is_needed(name):
    bench, order, _ = ready(name)
    expected = Reason.TOO_FEW_WITNESSES if name in ("propose", "veto") else Reason.MISSING_SIGNATURE
    outcomes = {bench.send(altered(order, at, is_signer=False)) for at, m in enumerate(order.accounts) if m.is_signer}
    assert outcomes == {expected}
    assert bench.send(order) == OK


@pytest.mark.parametrize("name", NAMES)
def test_no_account_can_be_replaced_by_any_other(name):
    bench, order, other = ready(name)
    foreign, modern = Mint(bench.svm), Mint(bench.svm, program=TOKEN_2022_PROGRAM_ID)
    blank = Pubkey.new_unique()
    bench.svm.set_account(blank, Account(SOL, bytes(len(bench.svm.get_account(other.vault).data)), bench.program))
    own = [meta.pubkey for meta in order.accounts]
    candidates = {
        *own,
        *(copy_of(bench, key, Pubkey.new_unique()) for key in own if bench.svm.get_account(key)),
        *(other.vault, other.reserve, other.receipt(pub(ALICE)), bench.at.receipt(pub(BOB))),
        *(bench.at.receipt(pub(CAROL)), bench.mint.account_of(pub(BOB)), bench.mint.key),
        *(foreign.key, foreign.give(pub(ALICE), 50), foreign.give(bench.at.reserve, 50)),
        *(modern.key, modern.give(pub(ALICE), 50), bench.mint.give(bench.at.reserve, 500)),
        *(blank, Pubkey.new_unique(), bench.program, TOKEN_2022_PROGRAM_ID, CLOCK),
    }
    if name == "propose":
        # It has the same witnesses, who may well propose a root for it.
        candidates.remove(other.vault)
    for at, meta in enumerate(order.accounts):
        for candidate in candidates - {meta.pubkey}:
            outcome = bench.send(altered(order, at, pubkey=candidate, is_signer=False))
            assert isinstance(outcome, Reason), (at, candidate, outcome)
    assert bench.send(order) == OK


@pytest.mark.parametrize("name", NAMES)
def test_accounts_must_be_writable_and_all_there(name):
    bench, order, _ = ready(name)
    for at, meta in enumerate(order.accounts):
        if meta.is_writable and not meta.is_signer:
            assert bench.send(altered(order, at, is_writable=False)) == Reason.WRONG_ACCOUNT
        assert isinstance(bench.send(Instruction(bench.program, order.data, order.accounts[:at])), Reason)
    crowd = order.accounts + [AccountMeta(CLOCK, False, False)] * (11 - len(order.accounts))
    assert bench.send(Instruction(bench.program, order.data, crowd)) == Reason.BAD_INSTRUCTION


@pytest.mark.parametrize("name", TRANSFERS)
def test_tokens_move_only_to_and_from_the_owners_account_of_the_vaults_mint(name):
    bench, order, _ = ready(name)
    foreign = Mint(bench.svm).give(pub(ALICE), 50)
    assert bench.send(altered(order, TOKENS, pubkey=foreign)) == Reason.WRONG_MINT
    bobs = altered(order, TOKENS, pubkey=bench.mint.account_of(pub(BOB)))
    assert bench.send(bobs) == Reason.WRONG_OWNER
    assert bench.send(altered(order, SIGNER, pubkey=pub(BOB))) == (OK if name == "withdraw" else Reason.WRONG_OWNER)
    assert bench.send(altered(bobs, SIGNER, pubkey=pub(BOB))) in (Reason.WRONG_OWNER, Reason.WRONG_ACCOUNT)
    assert bench.tokens(BOB) == FUNDS - 200


@pytest.mark.parametrize("name", TRANSFERS)
def test_copies_that_even_have_the_right_owner_are_refused(name):
    """Only other code under the program's address could have written them, before the program was made final."""
    bench, order, _ = ready(name)
    for place in VAULT, RECEIPT, RESERVE:
        copy = copy_of(bench, order.accounts[place].pubkey)
        assert bench.send(altered(order, place, pubkey=copy)) == Reason.WRONG_ACCOUNT
    bench.svm.set_account(bench.at.receipt(pub(ALICE)), bench.svm.get_account(bench.at.receipt(pub(BOB))))
    assert bench.send(order) == Reason.WRONG_ACCOUNT


def test_the_reserve_cannot_be_paid_from_itself(bench):
    bench.do(bench.deposit(ALICE, 100))
    tree = Tree([Balance(str(bench.at.reserve), withdrawn=50)])
    bench.settle(tree.root)
    order = bench.withdraw(tree.prove(str(bench.at.reserve)), signer=PAYER)
    assert bench.send(altered(order, TOKENS, pubkey=bench.at.reserve)) == Reason.WRONG_ACCOUNT


def test_only_a_classic_mint_makes_a_vault():
    bench = Bench(initialize=False)
    modern = Mint(bench.svm, program=TOKEN_2022_PROGRAM_ID)
    for mint in modern.key, bench.mint.account_of(pub(ALICE)), Pubkey.new_unique():
        bench.use(replace(bench.terms, mint=str(mint)))
        assert bench.send(bench.initialize()) == Reason.WRONG_MINT
        assert bench.send(altered(bench.initialize(), 4, pubkey=TOKEN_2022_PROGRAM_ID)) == Reason.WRONG_ACCOUNT


@pytest.mark.parametrize("lamports", [890_880, SOL])
def test_lamports_sent_ahead_block_no_address(lamports):
    bench = Bench(initialize=False)
    for address in bench.at.vault, bench.at.reserve, bench.at.receipt(pub(ALICE)):
        bench.svm.airdrop(address, lamports)
        assert bench.svm.get_balance(address) == lamports
    bench.do(bench.initialize())
    bench.do(bench.deposit(ALICE, 7))
    assert bench.receipt(ALICE).deposited == bench.state().reserves == 7


@pytest.mark.parametrize(("rate", "years"), [(3480, 2.0), (6960, 1.0)])
def test_new_accounts_get_exactly_their_rent(rate, years):
    bench = Bench(initialize=False)
    bench.svm.set_rent(Rent.from_bytes(struct.pack("<QdB", rate, years, 50)))
    bench.do(bench.initialize())
    bench.do(bench.deposit(ALICE, 7))
    for address in bench.at.vault, bench.at.reserve, bench.at.receipt(pub(ALICE)):
        account = bench.svm.get_account(address)
        assert account.lamports == (128 + len(account.data)) * 6960


@pytest.mark.parametrize("name", NAMES)
def test_lengths_are_exact(name):
    bench, order, _ = ready(name)
    for data in b"", order.data[:-1], order.data + b"\0", order.data[:57], b"\6" + order.data[1:]:
        if data != order.data:
            assert bench.send(altered(order, data=data)) == Reason.BAD_INSTRUCTION, data
    assert bench.send(Instruction(bench.program, order.data, [])) == Reason.BAD_INSTRUCTION
    if name != "propose":
        spare = [*order.accounts, AccountMeta(CLOCK, False, False)]
        assert bench.send(Instruction(bench.program, order.data, spare)) == Reason.BAD_INSTRUCTION


def test_a_proof_deeper_than_the_limit_is_not_read(bench):
    order = bench.withdraw(TREE.prove(ALICE.address))
    # Repeating an account makes room for a 25th hash.
    accounts = [order.accounts[SIGNER]] * len(order.accounts)
    too_deep = Instruction(bench.program, order.data[:89] + bytes(25 * 32), accounts)
    assert bench.send(too_deep, payer=ALICE) == Reason.BAD_INSTRUCTION


@pytest.mark.parametrize(
    ("place", "damage"),
    [
        *((place, lambda data: data + bytes(8)) for place in (VAULT, RECEIPT, TOKENS)),
        *((place, lambda data: bytes(8) + data[8:]) for place in (VAULT, RECEIPT)),
        (RECEIPT, lambda data: data[:8] + bytes(32) + data[40:]),
    ],
)
def test_an_account_of_another_size_kind_or_vault_is_refused(place, damage):
    bench, order, _ = ready("withdraw")
    key = order.accounts[place].pubkey
    account = bench.svm.get_account(key)
    bench.svm.set_account(key, Account(SOL, damage(account.data), account.owner))
    assert bench.send(order) == Reason.WRONG_ACCOUNT
