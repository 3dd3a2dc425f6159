"""The vault program's six instructions, as in vault/vault.c."""

import struct
from collections.abc import Iterable
from enum import IntEnum

from solders.instruction import AccountMeta, Instruction
from solders.pubkey import Pubkey
from solders.system_program import ID as SYSTEM_PROGRAM
from spl.token.constants import TOKEN_PROGRAM_ID

from piecework.solana.accounts import Addresses, Terms
from piecework.solana.tree import Proof, Root


class Tag(IntEnum):
    INITIALIZE = 0
    DEPOSIT = 1
    PROPOSE = 2
    VETO = 3
    WITHDRAW = 4
    ESCAPE = 5


def account(key: Pubkey, *, signs: bool = False, changes: bool = False) -> AccountMeta:
    return AccountMeta(key, is_signer=signs, is_writable=changes)


def initialize(at: Addresses, payer: Pubkey, terms: Terms) -> Instruction:
    accounts = [
        account(payer, signs=True, changes=True),
        account(at.vault, changes=True),
        account(at.reserve, changes=True),
        *map(account, (at.mint, TOKEN_PROGRAM_ID, SYSTEM_PROGRAM)),
    ]
    return _call(at, Tag.INITIALIZE, terms.pack(), accounts)


def deposit(at: Addresses, holder: Pubkey, source: Pubkey, amount: int, deposited_before: int) -> Instruction:
    return _call(at, Tag.DEPOSIT, struct.pack("<QQ", amount, deposited_before), _transfer(at, holder, source))


def propose(at: Addresses, witnesses: Iterable[Pubkey], root: Root) -> Instruction:
    signers = [account(witness, signs=True) for witness in witnesses]
    return _call(at, Tag.PROPOSE, root.pack(), [account(at.vault, changes=True), *signers])


def veto(at: Addresses, witness: Pubkey, root: Root) -> Instruction:
    return _call(at, Tag.VETO, root.pack(), [account(at.vault, changes=True), account(witness, signs=True)])


def withdraw(at: Addresses, holder: Pubkey, destination: Pubkey, proof: Proof) -> Instruction:
    return _call(at, Tag.WITHDRAW, proof.pack(), _transfer(at, holder, destination))


def escape(at: Addresses, holder: Pubkey, destination: Pubkey, proof: Proof) -> Instruction:
    return _call(at, Tag.ESCAPE, proof.pack(), _transfer(at, holder, destination))


def _transfer(at: Addresses, holder: Pubkey, tokens: Pubkey) -> list[AccountMeta]:
    return [
        account(holder, signs=True, changes=True),
        *(account(key, changes=True) for key in (at.vault, at.receipt(holder), at.reserve, tokens)),
        account(TOKEN_PROGRAM_ID),
        account(SYSTEM_PROGRAM),
    ]


def _call(at: Addresses, tag: Tag, arguments: bytes, accounts: list[AccountMeta]) -> Instruction:
    return Instruction(at.program, bytes([tag]) + arguments, accounts)
