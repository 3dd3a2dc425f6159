"""LiteSVM with the real System and Token programs, and the tokens that tests need."""

from solders.keypair import Keypair
from solders.litesvm import LiteSVM
from solders.pubkey import Pubkey
from solders.system_program import create_account
from solders.token.state import TokenAccount
from solders.transaction import Transaction
from solders.transaction_metadata import FailedTransactionMetadata
from spl.token import instructions as token
from spl.token.constants import ACCOUNT_LEN, MINT_LEN, TOKEN_PROGRAM_ID
from spl.token.models import FreezeAccountParams, InitializeAccountParams, InitializeMintParams, MintToParams

from piecework.protocol.keys import Key

SOL = 10**9


def new_svm():
    return LiteSVM().with_mainnet_features()


def pub(key):
    return Pubkey(key.public)


def set_time(svm, seconds, slot=None):
    clock = svm.get_clock()
    clock.slot = clock.slot if slot is None else slot
    clock.unix_timestamp = seconds
    svm.set_clock(clock)


def signed(instructions, signers, blockhash):
    """The first signer pays."""
    pairs = [Keypair.from_seed(key.seed) for key in dict.fromkeys(signers)]
    return Transaction.new_signed_with_payer(instructions, pub(signers[0]), pairs, blockhash)


def run(svm, instructions, *signers):
    svm.expire_blockhash()
    result = svm.send_transaction(signed(instructions, signers, svm.latest_blockhash()))
    assert not isinstance(result, FailedTransactionMetadata), result


class Mint:
    """A token, made and handed out by the Token program itself."""

    def __init__(self, svm, decimals=6, program=TOKEN_PROGRAM_ID):
        self.svm, self.program, self.authority, key = svm, program, Key.generate(), Key.generate()
        self.key, self.address, authority = pub(key), key.address, pub(self.authority)
        svm.airdrop(authority, 100 * SOL)
        rent = svm.minimum_balance_for_rent_exemption(MINT_LEN)
        space = {"from_pubkey": authority, "to_pubkey": self.key, "lamports": rent, "space": MINT_LEN, "owner": program}
        start = InitializeMintParams(
            decimals=decimals, program_id=program, mint=self.key, mint_authority=authority, freeze_authority=authority
        )
        run(svm, [create_account(space), token.initialize_mint(start)], self.authority, key)

    def account_of(self, owner):
        return token.get_associated_token_address(owner, self.key, self.program)

    def give(self, owner, amount):
        """Mint into the owner's associated token account, and return that."""
        authority, account = pub(self.authority), self.account_of(owner)
        opening = token.create_idempotent_associated_token_account(authority, owner, self.key, self.program)
        minting = MintToParams(
            program_id=self.program, mint=self.key, dest=account, mint_authority=authority, amount=amount
        )
        run(self.svm, [opening, token.mint_to(minting)], self.authority)
        return account

    def open_side_account(self, owner):
        """A token account in the owner's name, which takes no signature of the owner's."""
        key, rent = Key.generate(), self.svm.minimum_balance_for_rent_exemption(ACCOUNT_LEN)
        paying = {"from_pubkey": pub(self.authority), "to_pubkey": pub(key), "lamports": rent}
        creation = create_account(paying | {"space": ACCOUNT_LEN, "owner": self.program})
        start = InitializeAccountParams(program_id=self.program, account=pub(key), mint=self.key, owner=owner)
        run(self.svm, [creation, token.initialize_account(start)], self.authority, key)
        return pub(key)

    def freeze(self, account):
        order = FreezeAccountParams(
            program_id=self.program, account=account, mint=self.key, authority=pub(self.authority)
        )
        run(self.svm, [token.freeze_account(order)], self.authority)

    def balance(self, owner):
        return held(self.svm, self.account_of(owner))


def held(svm, token_account):
    account = svm.get_account(token_account)
    return TokenAccount.from_bytes(account.data).amount if account else 0
