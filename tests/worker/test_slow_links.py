"""An honest worker is not slashed or stalled by a link that is slow, far or dead."""

import asyncio
import os
import signal

import pytest

from piecework.client import http
from piecework.client.connection import Connection
from piecework.protocol.attachments import digest, pack
from piecework.protocol.instructions import CreateJob
from piecework.protocol.queries import ListJobs, ListQueues
from piecework.worker.link import Link
from piecework.worker.prefetch import Prefetch
from tests.support.processes import eventually

MAKES = """
    @worker.handler("make")
    def make(size):
        if isinstance(size, str):
            mark(size)
            hold(f"{size}.go")
            return size
        return os.urandom(size)
"""


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(http, "_SILENCE_S", 0.5)
    monkeypatch.setattr(http, "_HIDDEN_BYTES_PER_S", 2_000_000)


async def connect(harness, relay):
    return await Connection.open(relay.url, harness.site.key("creator"))


async def test_transfers_that_outlast_the_time_limit_are_not_cut_off_while_they_move(harness, impatient):
    relay = harness.relay(up_bytes_per_s=3e6, down_bytes_per_s=3e6)
    connection, payload = await connect(harness, relay), pack(os.urandom(3_000_000))
    create = CreateJob(queue=harness.queue, kind="make", reward=1, payload_hash=digest(payload))
    id = (await connection.commit([create], [payload])).outcomes[0].job
    page = await connection.read(ListJobs(ids=(id,), include=("payloads",)))
    assert page.payloads[id] == payload
    assert max(relay.up.bytes, relay.down.bytes) < 3_100_000
    # The reply's time was a second old when the last of it arrived.
    assert connection.now_ms() > page.now_ms + 500
    await connection.close()


async def test_one_silent_connection_has_the_others_replaced_untried(harness, impatient):
    relay = harness.relay(round_trip_s=0.02)
    connection = await connect(harness, relay)
    await asyncio.gather(*(connection.read(ListQueues(harness.queue)) for _ in range(40)))
    relay.silence()
    before = relay.up.bytes
    await connection.read(ListQueues(harness.queue))
    assert relay.up.bytes - before < 5000
    await connection.close()


def test_jobs_claimed_ahead_go_back_unstarted_when_results_turn_large(harness):
    for _ in range(40):
        harness.post("make", 1, max_retries=0)
    large = [harness.post("make", 250_000, timeout=3, max_retries=0) for _ in range(32)]
    relay = harness.relay(up_bytes_per_s=2.5e6)
    harness.script(MAKES, url=relay.url)
    assert [len(job.result(60)) for job in large] == [250_000] * 32
    assert (harness.record().slashed, harness.record().given_back) == (0, 0)
    assert relay.up.bytes < 8_500_000


def test_giving_back_and_small_results_overtake_an_upload_that_cannot_finish(harness):
    worker = harness.script(MAKES, url=harness.relay(up_bytes_per_s=200e3).url)
    large = harness.post("make", 4_000_000, timeout=3, max_retries=0)
    eventually(lambda: large.state == "claimed")
    assert len(harness.post("make", 1, timeout=2, max_retries=0).result(60)) == 1
    eventually(lambda: large.state == "expired")
    assert "link could not send the result of 4,000 kB" in large.error and large.error in worker.output
    assert harness.record().slashed == 0


def test_a_result_that_meets_a_dead_connection_is_sent_again_in_time(harness):
    relay = harness.relay()
    harness.script(MAKES, url=relay.url)
    job = harness.post("make", "a", timeout=3, max_retries=0)
    harness.wait_until_heard(running=1)
    relay.silence()
    harness.release("a.go")
    assert job.result(60) == "a" and harness.record().slashed == 0


def test_a_worker_that_gets_no_replies_is_still_heard(harness):
    relay = harness.relay()
    harness.script(MAKES, url=relay.url)
    job = harness.post("make", "a", timeout=3600, heartbeat=2, max_retries=0)
    harness.wait_until_heard(running=1)
    relay.down.loses_all, since_ms = True, harness.seen()[0].last_seen_ms
    eventually(lambda: harness.seen()[0].last_seen_ms > since_ms + 5000, 20)
    relay.down.loses_all = False
    harness.release("a.go")
    assert job.result(60) == "a" and harness.record().slashed == 0


def test_a_worker_that_was_silent_too_long_says_what_it_lost(harness):
    worker = harness.script(MAKES)
    job = harness.post("make", "a", timeout=3600, heartbeat=1, max_retries=0)
    harness.wait_until_heard(running=1)
    os.killpg(worker.pid, signal.SIGSTOP)
    eventually(lambda: harness.record().slashed)
    os.killpg(worker.pid, signal.SIGCONT)
    eventually(lambda: f"Stopped job {job.id}" in worker.output and "The stake was slashed by" in worker.output)


def test_a_job_that_a_sleeping_worker_never_saw_costs_no_slash_and_no_retry(harness):
    worker = harness.script(MAKES)
    eventually(lambda: harness.takers("make"))
    os.killpg(worker.pid, signal.SIGSTOP)
    job = harness.post("make", 1, timeout=1, max_retries=0)
    eventually(lambda: harness.job_record(job).released_by)
    os.killpg(worker.pid, signal.SIGCONT)
    assert len(job.result(60)) == 1
    assert (harness.record().slashed, harness.record().expired) == (0, 0)


def ahead(job_s, round_trip_s=0.0, result_bytes=0, bytes_per_s=1e9, timeout_s=300):
    link = Link(None)
    link.round_trip_s, link.up.bytes_per_s = round_trip_s, bytes_per_s
    prefetch = Prefetch(["k"], 1, link, {})
    prefetch.result_bytes, prefetch.timeout_s = result_bytes, timeout_s
    prefetch.meters["k"].new_jobs, prefetch.meters["k"].new_seconds = 128, 128 * job_s
    return prefetch.ahead(prefetch.measured_kinds())


def test_claiming_ahead_covers_the_round_trip_and_no_more_than_the_link_carries():
    assert (ahead(1 / 64), ahead(1 / 64, round_trip_s=0.125)) == (6, 6 + 16)
    assert (ahead(0.25), ahead(0.25, round_trip_s=0.1), ahead(2, round_trip_s=0.1)) == (0, 1, 1)
    assert ahead(3600, round_trip_s=0.1, timeout_s=86_400) == ahead(3, round_trip_s=0.1, timeout_s=10) == 0
    assert ahead(0.001, result_bytes=400_000, bytes_per_s=1e6) == 2


class Remote:
    is_remote = True


@pytest.mark.parametrize(("busy_s", "is_waiting", "said"), [(9, True, 1), (9, False, 0), (1, True, 0)])
def test_a_worker_says_once_when_its_slots_wait_for_a_busy_link(monkeypatch, caplog, busy_s, is_waiting, said):
    now = [0.0]
    monkeypatch.setattr("piecework.worker.link.time", type("Clock", (), {"monotonic": lambda: now[0]}))
    link = Link(Remote())
    for _ in range(3):
        now[0] += 10
        link.up.took(200_000 * busy_s, busy_s)
        link.look(is_a_slot_waiting=is_waiting)
    assert caplog.text.count("holds this worker back. Sending results goes at 200 kB/s") == said
