"""Single jobs, money and the connection."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import pytest

import piecework
from piecework.protocol.queries import GetMarket, ListJobs, ListTasks
from tests.client.scene import FUNDS, RENT
from tests.support.processes import free_port

MIB = 1 << 20


def test_a_job_from_posting_to_closing(scene):
    hand = scene.hand().serve(lambda payload: len(payload["text"].split()))
    before = hand.client.balance()
    job = scene.post({"text": "to be or not"}, reward="0.25")

    assert job.result(timeout=60) == 4
    assert (job.state, job.worker, job.reward) == ("submitted", hand.address, Decimal("0.25"))
    assert hand.client.balance() == before

    job.approve()
    assert job.state == "completed"
    assert hand.client.balance() == before + Decimal("0.25")
    assert [event.what for moment in job.history() for event in moment.events] == [
        *("posted", "claimed", "submitted", "paid")
    ]
    job.close()
    assert scene.market.balance() == FUNDS - Decimal("0.25")
    with pytest.raises(piecework.Refused, match="closed"):
        scene.market.job(job.id)


def test_values_come_back_as_they_went(scene):
    scene.hand().serve(lambda payload: payload)
    for value in (None, "", "żółć 🙂", b"\x00\xff", 0, False, 2**63, [1.5, {"a": None}], "x" * MIB, b"y" * MIB):
        job = scene.post(value, reward="0.01")
        result = job.result(timeout=60)
        assert (result, type(result)) == (value, type(value))
        assert scene.market.job(job.id).payload == value


def test_an_expired_job_raises_with_the_workers_error(scene):
    scene.hand().serve(lambda _: ValueError("no such model"))
    job = scene.post(reward="1", max_retries=1)

    with pytest.raises(piecework.JobFailed, match="2 attempts") as failure:
        job.result(timeout=60)
    assert failure.value.error == job.error == "no such model"
    assert scene.spent() == RENT


def test_a_wait_that_times_out_leaves_the_job_alone(scene):
    job = scene.post(reward="1")
    with pytest.raises(TimeoutError, match=r"(?s)wait again, or cancel it.*[Nn]o worker"):
        job.result(timeout=0.01)
    assert job.state == "open"

    job.cancel()
    with pytest.raises(piecework.JobFailed, match="cancelled"):
        job.result()
    assert scene.spent() == RENT


def test_a_dispute_shows_the_arbiter_its_reason(scene):
    hand, job = scene.hand(), scene.post("question", reward="1")
    hand.claim()
    job.extend(timedelta(minutes=1))
    hand.answer(job.id, "nonsense")
    job.dispute("it makes no sense")

    assert job.state == "disputed"
    page = scene.operator.read(ListJobs(ids=(job.id,), include=("reasons",)))
    assert page.reasons[job.id].endswith(b"it makes no sense")
    assert scene.operator.job(job.id).result() == "nonsense"


def test_another_member_sees_the_record_and_no_more(scene):
    scene.hand().serve(lambda _: "secret answer")
    job = scene.post("secret question", reward="1")
    job.result(timeout=60)
    seen = scene.connect(scene.member()).job(job.id)

    assert seen.state == "submitted"
    for read in (lambda: seen.payload, seen.result):
        with pytest.raises(piecework.Refused, match="not for this key"):
            read()


def test_posting_again_with_a_key_finds_the_job(scene):
    first = scene.post({"a": 1, "b": 2}, reward="1", idempotency_key="once")
    assert scene.post({"b": 2, "a": 1}, reward="1", idempotency_key="once").id == first.id
    with pytest.raises(piecework.Refused) as refusal:
        scene.post({"a": 2}, reward="1", idempotency_key="once")
    assert refusal.value.code == "key_conflict"
    assert scene.spent() == 1 + RENT


def test_options_reach_the_job(remote):
    job = remote.post(reward=2, timeout=timedelta(hours=1), max_retries=0, priority=7, review=1.5, not_before=60)
    (record,) = remote.market.read(ListJobs(ids=(job.id,))).jobs
    assert (record.reward, record.timeout_ms, record.max_retries, record.priority) == (2_000_000, 3_600_000, 0, 7)
    assert record.review_ms == 1500
    assert record.not_before > record.created_ms


@pytest.mark.parametrize(
    ("payload", "options", "complaint"),
    [
        (None, {"reward": 0.1}, "not an exact amount"),
        (None, {"reward": "0.0000001"}, "too many decimals"),
        (None, {"reward": "0"}, "reward"),
        (None, {"reward": "1001"}, "needs 1001.002 CR"),
        (None, {"reward": 1, "timeout": "5m"}, "not a duration"),
        (None, {"reward": 1, "retries": 1}, "no option 'retries'"),
        (float("nan"), {"reward": 1}, "JSON has no nan"),
        (object(), {"reward": 1}, "cannot be sent"),
        (None, {"reward": 1, "after": 5}, "after takes a list"),
        (None, {"reward": 1, "after": ["5"]}, "after takes jobs"),
        (None, {"reward": 1, "workers": ["nobody"]}, "neither an address nor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_and_costs_nothing(plain, payload, options, complaint):
    with pytest.raises((piecework.Refused, TypeError), match=complaint):
        plain.post(payload, **options)
    assert plain.spent() == 0


def test_money_moves(scene):
    friend = scene.connect(scene.member())
    scene.market.transfer(friend.address, "2.5")
    friend.burn(1, memo="cashed out")
    assert (scene.market.balance(), friend.balance()) == (FUNDS - Decimal("2.5"), FUNDS + Decimal("1.5"))


def test_the_stream_of_changes_resumes(scene):
    start = scene.market.read(GetMarket()).position
    first = scene.post(reward="1")
    seen = next(scene.market.changes(start, queue=scene.queue))
    second = scene.post(reward="1")
    later = next(scene.market.changes(seen.through, queue=scene.queue))
    assert [[job.id for job in changes.jobs] for changes in (seen, later)] == [[first.id], [second.id]]


def test_threads_share_a_client(plain):
    plain.hand().serve(lambda number: number * 2)

    def life(number):
        job = plain.post(number, reward="0.01")
        result = job.result(timeout=60)
        job.approve()
        return result

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(life, range(200))) == [number * 2 for number in range(200)]
    assert plain.counts() == {"completed": 200}


async def test_concurrent_calls_share_a_transaction_and_fail_alone(plain, proxy):
    async with piecework.connect_async(proxy.url, plain.key) as market:
        posts = [market.post("work", n, reward="5000" if n == 7 else "1", queue=plain.queue) for n in range(300)]
        jobs = await asyncio.gather(*posts, return_exceptions=True)
    assert proxy.transactions == 1
    assert jobs.pop(7).code == "insufficient_funds"
    assert len({job.id for job in jobs}) == 299


async def test_closing_ends_the_waits_that_are_left(plain):
    async with piecework.connect_async(plain.url, plain.key) as market:
        job = await market.post("work", reward="1", queue=plain.queue)
        waiting = asyncio.create_task(job.result())
        await market.balance()
    for late in (waiting, market.balance(), job.cancel()):
        with pytest.raises(piecework.PieceworkError, match="is closed"):
            await late


def test_a_market_that_a_server_holds_says_so(served):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIECEWORK_HOME", str(served.home))
        with pytest.raises(piecework.PieceworkError, match=f"another process is serving .* {served.url}"):
            piecework.connect(served.home / "market.db")


def test_a_market_in_this_process_keeps_what_it_was_told(tmp_path):
    with piecework.connect(tmp_path / "own.db") as market:
        id = market.post("work", "kept", reward="1").id
    with piecework.connect(tmp_path / "own.db") as market:
        assert market.job(id).payload == "kept"


def test_the_environment_names_the_market_and_the_key(served, monkeypatch):
    monkeypatch.setenv("PIECEWORK_URL", served.url)
    monkeypatch.setenv("PIECEWORK_KEY", str(served.key("operator")))
    with piecework.connect() as market:
        assert market.address == market.genesis.operator


def test_a_missing_server_is_named(served):
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(piecework.Unavailable, match="piecework serve"):
        piecework.connect(url, served.key(), patience=0)
    with pytest.raises(piecework.PieceworkError, match=f"write {url}"):
        piecework.connect(url.removeprefix("http://"), served.key())


def test_a_timeout_of_zero_gives_a_result_that_is_there(scene):
    hand, job = scene.hand(), scene.post("in", reward=1)
    with pytest.raises(piecework.ResultTimeout):
        job.result(timeout=0)
    hand.answer(*hand.claim(), "out")
    assert job.result(timeout=0) == "out"

    task = scene.auction("in", price=1, seats=1, bidding=600)
    seat = hand.bid(task.id, "1")
    scene.market.send("close_bidding", task=task.id)
    hand.answer(seat, "won")
    assert task.result(timeout=0) == "won"


async def test_a_handle_holds_the_markets_own_record(plain):
    plain.open_queue(dispute_bond_bps=5000)
    hand = plain.hand()
    async with piecework.connect_async(plain.url, plain.key) as market:

        async def is_current(handle, listing=ListJobs):
            page = await market.read(listing(ids=(handle.id,)))
            return [handle.record] == (page.tasks or page.jobs)

        job = await market.post("work", reward=1, queue=plain.queue, idempotency_key="one")
        assert await is_current(job) and job.record.review_ms == 86_400_000
        hand.claim()
        await job.extend(5)
        assert await is_current(job)
        hand.answer(job.id, 1)
        await job.dispute("why")
        assert await is_current(job) and job.record.bond == 500_000
        assert await is_current(await market.auction("work", price=1, queue=plain.queue), ListTasks)
        hand.serve(lambda number: number)
        async for job in market.map("work", range(2), reward=1, queue=plain.queue):
            assert await is_current(job)
