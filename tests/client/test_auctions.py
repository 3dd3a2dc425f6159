"""One auction, and the answer that its creator gets."""

import math
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

import piecework
from piecework.client.agreement import equal, find_agreement
from piecework.protocol.queries import CountTakers
from tests.client.scene import RENT, Raw
from tests.support.processes import eventually

LONG = 3600


def play(scene, task, *answers):
    """A new worker takes a seat for each answer, and then gives it."""
    hands = [scene.hand() for _ in answers]
    jobs = [hand.bid(task.id, "1") for hand in hands]
    task.close_bidding()
    for hand, job, answer in zip(hands, jobs, answers, strict=True):
        hand.answer(job, answer)


def states(task):
    return [job.state for job in task.jobs]


def test_those_who_agree_are_paid_and_the_dissenter_is_disputed(scene):
    task = scene.auction("scene", price="2", agree=2, bidding=LONG)
    assert scene.spent() == 3 * 2 + 4 * RENT
    play(scene, task, 41, 42, 42)

    assert task.result(timeout=60) == task.result() == 42
    assert states(task) == ["disputed", "completed", "completed"]
    assert [bid.price for bid in task.bids] == [1, 1, 1]

    scene.operator.send("resolve_dispute", job=task.jobs[0].id, worker_wins=False)
    eventually(lambda: task.state == "completed")
    assert states(task) == ["expired", "completed", "completed"]
    task.close()
    # Two rewards, less the liar's slash of ten times its bid.
    assert scene.spent() == 2 - 10


def test_the_answer_waits_for_every_seat(remote):
    task = remote.auction(price="1", agree=2, bidding=LONG)
    hands = [remote.hand() for _ in range(3)]
    jobs = [hand.bid(task.id, "1") for hand in hands]
    task.close_bidding()
    hands[0].answer(jobs[0], 1)
    hands[1].answer(jobs[1], 1)
    with pytest.raises(piecework.ResultTimeout):
        task.result(timeout=0.05)
    assert states(task) == ["submitted", "submitted", "claimed"]

    hands[2].answer(jobs[2], ValueError())
    assert task.result(timeout=60) == 1


@pytest.mark.parametrize(("agree", "answers"), [(2, [1, 2, 3]), (1, [1, 2]), (3, [1, 1, 2]), (2, [1, ValueError()])])
def test_without_agreement_the_choice_is_the_creators(remote, agree, answers):
    task = remote.auction(price="1", agree=agree, bidding=LONG)
    play(remote, task, *answers)

    with pytest.raises(piecework.NoAgreement) as failure:
        task.result(timeout=60)
    given = [answer for answer in answers if isinstance(answer, int)]
    assert list(failure.value.results.values()) == given
    assert states(task).count("submitted") == len(given)
    task.jobs[0].approve()


@pytest.mark.parametrize(
    "outlier", [0.4, "not a number", Raw(bytes(16) + b"j?")], ids=["far", "mistyped", "unreadable"]
)
def test_same_gives_floats_a_tolerance(remote, outlier):
    task = remote.auction(price="1", agree=2, bidding=LONG, same=math.isclose)
    play(remote, task, 0.3, outlier, 0.1 + 0.2)
    assert task.result(timeout=60) == 0.3
    assert states(task) == ["completed", "disputed", "completed"]


def test_a_broken_comparison_disputes_nothing_and_is_named(plain):
    task = plain.auction(price="1", agree=2, bidding=LONG, same=lambda one, other: one.missing)
    play(plain, task, 1, 1)
    with pytest.raises(piecework.NoAgreement, match="AttributeError"):
        task.result(timeout=60)
    assert states(task) == ["submitted", "submitted"]


@pytest.mark.parametrize(
    ("results", "needed", "same", "agreement"),
    [
        ([], 1, equal, None),
        ([5], 1, equal, (0, {0})),
        ([5], 2, equal, None),
        ([5, 6, 6], 1, equal, (1, {1, 2})),
        ([None, None], 2, equal, (0, {0, 1})),
        ([1, 3, 2], 3, lambda one, other: abs(one - other) <= 1, (2, {0, 1, 2})),
    ],
)
def test_which_results_agree(results, needed, same, agreement):
    assert find_agreement(dict(enumerate(results)), needed, same) == agreement


def test_another_round_replaces_the_seats_that_failed_at_the_same_price(scene):
    task = scene.auction(price="1", agree=2, bidding=LONG, rounds=2)
    play(scene, task, 7, ValueError(), ValueError())
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(task.result, timeout=60)
        (record,) = eventually(lambda: scene.tasks("accepting_bids"))
        assert (record.round, record.seats, record.ceiling) == (2, 2, 1_000_000)
        play(scene, task, 7)
        assert answer.result() == 7
    assert scene.spent() == 2 + 5 * RENT


def test_too_few_bids_use_up_the_rounds(scene):
    task = scene.auction(price="1", bidding=0.001, rounds=3)
    with pytest.raises(piecework.TaskFailed, match="too few bids: it needs 1"):
        task.result(timeout=60)
    assert scene.tasks()[0].round == 3
    assert scene.spent() == RENT


def test_a_task_that_nobody_delivers_says_why(remote):
    task = remote.auction(price="1", bidding=LONG)
    play(remote, task, ValueError("no GPU"))
    with pytest.raises(piecework.TaskFailed, match="no GPU"):
        task.result(timeout=60)


def test_a_task_that_is_called_off_is_not_reopened(scene):
    task = scene.auction(price="1", bidding=LONG, rounds=5)
    scene.hand().bid(task.id, "0.5")
    assert [bid.price for bid in task.bids] == [Decimal("0.5")]
    task.cancel()
    with pytest.raises(piecework.TaskFailed, match="called off"):
        task.result(timeout=60)
    task.close()
    assert scene.spent() == 0


def test_an_auction_that_cannot_be_paid_for_leaves_nothing_behind(remote):
    with pytest.raises(piecework.Refused) as refusal:
        remote.auction(price="400")
    assert refusal.value.code == "insufficient_funds"
    assert (remote.tasks(), remote.spent()) == ([], 0)


def test_a_creator_that_was_away_gets_the_answer_by_id(remote):
    task = remote.auction("scene", price="1", agree=2, bidding=LONG)
    play(remote, task, "a", "a", "b")
    found = remote.connect().task(task.id)
    assert (found.payload, found.result(timeout=60)) == ("scene", "a")
    assert states(found) == ["completed", "completed", "disputed"]


def test_a_key_finds_the_task_and_holds_it_to_the_agreement_asked_for_now(plain):
    task = plain.auction(price="1", bidding=LONG, idempotency_key="k")
    play(plain, task, "alone")
    again = plain.auction(price="1", agree=2, bidding=LONG, idempotency_key="k")
    assert again.id == task.id
    with pytest.raises(piecework.NoAgreement):
        again.result(timeout=60)


@pytest.mark.parametrize("outsider_says", ["honest", "majority"])
def test_two_seats_do_not_outvote_a_third_that_an_outsider_bears_out(plain, outsider_says):
    outsider = plain.hand().serve(lambda _: outsider_says)
    eventually(lambda: plain.operator.read(CountTakers(plain.queue, "work", 10**9)).waiting)
    task = plain.auction("in", price=1, agree=2, bidding=600)
    seats = {hand: hand.bid(task.id, "1") for hand in (plain.hand(), plain.hand(), plain.hand())}
    task.close_bidding()
    for (hand, job), result in zip(seats.items(), ("majority", "honest", "majority"), strict=True):
        hand.answer(job, result)

    if outsider_says == "majority":
        assert task.result() == "majority"
        assert plain.counts() == {"completed": 2, "disputed": 1}
    else:
        for handle in (task, plain.market.task(task.id)):
            with pytest.raises(piecework.NoAgreement) as failure:
                handle.result()
            assert sorted(failure.value.results.values()) == ["honest", "honest", "majority", "majority"]
        assert plain.counts() == {"submitted": 3, "completed": 1}
    assert len(outsider.seen) == 1
