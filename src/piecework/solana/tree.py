"""The Merkle tree of all balances, and proofs of a holder's leaf or of its absence."""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import reduce
from hashlib import sha256
from typing import Final, Self

from msgspec import Struct
from solders.pubkey import Pubkey

from piecework.protocol.fields import Address, Amount, Count, Hash
from piecework.solana.errors import BadLeaves

MAX_DEPTH: Final = 24
MAX_LEAVES: Final = 1 << MAX_DEPTH
EMPTY_DIGEST: Final = bytes(32)

_LEAF = struct.Struct("<32s32sQQQ")
_ROOT = struct.Struct("<32s32sQ")


class Balance(Struct, frozen=True):
    """A holder's place in the market, in base units. `credited` and `withdrawn` are totals since the start."""

    owner: Address
    credited: Amount = 0
    withdrawn: Amount = 0
    exit_value: Amount = 0


class Root(Struct, frozen=True):
    """A tree's top hash, with the log position and head that its balances stand for."""

    digest: Hash
    head: Hash
    position: Count

    def __post_init__(self) -> None:
        if len(self.digest) != 32 or len(self.head) != 32 or not 0 <= self.position < 2**64:
            raise BadLeaves("a root is a digest and a head of 32 bytes each, and a position from 0 to 2^64 - 1.")

    def pack(self) -> bytes:
        return _ROOT.pack(self.digest, self.head, self.position)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        return cls(*_ROOT.unpack(data))


class Leaf(Struct, frozen=True):
    """A balance and the owner that follows it. The last leaf names the first, so that the gaps cover every address."""

    balance: Balance
    next_owner: Address

    def pack(self) -> bytes:
        return _pack(self.balance, _raw(self.balance.owner), _raw(self.next_owner))

    def covers(self, owner: str) -> bool:
        """Whether this is the leaf of `owner`, or the one that shows that it has none."""
        start, key, end = _raw(self.balance.owner), _raw(owner), _raw(self.next_owner)
        return start <= key < end if start < end else key >= start or key < end


class Proof(Struct, frozen=True):
    """What `root` holds for `owner`. `leaf` is a neighbour's if it has none, and None if the tree is empty."""

    owner: Address
    root: Root
    leaf: Leaf | None = None
    path: tuple[Hash, ...] = ()

    def __post_init__(self) -> None:
        if self.leaf is None:
            holds = self.root.digest == EMPTY_DIGEST and not self.path
        else:
            digest = reduce(_hash_pair, self.path, _hash_leaf(self.leaf.pack()))
            holds = digest == self.root.digest and self.leaf.covers(self.owner)
        if not holds or len(self.path) > MAX_DEPTH:
            raise BadLeaves(f"this is no proof for {self.owner} under the root {self.root.digest.hex()}.")

    @property
    def balance(self) -> Balance:
        """The owner's balance: all zeros if it has no leaf."""
        return self.leaf.balance if self.leaf and self.leaf.balance.owner == self.owner else Balance(self.owner)

    def pack(self) -> bytes:
        return self.leaf.pack() + b"".join(self.path) if self.leaf else b""


class Tree:
    """Every balance at one position of the log."""

    def __init__(self, balances: Iterable[Balance] = (), *, position: int = 0, head: bytes = bytes(32)) -> None:
        by_owner: dict[bytes, Balance] = {}
        for balance in balances:
            owner = _raw(balance.owner)
            if owner in by_owner:
                raise BadLeaves(f"{balance.owner} has two balances.")
            if len(by_owner) == MAX_LEAVES:
                raise BadLeaves(f"a tree holds at most {MAX_LEAVES:,} balances, so that a proof fits a transaction.")
            by_owner[owner] = balance
        self._owners = sorted(by_owner)
        self.balances: Sequence[Balance] = [by_owner[owner] for owner in self._owners]

        leaves = map(_pack, self.balances, self._owners, self._owners[1:] + self._owners[:1])
        self._levels = [[_hash_leaf(leaf) for leaf in leaves]]
        while len(level := self._levels[-1]) > 1:
            unpaired = level[-1:] if len(level) % 2 else []
            self._levels.append([*map(_hash_pair, level[::2], level[1::2]), *unpaired])
        self.root = Root(level[0] if level else EMPTY_DIGEST, head, position)

    def prove(self, owner: str) -> Proof:
        """A proof of the owner's leaf, or that it has none."""
        if not self.balances:
            return Proof(owner, self.root)
        index = (bisect_right(self._owners, _raw(owner)) - 1) % len(self._owners)
        leaf = Leaf(self.balances[index], self.balances[(index + 1) % len(self._owners)].owner)
        siblings = ((level, (index >> height) ^ 1) for height, level in enumerate(self._levels))
        return Proof(owner, self.root, leaf, tuple(level[at] for level, at in siblings if at < len(level)))


def _raw(address: str) -> bytes:
    try:
        # A tree of all members would only churn the cache of `public_key`, whose decoder is far slower.
        return bytes(Pubkey.from_string(address))
    except ValueError:
        raise BadLeaves(f"{address!r} is not an address.") from None


def _pack(balance: Balance, owner: bytes, next_owner: bytes) -> bytes:
    try:
        return _LEAF.pack(owner, next_owner, balance.credited, balance.withdrawn, balance.exit_value)
    except struct.error:
        raise BadLeaves(f"{balance} is out of range: an amount is 0 to 2^64 - 1.") from None


def _hash_leaf(leaf: bytes) -> bytes:
    return sha256(b"\0" + leaf).digest()


def _hash_pair(one: bytes, other: bytes) -> bytes:
    """The lower hash goes first, so a proof need not say on which side each sibling is."""
    return sha256(b"\1" + (one + other if one < other else other + one)).digest()
