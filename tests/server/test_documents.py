"""The published reference and test vectors are what the code does."""

import base64
import json
from pathlib import Path

import numpy

from docs import reference
from piecework.protocol.attachments import digest, pack, unpack
from piecework.protocol.credentials import issue_token
from piecework.protocol.files import File
from piecework.protocol.instructions import CreateJob
from piecework.protocol.keys import Key
from piecework.protocol.log import sign_head
from piecework.protocol.records import Genesis
from piecework.protocol.transactions import open_message, read_instructions, transaction_id
from piecework.protocol.units import Token
from piecework.server.wire import STATUS

DOCS = Path(__file__).parents[2] / "docs"
VECTORS = json.loads((DOCS / "test-vectors.json").read_bytes())


def test_the_reference_page_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run: python docs/reference.py"
    assert reference.SDK_PAGE.read_text() == reference.sdk_page(), "run: python docs/reference.py"


def test_the_protocol_page_has_every_status():
    page = (DOCS / "protocol.md").read_text()
    assert [code for code, status in STATUS.items() if f"| {status} | `{code}` |" not in page] == []


def test_the_example_of_parts_is_what_the_sdk_sends(tmp_path):
    vector = VECTORS["attachment_with_parts"]
    (tmp_path / "a.txt").write_text("abc")
    value = {"n": 1, "text": File(tmp_path / "a.txt"), "more": [b"hi", numpy.array([[1, 2]], "<i2")]}
    attachment = pack(value, bytes.fromhex(vector["salt_hex"]))
    assert (attachment, digest(attachment).hex()) == (base64.b64decode(vector["attachment"]), vector["hash"])
    shown = (DOCS / "protocol.md").read_text().partition("### Parts")[2].split("```")[1].removeprefix("json")
    header, _, inline = attachment[17:].partition(b"\n")
    assert (json.loads(header), inline.hex()) == (json.loads(shown), "686901000200")


def test_the_vectors_hold_in_python():
    market, token, head, transaction = (VECTORS[name] for name in ("market", "token", "head", "transaction"))
    keys = [Key(bytes.fromhex(vector["seed_hex"])) for vector in VECTORS["keys"]]
    assert [(key.public.hex(), key.address) for key in keys] == [
        (vector["public_hex"], vector["address"]) for vector in VECTORS["keys"]
    ]
    key = keys[0]
    assert issue_token(key, market, token["expires_ms"]) == token["token"]
    assert token["token"].endswith(key.sign(token["statement"].encode()).hex())

    for vector in VECTORS["attachments"]:
        value = vector.get("json") or vector.get("text") or bytes.fromhex(vector["bytes_hex"])
        attachment = pack(value, bytes.fromhex(vector["salt_hex"]))
        assert (attachment, digest(attachment).hex()) == (base64.b64decode(vector["attachment"]), vector["hash"])
        assert unpack(attachment) == value

    message, signature = (base64.b64decode(transaction["envelope"][name]) for name in ("message", "signature"))
    assert (message.decode(), transaction_id(message).hex()) == (transaction["message"], transaction["id"])
    assert key.sign(bytes.fromhex(transaction["signed_hex"])) == signature
    assert read_instructions(message, open_message(message, signature, market)) == [
        CreateJob("default", "wordcount", 250_000, payload_hash=bytes.fromhex(VECTORS["attachments"][0]["hash"]))
    ]

    signed = sign_head(
        key, Genesis(market, key.address, key.address, Token(), 0), head["position"], bytes.fromhex(head["hash"])
    )
    assert signed.signature == base64.b64decode(head["signature"]) == key.sign(head["statement"].encode())
