"""What is not signed, fresh and meant for this market moves nothing, and what is moves once."""

import base64
import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

import piecework
from piecework.local.home import load_key
from tests.server.client import attachment, b64, envelope, id_of, sha256
from tests.server.market import CREDIT
from tests.support.processes import eventually


def payment(market, amount=5):
    return {"op": "transfer", "to": market.arbiter.address, "amount": str(amount)}


def test_a_forged_altered_expired_or_foreign_transaction_moves_nothing(market):
    payer, thief = market.creator, market.member()
    good = payer.sign(payment(market))
    message = base64.b64decode(good["message"])
    cases = {
        "signed by another key": (envelope(thief.key, message), 401, "bad_signature"),
        "altered": (good | {"message": b64(message.replace(b'"5"', b'"9"'))}, 401, "bad_signature"),
        "padded": (good | {"message": b64(message + b" ")}, 401, "bad_signature"),
        "unsigned": (good | {"signature": ""}, 401, "bad_signature"),
        "signed without the prefix": (
            good | {"signature": b64(payer.key.sign(hashlib.sha256(message).digest()))},
            401,
            "bad_signature",
        ),
        "expired": (payer.sign(payment(market), lifetime_ms=-1), 410, "expired"),
        "too long lived": (payer.sign(payment(market), lifetime_ms=600_000), 400, "invalid"),
        "for another market": (payer.sign(payment(market), market="0" * 64), 400, "wrong_market"),
    }
    before, position = market.money(), market.position()
    for name, (sent, *refusal) in cases.items():
        assert thief.post(sent).refusal == payer.post(sent).refusal == tuple(refusal), name
    assert (market.money(), market.position()) == (before, position)

    payer.post(good).ok()
    assert payer.wallet() == CREDIT - 5


def test_a_key_that_anyone_can_sign_for_is_refused(market):
    # The neutral point: a lax verifier accepts this signature for every message.
    weak = "4uQeVj5tqViQh7yWWGStvkEG1Zmhx6uasJtWCJziofM"
    market.operator.do("mint", to=weak, amount="5")
    sent = market.creator.sign(payment(market), signer=weak) | {"signature": b64(b"\x01" + bytes(63))}
    assert market.creator.post(sent).refusal == (401, "bad_signature")


def test_copies_sent_at_once_commit_once(market):
    sent = market.creator.sign(payment(market))
    with ThreadPoolExecutor(8) as pool:
        receipts = [answer.ok() for answer in pool.map(market.creator.post, [sent] * 32)]
    assert len({receipt["committed_at"] for receipt in receipts}) == 1
    assert market.creator.wallet() == CREDIT - 5


def test_a_replay_gets_the_first_outcome_after_a_restart_and_after_its_expiry(own_market):
    market, payer = own_market, own_market.creator
    orders = [payment(market), payment(market, CREDIT)]

    def commit_short_lived():
        sent = payer.sign(*orders, lifetime_ms=1000)
        return sent if payer.post(sent).status == 200 else None

    transactions = [eventually(commit_short_lived), payer.sign(*orders)]
    first = [payer.post(sent).ok() for sent in transactions]
    assert [outcome["code"] for outcome in first[0]["outcomes"]] == [None, "insufficient_funds"]
    # The refused payment would succeed if it ran again.
    market.operator.do("mint", to=payer.address, amount=str(CREDIT))
    expired_by = payer.now() + 1000

    def check_replays():
        for sent, receipt in zip(transactions, first, strict=True):
            again, fate = market.anonymous.post(sent).ok(), payer.read("fate", id=id_of(sent), expires_ms=0)
            assert again["committed_at"] == fate["committed_at"] == receipt["committed_at"]
            assert again["outcomes"] == fate["outcomes"] == receipt["outcomes"]
        assert payer.wallet() == 2 * CREDIT - 10

    check_replays()
    market.served.restart()
    check_replays()
    eventually(lambda: payer.now() > expired_by)
    # A search writes the checkpoint, after which an expired transaction is only in the tables.
    payer.read("jobs")
    market.served.restart()
    check_replays()


def test_an_unsent_transaction_is_pending_until_it_expires(market):
    now, id = market.creator.now(), "ab" * 32
    assert market.creator.read("fate", id=id)["status"] == "pending"
    assert market.creator.read("fate", id=id, expires_ms=0)["status"] == "pending"
    assert market.creator.read("fate", id=id, expires_ms=now + 200_000)["status"] == "pending"
    assert market.creator.read("fate", id=id, expires_ms=now - 1)["status"] == "never"


@pytest.mark.parametrize("sent_instead", [[], [attachment("other")]], ids=["missing", "different"])
def test_a_hash_without_its_attachment_refuses_the_whole_transaction(market, sent_instead):
    order = market.posting(payload_hash=sha256(attachment("payload")))
    answer = market.creator.post(market.creator.sign(payment(market), order, attachments=sent_instead))
    assert answer.refusal == (400, "invalid")
    assert order["payload_hash"] in answer.body["message"]
    assert market.creator.wallet() == CREDIT


def test_a_malformed_instruction_fails_alone(market):
    orders = [payment(market) | {"amount": 5}, {"op": "steal"}, payment(market) | {"tip": 1}, 7, payment(market)]
    receipt = market.creator.post(market.creator.sign(*orders)).ok()
    assert [outcome["code"] for outcome in receipt["outcomes"]] == ["invalid"] * 4 + [None]
    assert market.creator.wallet() == CREDIT - 5


def test_nothing_from_a_stranger_is_stored_unless_it_succeeds(market):
    stranger, payload = market.creator.stranger(), attachment("a stranger's payload")
    before, position = market.money(), market.position()
    sent = stranger.sign(market.posting(payload_hash=sha256(payload)), payment(market), 7, attachments=[payload])
    receipt = stranger.post(sent).ok()
    assert [outcome["code"] for outcome in receipt["outcomes"]] == ["not_allowed", "insufficient_funds", "invalid"]
    assert receipt["committed_at"] is None
    assert (market.money(), market.position()) == (before, position)
    assert market.creator.read("fate", id=id_of(sent))["status"] == "pending"


def test_the_log_is_a_hash_chain_of_the_exact_messages_under_a_signed_head(market):
    sent = market.creator.sign(payment(market))
    position = market.creator.post(sent).ok()["committed_at"]
    page = market.creator.read("log", after=position - 2)
    previous, stored = page["entries"]
    body = base64.b64decode(stored["body"])
    entry = msgspec.msgpack.decode(body)
    assert sha256(body) == stored["hash"] == page["head"]["hash"]
    assert (entry["position"], entry["previous"].hex()) == (position, previous["hash"])
    assert entry["transactions"] == [[base64.b64decode(sent["message"]), base64.b64decode(sent["signature"]), [{}]]]
    node = load_key(market.served.site.key("node"))
    statement = f"piecework head 1\n{market.creator.market}\n{position}\n{stored['hash']}"
    assert page["head"]["signature"] == b64(node.sign(statement.encode()))


def test_a_token_is_for_one_key_one_market_and_five_minutes(market):
    reader, now = market.creator, market.creator.now()
    for token in (
        reader.token_until(now - 1),
        reader.token_until(now + 600_000),
        reader.token_until(now + 200_000, market="0" * 64),
        reader.token.replace(reader.address, market.arbiter.address),
        "nonsense",
    ):
        assert reader.get("queues", {"authorization": f"Bearer {token}"}).refusal == (401, "unauthenticated")


def test_a_node_does_not_answer_a_client_that_has_seen_more(market):
    position = market.position()
    market.creator.get("queues", {"piecework-seen": str(position)}).ok()
    answer = market.creator.get("queues", {"piecework-seen": str(position + 1000)})
    assert (answer.refusal, answer.headers["retry-after"]) == ((503, "unavailable"), "1")


@pytest.mark.parametrize("error_s", [-400 * 86_400, 3600])
def test_the_sdk_works_with_a_wrong_wall_clock(market, monkeypatch, error_s):
    true_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: true_ns() + error_s * 10**9)
    monkeypatch.setattr(time, "time", lambda: true_ns() / 10**9 + error_s)
    worker = market.worker()
    with piecework.connect(market.served.url, market.creator.key) as creator:
        job = creator.post("k", "question", reward="1", queue=market.queue)
        worker.do("claim_job", job=job.id)
        worker.do("submit_result", job=job.id, hash=attachment("answer"))
        assert job.result(timeout=60) == "answer"
        job.approve()
    assert worker.job(job.id)["state"] == "completed"
