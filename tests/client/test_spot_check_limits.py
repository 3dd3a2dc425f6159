"""What a worker can do to get round spot checks, stall a run, or have an honest worker blamed."""

import gc
import threading
import time
from contextlib import suppress

import pytest

import piecework
from piecework.client.map.spot_checks import SpotCheckedRun
from piecework.protocol.queries import CountTakers
from tests.client.scene import Raw
from tests.client.test_spot_checks import REWARD, blocked, jobs_of, lie, results, square, workers
from tests.support.processes import eventually


def takers(scene, count):
    eventually(lambda: scene.operator.read(CountTakers(scene.queue, "work", 10**9)).waiting == count)


class Running(threading.Thread):
    def __init__(self, jobs):
        super().__init__(daemon=True)
        self.jobs, self.done, self.error = jobs, [], None
        self.start()

    def run(self):
        try:
            for job in self.jobs:
                self.done.append(job)
        except BaseException as error:
            self.error = error


def test_more_than_1000_results_can_be_released_at_once(plain):
    for _ in range(2):
        plain.hand().serve(square)
    takers(plain, 2)
    assert len(list(plain.map(range(12_000), reward=REWARD))) == 12_000


def test_three_bad_rows_do_not_turn_the_checks_off(plain):
    def honest(number):
        return square(number) if number >= 3 else ValueError("bad row")

    liar = plain.hand()
    hands = [plain.hand(), plain.hand()]
    run = Running(plain.map(range(20), reward=REWARD))
    claimed = liar.claim(20)
    assert len(claimed) == 20
    for hand in hands:
        hand.serve(honest)
    takers(plain, 2)
    for job in claimed:
        liar.answer(job, 0)
    run.join()
    assert [job.state for job in run.done[:3]] == ["expired"] * 3
    assert results(run.done[3:]) == [square(number) for number in range(3, 20)]


def test_a_liar_cannot_get_an_honest_worker_blocked(plain):
    honest, liar = plain.hand(), plain.hand()
    run = Running(plain.map(range(20), reward=REWARD, timeout=1))
    for job in honest.claim(20):
        honest.answer(job, ValueError("bad row"))
    liar.serve(lie)
    run.join()
    assert len(run.done) == 20 and honest.address not in blocked(plain)


def test_a_worker_that_is_stopped_once_is_not_blocked(plain):
    stopped = plain.hand()
    run = Running(plain.map(range(32), reward=REWARD))
    for job in stopped.claim(32):
        stopped.answer(job, ValueError("the worker was stopped"))
    plain.hand().serve(square)
    run.join()
    assert len(run.done) == 32 and blocked(plain) == []


def test_a_bad_row_and_an_idle_account_do_not_hang_the_run(plain):
    plain.open_queue(others_first=False)
    plain.post(reward=1)
    plain.hand().claim()
    workers(plain, lambda number: square(number) if number else ValueError("bad row"))
    run = Running(plain.map(range(3), reward=REWARD, timeout=1))
    run.join()
    assert [job.state for job in run.done] == ["expired", "completed", "completed"]


def test_a_worker_that_sends_unreadable_results_is_got_past(plain):
    garbler = plain.hand().serve(lambda _: Raw(bytes(16) + b"j{"))
    takers(plain, 1)
    for _ in range(3):
        plain.hand().serve(square)
    takers(plain, 4)
    assert results(plain.map(range(200), reward=REWARD)) == [square(number) for number in range(200)]
    assert blocked(plain) == [garbler.address]


def test_checks_resume_when_a_busy_account_is_back(plain):
    busy = plain.hand(max_active=8)
    busy.send("claim_job", job=plain.post(reward=1).id)
    (first,) = workers(plain, square)
    jobs = plain.map(range(200), reward=REWARD, timeout=1, window=20)
    next(jobs)
    busy.serve(square)
    takers(plain, 2)
    checked = [job.checked for job in jobs if job.worker == first.address]
    assert len(checked) > 40 and busy.seen
    assert any(checked)


def test_a_twin_of_a_replaced_lie_gets_the_right_result(plain):
    workers(plain, lie, square, square)
    items = [piecework.Keyed("a", 5), *[piecework.Keyed(str(n), n) for n in range(3)], piecework.Keyed("a", 5)]
    jobs = list(plain.map(items, reward=REWARD, name="n", window=2))
    assert (jobs[0].result(), jobs[-1].state, jobs[-1].result()) == (26, "completed", 26)


def outvoted(plain):
    *_, honest = seats = [plain.hand() for _ in range(3)]
    task = plain.auction(5, price=1, seats=3, agree=2, bidding=60)
    won = [hand.bid(task.id, 1) for hand in seats]
    with suppress(piecework.Refused):
        task.close_bidding()
    for hand, job in zip(seats, won, strict=True):
        hand.answer(job, 26 if hand is honest else 0)
    return task, honest


def test_an_outsiders_check_that_a_stop_cancelled_is_bought_again(plain):
    outsider = plain.hand()
    outsider.send("claim_job", job=plain.post(reward=1).id)
    task, honest = outvoted(plain)
    with pytest.raises(piecework.ResultTimeout):
        task.result(timeout=0.5)
    (check,) = jobs_of(plain, states=("open",))
    plain.market.job(check.id).cancel()  # As `TaskRun._withdraw` does on Ctrl-C.
    outsider.serve(square)
    takers(plain, 1)
    with suppress(piecework.NoAgreement):
        plain.market.task(task.id).result(timeout=5)
    assert [job.state for job in jobs_of(plain, worker=honest.address)] != ["disputed"]


def test_an_outsiders_answer_still_counts_once_it_has_left(plain):
    task, honest = outvoted(plain)
    outsider = plain.hand().serve(square)
    takers(plain, 1)
    with pytest.raises(piecework.NoAgreement):
        task.result(timeout=5)
    outsider.stop()
    outsider.send("deregister_worker", queue=plain.queue)
    with suppress(piecework.NoAgreement):
        plain.market.task(task.id).result(timeout=5)
    assert [job.state for job in jobs_of(plain, worker=honest.address)] != ["disputed"]


def test_results_that_wait_for_a_check_keep_within_the_memory_limit(plain, monkeypatch):
    monkeypatch.setattr("piecework.client.map.run.WINDOW_BYTES", 100_000)
    plain.hand().send("claim_job", job=plain.post(reward=1).id)
    workers(plain, lambda _: bytes(100_000))
    Running(plain.map(range(32), reward=REWARD))
    eventually(lambda: plain.counts().get("submitted") == 32)
    time.sleep(1)
    (run,) = [one for one in gc.get_objects() if type(one) is SpotCheckedRun and one._order.queue == plain.queue]
    assert sum(len(item.handle._result or b"") for item in run._line) <= 400_000
