"""Granted keys, names, and runs that outlive a key."""

from decimal import Decimal

import numpy as np
import pytest

import piecework
from piecework.client.map import items
from piecework.local.home import create_key
from piecework.protocol.attachments import digest
from piecework.protocol.instructions import CreateJob
from piecework.protocol.keys import Key
from piecework.protocol.queries import ListRuns, ReportRun
from piecework.testing import FundedSandbox
from tests.support.processes import eventually


@pytest.fixture
def calls():
    return []


@pytest.fixture
def box(calls):
    worker = piecework.Worker()

    @worker.handler("double")
    def double(number):
        calls.append(number)
        if isinstance(number, int) and number < 0:
            raise piecework.Reject("negative")
        return 2 * number

    with FundedSandbox(worker) as box:
        yield box


def granted(box, name, **grant):
    box.market.grant(box.key(name), **{"can": ["post"]} | grant)
    return box.client(name)


def results(market, numbers, **options):
    return [job.result() for job in market.map("double", numbers, reward=1, **options)]


def test_a_granted_key_makes_the_ordinary_calls(box):
    agent = granted(box, "agent", cap=10, per=3600, expires=7200)
    assert (agent.account, agent.address) == (box.market.address, box.key("agent").address)
    assert results(agent, [1, 2]) == [2, 4]
    assert agent.balance() == box.market.balance() == Decimal("997.996")
    (grant,) = box.market.grants()
    assert (grant.spent, grant.per_ms, grant.expires_ms) == (2_004_000, 3_600_000, box.now + 7_200_000)
    first = agent.post("double", 3, reward=1, idempotency_key="order 7")
    assert box.market.post("double", 3, reward=1, idempotency_key="order 7").id == first.id
    assert [(kind.kind, kind.open) for kind in agent.kinds()] == [("double", 1)]


def test_a_name_works_wherever_an_address_does(box):
    market, ann = box.market, box.client("ann")
    market.transfer("ann", 1)
    box.client("operator").mint("ann", 1)
    assert ann.balance() == 1002
    assert results(market, [1], workers=["worker"], exclude=["ann"]) == [2]
    market.block("worker")
    with pytest.raises(piecework.ResultTimeout):
        market.post("double", 1, reward=1).result()
    assert (market.name_of(ann.address), market.name_of(market.genesis.operator)) == ("ann", "operator")
    assert {member.name for member in market.members()} >= {"ann", "worker"}


def test_a_name_that_means_two_accounts_is_refused(box):
    box.client("ann")
    create_key("ann")
    with pytest.raises(piecework.Refused, match="also the local key"):
        box.market.transfer("ann", 1)


def test_a_run_stops_at_its_keys_cap_and_another_key_goes_on(box, calls):
    first, got = granted(box, "first", cap="5.5"), []
    with pytest.raises(piecework.Refused, match="cap"):
        got.extend(job.result() for job in first.map("double", range(8), reward=1, name="eight"))
    assert got == [0, 2, 4, 6, 8]
    assert results(granted(box, "second", can="post,review"), range(8), name="eight") == list(range(0, 16, 2))
    assert results(box.market, range(8), name="eight") == list(range(0, 16, 2))
    assert calls == list(range(8))


@pytest.mark.parametrize("can", ["post", "post,review"])
def test_a_revoked_key_stops_its_run_and_loses_no_result(box, calls, can):
    run = granted(box, "agent", can=can).map("double", range(6), reward=1, name="six", window=3)
    assert next(run).result() == 0
    box.market.revoke(box.key("agent"))
    with pytest.raises(piecework.Refused, match="was revoked"):
        list(run)
    assert results(box.market, range(6), name="six") == list(range(0, 12, 2))
    assert sorted(calls) == list(range(6))


def test_a_key_that_may_not_review_says_so_about_another_keys_run(box):
    results(box.market, [1], name="one")
    with pytest.raises(piecework.PieceworkError, match="right to review"):
        results(granted(box, "agent"), [1], name="one")


def test_a_run_that_the_last_release_began_is_not_paid_again(box, calls):
    market = box.market
    secret = box.key("default").derive(f"run {market.genesis.id} double old")
    session, item = market._inner.session, items.Encoder(items.RunSecret(secret)).encode(1)
    create = CreateJob("default", "double", 10**6, idempotency_key=item.key, payload_hash=digest(item.attachment))
    box.run(session.do(create, item.attachment))
    box.drain()
    assert results(market, [1, 2], name="old") == results(market, [1, 2], name="old") == [2, 4]
    assert calls == [1, 2]


def test_a_run_that_the_last_release_began_finds_the_bytes_that_it_sent_as_base64(box, calls):
    market, secret = box.market, items.RunSecret(box.key("default").derive(f"run {box.market.genesis.id} double old"))
    item = items.Encoder(secret).encode(["AAE="])
    create = CreateJob("default", "double", 10**6, idempotency_key=item.key, payload_hash=digest(item.attachment))
    box.run(market._inner.session.do(create, item.attachment))
    box.drain()
    for _ in range(2):
        jobs = list(market.map("double", [[b"\0\1"], [b"new"], [np.ones(2)]], reward=1, name="old"))
        assert [job.id for job in jobs] == [1, 2, 3] and jobs[1].result() == [b"new", b"new"]
    assert len(calls) == 3


@pytest.mark.parametrize("options", [{}, {"verify": False}, {"budget": 100}])
def test_a_rejected_item_is_not_posted_again(box, calls, options):
    for _ in range(2):
        jobs = list(box.market.map("double", [1, -1], reward=1, name="two", **options))
        with pytest.raises(piecework.JobRejected, match="negative"):
            jobs[1].result()
    assert calls == [1, -1]
    jobs[1].close()
    list(box.market.map("double", [1, -1], reward=1, name="two", **options))
    assert calls == [1, -1, -1]


def reported(market, state):
    return eventually(lambda: [run for run in market.read(ListRuns()).runs if run.state == state])[0]


def test_a_run_reports_how_it_went(box):
    jobs = list(box.market.map("double", [1, -1, 2, -2], reward=1, name="four"))
    run = reported(box.market, "finished")
    assert (run.name, run.total, run.done, run.failed, run.spent) == ("four", 4, 4, 2, 2_000_000)
    assert [(each.reason, each.count, each.job) for each in run.failures] == [("negative", 2, jobs[1].id)]
    assert (run.first_id, run.last_id) == (jobs[0].id, jobs[3].id)
    with pytest.raises(piecework.BudgetExceeded):
        results(box.market, range(9), budget=3)
    run = reported(box.market, "stopped")
    assert (run.total, run.done, "budget" in run.why) == (9, 2, True)


def test_a_run_reports_while_its_caller_is_busy(box, monkeypatch):
    monkeypatch.setattr("piecework.client.map.reporting._EVERY_S", 0.01)
    run = box.market.map("double", (number for number in range(5)), reward=1, window=1)
    next(run)
    assert reported(box.market, "running").total is None
    run.close()
    assert "stopped taking" in reported(box.market, "stopped").why


def test_a_server_with_no_route_for_reports_does_not_harm_a_run(plain, monkeypatch):
    monkeypatch.setattr(ReportRun, "path", "/v1/no-such-route")
    monkeypatch.setattr("piecework.client.map.reporting._EVERY_S", 0.001)
    plain.hand().serve(lambda number: number)
    assert [job.result() for job in plain.map(range(20), reward=1)] == list(range(20))
    assert plain.market.read(ListRuns(queue=plain.queue)).runs == []


def test_a_granted_key_works_over_http(remote):
    key = Key.generate()
    remote.market.grant(key.address, can="post", cap=2)
    agent = remote.connect(key)
    remote.hand().serve(lambda number: number)
    assert (agent.account, agent.post("work", 1, reward=1, queue=remote.queue).result()) == (remote.key.address, 1)


def test_a_job_that_was_closed_elsewhere_shows_how_it_ended(box):
    job = box.market.post("double", 1, reward=1, review=0)
    box.drain()
    box.market.job(job.id).close()
    assert (job.state, job.worker is not None, job.closed) == ("completed", True, True)
    with pytest.raises(piecework.Refused, match="was closed"):
        job.result()
