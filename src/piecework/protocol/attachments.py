"""Payloads, results and reasons: a salt, a type and the exact bytes, known to the rules only by their hash."""

import os
import struct
from array import array
from collections.abc import Iterator
from hashlib import sha256
from itertools import accumulate, chain, repeat
from operator import itemgetter
from typing import Any, Final, Literal

import msgspec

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

_encode_json = msgspec.json.Encoder().encode
_encode_sorted_json = msgspec.json.Encoder(order="sorted").encode
_decode_json = msgspec.json.Decoder().decode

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
    salt = salt or os.urandom(SALT_BYTES)
    try:
        if isinstance(value, str):
            attachment = salt + b"t" + value.encode()
        elif value is None:
            attachment = salt + b"jnull"
        elif isinstance(value, (bytes, bytearray, memoryview)):
            attachment = salt + b"b" + value
        else:
            body = _encode_sorted_json(msgspec.to_builtins(value, str_keys=True)) if sort_keys else _encode_json(value)
            if b"null" in body:
                _require_finite(msgspec.to_builtins(value))
            attachment = salt + b"j" + body
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        raise Refused("invalid", f"this {type(value).__name__} cannot be sent as JSON: {error}.") from None
    if len(attachment) > _SURELY_WITHIN_LIMITS:
        _require_within_limits(attachment)
    return attachment


def _require_finite(value: object) -> None:
    """JSON has no NaN or infinity, and the encoder would quietly write null for them."""
    if isinstance(value, float):
        if value - value != 0:
            raise ValueError(f"JSON has no {value}")
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            _require_finite(item)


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
            return _decode_json(body)
        return body.decode() if kind == TEXT else body
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadAttachment(f"its sender marked it as {'JSON' if kind == JSON else 'text'}, but: {error}") from None


def by_hash(attachments: list[bytes]) -> dict[bytes, bytes]:
    """Attachments that have arrived, if all are well formed and within the limits."""
    if not _TYPES.issuperset(map(_type_of, attachments)):
        raise Refused("invalid", "an attachment is 16 bytes of salt, one of the letters j, t and b, and its content.")
    for attachment in attachments:
        if len(attachment) > _SURELY_WITHIN_LIMITS:
            _require_within_limits(attachment)
    return {sha256(attachment).digest(): attachment for attachment in attachments}


def _require_within_limits(attachment: bytes) -> None:
    size = len(attachment)
    if size - HEADER_BYTES > MAX_ATTACHMENT_BYTES:
        raise Refused(
            "too_large",
            f"{size - HEADER_BYTES:,} bytes is over the limit of 8 MiB for a payload or a result. "
            "Put the data elsewhere, and send its URL and hash.",
        )
    if attachment[SALT_BYTES] == JSON and _is_too_deep(attachment[HEADER_BYTES:]):
        raise Refused("too_large", f"JSON may nest {MAX_JSON_DEPTH} deep at most. Flatten it, or send it as bytes.")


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
