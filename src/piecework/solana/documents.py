"""The JSON in which leaves are published and proofs are kept. Reading one checks it against the root that it names.

These files may be all that is left of a market, so their form is spelled out here and follows no other type.
"""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from piecework.solana.errors import BadLeaves
from piecework.solana.tree import Balance, Leaf, Proof, Root, Tree

_Decimal = Annotated[str, Meta(pattern=r"^[0-9]{1,20}\Z")]
_Hex = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
_Document = TypeVar("_Document")


class _Root(Struct):
    digest: _Hex
    head: _Hex
    position: _Decimal


class _Balance(Struct):
    owner: str
    credited: _Decimal
    withdrawn: _Decimal
    exit_value: _Decimal


class _Leaf(Struct):
    balance: _Balance
    next_owner: str


class _Leaves(Struct):
    format: Literal["piecework-leaves-1"]
    root: _Root
    balances: list[_Balance]


class _Proof(Struct):
    format: Literal["piecework-proof-1"]
    root: _Root
    owner: str
    leaf: _Leaf | None
    path: list[_Hex]


def dump_leaves(tree: Tree) -> bytes:
    balances = [_write_balance(balance) for balance in tree.balances]
    return msgspec.json.encode(_Leaves("piecework-leaves-1", _write_root(tree.root), balances))


def load_leaves(text: bytes) -> Tree:
    document = _decode(text, _Leaves, "a copy of the leaves")
    root = _read_root(document.root)
    tree = Tree(map(_read_balance, document.balances), position=root.position, head=root.head)
    if tree.root != root:
        raise BadLeaves(f"these leaves do not give their root {root.digest.hex()}. Use another copy.")
    return tree


def dump_proof(proof: Proof) -> bytes:
    leaf = _Leaf(_write_balance(proof.leaf.balance), proof.leaf.next_owner) if proof.leaf else None
    path = [sibling.hex() for sibling in proof.path]
    return msgspec.json.encode(_Proof("piecework-proof-1", _write_root(proof.root), proof.owner, leaf, path))


def load_proof(text: bytes) -> Proof:
    document = _decode(text, _Proof, "a proof")
    leaf = Leaf(_read_balance(document.leaf.balance), document.leaf.next_owner) if document.leaf else None
    return Proof(document.owner, _read_root(document.root), leaf, tuple(map(bytes.fromhex, document.path)))


def _decode(text: bytes, form: type[_Document], name: str) -> _Document:
    try:
        return msgspec.json.decode(text, type=form)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadLeaves(f"this is not {name}: {error}.") from None


def _write_root(root: Root) -> _Root:
    return _Root(root.digest.hex(), root.head.hex(), str(root.position))


def _read_root(root: _Root) -> Root:
    return Root(bytes.fromhex(root.digest), bytes.fromhex(root.head), int(root.position))


def _write_balance(balance: Balance) -> _Balance:
    return _Balance(balance.owner, str(balance.credited), str(balance.withdrawn), str(balance.exit_value))


def _read_balance(balance: _Balance) -> Balance:
    return Balance(balance.owner, int(balance.credited), int(balance.withdrawn), int(balance.exit_value))
