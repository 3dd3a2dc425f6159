"""Which waiting claims are woken, and who counts as a taker."""

import asyncio

import pytest

from piecework.protocol import instructions as i
from piecework.protocol.errors import Refused
from piecework.protocol.http import OFFLINE_MS
from piecework.protocol.queries import CountTakers, SendHeartbeat
from tests.engine.rig import key, until

CAROL, WANDA, WALT = (key(name).address for name in ("carol", "wanda", "walt"))


@pytest.fixture
def database(in_memory):
    return in_memory


@pytest.fixture
async def wait(rig):
    """Starts a waiting claim, and gives the future of its jobs."""
    claims = []

    async def jobs_of(envelope):
        return (await rig.submit(envelope)).outcomes[0].jobs

    async def wait(name, **fields):
        envelope, before = rig.signed(name, i.ClaimJob(queue="q", **fields)), len(rig.engine.waiting)
        envelope.wait_ms = 20_000
        claims.append(asyncio.create_task(jobs_of(envelope)))
        await until(lambda: len(rig.engine.waiting) > before)
        return claims[-1]

    yield wait
    for claim in claims:
        claim.cancel()


async def post(rig, **fields):
    return (await rig.send("carol", i.CreateJob("q", "kind", 100, **fields))).job


@pytest.mark.parametrize("how", ["workers", "exclude", "block", "avoid"])
async def test_a_job_passes_over_claims_that_may_not_take_it(rig, wait, how):
    await rig.send("carol", i.SetBlock(WANDA, how == "block"))
    first, second = await wait("wanda", avoid=(CAROL,) * (how == "avoid")), await wait("walt")
    job = await post(rig, **{"workers": {"workers": (WALT,)}, "exclude": {"exclude": (WANDA,)}}.get(how, {}))
    assert (await second, first.done()) == ([job], False)


async def test_unblocking_wakes_a_claim(rig, wait):
    await rig.send("carol", i.SetBlock(WANDA, True))
    job, claim = await post(rig), await wait("wanda")
    await rig.send("carol", i.SetBlock(WANDA, False))
    assert await claim == [job]


async def test_an_approval_that_makes_room_wakes_a_claim(rig, wait):
    await rig.deliver(first := await rig.claimed_job(newcomer_limit=1))
    jobs, claim = [await post(rig, newcomer_limit=1) for _ in range(3)], await wait("wanda", limit=9)
    await rig.send("carol", i.ApproveResult(first))
    assert await claim == jobs[:2]


async def test_an_idle_worker_gets_a_retry_before_the_account_that_gave_it_back(rig, wait):
    await rig.send("wanda", i.FailJob(job := await rig.claimed_job()))
    await post(rig, not_before=rig.clock.now_ms() + 1000, workers=(WANDA,))
    for _ in range(5):
        await wait("wanda", limit=9)
    honest = await wait("walt")
    timed = rig.signed("wanda", i.ClaimJob(job))
    rig.jump(1000)
    assert (await rig.submit(timed)).outcomes[0].code == "wrong_state"
    assert await honest == [job]
    await rig.audit()


async def test_one_that_claims_by_id_is_a_taker_of_the_kind_that_it_holds(rig):
    rig.wait(OFFLINE_MS + 1)
    await rig.send("walt", i.ClaimJob(job=await post(rig)))
    found = [(await rig.read(CountTakers("q", kind, 100), "carol")).workers for kind in ("kind", "other")]
    assert found == [[WALT], []]


async def test_takers_are_those_that_wait_have_just_asked_or_are_busy(rig, wait):
    async def takers(kind="kind", reward=100, reader="carol"):
        return set((await rig.read(CountTakers("q", kind, reward), reader)).workers)

    assert await takers() == set()
    await rig.send("wanda", i.ClaimJob(queue="q", kinds=("kind",), min_reward=100))
    waiting = await wait("walt", avoid=(WANDA,), avoid_kinds=((CAROL, "paused"),))
    assert (await takers(), await takers(reward=99), await takers(reader="wanda")) == ({WANDA, WALT}, {WALT}, {WANDA})
    paused = await rig.read(CountTakers("q", "paused", 100), "carol")
    assert (paused.waiting, paused.workers) == (0, [WALT])
    rig.wait(5001)
    assert await takers() == {WALT}
    await post(rig)
    await waiting
    rig.wait(60_000)
    assert (await takers(), await takers(reader="wanda")) == ({WALT}, set())

    await rig.node.reload()
    assert await takers(reader="wanda") == await takers("other", reader="wanda") == {WALT}
    rig.wait(OFFLINE_MS + 1)
    assert (await takers(reader="wanda"), await takers("other", reader="wanda")) == ({WALT}, set())
    await rig.send("carol", i.SetBlock(WALT, True))
    assert (await takers(), await takers(reader="wanda")) == (set(), {WALT})
    await rig.send("operator", i.SetAccess("q", WALT, False))
    assert await takers(reader="wanda") == set()


async def test_the_claim_of_a_silent_holder_is_passed_over_until_it_is_heard_again(rig, wait):
    asleep, awake = await wait("wanda", holder="one", heartbeats=True), await wait("walt")
    rig.wait(8000)
    first, second = await post(rig), await post(rig)
    assert (await awake, asleep.done(), (await rig.job(second)).state) == ([first], False, "open")
    await rig.read(SendHeartbeat("q", ("one",)), "wanda")
    assert await asleep == [second]


async def test_the_claim_of_a_silent_holder_takes_nothing_when_its_wait_ends(rig):
    envelope = rig.signed("wanda", i.ClaimJob(queue="q", holder="one", heartbeats=True))
    envelope.wait_ms = 500
    claim = asyncio.create_task(rig.submit(envelope))
    while not rig.engine.waiting:
        await asyncio.sleep(0)
    rig.wait(8000)
    job = await post(rig)
    with pytest.raises(Refused, match="missed a heartbeat"):
        await claim
    assert (await rig.submit(envelope)).outcomes[0].jobs == [job]
