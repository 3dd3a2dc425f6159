"""Whose work a worker leaves alone: named creators, pauses after failures, and creators that dispute too much."""

import signal
from types import SimpleNamespace

import pytest

import piecework
from piecework.protocol.keys import Key
from piecework.worker import pauses as pauses_module
from piecework.worker.pauses import Pauses, Scope
from tests.support.processes import eventually

HALVES = 'worker.handler("half", bid="0.5")(lambda number: number / 2)'


def post_as(harness, market, payload=2, **options):
    return market.post("half", payload, **({"reward": "0.01", "queue": harness.queue} | options))


def test_a_worker_neither_claims_nor_bids_where_it_may_not_or_will_not(harness):
    carl, dora, me, other = harness.client("carl"), harness.client("dora"), harness.address(), harness.address("other")
    dora.block(me)
    closed = [(carl, {}), (dora, {}), (harness.creator, {"workers": [other]}), (harness.creator, {"exclude": [me]})]
    jobs = [post_as(harness, market, reward="1", **options) for market, options in closed]
    terms = {"price": "1", "queue": harness.queue, "bidding": 600}
    tasks = [market.auction("half", 2, **terms, **options) for market, options in closed]
    worker = harness.script(HALVES, avoid=["carl"])
    assert harness.post("half", 4, workers=[me]).result(60) == 2
    allowed = harness.auction("half", 4, exclude=[other])
    eventually(lambda: allowed.bids)
    assert [job.state for job in jobs] == ["open"] * 4 and not any(task.bids for task in tasks)
    assert "Waiting" not in worker.output
    allowed.cancel()
    dora.unblock(me)
    assert jobs[1].result(60) == 1


def test_the_command_adds_to_the_creators_that_a_module_avoids(harness):
    jobs = [post_as(harness, harness.client(name), reward="1") for name in ("carl", "dora")]
    harness.command(f"{harness.write(HALVES, avoid=['carl'])}:worker", "--avoid", "dora")
    assert harness.post("half", 4).result(60) == 2
    assert [job.state for job in jobs] == ["open"] * 2


def test_avoid_takes_a_short_list_of_real_keys(harness):
    with pytest.raises(TypeError, match=r"avoid=\['carl'\]"):
        piecework.Worker(avoid="carl")
    worker = harness.command("--kind", "echo", "--avoid", "nobody", "--", "cat", wait=False)
    assert worker.wait(60) == 1 and "neither an address nor" in worker.output
    with pytest.raises(piecework.Refused, match="100 creators at most"):
        piecework.Worker(avoid=[Key.generate().address for _ in range(101)])


def test_bad_payloads_pause_only_their_creator_and_kind(harness):
    for _ in range(40):
        harness.post("half", "malformed", reward="1", max_retries=0)
    worker = harness.script(f"{HALVES}\nworker.handler('echo')(str)")
    worker.wait_for("Pausing for 10 s, for that creator")
    assert post_as(harness, harness.client("other")).result(60) == 1
    assert harness.post("echo", "x").result(60) == "x"
    assert (harness.totals().jobs["expired"], harness.totals().jobs["open"]) == (5, 35)


def test_a_handler_that_fails_for_everybody_spares_most_of_their_jobs(harness):
    for number in range(8):
        post_as(harness, harness.client(f"creator{number}"), "anything", max_retries=0)
    worker = harness.script(f"{HALVES}\nworker.handler('echo')(str)")
    worker.wait_for("Pausing for 10 s, for everybody")
    assert harness.post("echo", "x").result(60) == "x"
    assert (harness.totals().jobs["expired"], harness.totals().jobs["open"]) == (5, 3)


def job(id, creator="ann", reward=100, attempt=1):
    return SimpleNamespace(id=id, creator=creator, kind="k", reward=reward, attempt=attempt)


@pytest.fixture
def fail(monkeypatch):
    """Lets every pause end, fails some jobs, and returns the lengths of the pauses that this starts."""
    now = [0.0]
    monkeypatch.setattr(pauses_module, "monotonic", lambda: now[0])

    def fail(pauses, jobs):
        now[0] += 1000
        assert not pauses.current()
        return [seconds for each in jobs for seconds in pauses.failed(each).values()]

    return fail


def test_the_pause_doubles_until_successes_make_up_for_it_and_usual_retries_do_not_count(fail):
    pauses = Pauses()
    assert fail(pauses, map(job, [1, 2, 3, 4] * 10)) == []
    assert fail(pauses, [job(5)]) == [10] and pauses.current() == [Scope("ann", "k")]
    assert fail(pauses, map(job, [1, 2, 3, 4, 5] * 10)) == []
    assert fail(pauses, map(job, range(10, 30))) == [20]
    assert fail(pauses, map(job, range(30, 35))) == [40]
    pauses.succeeded(job(39, reward=750))
    assert not pauses.current() and not pauses.has_failures
    assert fail(pauses, map(job, range(40, 45))) == [10]
    assert fail(Pauses(), [job(1, attempt=attempt) for attempt in range(1, 9)]) == [10]


@pytest.mark.parametrize(("good", "is_paused"), [(job(0, reward=1), True), (job(0, "bob"), True), (job(0), False)])
def test_only_a_creators_own_good_jobs_of_real_worth_excuse_its_bad_ones(fail, good, is_paused):
    pauses = Pauses()
    for id in range(1, 20):
        pauses.failed(job(id))
        pauses.succeeded(good)
    assert pauses.current() == [Scope("ann", "k")] * is_paused


def test_one_creator_cannot_prolong_a_pause_for_everybody(fail):
    pauses = Pauses()
    assert fail(pauses, [job(id, f"creator{id}") for id in range(5)]) == [10]
    assert fail(pauses, [job(id, f"creator{id}") for id in range(5, 10)]) == [20]
    assert fail(pauses, map(job, range(10, 20))) == [10] and pauses.current() == [Scope("ann", "k")]


def test_a_worker_drops_a_creator_whose_disputes_pile_up_and_remembers(harness):
    worker, fair = harness.script(HALVES), harness.client("fair")

    def delivered(market, count):
        jobs = [post_as(harness, market) for _ in range(count)]
        assert [job.result(60) for job in jobs] == [1] * count
        return jobs

    for number, each in enumerate(delivered(fair, 20)):
        each.dispute("no") if number < 3 else (each.approve(), each.close())
    # Results that wait for review are not paid yet, and a dispute counts even if its job is gone at once.
    jobs = delivered(harness.creator, 20)
    worker.send_signal(signal.SIGINT)
    worker.wait(60)
    for each in jobs[:3]:
        each.dispute("no")
    harness.operator.send("resolve_dispute", job=jobs[0].id, worker_wins=True)
    jobs[0].close()

    for _ in range(2):
        worker = harness.script(HALVES)
        refused = harness.post("half", 2, reward="1")
        delivered(fair, 1)
        assert refused.state == "open" and worker.output.count("No longer serving") == 1
        assert f"No longer serving {harness.creator.address}" in worker.output
        worker.destroy()
    assert worker.output.index("record: 1 ruled on, 5 open, 0 lapsed") < worker.output.index("registered")

    worker = harness.script(HALVES)
    for each in jobs[3:]:
        each.approve()
    assert refused.result(60) == 1 and "Again serving" in worker.output


def test_disputes_count_while_it_runs_unless_the_worker_loses_them(harness):
    worker, right = harness.script(HALVES), harness.client("right")
    for market in (right, harness.creator):
        for each in [post_as(harness, market) for _ in range(3)]:
            each.result(60)
            each.dispute("no")
            if market is right:
                harness.operator.send("resolve_dispute", job=each.id, worker_wins=False)
    worker.wait_for(f"No longer serving {harness.creator.address}")
    refused = harness.post("half", 2, reward="1", not_before=0.5)
    assert post_as(harness, right, not_before=0.5).result(60) == 1 and refused.state == "open"
