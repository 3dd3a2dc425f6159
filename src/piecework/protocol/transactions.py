"""Signed transactions: how instructions travel, and how they are checked on arrival.

A message is MessagePack, as the SDK sends it, or JSON, which any language can write.
"""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from hashlib import sha256
from typing import Annotated, Any, Final

import msgspec
from msgspec import Meta, Raw, Struct

from piecework.protocol.complaints import in_plain_words
from piecework.protocol.errors import Code, Refused
from piecework.protocol.fields import Address
from piecework.protocol.instructions import INSTRUCTIONS, Instruction
from piecework.protocol.json_form import from_json
from piecework.protocol.keys import Key, is_signed
from piecework.protocol.limits import MAX_INSTRUCTIONS, MAX_MESSAGE_BYTES, MAX_WAIT_MS

# The same keys sign Solana transactions. The prefix keeps one kind of signature from passing as the other.
SIGNING_PREFIX: Final = b"piecework transaction 1\n"
LASTING_NONCE: Final = "lasting:"
MALFORMED: Final = (msgspec.DecodeError, UnicodeError, RecursionError, OverflowError)

AnyInstruction: Any = reduce(operator.or_, INSTRUCTIONS.values())


class Message(Struct, forbid_unknown_fields=True):
    """What is signed. The instructions are decoded later, so that a malformed one fails alone."""

    market: Annotated[str, Meta(max_length=64)]
    signer: Address
    nonce: Annotated[str, Meta(max_length=64)]
    expires_ms: Annotated[int, Meta(ge=0, le=2**53)]
    instructions: Annotated[list[Raw], Meta(min_length=1, max_length=MAX_INSTRUCTIONS)]

    @property
    def lasts(self) -> bool:
        """Whether its signer has waived the expiry, so that a market can take it after any outage, but only once."""
        return self.expires_ms == 0 and self.nonce.startswith(LASTING_NONCE)


class Envelope(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A message, its signature and its attachments. With `wait_ms`, a lone claim waits for a job.

    With `records`, the receipt has the jobs and tasks that the instructions made or named.
    """

    message: bytes
    signature: bytes
    attachments: Annotated[list[bytes], Meta(max_length=MAX_INSTRUCTIONS)] = []
    wait_ms: Annotated[int, Meta(ge=0, le=MAX_WAIT_MS)] = 0
    records: bool = False


class Outcome(Struct, omit_defaults=True, frozen=True, gc=False):
    """What became of one instruction. With a `code`, it was refused. `existing` marks a repeated idempotency key."""

    job: int | None = None
    task: int | None = None
    jobs: list[int] | None = None
    existing: bool | None = None
    code: Code | None = None
    message: str | None = None

    @staticmethod
    def of(refusal: Refused) -> "Outcome":
        return Outcome(code=refusal.code, message=refusal.message)

    def accepted(self) -> "Outcome":
        """This outcome, unless it is a refusal, which is raised."""
        if self.code is not None:
            raise self.refusal()
        return self

    def refusal(self) -> Refused:
        assert self.code is not None
        return Refused(self.code, self.message or self.code)


DONE: Final = Outcome()


class _WellFormed(Struct):
    instructions: list[AnyInstruction]


_encode = msgspec.msgpack.Encoder().encode
_decode_instruction = msgspec.msgpack.Decoder(AnyInstruction).decode
_decode_well_formed = msgspec.msgpack.Decoder(_WellFormed).decode
_decode_message = msgspec.msgpack.Decoder(Message).decode
_decode_json_message = msgspec.json.Decoder(Message).decode
_decode_fields = msgspec.msgpack.Decoder(dict[str, Raw]).decode
_decode_json_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def transaction_id(message: bytes) -> bytes:
    return sha256(message).digest()


def sign(key: Key, market: str, expires_ms: int | None, instructions: Sequence[Instruction]) -> Envelope:
    """With no `expires_ms`, the transaction lasts."""
    nonce = (LASTING_NONCE if expires_ms is None else "") + os.urandom(12).hex()
    untyped: Any = instructions  # They encode to the same bytes as their raw forms would.
    message = _encode(Message(market, key.address, nonce, expires_ms or 0, untyped))
    return Envelope(message, key.sign(SIGNING_PREFIX + transaction_id(message)))


def read_message(message: bytes) -> Message:
    """The message, with no check of who signed it."""
    try:
        return _decode_json_message(message) if _is_json(message) else _decode_message(message)
    except MALFORMED as error:
        raise Refused("invalid", f"the message is malformed: {str(error)[:300]}") from None


def open_message(message: bytes, signature: bytes, market: str) -> Message:
    """The message, if its signer signed exactly these bytes for this market."""
    if len(message) > MAX_MESSAGE_BYTES:
        raise Refused("too_large", f"a message has at most 2 MiB, not {len(message):,} bytes. Send it in parts.")
    opened = read_message(message)
    if not is_signed(opened.signer, SIGNING_PREFIX + transaction_id(message), signature):
        raise Refused("bad_signature", f"{opened.signer} did not sign this message.")
    if opened.market != market:
        raise Refused("wrong_market", f"this is market {market}, and the message is for {opened.market!r}.")
    return opened


def read_instructions(message: bytes, opened: Message) -> list[Instruction | Outcome]:
    """Each instruction of a message, or the refusal of one that is malformed."""
    decode: Callable[[Raw], Instruction] = _decode_json_instruction
    if not _is_json(message):
        with suppress(Refused, *MALFORMED):
            return _decode_well_formed(message).instructions
        decode = _decode_instruction
    instructions: list[Instruction | Outcome] = []
    for raw in opened.instructions:
        try:
            instructions.append(decode(raw))
        except (Refused, *MALFORMED) as error:
            instructions.append(Outcome(code="invalid", message=str(error)[:300]))
    return instructions


def fields_sent(message: bytes, instruction: Raw) -> dict[str, Raw]:
    """The fields that a well-formed instruction of `message` spells out, as against those left to their defaults."""
    return _decode_json_fields(instruction) if _is_json(message) else _decode_fields(instruction)


def build(op: object, fields: Mapping[str, Any], *, amounts_as_text: bool = False) -> Instruction:
    """A checked instruction from its name and its fields, with hashes in hex."""
    try:
        return _build(op, fields, amounts_as_text)
    except (TypeError, *MALFORMED) as error:
        raise Refused("invalid", in_plain_words(str(error), INSTRUCTIONS[str(op)])) from None


def _build(op: object, fields: Mapping[str, Any], amounts_as_text: bool) -> Instruction:
    declared = INSTRUCTIONS.get(op) if isinstance(op, str) else None
    if declared is None:
        raise Refused("invalid", f"there is no instruction {op!r}. There are: {', '.join(sorted(INSTRUCTIONS))}.")
    converted = from_json(declared, fields, amounts_as_text=amounts_as_text)
    instruction: Instruction = _decode_instruction(_encode({**converted, "op": op}))
    return instruction


def _decode_json_instruction(raw: Raw) -> Instruction:
    fields = msgspec.json.decode(raw, type=dict[str, Any])
    op = fields.pop("op", None)
    try:
        return _build(op, fields, amounts_as_text=True)
    except (TypeError, *MALFORMED) as error:
        # This becomes an outcome in the log, so its words stay as they are.
        raise Refused("invalid", f"{op}: {error}") from None


def _is_json(message: bytes) -> bool:
    return message.startswith(b"{")
