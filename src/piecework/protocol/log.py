"""The log: a hash chain of entries, and the node's signed word on where it stands."""

from hashlib import sha256
from typing import Final

from msgspec import Struct

from piecework.protocol.delta import Delta
from piecework.protocol.fields import Address, Hash
from piecework.protocol.keys import Key, is_signed
from piecework.protocol.records import Genesis
from piecework.protocol.transactions import Outcome

NO_ENTRY: Final = bytes(32)


class Logged(Struct, array_like=True):
    """A transaction and what became of each of its instructions."""

    message: bytes
    signature: bytes
    outcomes: list[Outcome]


class Snapshot(Struct):
    """A part of the whole state, logged when the rules change, so that an auditor with the new rules can go on."""

    part: int
    is_last: bool
    records: Delta


class Entry(Struct, omit_defaults=True):
    """One commit. The first, at position 1, carries the genesis."""

    position: int
    time_ms: int
    rules: int
    previous: Hash
    transactions: list[Logged] = []
    genesis: Genesis | None = None
    snapshot: Snapshot | None = None


class StoredEntry(Struct):
    """An entry's exact bytes (MessagePack), their hash, and its events (MessagePack), which the hash leaves out."""

    position: int
    time_ms: int
    hash: Hash
    body: bytes
    history: bytes


class Head(Struct, frozen=True, omit_defaults=True):
    """The node's promise that the entry at `position` has this hash. `key` signed it, if not the node's first key."""

    position: int
    hash: Hash
    signature: bytes
    key: Address | None = None

    def signer(self, genesis: Genesis) -> str:
        return self.key or genesis.node

    def is_signed_for(self, genesis: Genesis) -> bool:
        """Only the log can tell whether the signer was ever the node's key, so that is left to the audit."""
        return is_signed(self.signer(genesis), _statement(genesis.id, self.position, self.hash), self.signature)


def entry_hash(body: bytes) -> bytes:
    return sha256(body).digest()


def sign_head(node: Key, genesis: Genesis, position: int, hash: bytes) -> Head:
    key = None if node.address == genesis.node else node.address
    return Head(position, hash, node.sign(_statement(genesis.id, position, hash)), key)


def _statement(market: str, position: int, hash: bytes) -> bytes:
    return f"piecework head 1\n{market}\n{position}\n{hash.hex()}".encode()
