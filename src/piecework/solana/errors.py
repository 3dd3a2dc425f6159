"""What can go wrong between a client and the vault."""

from enum import IntEnum, auto

from piecework.protocol.errors import PieceworkError


class Reason(IntEnum):
    """The program's error codes, as in vault/state.h."""

    BAD_INSTRUCTION = 6000
    BAD_TERMS = auto()
    MISSING_SIGNATURE = auto()
    WRONG_ACCOUNT = auto()
    WRONG_MINT = auto()
    WRONG_OWNER = auto()
    ALREADY_INITIALIZED = auto()
    FROZEN = auto()
    NOT_FROZEN = auto()
    TOO_FEW_WITNESSES = auto()
    ROOT_PENDING = auto()
    STALE_ROOT = auto()
    NOT_PENDING = auto()
    BAD_PROOF = auto()
    NOTHING_OWED = auto()
    STALE_DEPOSIT = auto()
    OVERFLOW = auto()


_EXPLANATIONS = {
    Reason.BAD_INSTRUCTION: "the instruction's data or its number of accounts is wrong.",
    Reason.BAD_TERMS: "the witnesses, the threshold or the times are out of bounds.",
    Reason.MISSING_SIGNATURE: "the holder or payer has not signed.",
    Reason.WRONG_ACCOUNT: "an account is not the one that belongs in its place.",
    Reason.WRONG_MINT: "the token is not the vault's, or not a classic SPL token. Token-2022 is not supported.",
    Reason.WRONG_OWNER: "the token account belongs to somebody else. Name one of the holder's own.",
    Reason.ALREADY_INITIALIZED: "a vault with these terms exists already.",
    Reason.FROZEN: "it is frozen for good, because no root took effect in time. Holders get out by escaping.",
    Reason.NOT_FROZEN: "it is not frozen, so nobody can escape. Withdraw through the market.",
    Reason.TOO_FEW_WITNESSES: "too few of its witnesses have signed. A root needs the threshold, and a veto one.",
    Reason.ROOT_PENDING: "another root is pending. Wait until it takes effect, or veto it.",
    Reason.STALE_ROOT: "the root is for an earlier log position than the root in effect.",
    Reason.NOT_PENDING: "that root is not pending: it has taken effect, was dropped or was never proposed.",
    Reason.BAD_PROOF: "the proof is not this holder's under the root in effect. Get the leaves of that root.",
    Reason.NOTHING_OWED: "it has paid all that the root in effect owes this holder.",
    Reason.STALE_DEPOSIT: "another deposit by this holder landed first. Check the balance before depositing again.",
    Reason.OVERFLOW: "a total would pass 2^64 - 1 base units.",
}


class VaultError(PieceworkError):
    """The base of the errors of a market on a chain."""


class VaultRefused(VaultError):
    """The vault program said no, and no token moved."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"the vault refused: {_EXPLANATIONS[self.reason]}"


class TransactionFailed(VaultError):
    """A transaction failed outside the vault program, or expired. It has had no effect and never will."""


class ChainUnavailable(VaultError):
    """The RPC node gave no usable answer. A transaction that was under way may still land."""


class UnsafeVault(VaultError):
    """The cluster, the program or the vault is not one to trust with tokens."""


class BadLeaves(VaultError):
    """Leaves or a proof are malformed, or do not give the root that they name."""
