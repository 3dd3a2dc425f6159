"""HTTP itself, over a bare socket: heads, pipelining, `Expect`, and requests that are malformed or abandoned."""

import gzip
import json
import socket
from contextlib import closing, suppress

import pytest

from tests.server.client import answer_on
from tests.support.processes import eventually

KIB = 2**10


def head(target=b"GET /v1/market", *headers):
    return b"\r\n".join([target + b" HTTP/1.1", b"host: market.test", *headers, b"", b""])


LAST = head(b"GET /healthz", b"connection: close")


def connect(market):
    return socket.create_connection(("127.0.0.1", market.served.port), 100)


def exchange(market, sent):
    """Everything that the server says before it ends the connection."""
    received = b""
    with connect(market) as connection, suppress(ConnectionError):
        connection.sendall(sent)
        while part := connection.recv(64 * KIB):
            received += part
    return received


def test_a_head_has_128_kib(market):
    def answered(count):
        padding = [b"x-%d: %s" % (number, b"x" * 4 * KIB) for number in range(count)]
        return exchange(market, head(b"GET /v1/market", b"connection: close", *padding)).split()[1]

    assert [answered(31), answered(33)] == [b"200", b"400"]


def test_16_requests_may_be_pipelined(market):
    assert exchange(market, head() * 16 + LAST).count(b"200 OK") == 17
    assert exchange(market, head() * 100 + LAST).count(b"200 OK") <= 17


def test_a_client_that_sends_on_behind_a_waiting_claim_is_dropped(market):
    worker = market.worker()
    with closing(worker.start_post(worker.sign(market.claim(), wait_ms=20_000))) as waiting:
        eventually(market.takers)
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                waiting.send(head(b"GET /v1/market", b"x: " + b"x" * 100 * KIB))
    assert market.takers() == 0


def test_a_client_that_asks_first_sends_only_a_body_that_will_be_read(market):
    def asking(size):
        return head(b"POST /v1/transactions", b"expect: 100-continue", b"content-length: %d" % size)

    assert exchange(market, asking(2**30)).startswith(b"HTTP/1.1 413")
    with connect(market) as connection:
        connection.sendall(asking(2))
        assert connection.recv(KIB) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"{}")
        assert connection.recv(KIB).startswith(b"HTTP/1.1 400")


def test_a_large_body_that_is_refused_unread_still_gets_its_answer(market):
    answer = market.creator.post(b" " * 8192 * KIB, {"authorization": "Bearer expired"})
    assert answer.refusal == (401, "unauthenticated")


def test_a_compressed_body_is_not_unpacked(market):
    sent = json.dumps(market.creator.sign({"op": "burn", "amount": "1"})).encode()
    assert market.creator.post(gzip.compress(sent), {"content-encoding": "gzip"}).refusal == (400, "invalid")


def test_malformed_and_abandoned_requests_log_no_traceback_and_none_of_their_bytes(market):
    for path in (b"/v1/transactions", b"/dashboard/links"):
        with connect(market) as connection:
            connection.sendall(head(b"POST " + path, b"content-length: 100") + b"private")
        chunked = head(b"POST " + path, b"transfer-encoding: chunked")
        assert exchange(market, chunked + b"private\r\n").split()[1] == b"400"
    for sent, status in [
        (head(b"GET /v1/market", b"authorization: private\0"), b"400"),
        (head(b"GET /v1/jobs?kind=private\xff", b"connection: close"), b"400"),
        (head(b"GET /v1/market", b"piecework-seen: \xc2\xb2", b"connection: close"), b"400"),
        (head(b"GET /v1/market", b"authorization: Bearer \xff.1.\xff", b"connection: close"), b"401"),
        (head(b"GET /metrics", b"authorization: Bearer \xff", b"connection: close"), b"401"),
        (head(b"GET /dashboard", b"cookie: \xff=\xff; [=1", b"connection: close"), b"401"),
    ]:
        assert exchange(market, sent).split()[1] == status, sent
    assert "private" not in market.served.process.output


def test_replies_name_no_software_and_a_wrong_method_names_the_right_one(market):
    answer = answer_on(market.anonymous.start("GET", "/v1/transactions"))
    assert (answer.refusal, answer.headers["allow"], answer.headers["server"]) == ((405, "invalid"), "POST", None)
