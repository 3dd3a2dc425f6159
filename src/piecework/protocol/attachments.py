"""Payloads, results and reasons: a salt, a type and the exact bytes, known to the rules only by their hash."""

import os
import struct
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from hashlib import sha256
from itertools import chain, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any, Final, Literal

import msgspec

from piecework.protocol import json_values, parts
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.files import File, FindFile, no_content
from piecework.protocol.files import FileRef as FileRef
from piecework.protocol.limits import MAX_ATTACHMENT_BYTES, MAX_JSON_DEPTH, MAX_REASON_CHARS
from piecework.protocol.text import visible

Role = Literal["payloads", "results", "errors", "reasons", "task_payloads"]
ROLES: Final[tuple[Role, ...]] = ("payloads", "results", "errors", "reasons", "task_payloads")
# A schedule's payload is kept too, but nobody reads it until it is a job's.
StoredRole = Role | Literal["schedule_payloads"]
STORED_ROLES: Final[tuple[StoredRole, ...]] = (*ROLES, "schedule_payloads")

SALT_BYTES: Final = 16
HEADER_BYTES: Final = SALT_BYTES + 1
JSON, TEXT, BYTES, PARTS = b"jtbp"
# What a job needs whose payload has parts, so that it never goes to a worker that would take it for plain bytes.
PARTS_NEED: Final = {"piecework": 2}

# The folder for a value that is too large for an attachment, or a function that makes one.
SpillTo = Path | Callable[[], os.PathLike[str]] | None

_SALTS = struct.Struct(f"{SALT_BYTES}s" * 256)
_TYPES: Final = {b"j", b"t", b"b", b"p"}
_TYPE_NAMES: Final[dict[int, parts.StoredType]] = {JSON: "json", TEXT: "text", BYTES: "bytes", PARTS: "parts"}
_type_of = itemgetter(slice(SALT_BYTES, HEADER_BYTES))

_BINARY: Final = json_values.BINARY
_ALWAYS_EXACT: Final = (type(None), bool, int)

_NOT_AS_SIGNED: Final = "the market served bytes that do not match the hash in its log. Run: piecework audit"
_LONGEST: Final = HEADER_BYTES + MAX_ATTACHMENT_BYTES
# Nothing shorter can be too deep or too large.
_SURELY_WITHIN_LIMITS: Final = HEADER_BYTES + 2 * MAX_JSON_DEPTH


class BadAttachment(PieceworkError):
    """An attachment is not what its type says."""


class WrongHash(BadAttachment):
    """The market served other bytes than those that were signed for, which is no fault of their sender."""


class WouldBlock(Exception):
    """Packing this value reads or writes files. Pack it again, on a thread that may wait."""


class WithFiles(bytes):
    """An attachment that names stored files, which have to be uploaded before it is sent, as plain `bytes`."""

    files: list[File]

    @property
    def sources(self) -> dict[FileRef, Path]:
        """Where the contents are. This downloads a file that came from the market and has not been used yet."""
        return {file.ref: file.locate() for file in self.files}


def salts() -> Iterator[bytes]:
    """Endless random salts, hundreds to a system call."""
    return chain.from_iterable(map(_SALTS.unpack, map(os.urandom, repeat(_SALTS.size))))


def pack(
    value: object,
    salt: bytes | None = None,
    *,
    sort_keys: bool = False,
    spill_to: SpillTo = None,
    may_block: bool = True,
) -> bytes:
    """`value` as an attachment: text and bytes as they are, anything else as JSON and the parts that JSON cannot hold.

    A value that is too large is written to a file in `spill_to`, and is refused without that. On an event loop, turn
    `may_block` off and catch `WouldBlock`.
    """
    return pack_with_copy(value, salt, sort_keys, spill_to, may_block, _no_copy)[0]


def _no_copy(value: object, memo: object = None) -> None:
    return None


def pack_with_copy(
    value: object,
    salt: bytes | None = None,
    sort_keys: bool = False,
    spill_to: SpillTo = None,
    may_block: bool = True,
    copy: Callable[..., Any] = deepcopy,
) -> tuple[bytes, Any]:
    """The attachment, and a value that equals `value` as it is now, whatever its owner does to it later."""
    salt = salt or os.urandom(SALT_BYTES)
    try:
        if isinstance(value, str):
            attachment = salt + b"t" + value.encode()
        elif isinstance(value, _BINARY):
            attachment, value = salt + b"b" + value, bytes(value)
        elif type(value) in _ALWAYS_EXACT:
            attachment = salt + b"j" + json_values.encode(value)
        else:
            try:
                if len(body := json_values.encode(value)) > 2 * MAX_JSON_DEPTH:
                    json_values.require_shallow(body)
                if (arriving := json_values.decode(body)) == value:
                    value = arriving
                elif bytes in json_values.require_sendable(value):
                    raise json_values.HasParts
                else:
                    # The change is harmless, such as a tuple that becomes a list.
                    value = copy(value)
            except json_values.HasParts:
                if File in json_values.require_sendable(value) and not may_block:
                    raise WouldBlock from None
                apart = parts.TakenApart(value, sort_keys=sort_keys)
                return _with_parts(salt, apart, spill_to, may_block), copy(value, apart.as_sent)
            attachment = salt + b"j" + (json_values.encode_sorted(arriving) if sort_keys else body)
        if len(attachment) > _LONGEST:
            stored, file = _spill(attachment[SALT_BYTES], memoryview(attachment)[HEADER_BYTES:], spill_to, may_block)
            attachment = _naming(salt + b"p" + parts.write(b"null", [], [], stored), [file])
        return attachment, value
    except json_values.TooDeep as error:
        raise Refused("too_large", f"{error}.") from None
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise Refused("invalid", f"this {type(value).__name__} cannot be sent as JSON: {error}.") from None


def _with_parts(salt: bytes, apart: parts.TakenApart, spill_to: SpillTo, may_block: bool) -> bytes:
    content, named = parts.write(apart.json, apart.parts, apart.inline, None), apart.files
    if len(content) > MAX_ATTACHMENT_BYTES:
        # The files stay in the attachment, where the market can see that they are still needed.
        files: list[parts.Part] = [part for part in apart.parts if isinstance(part, parts.FilePart)]
        if files:
            inline: list[parts.Part] = [part for part in apart.parts if not isinstance(part, parts.FilePart)]
            content = parts.write(apart.json, inline, apart.inline, None)
        _require_storable("json", content.index(b"\n"))
        stored, file = _spill(PARTS, content, spill_to, may_block)
        content, named = parts.write(b"null", files, [], stored), [file, *named]
    attachment = _within_limits(salt + b"p" + content)
    return _naming(attachment, named) if named else attachment


def _naming(attachment: bytes, files: list[File]) -> WithFiles:
    named = WithFiles(attachment)
    named.files = files
    return named


def _spill(
    letter: int, content: bytes | memoryview, spill_to: SpillTo, may_block: bool
) -> tuple[parts.StoredValue, File]:
    if spill_to is None:
        raise _too_large(len(content))
    _require_storable(_TYPE_NAMES[letter], len(content))
    if not may_block:
        raise WouldBlock
    stored = parts.StoredValue(_TYPE_NAMES[letter], len(content), sha256(content).hexdigest())
    folder, name = spill_to if isinstance(spill_to, Path) else spill_to(), f"value-{os.urandom(8).hex()}"
    Path(folder, name).write_bytes(content)
    # The file refers to `folder` itself, which may be an object that deletes the folder when nothing does.
    return stored, File.known(parts.ref_in(stored), parts.STORED_NAME, lambda: Path(folder, name))


def _require_storable(type: parts.StoredType, size: int) -> None:
    try:
        parts.require_storable(type, size)
    except ValueError as error:
        raise Refused("too_large", f"{error}.") from None


def needs_for_parts(needs: Mapping[str, str | float] | None) -> dict[str, str | float]:
    return {**(needs or {}), **PARTS_NEED}


def with_salt(attachment: bytes, salt: bytes) -> bytes:
    salted = salt + attachment[SALT_BYTES:]
    return _naming(salted, attachment.files) if isinstance(attachment, WithFiles) else salted


def pack_reason(reason: str) -> bytes:
    attachment = pack(reason)
    require_reason(attachment)
    return attachment


def digest(attachment: bytes) -> bytes:
    return sha256(attachment).digest()


def has_parts(attachment: bytes) -> bool:
    return attachment[SALT_BYTES:HEADER_BYTES] == b"p"


def header_of(attachment: bytes) -> parts.Header:
    """What an attachment with parts says about them, without decoding its value or reading a file."""
    try:
        return parts.read(attachment, HEADER_BYTES)[0]
    except (ValueError, msgspec.DecodeError) as error:
        raise Refused("invalid", f"an attachment is marked as having parts, but: {_brief(error)}.") from None


def files_of(attachment: bytes) -> list[FileRef]:
    """The stored files that an attachment names, each once. Raises `Refused` if its header is not well formed."""
    return header_of(attachment).refs if has_parts(attachment) else []


def require_hash(attachment: bytes, expected_hash: bytes | None) -> None:
    if digest(attachment) != expected_hash:
        raise WrongHash(_NOT_AS_SIGNED)


def unpack(attachment: bytes, expected_hash: bytes | None = None, files: FindFile = no_content) -> Any:
    """The value in `attachment`, checked against `expected_hash` if that is given.

    `files` is called at once for a stored value, and for a `File` whenever its content is used.
    """
    if expected_hash is not None and sha256(attachment).digest() != expected_hash:
        raise WrongHash(_NOT_AS_SIGNED)
    kind, body = attachment[SALT_BYTES], attachment[HEADER_BYTES:]
    try:
        if kind == JSON:
            return json_values.decode(body)
        if kind == PARTS:
            return _unpack_parts(body, files)
        return body.decode() if kind == TEXT else body
    except (ValueError, msgspec.DecodeError) as error:
        marked = {JSON: "JSON", TEXT: "text", PARTS: "having parts"}[kind]
        raise BadAttachment(f"its sender marked it as {marked}, but: {_brief(error)}") from None


def _unpack_parts(content: bytes, files: FindFile, *, is_stored: bool = False) -> Any:
    header, inline = parts.read(content)
    if is_stored and header.refs:
        raise ValueError("a stored value names further files")
    if header.stored is None:
        return parts.put_together(json_values.decode(header.value), header.parts, inline, files)
    value: Any = files(parts.ref_in(header.stored), parts.STORED_NAME).read_bytes()
    if header.stored.type == "json":
        json_values.require_shallow(value)
        value = json_values.decode(value)
    elif header.stored.type == "parts":
        value = _unpack_parts(value, files, is_stored=True)
    elif header.stored.type == "text":
        value = value.decode()
    return parts.put_together(value, header.parts, inline, files)


def _brief(error: Exception) -> str:
    """A decoder's message can quote the stranger's own text."""
    return visible(str(error)[:200], lines=False)[:200]


def by_hash(attachments: list[bytes]) -> dict[bytes, bytes]:
    """Attachments that have arrived, if all are well formed and within the limits. `files_of` checks their parts."""
    if not _TYPES.issuperset(map(_type_of, attachments)):
        raise Refused(
            "invalid", "an attachment is 16 bytes of salt, one of the letters j, t, b and p, and its content."
        )
    for attachment in attachments:
        if len(attachment) > _SURELY_WITHIN_LIMITS:
            _within_limits(attachment)
    return {sha256(attachment).digest(): attachment for attachment in attachments}


def _within_limits(attachment: bytes) -> bytes:
    if len(attachment) > _LONGEST:
        raise _too_large(len(attachment) - HEADER_BYTES)
    if attachment[SALT_BYTES] == JSON:
        try:
            json_values.require_shallow(attachment[HEADER_BYTES:])
        except json_values.TooDeep as error:
            raise Refused("too_large", f"{error}.") from None
    return attachment


def _too_large(size: int) -> Refused:
    return Refused("too_large", f"{size:,} bytes is over the limit of 8 MiB for an attachment. Send it as a file.")


def require_reason(attachment: bytes) -> None:
    if attachment[SALT_BYTES] != TEXT:
        raise Refused("invalid", "a reason is text.")
    length = len(attachment[HEADER_BYTES:].decode(errors="replace"))
    if length > MAX_REASON_CHARS:
        raise Refused("too_large", f"a reason has at most {MAX_REASON_CHARS:,} characters, not {length:,}.")
