"""Putting a transaction together, with its priority fee, and saying why one failed."""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from solders.compute_budget import set_compute_unit_limit, set_compute_unit_price
from solders.hash import Hash
from solders.instruction import Instruction
from solders.message import Message
from solders.pubkey import Pubkey
from solders.signature import Signature
from solders.transaction import Transaction

from piecework.solana.errors import Reason, TransactionFailed, VaultError, VaultRefused

MAX_TRANSACTION_BYTES: Final = 1232
SIGNATURE_LAMPORTS: Final = 5_000
_MICRO: Final = 10**6


class Fee(NamedTuple):
    """A priority fee. Leaders rank by its price per compute unit, so a tight limit makes it go further."""

    lamports: int
    compute_units: int


# What a transaction offers, attempt by attempt, for as long as it expires without landing.
USUAL_FEES: Final = tuple(Fee(lamports, 200_000) for lamports in (0, 5_000, 50_000))
PROPOSAL_FEES: Final = tuple(Fee(lamports, 20_000) for lamports in (0, 5_000, 50_000))
VETO_FEES: Final = tuple(Fee(lamports, 5_000) for lamports in (5_000, 50_000, 500_000))


def compose(instructions: Sequence[Instruction], payer: Pubkey, blockhash: Hash, fee: Fee) -> Message:
    """The message to sign. The very deepest proofs leave no room for a priority fee, and go without."""
    if fee.lamports:
        price = set_compute_unit_price(fee.lamports * _MICRO // fee.compute_units)
        budget = [set_compute_unit_limit(fee.compute_units), price]
        message = Message.new_with_blockhash([*budget, *instructions], payer, blockhash)
        if len(bytes(Transaction.new_unsigned(message))) <= MAX_TRANSACTION_BYTES:
            return message
    return Message.new_with_blockhash(instructions, payer, blockhash)


def assemble(message: Message, signatures: Mapping[str, bytes]) -> Transaction:
    """The transaction, given each signer's signature by its address."""
    signers = [str(key) for key in message.signer_keys()]
    transaction = Transaction.populate(message, [Signature(signatures[signer]) for signer in signers])
    if (size := len(bytes(transaction))) > MAX_TRANSACTION_BYTES:
        raise TransactionFailed(f"the transaction has {size} bytes, and a cluster takes {MAX_TRANSACTION_BYTES}.")
    return transaction


def explain(transaction: Transaction, error: object, logs: Sequence[str]) -> VaultError:
    """`error` is the runtime's, in the JSON form that a node gives."""
    lacks_sol = any("insufficient lamports" in line for line in logs)
    match error:
        case {"InstructionError": [_, {"Custom": int(code)}]} if min(Reason) <= code <= max(Reason):
            return VaultRefused(Reason(code))
        case "AccountNotFound" | "InsufficientFundsForFee" | {"InsufficientFundsForRent": _}:
            lacks_sol = True
    if lacks_sol:
        payer = transaction.message.account_keys[0]
        return TransactionFailed(f"{payer} has too little SOL for the fee and the rent. Send it some and try again.")
    return TransactionFailed(f"the transaction failed, and no token moved: {error}. Its log ends: {logs[-4:]}")
