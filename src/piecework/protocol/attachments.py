"""Payloads, results and reasons: a salt, a type and the exact bytes, known to the rules only by their hash."""

import os
import struct
from array import array
from collections.abc import Callable, Iterator
from copy import deepcopy
from hashlib import sha256
from itertools import accumulate, chain, repeat
from operator import itemgetter
from typing import Any, Final, Literal

import msgspec

from piecework.protocol import json_values
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.limits import MAX_ATTACHMENT_BYTES, MAX_JSON_DEPTH, MAX_REASON_CHARS

Role = Literal["payloads", "results", "errors", "reasons", "task_payloads"]
ROLES: Final[tuple[Role, ...]] = ("payloads", "results", "errors", "reasons", "task_payloads")

SALT_BYTES: Final = 16
HEADER_BYTES: Final = SALT_BYTES + 1
JSON, TEXT, BYTES = b"jtb"

_SALTS = struct.Struct(f"{SALT_BYTES}s" * 256)
_TYPES: Final = {b"j", b"t", b"b"}
_type_of = itemgetter(slice(SALT_BYTES, HEADER_BYTES))

_BINARY: Final = (bytes, bytearray, memoryview)
_ALWAYS_EXACT: Final = (type(None), bool, int)

_BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))
_SCAN_BYTES: Final = 32 * 1024
# Nothing shorter can be too deep or too large.
_SURELY_WITHIN_LIMITS: Final = HEADER_BYTES + 2 * MAX_JSON_DEPTH


class BadAttachment(PieceworkError):
    """An attachment is not what its type says."""


class WrongHash(BadAttachment):
    """The market served other bytes than those that were signed for, which is no fault of their sender."""


def salts() -> Iterator[bytes]:
    """Endless random salts, hundreds to a system call."""
    return chain.from_iterable(map(_SALTS.unpack, map(os.urandom, repeat(_SALTS.size))))


def pack(value: object, salt: bytes | None = None, *, sort_keys: bool = False) -> bytes:
    """`value` as an attachment: text and bytes as they are, anything else as JSON."""
    return pack_with_copy(value, salt, sort_keys=sort_keys, copy=_no_copy)[0]


def _no_copy(value: object) -> None:
    return None


def pack_with_copy(
    value: object, salt: bytes | None = None, *, sort_keys: bool = False, copy: Callable[[Any], Any] = deepcopy
) -> tuple[bytes, Any]:
    """The attachment, and a value that equals `value` as it is now, whatever its owner does to it later."""
    salt = salt or os.urandom(SALT_BYTES)
    try:
        if isinstance(value, str):
            attachment = salt + b"t" + value.encode()
        elif isinstance(value, _BINARY):
            attachment, value = salt + b"b" + value, bytes(value)
        else:
            attachment = salt + b"j" + (body := json_values.encode(value))
            if type(value) not in _ALWAYS_EXACT:
                _within_limits(attachment)
                arriving = json_values.decode(body)
                if arriving != value:
                    # Some changes are harmless, such as a tuple that becomes a list.
                    json_values.require_sendable(value)
                    value = copy(value)
                else:
                    value = arriving
                return (salt + b"j" + json_values.encode_sorted(arriving) if sort_keys else attachment), value
        return (attachment if len(attachment) <= _SURELY_WITHIN_LIMITS else _within_limits(attachment)), value
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise Refused("invalid", f"this {type(value).__name__} cannot be sent as JSON: {error}.") from None


def pack_reason(reason: str) -> bytes:
    attachment = pack(reason)
    require_reason(attachment)
    return attachment


def digest(attachment: bytes) -> bytes:
    return sha256(attachment).digest()


def unpack(attachment: bytes, expected_hash: bytes | None = None) -> Any:
    """The value in `attachment`, checked against `expected_hash` if that is given."""
    if expected_hash is not None and sha256(attachment).digest() != expected_hash:
        raise WrongHash("the market served bytes that do not match the hash in its log. Run: piecework audit")
    kind, body = attachment[SALT_BYTES], attachment[HEADER_BYTES:]
    try:
        if kind == JSON:
            return json_values.decode(body)
        return body.decode() if kind == TEXT else body
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadAttachment(f"its sender marked it as {'JSON' if kind == JSON else 'text'}, but: {error}") from None


def by_hash(attachments: list[bytes]) -> dict[bytes, bytes]:
    """Attachments that have arrived, if all are well formed and within the limits."""
    if not _TYPES.issuperset(map(_type_of, attachments)):
        raise Refused("invalid", "an attachment is 16 bytes of salt, one of the letters j, t and b, and its content.")
    for attachment in attachments:
        if len(attachment) > _SURELY_WITHIN_LIMITS:
            _within_limits(attachment)
    return {sha256(attachment).digest(): attachment for attachment in attachments}


def _within_limits(attachment: bytes) -> bytes:
    if (size := len(attachment)) <= _SURELY_WITHIN_LIMITS:
        return attachment
    if size - HEADER_BYTES > MAX_ATTACHMENT_BYTES:
        raise Refused(
            "too_large",
            f"{size - HEADER_BYTES:,} bytes is over the limit of 8 MiB for a payload or a result. "
            "Put the data elsewhere, and send its URL and hash.",
        )
    if attachment[SALT_BYTES] == JSON and _is_too_deep(attachment[HEADER_BYTES:]):
        raise Refused("too_large", f"JSON may nest {MAX_JSON_DEPTH} deep at most. Flatten it, or send it as bytes.")
    return attachment


def require_reason(attachment: bytes) -> None:
    if attachment[SALT_BYTES] != TEXT:
        raise Refused("invalid", "a reason is text.")
    length = len(attachment[HEADER_BYTES:].decode(errors="replace"))
    if length > MAX_REASON_CHARS:
        raise Refused("too_large", f"a reason has at most {MAX_REASON_CHARS:,} characters, not {length:,}.")


def _is_too_deep(json: bytes) -> bool:
    """Counts brackets without parsing, which would build millions of objects from a large document."""
    if json.count(b"[") + json.count(b"{") <= MAX_JSON_DEPTH:
        return False
    structure = json.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_BRACKET_STEPS, _NOT_STRUCTURE)
    depth = in_string = 0
    for start in range(0, len(structure), _SCAN_BYTES):
        parts = structure[start : start + _SCAN_BYTES].replace(b'""', b"").split(b'"')
        steps = b"".join(parts[in_string::2])
        if max(accumulate(array("b", steps), initial=depth)) > MAX_JSON_DEPTH:
            return True
        depth += 2 * steps.count(1) - len(steps)
        in_string = (in_string + len(parts) - 1) % 2
    return False
