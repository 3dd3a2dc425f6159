"""What can go wrong between a client and the vault."""

from enum import IntEnum
from typing import Self

from piecework.protocol.errors import PieceworkError


class Reason(IntEnum):
    """The program's error codes, as in vault/state.h."""

    explanation: str

    def __new__(cls, code: int, explanation: str = "") -> Self:
        reason = int.__new__(cls, code)
        reason._value_, reason.explanation = code, explanation
        return reason

    BAD_INSTRUCTION = 6000, "the instruction's data or its number of accounts is wrong."
    BAD_TERMS = 6001, "the witnesses, the threshold or the times are out of bounds."
    MISSING_SIGNATURE = 6002, "the holder or payer has not signed."
    WRONG_ACCOUNT = 6003, "an account is not the one that belongs in its place."
    WRONG_MINT = 6004, "the token is not the vault's, or not a classic SPL token. Token-2022 is not supported."
    WRONG_OWNER = 6005, "the token account belongs to somebody else. Name one of the holder's own."
    ALREADY_INITIALIZED = 6006, "a vault with these terms exists already."
    FROZEN = 6007, "it is frozen for good, because no root took effect in time. Holders get out by escaping."
    NOT_FROZEN = 6008, "it is not frozen, so nobody can escape. Withdraw through the market."
    TOO_FEW_WITNESSES = 6009, "too few of its witnesses have signed. A root needs the threshold, and a veto one."
    ROOT_PENDING = 6010, "another root is pending. Wait until it takes effect, or veto it."
    STALE_ROOT = 6011, "the root is for an earlier log position than the root in effect."
    NOT_PENDING = 6012, "that root is not pending: it has taken effect, was dropped or was never proposed."
    BAD_PROOF = 6013, "the proof is not this holder's under the root in effect. Get the leaves of that root."
    NOTHING_OWED = 6014, "it has paid all that the root in effect owes this holder."
    STALE_DEPOSIT = 6015, "another deposit by this holder landed first. Check the balance before depositing again."
    OVERFLOW = 6016, "a total would pass 2^64 - 1 base units."


class VaultError(PieceworkError):
    """The base of the errors of a market on a chain."""


class VaultRefused(VaultError):
    """The vault program said no, and no token moved."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"the vault refused: {self.reason.explanation}"


class TransactionFailed(VaultError):
    """A transaction failed outside the vault program, or expired. It has had no effect and never will."""


class TransactionExpired(TransactionFailed):
    """No block took the transaction while its blockhash was good."""


class ChainUnavailable(VaultError):
    """The RPC node gave no usable answer. A transaction that was under way may still land."""


class TransactionForgotten(ChainUnavailable):
    """The transaction can no longer land, and the nodes no longer know whether it did."""


class UnsafeVault(VaultError):
    """The cluster, the program or the vault is not one to trust with tokens."""


class BadLeaves(VaultError):
    """Leaves or a proof are malformed, or do not give the root that they name."""
