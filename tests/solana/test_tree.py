import json
from hashlib import sha256

import pytest
from msgspec.structs import replace

from piecework.protocol.errors import Refused
from piecework.solana import tree as tree_module
from piecework.solana.accounts import Terms
from piecework.solana.documents import dump_leaves, dump_proof, load_leaves, load_proof
from piecework.solana.errors import BadLeaves
from piecework.solana.tree import Balance, Proof, Tree
from tests.solana.bare_vault import ALICE, BOB, CAROL, deep_proof, keys, tree_of

TREE = tree_of({ALICE: (1, 2, 2**64 - 1), BOB: (4, 5, 6), CAROL: (7, 8, 9)}, position=12)


def test_the_root_is_built_as_documented():
    def leaf(owner, follower, *amounts):
        return sha256(b"\0" + owner.public + follower.public + b"".join(n.to_bytes(8, "little") for n in amounts))

    def rpc(*children):
        return sha256(b"\1" + b"".join(sorted(child.digest() for child in children)))

    top = rpc(rpc(leaf(ALICE, BOB, 1, 2, 2**64 - 1), leaf(BOB, CAROL, 4, 5, 6)), leaf(CAROL, ALICE, 7, 8, 9))
    assert TREE.root.digest == Tree(reversed(TREE.balances)).root.digest == top.digest()
    assert Tree().root.digest == bytes(32)


@pytest.mark.parametrize("size", [0, 1, 2, 3, 5, 8, 13, 17])
def test_every_address_has_a_proof_that_survives_json(size):
    people = keys("person", 2 * size + 1)
    members = {key: (n, 1, 2) for n, key in enumerate(people[1::2])}
    tree = load_leaves(dump_leaves(tree_of(members)))
    for key in people:
        proof = tree.prove(key.address)
        assert proof.balance == Balance(key.address, *members.get(key, ()))
        assert len(proof.path) <= max(size - 1, 0).bit_length()
        assert load_proof(dump_proof(proof)) == proof


def test_the_json_forms_are_stable():
    root = {"digest": TREE.root.digest.hex(), "head": "00" * 32, "position": "12"}
    carol = {"owner": CAROL.address, "credited": "7", "withdrawn": "8", "exit_value": "9"}
    leaves, proof = json.loads(dump_leaves(TREE)), TREE.prove(CAROL.address)
    assert leaves == {"format": "piecework-leaves-1", "root": root, "balances": [*leaves["balances"][:2], carol]}
    assert json.loads(dump_proof(proof)) == {
        "format": "piecework-proof-1",
        "root": root,
        "owner": CAROL.address,
        "leaf": {"balance": carol, "next_owner": ALICE.address},
        "path": [proof.path[0].hex()],
    }


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"5"', b'"6"'),
        (b'"5"', b"5"),
        (b'"5"', b'"-5"'),
        (b'"5"', b'"99999999999999999999"'),
        (b'"12"', b'"99999999999999999999"'),
        (b"-1", b"-2"),
        (BOB.address.encode(), b"nobody"),
        (BOB.address.encode(), b"\xff"),
        (BOB.address.encode(), ALICE.address.encode()),
        (b"}", b""),
    ],
)
def test_a_changed_document_is_refused(old, new):
    with pytest.raises(BadLeaves):
        load_leaves(dump_leaves(TREE).replace(old, new))
    with pytest.raises(BadLeaves):
        load_proof(dump_proof(TREE.prove(BOB.address)).replace(old, new))


def test_a_proof_cannot_hide_a_leaf():
    alices = TREE.prove(ALICE.address)
    for parts in (alices.leaf, alices.path), ():
        with pytest.raises(BadLeaves):
            Proof(BOB.address, TREE.root, *parts)


def test_trees_and_proofs_are_no_deeper_than_a_transaction_allows(monkeypatch):
    with pytest.raises(BadLeaves):
        deep_proof(ALICE, (0, 0, 0), 25)
    monkeypatch.setattr(tree_module, "MAX_LEAVES", 2)
    with pytest.raises(BadLeaves, match="at most 2"):
        Tree(TREE.balances)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"market": b"short"}, "32 bytes"),
        ({"mint": "usdc"}, "not an address"),
        ({"witnesses": ()}, "1 to 9"),
        ({"witnesses": tuple(key.address for key in keys("many", 10))}, "1 to 9"),
        ({"witnesses": (BOB.address, BOB.address)}, "twice"),
        ({"threshold": 3}, "threshold"),
        ({"veto_delay_s": 0}, "veto delay"),
        ({"escape_after_s": 35_999}, "36000 s"),
        ({"escape_after_s": 2**64}, "365 days"),
    ],
)
def test_bad_terms_are_explained(change, message):
    terms = Terms(market=bytes(32), mint=ALICE.address, witnesses=(CAROL.address, BOB.address), threshold=2)
    assert Terms.unpack(terms.pack()) == terms == replace(terms, witnesses=(BOB.address, CAROL.address))
    with pytest.raises(Refused, match=message):
        replace(terms, **change)
