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
from tests.solana.bare_vault import ALICE, BOB, CAROL, ESCAPE, FUNDS, OK, BareVault, altered, tree_of
from tests.solana.svm import SOL, Mint, pub

NAMES = ["initialize", "deposit", "propose", "veto", "withdraw", "escape"]
TRANSFERS = ["deposit", "withdraw", "escape"]
SIGNER, VAULT, RECEIPT, RESERVE, TOKENS = range(5)
TREE = tree_of({ALICE: (100, 40, 60), BOB: (100, 40, 60)})


def ready(name):
    """A vault, an instruction that would succeed on it, and the addresses of a second vault of the same token."""
    bare = BareVault()
    terms, other = bare.terms, bare.at
    for holder in ALICE, BOB:
        bare.do(bare.deposit(holder, 100))
    bare.use(replace(terms, market=b"2" * 32))
    if name == "initialize":
        return bare, altered(bare.initialize(), SIGNER, pubkey=pub(ALICE)), other
    bare.do(bare.initialize())
    for holder in ALICE, BOB:
        bare.do(bare.deposit(holder, 100))
    bare.settle(TREE.root)
    if name == "veto":
        bare.do(bare.propose(TREE.root))
    if name == "escape":
        bare.wait(ESCAPE)
    orders = {
        "deposit": bare.deposit(ALICE, 5),
        "propose": bare.propose(TREE.root),
        "veto": bare.veto(TREE.root),
        "withdraw": bare.withdraw(TREE.prove(ALICE.address)),
        "escape": bare.escape(ALICE, TREE.prove(ALICE.address)),
    }
    return bare, orders[name], other


def copy_of(bare, key, owner=None):
    """The same bytes at another address."""
    account, address = bare.svm.get_account(key), Pubkey.new_unique()
    bare.svm.set_account(address, Account(SOL, account.data, owner or account.owner))
    return address


@pytest.mark.parametrize("name", NAMES)
def test_every_signature_is_needed(name):
    bare, order, _ = ready(name)
    expected = Reason.TOO_FEW_WITNESSES if name in ("propose", "veto") else Reason.MISSING_SIGNATURE
    outcomes = {bare.send(altered(order, at, is_signer=False)) for at, m in enumerate(order.accounts) if m.is_signer}
    assert outcomes == {expected}
    assert bare.send(order) == OK


@pytest.mark.parametrize("name", NAMES)
def test_no_account_can_be_replaced_by_any_other(name):
    bare, order, other = ready(name)
    foreign, modern = Mint(bare.svm), Mint(bare.svm, program=TOKEN_2022_PROGRAM_ID)
    blank = Pubkey.new_unique()
    bare.svm.set_account(blank, Account(SOL, bytes(len(bare.svm.get_account(other.vault).data)), bare.program))
    own = [meta.pubkey for meta in order.accounts]
    candidates = {
        *own,
        *(copy_of(bare, key, Pubkey.new_unique()) for key in own if bare.svm.get_account(key)),
        *(other.vault, other.reserve, other.receipt(pub(ALICE)), bare.at.receipt(pub(BOB))),
        *(bare.at.receipt(pub(CAROL)), bare.mint.account_of(pub(BOB)), bare.mint.key),
        *(foreign.key, foreign.give(pub(ALICE), 50), foreign.give(bare.at.reserve, 50)),
        *(modern.key, modern.give(pub(ALICE), 50), bare.mint.give(bare.at.reserve, 500)),
        *(blank, Pubkey.new_unique(), bare.program, TOKEN_2022_PROGRAM_ID, CLOCK),
    }
    if name == "propose":
        # It has the same witnesses, who may well propose a root for it.
        candidates.remove(other.vault)
    for at, meta in enumerate(order.accounts):
        for candidate in candidates - {meta.pubkey}:
            outcome = bare.send(altered(order, at, pubkey=candidate, is_signer=False))
            assert isinstance(outcome, Reason), (at, candidate, outcome)
    assert bare.send(order) == OK


@pytest.mark.parametrize("name", NAMES)
def test_accounts_must_be_writable_and_all_there(name):
    bare, order, _ = ready(name)
    for at, meta in enumerate(order.accounts):
        if meta.is_writable and not meta.is_signer:
            assert bare.send(altered(order, at, is_writable=False)) == Reason.WRONG_ACCOUNT
        assert isinstance(bare.send(Instruction(bare.program, order.data, order.accounts[:at])), Reason)
    crowd = order.accounts + [AccountMeta(CLOCK, False, False)] * (11 - len(order.accounts))
    assert bare.send(Instruction(bare.program, order.data, crowd)) == Reason.BAD_INSTRUCTION


@pytest.mark.parametrize("name", TRANSFERS)
def test_tokens_move_only_to_and_from_the_owners_account_of_the_vaults_mint(name):
    bare, order, _ = ready(name)
    foreign = Mint(bare.svm).give(pub(ALICE), 50)
    assert bare.send(altered(order, TOKENS, pubkey=foreign)) == Reason.WRONG_MINT
    bobs = altered(order, TOKENS, pubkey=bare.mint.account_of(pub(BOB)))
    assert bare.send(bobs) == Reason.WRONG_OWNER
    assert bare.send(altered(order, SIGNER, pubkey=pub(BOB))) == Reason.WRONG_OWNER
    assert bare.send(altered(bobs, SIGNER, pubkey=pub(BOB))) in (Reason.WRONG_OWNER, Reason.WRONG_ACCOUNT)
    assert bare.tokens(BOB) == FUNDS - 200


@pytest.mark.parametrize("name", TRANSFERS)
def test_copies_that_even_have_the_right_owner_are_refused(name):
    """Only other code under the program's address could have written them, before the program was made final."""
    bare, order, _ = ready(name)
    for place in VAULT, RECEIPT, RESERVE:
        copy = copy_of(bare, order.accounts[place].pubkey)
        assert bare.send(altered(order, place, pubkey=copy)) == Reason.WRONG_ACCOUNT
    bare.svm.set_account(bare.at.receipt(pub(ALICE)), bare.svm.get_account(bare.at.receipt(pub(BOB))))
    assert bare.send(order) == Reason.WRONG_ACCOUNT


def test_the_reserve_cannot_be_paid_from_itself(bare):
    bare.do(bare.deposit(ALICE, 100))
    bare.settle(TREE.root)
    order = bare.withdraw(TREE.prove(ALICE.address))
    assert bare.send(altered(order, TOKENS, pubkey=bare.at.reserve)) == Reason.WRONG_ACCOUNT


def test_only_a_classic_mint_makes_a_vault():
    bare = BareVault(initialize=False)
    modern = Mint(bare.svm, program=TOKEN_2022_PROGRAM_ID)
    for mint in modern.key, bare.mint.account_of(pub(ALICE)), Pubkey.new_unique():
        bare.use(replace(bare.terms, mint=str(mint)))
        assert bare.send(bare.initialize()) == Reason.WRONG_MINT
        assert bare.send(altered(bare.initialize(), 4, pubkey=TOKEN_2022_PROGRAM_ID)) == Reason.WRONG_ACCOUNT


@pytest.mark.parametrize("lamports", [890_880, SOL])
def test_lamports_sent_ahead_block_no_address(lamports):
    bare = BareVault(initialize=False)
    for address in bare.at.vault, bare.at.reserve, bare.at.receipt(pub(ALICE)):
        bare.svm.airdrop(address, lamports)
        assert bare.svm.get_balance(address) == lamports
    bare.do(bare.initialize())
    bare.do(bare.deposit(ALICE, 7))
    assert bare.receipt(ALICE).deposited == bare.state().reserves == 7


@pytest.mark.parametrize(("rate", "years"), [(3480, 2.0), (6960, 1.0)])
def test_new_accounts_get_exactly_their_rent(rate, years):
    bare = BareVault(initialize=False)
    bare.svm.set_rent(Rent.from_bytes(struct.pack("<QdB", rate, years, 50)))
    bare.do(bare.initialize())
    bare.do(bare.deposit(ALICE, 7))
    for address in bare.at.vault, bare.at.reserve, bare.at.receipt(pub(ALICE)):
        account = bare.svm.get_account(address)
        assert account.lamports == (128 + len(account.data)) * 6960


@pytest.mark.parametrize("name", NAMES)
def test_lengths_are_exact(name):
    bare, order, _ = ready(name)
    for data in b"", order.data[:-1], order.data + b"\0", order.data[:57], b"\6" + order.data[1:]:
        if data != order.data:
            assert bare.send(altered(order, data=data)) == Reason.BAD_INSTRUCTION, data
    assert bare.send(Instruction(bare.program, order.data, [])) == Reason.BAD_INSTRUCTION
    if name != "propose":
        spare = [*order.accounts, AccountMeta(CLOCK, False, False)]
        assert bare.send(Instruction(bare.program, order.data, spare)) == Reason.BAD_INSTRUCTION


def test_a_proof_deeper_than_the_limit_is_not_read(bare):
    order = bare.withdraw(TREE.prove(ALICE.address))
    # Repeating an account makes room for a 25th hash.
    accounts = [order.accounts[SIGNER]] * len(order.accounts)
    too_deep = Instruction(bare.program, order.data[:89] + bytes(25 * 32), accounts)
    assert bare.send(too_deep, payer=ALICE) == Reason.BAD_INSTRUCTION


@pytest.mark.parametrize(
    ("place", "damage"),
    [
        *((place, lambda data: data + bytes(8)) for place in (VAULT, RECEIPT, TOKENS)),
        *((place, lambda data: bytes(8) + data[8:]) for place in (VAULT, RECEIPT)),
        (RECEIPT, lambda data: data[:8] + bytes(32) + data[40:]),
    ],
)
def test_an_account_of_another_size_kind_or_vault_is_refused(place, damage):
    bare, order, _ = ready("withdraw")
    key = order.accounts[place].pubkey
    account = bare.svm.get_account(key)
    bare.svm.set_account(key, Account(SOL, damage(account.data), account.owner))
    assert bare.send(order) == Reason.WRONG_ACCOUNT
