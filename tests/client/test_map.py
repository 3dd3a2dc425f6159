"""`map` over jobs: order, windows, checks, budgets and the ways in which a run ends."""

import asyncio
import itertools
import signal
import sqlite3
import sys
import threading
from contextlib import closing
from decimal import Decimal

import pytest

import piecework
from piecework.client.map import run
from piecework.protocol.instructions import CancelJob, CloseJob
from piecework.protocol.queries import ListJobs
from tests.client.scene import RENT, Raw
from tests.support.processes import eventually

MIB = 1 << 20
COST = 1 + RENT


def collect(jobs, into):
    for job in jobs:
        into.append(job.payload)


def test_results_come_in_input_order_and_are_paid_for(scene):
    hand = scene.hand()
    jobs = scene.map(["a", "c", "d"], reward=1)
    answering = threading.Thread(target=lambda: [hand.answer(id, id) for id in hand.claim(3)[::-1]])
    answering.start()
    done = list(jobs)
    answering.join()

    assert [(job.payload, job.state) for job in done] == [("a", "completed"), ("c", "completed"), ("d", "completed")]
    assert [job.result() for job in done] == [job.id for job in done]
    assert scene.spent() == 3 * COST


def test_unordered_results_pass_a_slow_item(scene):
    hand = scene.hand()
    answering = threading.Thread(target=lambda: hand.answer(hand.claim(2)[1], "quick"))
    answering.start()
    with closing(scene.map(["slow", "fast"], reward=1, ordered=False)) as jobs:
        assert next(jobs).payload == "fast"
    answering.join()


def test_no_items_cost_nothing(scene):
    assert list(scene.map([], reward=1)) == []


def test_a_failed_item_is_handed_back_in_its_place(scene):
    scene.hand().serve(lambda number: ValueError("unlucky") if number == 1 else number)
    jobs = list(scene.map(range(3), reward=1, max_retries=0))
    assert [job.state for job in jobs] == ["completed", "expired", "completed"]
    with pytest.raises(piecework.JobFailed, match="unlucky"):
        jobs[1].result()


async def _is_double(number, result):
    await asyncio.sleep(0)
    return result == 2 * number


@pytest.mark.parametrize("check", [lambda number, result: result == 2 * number, _is_double], ids=["plain", "async"])
def test_results_that_fail_the_check_are_disputed(scene, check):
    scene.hand().serve(lambda number: 0 if number == 2 else 2 * number)
    states = [job.state for job in scene.map(range(4), reward=1, check=check)]
    assert states == ["completed", "completed", "disputed", "completed"]


def test_a_result_that_cannot_be_read_is_disputed(remote):
    remote.hand().serve(lambda _: Raw(bytes(16) + b"j{not json"))
    assert [job.state for job in remote.map([1], reward=1)] == ["disputed"]


@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_a_check_that_raises_stops_the_run_and_disputes_nothing(remote, raised, seen):
    def check(payload, result):
        raise raised

    remote.hand().serve(lambda number: number)
    with pytest.raises(seen):
        list(remote.map(range(5), reward=1, check=check))
    assert remote.counts().keys() <= {"submitted", "claimed", "cancelled"}


def test_a_slow_check_does_not_hold_back_what_it_has_passed(plain):
    first_is_out = threading.Event()

    def check(number, _):
        # The first call outlasts a turn, and the others wait until its job has been handed back.
        return first_is_out.wait(60) if number else not first_is_out.wait(0.15)

    plain.hand().serve(lambda number: number)
    states = []
    for job in plain.map(range(5), reward=1, check=check):
        first_is_out.set()
        states.append(job.state)
    assert states == ["completed"] * 5


def test_a_check_may_use_the_blocking_client(plain):
    plain.hand().serve(lambda number: number)
    assert next(plain.map([1], reward=1, check=lambda *_: plain.market.balance() > 0)).state == "completed"


# Sources


def test_an_endless_source_is_read_a_window_ahead(scene):
    scene.hand().serve(lambda number: number)
    source = itertools.count()
    with closing(scene.map(source, reward="0.01", window=10)) as jobs:
        assert [job.result() for job in itertools.islice(jobs, 35)] == list(range(35))
    assert next(source) <= 35 + 10
    assert "open" not in scene.counts()


def test_what_a_source_has_given_is_worked_on_while_it_blocks(plain):
    plain.hand().serve(lambda number: number)

    def source():
        yield 1
        eventually(lambda: plain.counts() == {"completed": 1})
        yield 2

    assert [job.result() for job in plain.map(source(), reward=1)] == [1, 2]


async def test_an_asynchronous_source_can_wait_for_results(plain):
    plain.hand().serve(lambda number: number + 1)
    feedback = asyncio.Queue()

    async def source():
        yield 0
        while (number := await feedback.get()) < 5:
            yield number

    async with piecework.connect_async(plain.url, plain.key) as market:
        async for job in market.map("work", source(), reward=1, queue=plain.queue, window=1):
            feedback.put_nowait(await job.result())
    assert plain.counts() == {"completed": 5}


def test_a_source_is_read_on_the_callers_thread(plain):
    plain.hand().serve(lambda row: row[0])
    with closing(sqlite3.connect(":memory:")) as database:
        assert [job.result() for job in plain.map(database.execute("values (1), (2)"), reward=1)] == [1, 2]


@pytest.mark.parametrize(
    ("third", "error", "message"), [(lambda: 1 / 0, ZeroDivisionError, "zero"), (object, piecework.Refused, "item 3")]
)
def test_a_source_that_fails_loses_nothing_that_came_before(remote, third, error, message):
    remote.hand().serve(lambda number: number)
    done = []
    with pytest.raises(error, match=message):
        collect(remote.map((make() for make in (int, int, third, int)), reward=1), done)
    assert done == [0, 0]
    assert remote.spent() == 2 * COST


@pytest.mark.parametrize("items", ["text", b"bytes", {"a": 1}])
def test_a_lone_payload_is_not_taken_for_a_list(plain, items):
    with pytest.raises(TypeError, match="Pass a list"):
        plain.map(items, reward=1)


def test_large_payloads_and_results_stay_within_the_windows_memory(plain, monkeypatch):
    monkeypatch.setattr(run, "WINDOW_BYTES", 2 * MIB)
    plain.hand().serve(lambda payload: payload * (MIB // len(payload)))
    pulled = []

    def source():
        for number in range(24):
            pulled.append(number)
            yield bytes([number]) * (1 if number < 12 else MIB)

    for number, job in enumerate(plain.map(source(), reward=1)):
        assert job.result() == bytes([number]) * MIB
        assert len(pulled) <= max(number, 12) + 6
    assert plain.counts() == {"completed": 24}


# Money


def test_a_budget_counts_the_rent(scene):
    scene.hand().serve(lambda number: number)
    done = []
    with pytest.raises(piecework.BudgetExceeded, match=r"4\.008 CR of the budget of 5 CR"):
        collect(scene.map(itertools.count(), reward=1, budget=5), done)
    assert done == [0, 1, 2, 3]
    assert scene.spent() == 4 * COST


def test_a_budget_that_is_just_enough_is_enough(remote):
    remote.hand().serve(lambda number: number)
    assert len(list(remote.map(range(5), reward=1, budget=5 * COST))) == 5


def test_a_failure_gives_its_reward_back_to_the_budget(remote):
    remote.hand().serve(lambda number: ValueError() if number < 3 else number)
    assert len(list(remote.map(range(5), reward=1, budget=2 + 5 * RENT, max_retries=0))) == 5


@pytest.mark.parametrize("check", [None, lambda *_: False], ids=["unreadable", "rejected"])
def test_a_budget_counts_the_bonds(plain, check):
    plain.open_queue(dispute_bond_bps=5000)
    plain.hand().serve(lambda _: 0 if check else Raw(bytes(16) + b"j?"))
    with pytest.raises(piecework.BudgetExceeded):
        list(plain.map(range(9), reward=1, budget=5, check=check))
    assert plain.spent() == 3 * (COST + Decimal("0.5"))


def test_an_empty_wallet_ends_a_run_after_what_it_paid_for(scene):
    scene.hand().serve(lambda number: number)
    done = []
    with pytest.raises(piecework.Refused, match="Ask the operator"):
        collect(scene.map(range(9), reward=300), done)
    assert done == [0, 1, 2]


# Stopping


def test_twenty_failures_in_a_row_stop_a_run_with_the_cause(scene):
    scene.hand().serve(lambda _: ValueError("out of memory"))
    with pytest.raises(piecework.RunStopped, match=r"20 items in a row .* out of memory"):
        list(scene.map(itertools.count(), reward="0.01", max_retries=0, window=50))
    assert "open" not in scene.counts()


def test_nineteen_do_not(plain):
    plain.hand().serve(lambda number: ValueError() if number % 20 else number)
    assert len(list(plain.map(range(60), reward="0.01", max_retries=0))) == 60


def test_scattered_failures_do_not_stop_a_run_by_finishing_last(plain):
    plain.hand().serve(lambda number: number if number % 3 else ValueError())
    assert len(list(plain.map(range(90), reward="0.01", max_retries=3))) == 90


def test_a_check_that_passes_nothing_is_stopped_at_twenty_disputes(plain):
    plain.hand().serve(lambda number: number)
    with pytest.raises(piecework.RunStopped, match="did not pass"):
        list(plain.map(range(200), reward="0.01", check=lambda *_: False))
    assert plain.counts()["disputed"] == 20


@pytest.mark.parametrize("how", ["generator", "client"])
def test_leaving_early_cancels_what_no_worker_has_claimed(scene, how):
    hand, market = scene.hand(), scene.connect()
    answering = threading.Thread(target=lambda: hand.answer(hand.claim(2)[0], "done"))
    answering.start()
    jobs = market.map("work", range(10), reward=1, queue=scene.queue)
    next(jobs)
    answering.join()
    eventually(lambda: sum(scene.counts().values()) == 10)
    (jobs if how == "generator" else market).close()
    assert scene.counts() == {"completed": 1, "claimed": 1, "cancelled": 8}


async def test_cancelling_the_task_cancels_the_jobs(plain):
    async with piecework.connect_async(plain.url, plain.key) as market:
        jobs = market.map("work", range(10), reward=1, queue=plain.queue)
        waiting = asyncio.ensure_future(anext(jobs))
        await asyncio.to_thread(eventually, plain.counts)
        waiting.cancel()
        await asyncio.wait([waiting])
        assert plain.counts().keys() == {"cancelled"}


INTERRUPTED = """
import signal, sys, piecework
signal.signal(signal.SIGINT, signal.default_int_handler)
with piecework.connect() as market:
    list(market.map("work", range(50), reward="0.01", queue=sys.argv[1]))
"""


def test_ctrl_c_cancels_the_jobs(plain, served):
    creator = served.spawn(sys.executable, "-c", INTERRUPTED, plain.queue)
    eventually(lambda: plain.counts() == {"open": 50})
    creator.send_signal(signal.SIGINT)
    creator.wait(60)
    assert "KeyboardInterrupt" in creator.output
    assert plain.counts() == {"cancelled": 50}


# What is handed back


def test_a_result_that_was_handed_back_is_kept_whatever_its_size(remote, monkeypatch):
    monkeypatch.setattr(run, "WINDOW_BYTES", MIB)
    remote.hand().serve(lambda number: bytes([number]) * MIB)
    market, jobs = remote.connect(), []
    for job in market.map("work", range(12), reward=1, queue=remote.queue):
        # A slow caller, for whom the results pile up.
        eventually(lambda: remote.counts() == {"completed": 12 - len(jobs)})
        job.close()
        jobs.append(job)
    market.close()
    assert [job.result() for job in jobs] == [bytes([number]) * MIB for number in range(12)]


def test_the_check_sees_a_result_whose_review_has_passed(remote):
    seen = []

    def check(number, result):
        eventually(lambda: remote.counts() == {"completed": 4})
        seen.append(result)
        return number % 2

    remote.hand().serve(lambda number: number)
    jobs = list(remote.map(range(4), reward=1, review=0, check=check))
    assert sorted(seen) == [0, 1, 2, 3]
    assert [(job.state, job.checked) for job in jobs] == [("completed", False), ("completed", True)] * 2
    assert jobs[1].result() == 1
    with pytest.raises(piecework.CheckFailed, match="did not pass") as failure:
        jobs[2].result()
    assert failure.value.result == 2


def test_a_job_that_another_process_closes_stops_the_run(plain):
    def close_it():
        eventually(plain.counts)
        (job,) = plain.operator.read(ListJobs(queue=plain.queue)).jobs
        plain.connect().send_all([CancelJob(job.id), CloseJob(job.id)])

    closing_it = threading.Thread(target=close_it)
    closing_it.start()
    with pytest.raises(piecework.RunStopped, match="closed by another process"):
        list(plain.map([1], reward=1))
    closing_it.join()
