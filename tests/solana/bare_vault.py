"""One vault in a bare LiteSVM, driven instruction by instruction."""

import json
from hashlib import sha256

from solders.instruction import AccountMeta, Instruction
from solders.pubkey import Pubkey
from solders.transaction_metadata import FailedTransactionMetadata

from piecework.protocol.keys import Key
from piecework.solana import instructions
from piecework.solana.accounts import Addresses, Receipt, Terms, VaultState
from piecework.solana.clock import SLOTS_PER_S, Moment
from piecework.solana.errors import Reason
from piecework.solana.program import program_bytes
from piecework.solana.transactions import MAX_TRANSACTION_BYTES
from piecework.solana.tree import Balance, Leaf, Proof, Root, Tree
from tests.solana.svm import SOL, Mint, held, new_svm, pub, set_time, signed

START, DELAY, ESCAPE = 1_800_000_000, 60, 1000
FUNDS = 1000
OK = "ok"
TOKEN_INSUFFICIENT_FUNDS, TOKEN_ACCOUNT_FROZEN = 1, 17


def keys(name, count):
    """The same keys every time, in the order of their bytes."""
    return sorted((Key(sha256(f"{name} {n}".encode()).digest()) for n in range(count)), key=lambda key: key.public)


HOLDERS = ALICE, BOB, CAROL, DAVE, ERIN = keys("holder", 5)
WITNESSES = keys("witness", 3)
(PAYER,) = keys("payer", 1)


def tree_of(balances, position=1):
    """`balances` maps keys to (credited, withdrawn, exit_value)."""
    return Tree([Balance(key.address, *amounts) for key, amounts in balances.items()], position=position)


def deep_proof(key, amounts, depth):
    """A proof as a tree of 2^depth leaves would give it."""
    leaf = Leaf(Balance(key.address, *amounts), key.address)
    path = tuple(sha256(bytes([level])).digest() for level in range(depth))
    digest = sha256(b"\0" + leaf.pack()).digest()
    for sibling in path:
        digest = sha256(b"\1" + b"".join(sorted([digest, sibling]))).digest()
    return Proof(key.address, Root(digest, bytes(32), 1), leaf, path)


def altered(order, place=None, *, data=None, **changes):
    """`order` with other data, or with another pubkey, is_signer or is_writable for the account at `place`."""
    accounts = list(order.accounts)
    if place is not None:
        was = {name: getattr(accounts[place], name) for name in ("pubkey", "is_signer", "is_writable")}
        accounts[place] = AccountMeta(**was | changes)
    return Instruction(order.program_id, order.data if data is None else data, accounts)


class BareVault:
    def __init__(self, *, witnesses=WITNESSES, threshold=2, funds=FUNDS, initialize=True):
        self.svm, self.program, self.witnesses = new_svm(), Pubkey.new_unique(), witnesses
        self.svm.add_program(self.program, program_bytes())
        self.keys = {pub(key): key for key in (PAYER, *HOLDERS, *witnesses)}
        self.now, self.slot = START, self.svm.get_clock().slot + 10 * ESCAPE
        self.wait(0)
        self.mint = Mint(self.svm)
        for key in self.keys:
            self.svm.airdrop(key, SOL)
        for holder in HOLDERS:
            self.mint.give(pub(holder), funds)
        self.use(
            Terms(
                market=bytes(32),
                mint=self.mint.address,
                witnesses=tuple(key.address for key in witnesses),
                threshold=threshold,
                veto_delay_s=DELAY,
                escape_after_s=ESCAPE,
            )
        )
        if initialize:
            self.do(self.initialize())

    def use(self, terms):
        self.terms, self.at = terms, Addresses(str(self.program), terms)

    def wait(self, seconds, slots=None):
        """By default, with just as many slots as the program asks for."""
        self.now += seconds
        self.slot += seconds * SLOTS_PER_S if slots is None else slots
        set_time(self.svm, self.now, self.slot)

    def send(self, *orders, payer=PAYER):
        """OK, a Reason, another program's error code or the runtime's error. Whoever is asked to sign does."""
        signers = [self.keys[meta.pubkey] for order in orders for meta in order.accounts if meta.is_signer]
        self.svm.expire_blockhash()
        transaction = signed(orders, [payer, *signers], self.svm.latest_blockhash())
        self.size = len(bytes(transaction))
        assert self.size <= MAX_TRANSACTION_BYTES
        self.result = self.svm.send_transaction(transaction)
        if not isinstance(self.result, FailedTransactionMetadata):
            return OK
        match json.loads(self.result.to_json())["err"]:
            case {"InstructionError": [_, {"Custom": code}]}:
                return Reason(code) if code >= min(Reason) else code
            case error:
                return error

    def do(self, *orders, **options):
        assert self.send(*orders, **options) == OK, self.result

    def initialize(self):
        return instructions.initialize(self.at, pub(PAYER), self.terms)

    def deposit(self, holder, amount, before=None):
        before = self.receipt(holder).deposited if before is None else before
        return instructions.deposit(self.at, pub(holder), self.mint.account_of(pub(holder)), amount, before)

    def propose(self, root, signers=None):
        signers = self.witnesses[: self.terms.threshold] if signers is None else signers
        return instructions.propose(self.at, map(pub, signers), root)

    def veto(self, root, signer=WITNESSES[-1]):
        return instructions.veto(self.at, pub(signer), root)

    def withdraw(self, proof):
        owner = Pubkey.from_string(proof.owner)
        return instructions.withdraw(self.at, owner, self.mint.account_of(owner), proof)

    def escape(self, holder, proof):
        return instructions.escape(self.at, pub(holder), self.mint.account_of(pub(holder)), proof)

    def settle(self, root):
        self.do(self.propose(root))
        self.wait(DELAY)

    def state(self):
        data = self.svm.get_account(self.at.vault).data
        return VaultState.unpack(data, now=Moment(self.now, self.slot), reserves=held(self.svm, self.at.reserve))

    def receipt(self, holder):
        account = self.svm.get_account(self.at.receipt(pub(holder)))
        return Receipt.unpack(account.data) if account and account.data else Receipt(holder.address)

    def tokens(self, holder):
        return self.mint.balance(pub(holder))
