"""The items of a `map`, and the idempotency keys by which a named run finds them again."""

import hmac
from typing import Any, Generic, NamedTuple, TypeVar

from piecework.client.handle import Handle
from piecework.client.session import Session
from piecework.protocol.attachments import SALT_BYTES, pack
from piecework.protocol.errors import Refused

H = TypeVar("H", bound=Handle[Any])


class Keyed(NamedTuple):
    """An item of a named run that is known by `key` and its payload, and not by how often that payload came before."""

    key: str
    payload: Any


def _run_secret(session: Session, kind: str, name: str) -> bytes:
    return session.connection.key.derive(f"run {session.connection.genesis.id} {kind} {name}")


def key_prefix(session: Session, kind: str, name: str) -> str:
    """What the idempotency keys of a named run begin with, by which its jobs can be told from others."""
    return hmac.digest(_run_secret(session, kind, name), b"", "sha256")[:4].hex()


class Item(Generic[H]):
    __slots__ = (
        "attachment",
        "cost",
        "done",
        "given",
        "handle",
        "inherited",
        "key",
        "number",
        "payload",
        "size",
        "starts",
    )

    handle: H

    def __init__(self, number: int, payload: Any, attachment: bytes, key: str | None, given: str | None) -> None:
        self.number = number
        self.payload = payload
        self.attachment = attachment
        self.key = key
        # The key that the caller gave it with `Keyed`.
        self.given = given
        self.size = len(attachment)
        # What counts against the budget: the most that it can cost, until it is known what it did. 0 while unposted.
        self.cost = 0
        # How many jobs or tasks it has had in this run, and whether an earlier run posted the latest.
        self.starts = 0
        self.inherited = False
        self.done = False


class Encoder:
    """Keys come from content, not from places, so input that was reordered or added to is still found."""

    def __init__(self, session: Session, kind: str, name: str | None) -> None:
        self._session = session
        self._secret = None if name is None else _run_secret(session, kind, name)
        self._prefix = "" if name is None else key_prefix(session, kind, name)
        self._occurrences: dict[bytes, int] = {}
        self._count = 0

    def encode(self, payload: Any, salt: bytes | None = None) -> Item[Any]:
        self._count = number = self._count + 1
        given = None
        if type(payload) is Keyed:
            given, payload = payload
        try:
            attachment = pack(payload, salt, sort_keys=self._secret is not None)
        except Refused as refusal:
            raise Refused(refusal.code, f"item {number}: {refusal}") from None
        if self._secret is None:
            return Item(number, payload, attachment, None, given)
        content = attachment[SALT_BYTES:]
        identity = hmac.digest(self._secret, content if given is None else b"%a" % given + content, "sha256")[:12]
        occurrence = 0
        if given is None:
            occurrence = self._occurrences[identity] = self._occurrences.get(identity, 0) + 1
        key = f"{self._prefix}{identity.hex()}.{occurrence}"
        return Item(number, payload, self._session.salt_for(key) + content, key, given)
