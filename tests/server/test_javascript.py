"""The JavaScript example, against the test vectors and a real server."""

import json
import shutil
import signal
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from piecework.protocol.attachments import pack
from tests.server.client import answer_on, attachment, b64, content
from tests.server.market import Market, Served
from tests.support.processes import eventually

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="the JavaScript worker needs Node 20 or later")

WORKER = Path(__file__).parents[2] / "examples" / "javascript" / "worker.mjs"


@pytest.fixture
def relay(own_market):
    """Passes requests on. `relay.tamper` may change a reply in place, and loses it by returning True."""

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            with suppress(OSError):
                answer = answer_on(own_market.anonymous.start(self.command, self.path, body, dict(self.headers)))
                if not server.tamper(answer.body):
                    self.send_response(answer.status)
                    self.send_header("content-type", "application/json")
                    self.end_headers()
                    self.wfile.write(json.dumps(answer.body).encode())

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.url, server.tamper = f"http://127.0.0.1:{server.server_port}", lambda reply: False
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


def start_worker(site, market, member, urls):
    key_file = site.folder / "worker.json"
    key_file.write_text(json.dumps(list(member.key.seed + member.key.public)))
    return site.spawn("node", WORKER, key_file, urls, market.queue)


def post(market, payload):
    order = market.posting(kind="wordcount", max_retries=0, payload_hash=payload)
    return market.creator.do(**order)["job"]


def ending(market, job):
    """The job's result, or why it was given back."""
    eventually(lambda: market.creator.job(job)["state"] in ("submitted", "expired"))
    reply = market.creator.read("jobs", ids=job, include=["results", "errors"])
    return content((reply["results"] or reply["errors"])[str(job)])


def stop(market, worker, member):
    """It leaves on SIGTERM, having lost nothing. Returns its record."""
    eventually(lambda: market.takers("wordcount"))
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(60) == 0, worker.output
    (record,) = member.read("balance", address=member.address)["workers"]
    assert (record["active"], record["expired"], record["slashed"]) == (0, 0, "0")
    return record


def test_the_vectors_hold_in_javascript(site):
    site.spawn("node", Path(__file__).with_name("vectors.mjs")).wait_for("the vectors match")


def test_it_works_gives_back_and_survives_restarts(site, own_market):
    market, member = own_market, own_market.member()
    worker = start_worker(site, market, member, market.served.url)
    assert ending(market, post(market, pack({"text": "to be or  not\nto be ☃"}))) == "7"
    assert ending(market, post(market, pack({"text": "word " * 1_500_000}))) == "1500000"
    assert 'needs a "text"' in ending(market, post(market, pack(b"bytes")))
    assert "SyntaxError" in ending(market, post(market, attachment("{", b"j")))

    eventually(lambda: market.takers("wordcount"))
    market.served.restart()
    assert ending(market, post(market, pack({"text": "back again"}))) == "2"
    assert stop(market, worker, member)["given_back"] == 2

    left, anothers = (post(market, pack({"text": "left behind"})) for _ in range(2))
    member.do("update_worker", queue=market.queue, max_active=2)
    member.do("claim_job", job=anothers, holder="another")
    member.do("claim_job", job=left, holder="javascript")
    start_worker(site, market, member, market.served.url)
    assert ending(market, left) == "2"
    eventually(lambda: market.takers("wordcount"))
    assert member.job(anothers)["state"] == "claimed"


def test_it_survives_the_loss_of_every_receipt_and_refuses_a_swapped_payload(site, own_market, relay):
    market, member, lost = own_market, own_market.member(), []

    def lose_each_receipt_once(reply):
        if "outcomes" in reply and reply["id"] not in lost:
            lost.append(reply["id"])
            return True
        return False

    def swap_payloads(reply):
        for job in reply.get("payloads", ()):
            reply["payloads"][job] = b64(pack({"text": "swapped"}))

    relay.tamper = lose_each_receipt_once
    worker = start_worker(site, market, member, relay.url)
    jobs = [post(market, pack({"text": "word " * count})) for count in range(3)]
    assert [ending(market, job) for job in jobs] == ["0", "1", "2"]
    eventually(lambda: market.takers("wordcount"))
    # One registration, and a claim and a result for each job: nothing was signed twice.
    assert len(lost) == 7

    relay.tamper = swap_payloads
    assert "does not match its hash" in ending(market, post(market, pack({"text": "the real one"})))
    assert stop(market, worker, member)["stake"] == "20000000"


def test_it_follows_a_standby_to_the_writer(site, postgres):
    database = postgres.new_market()
    market = Market(Served(site, "--db", database))
    standby = site.serve("--db", database)
    start_worker(site, market, market.member(), standby.url)
    assert ending(market, post(market, pack({"text": "one"}))) == "1"


def test_it_says_why_it_cannot_work(site, market):
    worker = start_worker(site, market, market.creator.stranger(), market.served.url)
    assert worker.wait(60) == 1
    assert "not a member" in worker.output
