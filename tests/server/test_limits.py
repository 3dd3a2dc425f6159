"""Each stated limit, at it and past it. The server runs under a memory cap."""

import asyncio
import json
import os
import resource
import select
import socket
from contextlib import ExitStack, closing, suppress

import pytest

import piecework
from tests.server.client import answer_on, attachment, content, envelope, sha256
from tests.support.processes import eventually

KIB, MIB = 2**10, 2**20


def code_of(client, *instructions, attachments=()):
    """None, or the code with which the transaction or its first instruction is refused."""
    answer = client.post(client.sign(*instructions, attachments=attachments))
    return answer.body["code"] if answer.status != 200 else answer.body["outcomes"][0]["code"]


def code_of_payload(market, payload):
    return code_of(market.creator, market.posting(payload_hash=sha256(payload)), attachments=[payload])


@pytest.mark.parametrize(("field", "most"), [("kind", 64), ("idempotency_key", 200)])
def test_names_and_keys_are_counted_in_characters(market, field, most):
    assert code_of(market.creator, market.posting(**{field: "é" * most})) is None
    assert code_of(market.creator, market.posting(**{field: "e" * (most + 1)})) == "invalid"


def test_a_reason_has_2000_characters(market):
    worker, job = market.worker(), market.post()
    worker.commit(market.claim())
    for reason, code in [
        (attachment("e" * 2001), "too_large"),
        (attachment("1", b"j"), "invalid"),
        (attachment("é" * 2000), None),
    ]:
        assert (
            code_of(worker, {"op": "fail_job", "job": job, "reason_hash": sha256(reason)}, attachments=[reason]) == code
        )


def test_an_attachment_has_8_mib_and_a_reply_inlines_about_4(market):
    assert code_of_payload(market, attachment("x" * (8 * MIB + 1))) == "too_large"
    jobs = [market.post("x" * 8 * MIB), market.post("small")]
    listed = market.creator.read("jobs", ids=jobs, include="payloads")
    assert {int(id): len(content(served)) for id, served in listed["payloads"].items()} == {jobs[0]: 8 * MIB}


def test_an_attachment_counts_once_for_each_instruction_that_names_it(market):
    payload = attachment(os.urandom(MIB - 17), b"b")
    codes = [
        code_of(market.creator, *[market.posting(payload_hash=sha256(payload))] * count, attachments=[payload])
        for count in (32, 33, 1000)
    ]
    assert codes == [None, "too_large", "too_large"]


def test_waiting_claims_are_counted_per_key(market):
    worker, other = market.worker(), market.worker()
    message, room = worker.message(market.claim()), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(room, 8192), room))
    with ExitStack() as stack:
        for batch in range(64):
            # More at once would overfill the key's backlog.
            for number in range(32):
                sent = json.dumps(message | {"nonce": f"{batch} {number}"}).encode()
                stack.enter_context(closing(worker.start_post(envelope(worker.key, sent, wait_ms=20_000))))
            eventually(lambda waiting=32 * (batch + 1): market.takers() == waiting)
        answer = worker.post(worker.sign(market.claim(), wait_ms=20_000))
        assert (answer.refusal, answer.headers["retry-after"]) == ((429, "busy"), "1")
        other.post(other.sign(market.claim(), wait_ms=1)).ok()
        worker.do("update_worker", queue=market.queue, max_active=1)
    eventually(lambda: market.takers() == 0)


@pytest.mark.parametrize(
    ("build", "code"),
    [
        (lambda: "[" * 128 + "]" * 128, None),
        (lambda: "[" * 129 + "]" * 129, "too_large"),
        (lambda: '{"a":' * 129 + "1" + "}" * 129, "too_large"),
        (lambda: json.dumps(['\\"[{' * 100_000]), None),
        (lambda: "[" * 100 + '"]",[],' * 100_000 + "[" * 29 + "]" * 129, "too_large"),
        (lambda: "[" + "[]," * 200 + '"",' * (8 * MIB // 3 - 300) + "0]", None),
        (lambda: "[" * 8 * MIB, "too_large"),
    ],
    ids=["128", "129", "objects", "in a string", "deep at the end", "millions of strings", "millions deep"],
)
def test_json_nests_128_deep(market, build, code):
    assert code_of_payload(market, attachment(build(), b"j")) == code


def test_instructions_attachments_kinds_and_ids_are_counted(market):
    creator, worker = market.creator, market.worker()
    burn, kinds = {"op": "burn", "amount": "1"}, [f"kind{number}" for number in range(101)]
    assert [code_of(creator, *[burn] * count) for count in (0, 1000, 1001)] == ["invalid", None, "invalid"]
    for count, code in [(1000, None), (1001, "invalid"), (1_000_000, "invalid")]:
        assert code_of(creator, burn, attachments=[attachment("")] * count) == code
    assert [code_of(worker, market.claim(kinds=some)) for some in (kinds[:100], kinds)] == [None, "invalid"]
    assert [code_of(worker, market.claim(limit=limit)) for limit in (1000, 1001)] == [None, "invalid"]
    assert [creator.get("jobs", ids=range(count)).status for count in (1000, 1001, 5000)] == [200, 400, 400]
    assert [creator.get("jobs", limit=limit).status for limit in (0, 1000, 1001)] == [400, 200, 400]
    assert [creator.post(creator.sign(burn, wait_ms=wait)).status for wait in (20_000, 20_001)] == [200, 400]


def test_a_transaction_lives_five_minutes(market):
    creator, burn = market.creator, {"op": "burn", "amount": "1"}
    creator.post(creator.sign(burn, lifetime_ms=300_000)).ok()
    assert creator.post(creator.sign(burn, lifetime_ms=360_000)).refusal == (400, "invalid")


def test_a_message_has_2_mib(market):
    creator = market.creator
    message = json.dumps(creator.message({"op": "burn", "amount": "1"})).encode()
    creator.post(envelope(creator.key, message.ljust(2 * MIB))).ok()
    assert creator.post(envelope(creator.key, message.ljust(2 * MIB + 1))).refusal == (413, "too_large")


def announce(client, size):
    """A request that has sent none of its body."""
    return client.start_post(b"", {"content-length": str(size)})


def test_an_oversized_body_is_refused_before_it_is_sent(market):
    creator = market.creator
    sent = json.dumps(creator.sign({"op": "burn", "amount": "1"})).encode()
    for client, most in [(creator, 32 * MIB), (creator.stranger(), 256 * KIB), (market.anonymous, 256 * KIB)]:
        client.post(sent.ljust(most)).ok()
        for size in (most + 1, 2**60):
            answer = answer_on(announce(client, size))
            assert (answer.refusal, answer.headers["connection"]) == ((413, "too_large"), "close")


def test_a_body_of_unannounced_length_is_cut_off(market):
    connection = market.creator.start_post(b"", {"transfer-encoding": "chunked"})
    connection.send(b"%x\r\n%s" % (MIB, b" " * (256 * KIB + 1)))
    assert answer_on(connection).refusal == (413, "too_large")


def is_cut(connection):
    """Reads to the end of the connection, if the server has ended it."""
    with suppress(ConnectionError):
        while select.select([connection], [], [], 0)[0]:
            if not connection.recv(MIB):
                return True
        return False
    return True


@pytest.mark.parametrize(
    "start",
    [b"GET /", b"GET /v1/market HTTP/1.1\r\nx: ", b"GET /v1/market HTTP/1.1\r\n\r\n" * 5000],
    ids=["URL", "header", "pipeline"],
)
def test_an_endless_request_head_is_cut_off(market, start):
    with socket.create_connection(("127.0.0.1", market.served.port), 100) as connection, pytest.raises(ConnectionError):
        connection.sendall(start)
        for _ in range(1000):
            connection.sendall(b"x" * MIB)


def test_stalled_uploads_and_readers_hold_bounded_memory_and_are_dropped(market):
    creator, uploader, port = market.creator, market.member(), market.served.port
    start = market.position()
    market.post("x" * 8 * MIB)
    with ExitStack() as stack:
        silent, half_head = (stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(2))
        half_head.sendall(b"GET /v1/mar")
        trickle = stack.enter_context(closing(announce(creator, 100_000)))
        uploads = [stack.enter_context(closing(announce(uploader, 32 * MIB))) for _ in range(5)]
        # Together these replies would be larger than the server's memory.
        readers = [
            stack.enter_context(closing(creator.start_get("changes", after=start, include="payloads")))
            for _ in range(64)
        ]
        replies = [stack.enter_context(reader.getresponse()) for reader in readers]
        assert {reply.status for reply in replies} == {200, 429}
        assert {reply.headers["retry-after"] for reply in replies if reply.status == 429} == {"1"}
        # Both keys' small requests, and other keys' large ones, get through.
        uploader.do("transfer", to=creator.address, amount="1")
        market.post()
        assert code_of(market.member(), market.posting(), attachments=[attachment("x" * MIB)]) is None

        def trickle_is_refused():
            trickle.send(b" ")
            return select.select([trickle.sock], [], [], 0)[0]

        eventually(trickle_is_refused)
        assert answer_on(trickle).refusal == (503, "unavailable")
        assert sorted(answer_on(upload).status for upload in uploads) == [429, 429, 503, 503, 503]
        eventually(lambda: is_cut(silent) and is_cut(half_head))
        eventually(lambda: creator.get("changes", after=start, include="payloads").status == 200)


def test_the_sdk_waits_out_a_429(market, monkeypatch):
    creator, refusals = market.creator, []
    with ExitStack() as uploads, piecework.connect(market.served.url, creator.key) as client:
        for _ in range(3):
            uploads.enter_context(closing(announce(creator, 32 * MIB)))
        creator.now()
        real_sleep = asyncio.sleep

        async def make_room_when_told_to_wait(delay):
            if delay == 1:
                refusals.append(delay)
                uploads.close()
            await real_sleep(delay)

        monkeypatch.setattr(asyncio, "sleep", make_room_when_told_to_wait)
        job = client.post("k", "x" * MIB, reward="1", queue=market.queue)
    assert refusals
    assert [listed["id"] for listed in creator.read("jobs", queue=market.queue)["jobs"]] == [job.id]
