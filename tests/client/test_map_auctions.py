"""`map` with an auction for each item. The clock moves only once the bidders have had their turn."""

import threading
from contextlib import closing, contextmanager, suppress
from decimal import Decimal

import pytest

import piecework
from piecework.protocol.attachments import unpack
from piecework.protocol.due import due_for_task
from piecework.protocol.queries import ListJobs
from piecework.testing import Sandbox
from tests.client.scene import RENT, Scene
from tests.support.processes import eventually

BIDDING_MS = 10_000
COST = 3 + 4 * RENT


@pytest.fixture(params=["blocking", "async"])
def still(request):
    with Sandbox() as box, closing(Scene(box.url, box.key("operator"), blocking=request.param == "blocking")) as scene:
        scene.box = box
        yield scene


def _turn(scene, bidders, *, answering=True):
    for task in scene.tasks("accepting_bids"):
        for hand in bidders:
            with suppress(piecework.Refused):
                hand.bid(task.id, "1")
    # Less than a window, so a task that opened just now is still open at the next turn.
    scene.box.advance(ms=BIDDING_MS * 6 // 10)
    tasks = scene.tasks("accepting_bids", "bidding_closed", "submitted")
    scene.operator.send_all([due for task in tasks if (due := due_for_task(task, scene.box.now))])
    for hand, handler in bidders.items() if answering else ():
        page = hand.client.read(ListJobs(worker=hand.address, states=("claimed",), include=("task_payloads",)))
        for job in page.jobs:
            hand.seen.append(job.id)
            hand.answer(job.id, handler(unpack(page.task_payloads[job.task])))


@contextmanager
def bidding(scene, *handlers, max_active=1000, answer_if=lambda: True):
    bidders, stop = {scene.hand(max_active): handler for handler in handlers}, threading.Event()

    def turns():
        while not stop.wait(0.002):
            _turn(scene, bidders, answering=answer_if())

    thread = threading.Thread(target=turns)
    thread.start()
    try:
        yield list(bidders)
    finally:
        stop.set()
        thread.join()


def square(number):
    return number * number


def answers(tasks):
    return [task.result() for task in tasks]


def test_each_item_gets_the_agreed_answer_and_a_second_run_gets_it_for_nothing(still):
    with bidding(still, square, lambda _: -1, square):
        for _ in range(2):
            assert answers(still.map(range(5), price=1, agree=2, name="n")) == [0, 1, 4, 9, 16]
            assert still.counts() == {"completed": 10, "disputed": 5}
    assert still.spent() == 5 * COST


def test_a_run_keeps_to_what_the_bidders_can_hold(still):
    with bidding(still, square, square, max_active=3):
        assert answers(still.map(range(30), price=1, agree=2)) == [square(number) for number in range(30)]
    assert still.spent() == 30 * (2 + 3 * RENT)


def test_a_budget_covers_every_seat(still):
    done = []
    with bidding(still, square, square, square), pytest.raises(piecework.BudgetExceeded):
        done.extend(task.result() for task in still.map(range(9), price=1, budget=10))
    assert done == [0, 1, 4]
    assert still.spent() == 3 * COST


def test_an_item_without_agreement_is_handed_back_and_raises(still):
    with bidding(still, square, lambda number: 2 * number):
        agreed, split = still.map([2, 3], price=1, agree=2)
    assert agreed.result() == 4
    with pytest.raises(piecework.NoAgreement):
        split.result()


def test_a_run_with_no_bidders_stops_and_says_so(still):
    with bidding(still), pytest.raises(piecework.RunStopped, match="start workers that bid"):
        list(still.map(range(1000), price=1))
    assert still.counts("tasks").keys() == {"cancelled"}


def test_failed_items_are_auctioned_again_on_the_new_terms(still):
    with bidding(still, lambda number: ValueError() if number else 0):
        assert [task.jobs[0].state for task in still.map([0, 3], price=1, name="n")] == ["completed", "expired"]
    with bidding(still, square):
        assert answers(still.map([0, 3], price=2, timeout=900, name="n")) == [0, 9]
    assert [(task.price, task.timeout_ms) for task in still.tasks()] == [(10**6, 300_000), (2 * 10**6, 900_000)]


def test_an_empty_wallet_leaves_no_task_without_a_result(still):
    done = []
    with bidding(still, square), pytest.raises(piecework.Refused, match="Ask the operator"):
        done.extend(task.result() for task in still.map(range(9), price=Decimal(150)))
    assert done == [0, 1]
    assert len(still.tasks()) == 2


def test_closing_calls_off_the_tasks_that_take_bids(scene):
    market, hand = scene.connect(), scene.hand()

    def serve_the_first():
        first = eventually(lambda: len(tasks := scene.tasks("accepting_bids")) == 4 and tasks[0].id)
        job = hand.bid(first, "1")
        scene.market.send("close_bidding", task=first)
        hand.answer(job, "done")

    serving = threading.Thread(target=serve_the_first)
    serving.start()
    tasks = market.map("work", range(4), price=1, bidding=3600, rounds=3, queue=scene.queue)
    assert next(tasks).result() == "done"
    serving.join()
    market.close()
    assert scene.counts("tasks")["cancelled"] == 3
    assert scene.spent() == 1 + 5 * RENT


def test_items_are_posted_again_while_the_work_that_crowds_them_out_is_unanswered(still):
    def one_was_posted_again():
        return max(still.box.snapshot()["tasks"], default=0) > 5

    with bidding(still, square, max_active=2, answer_if=one_was_posted_again):
        found = [task.result() for task in still.map(range(5), price=1, seats=1, timeout=30 * 86_400, ordered=False)]

    assert sorted(found) == [0, 1, 4, 9, 16]


def test_the_budget_holds_however_the_input_is_ordered(still):
    with bidding(still, square, square, square):
        for items, affordable in ((range(9), [0, 1, 4]), ([2, 8, 1], [4])):
            done = []
            with pytest.raises(piecework.BudgetExceeded):
                done.extend(task.result() for task in still.map(items, price=1, budget=10, name="n"))
            assert done == affordable
    assert still.spent() == 3 * COST


def test_a_tasks_outcome_outlives_its_client(still):
    market = still.connect()
    with bidding(still, square, lambda number: 2 * number):
        agreed, split = market.map("work", [2, 3], price=1, agree=2, queue=still.queue)
    market.close()
    assert agreed.result() == 4
    with pytest.raises(piecework.NoAgreement):
        split.result()
