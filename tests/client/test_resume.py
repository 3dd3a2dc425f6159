"""A named run that is started again."""

import sys
import threading
from contextlib import contextmanager
from decimal import Decimal

import pytest

import piecework
from piecework.protocol.queries import ListJobs
from tests.client.scene import RENT
from tests.support.processes import eventually

COST = 1 + RENT

KILLED = """
import sys, piecework
with piecework.connect() as market:
    list(market.map("work", range(int(sys.argv[2])), reward=1, queue=sys.argv[1], name="nightly", max_retries=0,
                    verify=False))
"""


@contextmanager
def killed_run(scene, served, count):
    """Posts `count` items as the served market's own key, and is killed when the block ends."""
    creator = served.spawn(sys.executable, "-c", KILLED, scene.queue, count)
    eventually(lambda: scene.counts() == {"open": count})
    yield scene.connect(served.key())
    creator.destroy()


def results(jobs):
    return [job.result() for job in jobs]


def test_a_run_that_was_killed_pays_for_nothing_twice(remote, served):
    hand = remote.hand()
    with killed_run(remote, served, 5) as market:
        paid, unreviewed, expired, held = hand.claim(4)
        hand.answer(paid, "paid")
        eventually(lambda: remote.counts().get("completed"))
    hand.answer(unreviewed, "unreviewed")
    hand.answer(expired, ValueError())
    before = market.balance()

    remote.hand().serve(lambda number: number)
    jobs = market.map("work", range(5), reward=1, queue=remote.queue, name="nightly", verify=False)
    assert results([next(jobs), next(jobs), next(jobs)]) == ["paid", "unreviewed", 2]
    # The claim from before the kill fails only now, with no retries left.
    hand.answer(held, ValueError())
    assert results(jobs) == [3, 4]
    assert remote.counts() == {"completed": 5}
    assert before - market.balance() == 1


@pytest.mark.parametrize(("reward", "timeout"), [(2, 300), (1, 900)], ids=["higher reward", "longer timeout"])
def test_new_terms_replace_only_what_no_worker_has_begun(plain, served, reward, timeout):
    hand = plain.hand()
    with killed_run(plain, served, 3) as market:
        (first,) = hand.claim()
    hand.answer(first, "early")

    jobs = market.map("work", range(3), reward=reward, timeout=timeout, queue=plain.queue, name="nightly")
    assert next(jobs).result() == "early"
    hand.serve(lambda number: number)
    assert results(jobs) == [1, 2]
    records = market.read(ListJobs(queue=plain.queue)).jobs[::-1]
    assert [(job.reward / 10**6, job.timeout_ms / 1000) for job in records] == [(1, 300), *[(reward, timeout)] * 2]


def test_a_finished_run_yields_every_result_again_for_nothing(scene):
    hand = scene.hand().serve(lambda number: -number)
    for _ in range(2):
        assert results(scene.map([1, 2, 1, 3], reward=1, name="n")) == [-1, -2, -1, -3]
    assert len(hand.seen) == 4
    assert results(scene.map([4, 3, 1, 1, 2], reward=5, name="n")) == [-4, -3, -1, -1, -2]
    assert scene.spent() == 4 * COST + 5 + RENT


def test_runs_with_other_names_or_none_share_nothing(plain):
    hand = plain.hand().serve(lambda number: number)
    for name in ("one", "other", None, None):
        list(plain.map([1], reward=1, name=name))
    assert len(hand.seen) == 4


def test_cancelled_items_are_posted_again(scene):
    hand = scene.hand()
    answering = threading.Thread(target=lambda: hand.answer(*hand.claim(), 0))
    answering.start()
    jobs = scene.map(range(4), reward=1, name="n")
    next(jobs)
    jobs.close()
    answering.join()

    hand.serve(lambda number: number)
    assert results(scene.map(range(4), reward=1, name="n")) == [0, 1, 2, 3]
    assert scene.spent() == 4 * COST


def test_the_budget_is_for_all_starts_together(remote):
    remote.hand().serve(lambda number: number)
    for budget, affordable in (("3.5", 3), ("3.5", 3), ("1", 3), ("5.5", 5)):
        done = []
        with pytest.raises(piecework.BudgetExceeded):
            done.extend(job.result() for job in remote.map(range(9), reward=1, budget=budget, name="n"))
        assert done == list(range(affordable))
        assert remote.spent() == affordable * COST


def test_disputes_from_before_do_not_stop_the_run_again(plain):
    plain.hand().serve(lambda number: number)
    with pytest.raises(piecework.RunStopped):
        list(plain.map(range(30), reward="0.01", name="n", check=lambda *_: False))
    states = [job.state for job in plain.map(range(30), reward="0.01", name="n")]
    assert states == ["disputed"] * 20 + ["completed"] * 10


def test_items_with_one_key_share_a_job(plain):
    plain.hand().serve(lambda number: number)
    items = [piecework.Keyed("a", 1), piecework.Keyed("b", 1), piecework.Keyed("a", 1)]
    jobs = list(plain.map(items, reward=1, name="n"))
    assert results(jobs) == [1, 1, 1]
    assert jobs[0].id == jobs[2].id != jobs[1].id
    assert plain.spent() == 2 * COST


def test_a_wallet_that_runs_dry_while_posting_again_leaves_no_job_behind(plain):
    hand = plain.hand().serve(lambda _: ValueError())
    list(plain.map(["failed"], reward=1, name="n", max_retries=0))
    hand.stop()
    with pytest.raises(piecework.Refused, match=r"needs 600\.002 CR"):
        list(plain.map(["failed", "new"], reward=Decimal(600), name="n", verify=False))
    assert "open" not in plain.counts()


def test_a_check_sees_what_was_paid_for_before(remote):
    remote.hand().serve(lambda number: number)
    assert not any(job.checked for job in remote.map(range(30), reward="0.01", name="n"))
    jobs = list(remote.map(range(30), reward="0.01", name="n", check=lambda _, result: result == 29))
    assert [job.checked for job in jobs] == [False] * 29 + [True]
    with pytest.raises(piecework.CheckFailed):
        jobs[0].result()


def test_the_budget_holds_however_the_input_is_ordered(remote):
    remote.hand().serve(lambda number: number)
    for items, affordable in ((range(6), [0, 1, 2]), (range(6)[::-1], []), ([2, 0, 5, 1], [2, 0])):
        done = []
        with pytest.raises(piecework.BudgetExceeded):
            done.extend(job.result() for job in remote.map(items, reward=1, budget="3.5", name="n"))
        assert done == affordable
        assert remote.spent() == 3 * COST


def test_the_budget_counts_what_a_killed_start_left_in_the_market(plain, served):
    with killed_run(plain, served, 3) as market:
        before = market.balance()
    plain.hand().serve(lambda number: number)
    with pytest.raises(piecework.BudgetExceeded):
        list(market.map("work", [7, 8, 0, 1, 2], reward=1, budget=4 * COST, queue=plain.queue, name="nightly"))
    assert before - market.balance() == COST


def test_an_open_job_is_replaced_when_the_run_names_its_workers(plain, served):
    outsider, named = plain.hand(), plain.hand()
    with killed_run(plain, served, 3) as market:
        pass
    options = {"reward": 1, "queue": plain.queue, "name": "nightly", "workers": [named.address]}
    taking = threading.Thread(target=lambda: results(market.map("work", range(3), **options)))
    taking.start()
    eventually(lambda: [job.workers for job in market.read(ListJobs(queue=plain.queue)).jobs] == [(named.address,)] * 3)
    assert outsider.send("claim_job", queue=plain.queue)["jobs"] == []
    named.serve(lambda number: number)
    taking.join()
