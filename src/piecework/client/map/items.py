"""The items of a `map`, and the idempotency keys by which a named run finds them again."""

from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any, Final, Generic, NamedTuple, TypeVar

from msgspec import Struct, to_builtins

from piecework.client.copies import new_spill_folder
from piecework.client.handle import UNREAD, Handle
from piecework.protocol.attachments import (
    SALT_BYTES,
    WithFiles,
    has_parts,
    header_of,
    pack,
    pack_with_copy,
    salts,
    with_salt,
)
from piecework.protocol.costs import Cost
from piecework.protocol.errors import Refused
from piecework.protocol.files import File

H = TypeVar("H", bound=Handle[Any])

UNPOSTED: Final = Cost(0, 0)
# Stands between an item's key and the rest of the key of an extra job for that item.
EXTRA_MARK: Final = "+"
PREFIX_CHARS: Final = 8
_IDENTITY_BYTES: Final = 12


class Keyed(NamedTuple):
    """An item of a named run that is known by `key` and its payload, and not by how often that payload came before."""

    key: str
    payload: Any


class KeyedAs(NamedTuple):
    """Like `Keyed`, but it is known by `key` and `known_as`, which stands for every payload that is as good."""

    key: str
    payload: Any
    known_as: Any


class RunSecret(NamedTuple):
    """What the idempotency keys of a named run come from."""

    value: bytes
    # Release 0.1.0 wrote the bytes inside a payload as Base64, so a run that it began knows its items in that form.
    has_base64_keys: bool = False


def key_prefix(secret: bytes) -> str:
    """What the idempotency keys of a named run begin with, by which its jobs can be told from others."""
    return blake2b(key=secret, digest_size=PREFIX_CHARS // 2).hexdigest()


class Item(Struct, Generic[H], gc=False, eq=False):
    """One input of a run.

    `gc=False` saves time, but a reference cycle through an item is never freed: a session has to drop a run that ends.
    """

    number: int
    payload: Any
    attachment: bytes
    size: int
    # The key that the caller gave it with `Keyed`.
    given: str | None
    key: str | None = None
    # A job's handle is made when the job is answered.
    handle: H = UNREAD
    # The most that its job or task can cost.
    cost: Cost = UNPOSTED
    # How many jobs or tasks it has had in this start, and whether an earlier start posted the latest.
    starts: int = 0
    inherited: bool = False
    # The id of an earlier start's job or task that it takes over as it is, with nothing new to be bought.
    adopted: int = 0
    # Whether a result of it may be missing from memory.
    dropped: bool = False
    # Its payload's files, if a check may read them.
    files: Sequence[File] = ()
    done: bool = False


# Takes a payload, and whether it may wait for files. If it may not and would have to, it raises `WouldBlock`.
Encode = Callable[[Any, bool], Item[Any]]


class Encoder:
    """Keys come from content, not from places, so input that was reordered or added to is still found."""

    def __init__(self, secret: RunSecret | None) -> None:
        """A run has a secret if it has a name."""
        self._mac = None
        if secret is not None:
            self._mac = blake2b(key=secret.value, digest_size=_IDENTITY_BYTES + SALT_BYTES)
            self._prefix, self._has_base64_keys = key_prefix(secret.value), secret.has_base64_keys
        self._salts = salts()
        self._occurrences: dict[bytes, int] = {}
        self._count = 0

    def encode(self, payload: Any, may_block: bool = True) -> Item[Any]:
        number, given, known_as = self._count + 1, None, None
        if type(payload) is Keyed:
            given, payload = payload
        elif type(payload) is KeyedAs:
            given, payload, known_as = payload
        try:
            attachment, payload = pack_with_copy(
                payload, next(self._salts), self._mac is not None, new_spill_folder, may_block
            )
        except Refused as refusal:
            raise Refused(refusal.code, f"item {number}: {refusal}") from None
        self._count, size = number, len(attachment)
        if may_block and isinstance(attachment, WithFiles) and (stored := header_of(attachment).stored):
            # The item keeps its payload in memory.
            size += stored.size
        if self._mac is None:
            return Item(number, payload, attachment, size, given)
        if self._has_base64_keys and has_parts(attachment):
            known_as = _with_base64(payload)
        known_by = attachment if known_as is None else pack(known_as, sort_keys=True)
        content, mac = known_by[SALT_BYTES:], self._mac.copy()
        mac.update(content if given is None else b"%a" % given + content)
        # One part of it is shown in the key. The other stays secret, as the salt.
        tag, occurrence = mac.digest(), 0
        identity = tag[:_IDENTITY_BYTES]
        if given is None:
            occurrence = self._occurrences[identity] = self._occurrences.get(identity, 0) + 1
        key = f"{self._prefix}{identity.hex()}.{occurrence}"
        return Item(number, payload, with_salt(attachment, tag[_IDENTITY_BYTES:]), size, given, key)


def _with_base64(payload: Any) -> Any:
    """None for a payload that release 0.1.0 could not send."""
    try:
        plain = to_builtins(payload)
        pack(plain)
    except (TypeError, Refused):
        return None
    return plain
