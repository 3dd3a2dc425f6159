"""Workers that bid by themselves."""

import signal
from collections import Counter
from decimal import Decimal

from piecework import NoAgreement
from piecework.protocol.instructions import CloseTask, ResolveDispute
from piecework.protocol.queries import GetHistory, ListJobs, ListTasks
from tests.support.processes import eventually

SQUARES = """
    @worker.handler("square", bid={bid})
    def square(number):
        return {answer}
"""


def bidders(task):
    return [(bid.worker, bid.price) for bid in task.bids]


def test_a_function_prices_each_task_from_its_payload(harness):
    earlier = harness.auction("square", 3)
    price = "lambda task: None if task.payload == 0 else task.price / (task.payload + 1) if task.payload < 9 else 0.5"
    worker = harness.script(
        SQUARES.format(bid=price, answer="[number**2, piecework.current_job().task]"), concurrency=3
    )
    declined, inexact, later = (harness.auction("square", number) for number in (0, 9, 4))
    assert eventually(lambda: bidders(later)) == [(harness.address(), Decimal("0.2"))]
    assert bidders(earlier) == [(harness.address(), Decimal("0.25"))]
    assert bidders(declined) == bidders(inexact) == []
    assert "not an exact amount" in worker.output
    later.close_bidding()
    assert later.result(60) == [16, later.id]
    assert harness.post("square", 5).result(60) == [25, None]


def test_a_seat_holds_capacity_until_it_is_outbid_and_a_drain_withdraws_it(harness):
    worker = harness.script(SQUARES.format(bid="'0.5'", answer="number**2"))
    too_cheap = harness.auction("square", 1, price="0.49")
    first, second = harness.auction("square", 2, seats=1), harness.auction("square", 3, seats=1)
    eventually(lambda: first.bids and not harness.takers("square"))
    plain = harness.post("square", 4)
    assert (bidders(second), bidders(too_cheap), plain.state) == ([], [], "open")

    rival = harness.client("rival")
    rival.send("register_worker", queue=harness.queue, stake=20_000_000)
    rival.send("place_bid", task=first.id, price=400_000)
    assert eventually(lambda: bidders(second)) == [(harness.address(), Decimal("0.5"))]

    worker.send_signal(signal.SIGINT)
    assert worker.wait(60) == 0
    assert (bidders(second), harness.record().active) == ([], 0)


def test_a_cancelled_task_frees_its_seat(harness):
    harness.script(SQUARES.format(bid="'0.5'", answer="number**2"))
    first, second = harness.auction("square", 2), harness.auction("square", 3)
    eventually(lambda: first.bids)
    first.cancel()
    eventually(lambda: second.bids)
    second.close_bidding()
    assert second.result(60) == 9


def most_held(harness, task_ids):
    """The most seats and jobs that each key had at once, from the tasks' histories."""
    steps = {"bid": 1} | dict.fromkeys(
        ("outbid", "bid_withdrawn", "bid_cancelled", "submitted", "gave_back", "timed_out"), -1
    )
    changes = sorted(
        (moment.position, steps[event.what], event.address)
        for id in task_ids
        for moment in harness.operator.read(GetHistory(task=id)).moments
        for event in moment.events
        if event.what in steps
    )
    held, most = Counter(), Counter()
    for _, step, address in changes:
        held[address] += step
        most[address] = max(most[address], held[address])
    return most


def test_five_workers_with_a_liar_and_a_death_never_give_a_wrong_answer(harness):
    honest = "number**2"
    cast = {
        "liar": ("0.1", "number**2 + 1"),
        "doomed": ("0.2", "(mark('won'), hold('never'))"),
        "cheap": ("0.3", honest),
        "fair": ("0.4", honest),
        "dear": ("0.5", honest),
    }
    limits = {name: 2 if name == "doomed" else 40 for name in cast}
    workers = {
        name: harness.script(
            SQUARES.format(bid=repr(bid), answer=answer), key=name, stake="1000", max_active=limits[name], wait=False
        )
        for name, (bid, answer) in cast.items()
    }
    for worker in workers.values():
        worker.wait_for("Working on")

    opener = harness.auction("square", 0, agree=2, timeout=4)
    eventually(lambda: {bid.price for bid in opener.bids} == {Decimal("0.1"), Decimal("0.2"), Decimal("0.3")})
    opener.close_bidding()
    harness.wait_for_marks("won")
    harness.wait_until_heard("doomed", running=1)
    workers.pop("doomed").destroy()
    options = {"price": "1", "agree": 2, "bidding": 0.4, "rounds": 100, "queue": harness.queue, "window": 60}
    tasks = [opener, *harness.creator.map("square", range(1, 200), **options)]

    undecided = []
    for number, task in enumerate(tasks):
        try:
            assert task.result(60) == number**2
        except NoAgreement as disagreement:
            assert sorted(disagreement.results.values()) == [number**2, number**2 + 1]
            undecided.append(task)
    assert len(tasks) == 200 and opener in undecided and len(undecided) < 100
    disputed = harness.operator.read(ListJobs(queue=harness.queue, states=("disputed",), limit=1000)).jobs
    assert {job.worker for job in disputed} == {harness.address("liar")}
    most = most_held(harness, [task.id for task in tasks])
    assert all(
        1 <= most[harness.address(name)] <= limit == harness.record(name).max_active for name, limit in limits.items()
    )

    for task in undecided:
        for job in task.jobs:
            if job.state == "submitted":
                job.approve() if job.result() == task.payload**2 else job.dispute("wrong")
    disputed = harness.operator.read(ListJobs(queue=harness.queue, states=("disputed",), limit=1000)).jobs
    assert not any(each.code for each in harness.operator.send_all([ResolveDispute(job.id, False) for job in disputed]))
    eventually(
        lambda: all(task.at_rest for task in harness.operator.read(ListTasks(queue=harness.queue, limit=1000)).tasks)
    )
    assert not any(outcome.code for outcome in harness.creator.send_all([CloseTask(task.id) for task in tasks]))
    for worker in workers.values():
        worker.terminate()
    assert [worker.wait(60) for worker in workers.values()] == [0] * 4
    assert {name for name in cast if harness.record(name).slashed} == {"liar", "doomed"}
    assert (harness.record("doomed").expired, harness.record("liar").earned) == (1, 0)
    for name in cast:
        harness.client(name).send("deregister_worker", queue=harness.queue)
    assert harness.totals().vault == 0
