"""A run checks other accounts' results on further accounts, with nothing asked of its caller."""

import itertools
import logging
import math
import random
import sys
import threading
from collections import Counter
from decimal import Decimal

import pytest

import piecework
from piecework.client.map import spot_checks
from piecework.client.map.judging import Agreed, Answer, AskAnother, Varied, judge
from piecework.client.map.sampling import Sampler, checks_needed
from piecework.protocol.queries import CountTakers, GetBalance, ListJobs
from tests.client.scene import RENT, Hand
from tests.support.processes import eventually

REWARD = Decimal("0.01")


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    monkeypatch.setattr(spot_checks, "chance", random.Random(1))


def square(number):
    return number * number + 1


def lie(number):
    return 0


def workers(scene, *handlers):
    """Each waits for work before the next starts, so the first gets the first jobs."""
    hands = []
    for handler in handlers:
        hands.append(scene.hand(max_active=8).serve(handler))
        eventually(lambda: scene.operator.read(CountTakers(scene.queue, "work", 10**9)).waiting == len(hands))
    return hands


def jobs_of(scene, **filters):
    return [job for page in scene.operator.pages(ListJobs(queue=scene.queue, **filters)) for job in page.jobs]


def blocked(scene):
    return scene.market.read(GetBalance(scene.key.address)).blocked


def results(jobs):
    return [job.result() for job in jobs]


@pytest.mark.parametrize("place", [0, 3])
def test_a_liar_leaves_no_wrong_result_and_is_paid_nothing(remote, place):
    remote.open_queue(dispute_bond_bps=10_000)
    hands = workers(remote, *[square] * place, lie, *[square] * (3 - place))
    liar = hands[place]
    assert results(remote.map(range(300), reward=REWARD)) == [square(number) for number in range(300)]

    lies = jobs_of(remote, worker=liar.address)
    assert 0 < len(lies) <= 64 and {job.state for job in lies} <= {"disputed", "claimed", "submitted"}
    assert {job.worker for job in jobs_of(remote, states=("disputed",))} == {liar.address}
    assert blocked(remote) == [liar.address]
    (disputed, *_) = jobs_of(remote, states=("disputed",))
    reason = remote.operator.read(ListJobs(ids=(disputed.id,), include=("reasons",))).reasons[disputed.id]
    assert f"gave {square(remote.market.job(disputed.id).payload)}".encode() in reason


def test_honest_workers_cost_few_checks_and_the_run_says_how_many(plain, caplog):
    caplog.set_level(logging.INFO, "piecework")
    workers(plain, square, square, square)
    jobs = list(plain.map(range(3000), reward=REWARD))
    checked = sum(job.checked for job in jobs)
    assert results(jobs) == [square(number) for number in range(3000)]
    assert 200 < checked < 330 and plain.counts() == {"completed": 3000 + checked}
    assert f"Checked {checked} of 3,000 results, for {(checked * REWARD).normalize()} CR." in caplog.messages

    sample = next(job for job in jobs if job.checked)
    before = plain.spent()
    sample.close()
    assert before - plain.spent() == 2 * RENT


@pytest.mark.parametrize(("verify", "least", "most"), [(1, 200, 200), (0.5, 95, 115), (False, 0, 0)])
def test_the_share_can_be_set(plain, verify, least, most):
    workers(plain, square, square)
    assert least <= sum(job.checked for job in plain.map(range(200), reward=REWARD, verify=verify)) <= most


@pytest.mark.parametrize("verify", [2, -1, "yes", None])
def test_a_share_is_from_0_to_1(plain, verify):
    with pytest.raises(piecework.Refused, match="a share from 0 to 1"):
        plain.map([1], reward=1, verify=verify)


def test_a_check_takes_the_place_of_spot_checks(plain):
    workers(plain, square, square)
    assert all(job.checked for job in plain.map(range(20), reward=REWARD, check=lambda *_: True))
    assert plain.counts() == {"completed": 20}


def own_worker(scene, handler):
    return Hand(scene, 8, scene.key).serve(handler)


def test_the_creators_own_worker_is_not_checked(plain):
    own = own_worker(plain, square)
    # An account that could check it, and that takes nothing else.
    plain.hand().send("claim_job", queue=plain.queue)
    assert not any(job.checked for job in plain.map(range(100), reward=REWARD, budget=100 * (REWARD + RENT)))
    assert plain.counts() == {"completed": 100}
    own.stop()


def test_the_creators_own_worker_can_prove_a_lie_alone(plain):
    (liar,) = workers(plain, lie)
    own = own_worker(plain, square)
    eventually(lambda: plain.operator.read(CountTakers(plain.queue, "work", 10**9)).waiting == 2)
    assert results(plain.map(range(50), reward=REWARD)) == [square(number) for number in range(50)]
    assert blocked(plain) == [liar.address]
    own.stop()


def test_with_nobody_to_check_it_goes_on_and_says_so(remote, caplog):
    workers(remote, square)
    assert [job.checked for job in remote.map(range(100), reward=REWARD)] == [False] * 100
    assert remote.counts() == {"completed": 100}
    assert sum("No other account is there to check" in message for message in caplog.messages) == 1


def test_an_account_that_never_takes_a_check_holds_nothing_up(plain):
    plain.post(reward=1)
    plain.hand().claim()
    workers(plain, square)
    assert results(plain.map(range(5), reward=REWARD, timeout=1)) == [square(number) for number in range(5)]


@pytest.mark.parametrize("count", [2, 3])
def test_answers_that_vary_stop_the_run_and_dispute_nobody(remote, count):
    answers = itertools.count()
    workers(remote, *[lambda _: f"answer \x1b{next(answers)}"] * count)
    with pytest.raises(piecework.Disagreement, match=r"(?s)answer \\x1b\d+.*answer \\x1b\d+.*verify=False") as stop:
        list(remote.map(range(50), reward=REWARD))
    assert len(set(stop.value.results.values())) == count
    assert "disputed" not in remote.counts() and "open" not in remote.counts() and not blocked(remote)


def test_same_decides_what_agrees(plain):
    workers(plain, lambda number: number + 1e-12, float)
    assert len(list(plain.map(range(1, 30), reward=REWARD, same=math.isclose))) == 29


@pytest.mark.parametrize("then", [[], [object()]], ids=["the input ends", "the input is refused"])
def test_what_a_turncoat_got_through_is_redone_and_named(plain, then):
    """Its one early lie goes unchecked, and it is caught when it later lies about everything."""
    is_open, lies = threading.Event(), []

    def cheat(number):
        return 0 if is_open.is_set() or number in lies else square(number)

    (liar,) = workers(plain, cheat)
    lies.append(3)
    jobs = plain.map([*range(200), *then], reward=REWARD, window=10)
    early = list(itertools.islice(jobs, 10))
    assert early[3].result() == 0
    hands = [plain.hand(max_active=2).serve(square) for _ in range(2)]
    eventually(lambda: plain.operator.read(CountTakers(plain.queue, "work", 10**9)).waiting == 3)
    threading.Event().wait(0.2)
    is_open.set()
    later = []
    with pytest.raises(piecework.WrongResults) as stop:
        later.extend(jobs)
    assert stop.value.corrections == {early[3].id: square(3)} and not stop.value.unconfirmed
    assert results(later) == [square(number) for number in range(10, 200)]
    assert blocked(plain) == [liar.address] and all(hand.seen for hand in hands)


def test_a_lie_about_what_nobody_can_do_is_not_taken_for_a_result(plain):
    workers(plain, lie, *[lambda number: square(number) if number else ValueError("no zero")] * 2)
    first, *others = plain.map(range(40), reward=REWARD, max_retries=0)
    assert results(others) == [square(number) for number in range(1, 40)]
    with pytest.raises(piecework.JobFailed, match="no zero"):
        first.result()


def test_checks_count_in_the_budget(plain):
    plain.open_queue(dispute_bond_bps=10_000)
    workers(plain, lie, square, square)
    done = []
    with pytest.raises(piecework.BudgetExceeded):
        done.extend(job.result() for job in plain.map(range(1000), reward=REWARD, budget=1))
    assert done == [square(number) for number in range(len(done))] and len(done) > 20
    assert Decimal("0.9") < plain.spent() <= 1


def test_a_wallet_keeps_enough_for_checks_and_bonds(plain):
    plain.open_queue(dispute_bond_bps=10_000)
    liar, *_ = workers(plain, lie, square, square)
    plain.market.burn(999)
    done = []
    with pytest.raises(piecework.Refused, match="Ask the operator"):
        done.extend(job.result() for job in plain.map(range(1000), reward=REWARD))
    assert done == [square(number) for number in range(len(done))]
    assert {job.state for job in jobs_of(plain, worker=liar.address)} == {"disputed"}


def test_a_named_run_pays_for_no_check_or_redo_twice(plain):
    workers(plain, lie, square, square)
    expected, spent = [square(number) for number in range(100)], None
    for ruled in (False, False, True):
        for job in jobs_of(plain, states=("disputed",)) if ruled else ():
            plain.operator.send("resolve_dispute", job=job.id, worker_wins=False)
        paid = plain.counts().get("completed")
        assert results(plain.map(range(100), reward=REWARD, name="n")) == expected
        assert paid in (None, plain.counts()["completed"])
        spent = spent or plain.spent()
    assert plain.spent() < spent


KILLED = """
import sys, piecework
with piecework.connect() as market:
    list(market.map("work", range(1), reward=1, queue=sys.argv[1], name="n"))
"""


def test_a_check_that_a_killed_run_bought_is_used(plain, served):
    first, second = plain.hand(), plain.hand()
    second.send("claim_job", queue=plain.queue)
    second.send("claim_job", job=plain.post(reward=1).id)
    creator = served.spawn(sys.executable, "-c", KILLED, plain.queue)
    first.answer(*first.claim(), "same")
    (check,) = second.claim()
    creator.destroy()
    second.answer(check, "same")
    (job,) = plain.connect(served.key()).map("work", range(1), reward=1, queue=plain.queue, name="n")
    assert job.checked and plain.counts() == {"completed": 2, "claimed": 1}


def test_a_run_gets_past_a_worker_that_fails_what_others_can_do_and_blocks_it(plain):
    spoiler, _ = workers(plain, lambda _: ValueError("not me"), square)
    assert results(plain.map(range(200), reward=REWARD, max_retries=1)) == [square(number) for number in range(200)]
    assert blocked(plain) == [spoiler.address]


@pytest.mark.parametrize(
    ("answers", "finding"),
    [
        ("a1", AskAnother({"a"}, False)),
        ("m1", Agreed()),
        ("a1 b1", Agreed()),
        ("a1 b2", AskAnother({"a", "b"}, True)),
        ("a1 m2", AskAnother({"a"}, True)),
        ("a1 b2 c2", AskAnother({"a"}, True)),
        ("a1 b2 c2 b2 b2", Agreed("a")),
        ("a1 b2 c1 c1 a1", Agreed("b")),
        ("a1 b2 c3", Varied()),
        ("a1 b2 c2 b1", Varied()),
        ("a1 b2 c1 b1", Varied()),
        ("m1 b2 c2", Varied()),
    ],
)
def test_what_answers_prove(answers, finding):
    found = judge([Answer(*answer) for answer in answers.split()], str.__eq__, creator="m")
    assert (type(found), found) == (type(finding), finding)


@pytest.mark.parametrize("size", [1, 1.5, 12])
def test_every_result_is_as_likely_to_be_drawn_however_the_results_trickle_in(size):
    chance, drawn = random.Random(2), Counter()
    sampler = Sampler(chance)
    sampler.passed = 100
    for _ in range(20_000):
        sampler.held += range(chance.choice([1, 5]))
        drawn.update(lot.sample for lot in sampler.draw(size, flush=True, is_last=False))
    assert drawn[0] / 20_000 == pytest.approx(1 / size, rel=0.15)
    assert drawn[4] / 10_000 == pytest.approx(1 / size, rel=0.15)
    assert checks_needed(12_000, size) == pytest.approx(12_000 / size, rel=0.02)
