"""Seeded bad input for the transaction decoder, in both encodings, with and without a good signature."""

import base64
import json
import os
import random

import msgspec
import pytest

from piecework.protocol.instructions import INSTRUCTIONS
from piecework.protocol.json_form import field_forms
from tests.server.client import attachment, envelope, sha256
from tests.server.market import Market, Served

SEED = int(os.environ.get("FUZZ_SEED", 1))
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
ENCODINGS = {"json": lambda value: json.dumps(value).encode(), "msgpack": msgspec.msgpack.encode}
NUMBERS = [0, 1, 2, 3, 100, 255, 10_000, 30 * 86_400_000, 2**31, 2**53, 2**63 - 1, 2**63, 2**64 - 1]
ODDITIES = [None, True, -1, 1.5, 1e308, "", " ", "\0", "a\n", "é" * 64, "1" * 44, "9" * 20, "x" * 3000, [], [[]], {}]
SPLICES = [
    *(b"[" * 100_000, b'{"a":' * 20_000, b"1e999", b"9" * 5000, b'"\\ud800"', b"\xff\xfe", b"NaN", b"\0"),
    *(b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff", b"\xc1"),
    *(b"\xd6\xff\0\0\0\0", b"\xc7\x0c\xff" + b"\xff" * 12, b"\xa2\xc3\x28", b"\xa3\xed\xa0\x80", b"\x81\x90\0"),
]


def mutate(rng, data):
    at = rng.randrange(len(data))
    middle = rng.choice([b"", rng.randbytes(1), rng.randbytes(8), rng.choice(SPLICES)])
    return data[:at] + middle + data[at + rng.choice([0, 1, 1, 4, len(data)]) :]


def post(client, encoding, sent, mangle=lambda body: body):
    if encoding == "msgpack":
        sent = {name: base64.b64decode(sent[name]) for name in ("message", "signature")} | {
            "attachments": [base64.b64decode(one) for one in sent["attachments"]]
        }
    answer = client.post(mangle(ENCODINGS[encoding](sent)), {"content-type": f"application/{encoding}"})
    assert answer.status in (200, 400, 401, 410, 413), answer.body
    return answer


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_mangled_bytes_move_nothing(market, encoding):
    rng, encode, signer = random.Random(SEED), ENCODINGS[encoding], market.member()
    # The signer has no money, so that no mutation of these can be a payment that should go through.
    signer.do("burn", amount=str(signer.wallet()))
    amount = "5" if encoding == "json" else 5
    orders = [market.posting(reward=amount), {"op": "transfer", "to": market.creator.address, "amount": amount}]
    message = encode(signer.message(*orders, market.claim(kinds=["a", "b"]), lifetime_ms=250_000))
    victims = envelope(market.creator.key, encode(market.creator.message({"op": "burn", "amount": amount})))
    before, statuses = market.money(), set()
    for _ in range(250 * ROUNDS):
        statuses.add(post(signer, encoding, envelope(signer.key, mutate(rng, message))).status)
        post(signer, encoding, envelope(signer.key, message, [attachment("[]", b"j")]), lambda body: mutate(rng, body))
        original = base64.b64decode(victims["message"])
        if (altered := mutate(rng, original)) != original:
            assert post(signer, encoding, victims | {"message": base64.b64encode(altered).decode()}).status != 200
    for splice in SPLICES:
        for instruction in ("HERE", market.posting(kind="HERE"), {"op": "HERE"}, {"HERE": 1, "op": "burn"}):
            spliced = encode(signer.message(instruction)).replace(encode("HERE"), splice)
            post(signer, encoding, envelope(signer.key, spliced))
    assert statuses >= {200, 400}
    assert market.money() == before


class Orders:
    """Well-formed instructions on the things that exist, with extreme values and now and then a wrong one."""

    def __init__(self, rng, market, parties):
        self.rng, self.market = rng, market
        self.addresses = [party.address for party in parties]
        self.note = attachment("note")
        self.last = {"job": 1, "task": 1}

    def one(self, encoding):
        rng = self.rng
        op = rng.choice([*sorted(INSTRUCTIONS), *["create_job", "claim_job", "place_bid", "submit_result"] * 3])
        order, forms = {"op": op}, field_forms(INSTRUCTIONS[op])
        for field in msgspec.structs.fields(INSTRUCTIONS[op]):
            if field.required or rng.random() < 0.3:
                value = self._value(field.name)
                if encoding == "json" and forms[field.name]:
                    value = value.hex() if isinstance(value, bytes) else str(value)
                order[field.name] = rng.choice(ODDITIES) if rng.random() < 0.03 else value
        return order

    def _value(self, name):
        rng = self.rng
        if name in self.last and rng.random() < 0.9:
            return max(0, self.last[name] - rng.randrange(4))
        if name.endswith("hash"):
            return bytes.fromhex(sha256(self.note))
        if name in ("paused", "allowed"):
            return (name == "paused") == (rng.random() < 0.1)
        choices = {
            "queue": [self.market.queue] * 9 + ["other"],
            "to": self.addresses,
            "worker": self.addresses,
            "arbiters": [self.addresses[:1]],
            "kinds": [[], ["k"], ["k", "k", "é"]],
            **dict.fromkeys(["kind", "holder"], ("k", "é")),
            **dict.fromkeys(["memo", "idempotency_key"], ("a", "\0", "é" * 200)),
            **dict.fromkeys(["worker_wins", "only_raise", "invite_only"], (True, False)),
        }
        return rng.choice(choices.get(name, NUMBERS + NUMBERS[1:5] * 3))


def test_signed_extremes_never_stop_the_engine_or_lose_money(site, database):
    served = Served(site, "--db", database)
    market, rng = Market(served, slash_cap_bps=None, fee_bps=1, dispute_bond_bps=10_000), random.Random(SEED)
    parties = [market.arbiter, market.operator, market.creator, market.worker(), market.worker()]
    orders, succeeded = Orders(rng, market, parties), set()
    for _ in range(300 * ROUNDS):
        party, encoding = rng.choice(parties), rng.choice(list(ENCODINGS))
        batch = [orders.one(encoding) for _ in range(60)]
        sent = envelope(party.key, ENCODINGS[encoding](party.message(*batch)), [orders.note])
        for order, outcome in zip(batch, post(party, encoding, sent).ok()["outcomes"], strict=True):
            if outcome["code"] is None:
                succeeded.add(order["op"])
                orders.last |= {name: max(outcome[name], id) for name, id in orders.last.items() if outcome[name]}
    assert len(succeeded) >= 20, succeeded

    # What the rules accepted also has to go into the tables, and come back.
    market.creator.read("jobs", include=["payloads", "results"])
    served.restart()
    money = market.money()
    held = [int(account["wallet"]) for account in money["accounts"]] + [
        int(queue["vault"]) for queue in money["queues"]
    ]
    assert sum(held) == int(money["totals"]["supply"])
    served.check_health()
