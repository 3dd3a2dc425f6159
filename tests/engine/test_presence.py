"""Who is online, and why a job waits."""

import pytest

from piecework.engine import presence
from piecework.protocol import instructions as i
from piecework.protocol.errors import Refused
from piecework.protocol.http import OFFLINE_MS
from piecework.protocol.queries import CountTakers, ExplainWait, ListKinds, ListPresence, SendHeartbeat
from tests.engine.rig import key

CAROL, WANDA, WALT = (key(name).address for name in ("carol", "wanda", "walt"))


@pytest.fixture
def database(in_memory):
    return in_memory


async def beat(rig, name="wanda", holder="one", kinds=("kind",), **fields):
    await rig.read(SendHeartbeat("q", (holder,), kinds, **fields), name)


async def seen(rig):
    return {one.holder: one for one in (await rig.read(ListPresence("q"))).workers}


async def post(rig, **fields):
    return (await rig.send("carol", i.CreateJob("q", "kind", 100, **fields))).job


async def test_workers_are_listed_by_their_heartbeats_or_their_claims(rig):
    await beat(rig, offers={"gpu": "a100"}, slots=4, min_reward=7)
    await beat(rig, "carol", "never_staked")
    for kind in ("a", "b"):
        await rig.send("walt", i.ClaimJob(queue="q", kinds=(kind,), holder="old"))
    heard_ms = rig.clock.now_ms()
    new, old = (listed := await seen(rig))["one"], listed["old"]
    assert (len(listed), new.address, new.offers, new.slots, new.min_reward) == (2, WANDA, {"gpu": "a100"}, 4, 7)
    assert (old.address, old.kinds, old.slots, old.online) == (WALT, ("b", "a"), None, True)
    rig.wait(OFFLINE_MS + 1)
    assert {name: one.online for name, one in (await seen(rig)).items()} == {"one": False, "old": True}
    rig.wait(OFFLINE_MS)
    assert {(one.online, one.last_seen_ms) for one in (await seen(rig)).values()} == {(False, heard_ms)}


async def test_a_worker_that_leaves_is_offline_at_once(rig):
    await beat(rig, leaving=True)
    assert not (await seen(rig))["one"].online


async def test_one_account_cannot_fill_the_list_or_push_another_out(rig, monkeypatch):
    monkeypatch.setattr(presence, "MOST_NAMES", 2000)
    await beat(rig, "walt", "honest")
    for number in range(200):
        await beat(rig, holder=f"h{number}", kinds=("kind",) * 60)
    assert set(await seen(rig)) == {"honest", *(f"h{number}" for number in range(180, 200))}


async def test_takers_have_the_machine_and_are_alive(rig):
    async def takers(needs=""):
        return (await rig.read(CountTakers("q", "kind", 100, needs))).workers

    await post(rig)
    await rig.send("wanda", i.ClaimJob(queue="q", holder="one", offers={"ram": 8}))
    await beat(rig)
    assert (await takers('{"ram": 8}'), await takers('{"ram": 9}')) == ([WANDA], [])
    rig.wait(OFFLINE_MS + 1)
    assert await takers() == []
    with pytest.raises(Refused, match="JSON object"):
        await takers("[")


@pytest.mark.parametrize(
    ("worker", "job", "reason", "words"),
    [
        (
            {"kinds": ("kimd",)},
            {},
            "no_worker",
            "take kimd. If its kind is mistyped, cancel it and post it again. "
            "Start one with: piecework worker --kind kind --queue q",
        ),
        ({"leaving": True}, {}, "no_worker", "last was seen 1s ago"),
        ({"offers": {"gpu": "t4", "ram": 9}}, {"needs": {"gpu": "\x1b", "ram": 8}}, "no_machine", "lacks gpu=\\x1b."),
        ({}, {"needs": {"piecework": 2}}, "no_machine", "Upgrade"),
        ({"min_reward": 250_000}, {}, "low_reward", "asks 0.25 CR"),
        ({}, {"exclude": (WANDA,)}, "kept_from", "exclude"),
        ({}, {"not_before": 1_800_000_060_000}, "not_before", "in 1m"),
        ({}, {}, "starting", "is online"),
    ],
)
async def test_a_job_says_why_it_waits(rig, worker, job, reason, words):
    await beat(rig, **worker)
    why = await rig.read(ExplainWait(await post(rig, **job)))
    assert why.reason == reason and words in why.message, why.message


async def test_a_worker_that_has_paused_a_creator_can_still_check_for_it(rig):
    await rig.send("wanda", i.ClaimJob(queue="q", holder="one", avoid_kinds=((CAROL, "kind"),)))
    await rig.send("walt", i.ClaimJob(queue="q", holder="one", avoid=(CAROL,)))
    assert (await rig.read(CountTakers("q", "kind", 100), "carol")).workers == [WANDA]
    assert "keep failing, so the workers have paused" in (await rig.read(ExplainWait(await post(rig)))).message


async def test_a_need_that_is_text_and_looks_like_a_number_is_advised_in_quotes(rig):
    job = await post(rig, needs={"cuda": "12.10", "gpu": "a100", "vram": 8.5})
    advice = (await rig.read(ExplainWait(job))).message
    assert """--offers 'cuda="12.10"' --offers gpu=a100 --offers vram=8.5""" in advice


async def test_each_kind_has_its_own_price(rig):
    for kind, price in (("kind", 250_000), ("cheap", 1)):
        await rig.send("wanda", i.ClaimJob(queue="q", kinds=(kind,), min_reward=price, holder="one"))
    await beat(rig, kinds=("kind", "cheap"), min_reward=1)
    assert "asks 0.25 CR" in (await rig.read(ExplainWait(await post(rig)))).message
    assert {row.kind: row.lowest_ask for row in (await rig.read(ListKinds())).kinds} == {"kind": 250_000, "cheap": 1}


async def test_a_worker_is_not_busy_with_a_job_that_it_has_answered_since_its_heartbeat(rig):
    first, second = await post(rig), await post(rig)
    await rig.send("wanda", i.ClaimJob(first, holder="one"))
    await beat(rig, started=(first,))
    await rig.send("wanda", i.FailJob(first))
    assert ((await rig.read(ExplainWait(second))).reason, (await seen(rig))["one"].running) == ("starting", 0)


async def test_a_job_waits_for_a_busy_worker_or_a_pause(rig):
    first, second = await post(rig), await post(rig)
    await rig.send("wanda", i.ClaimJob(first, holder="one"))
    await beat(rig, started=(first,))
    assert [(await rig.read(ExplainWait(id))).reason for id in (first, second)] == ["not_waiting", "busy"]
    await rig.send("operator", i.PauseQueue("q", True))
    assert (await rig.read(ExplainWait(second))).reason == "paused"
    with pytest.raises(Refused, match="no job 99"):
        await rig.read(ExplainWait(99))


async def test_a_task_says_that_it_needs_more_accounts(rig):
    task = (await rig.send("carol", i.CreateTask("q", "kind", 100, min_results=2))).task
    await rig.send("carol", i.OpenBidding(task))
    await beat(rig)
    await rig.send("wanda", i.PlaceBid(task, 50))
    assert "from 2 accounts, and only 1" in (await rig.read(ExplainWait(task=task))).message
    await beat(rig, "walt")
    assert (await rig.read(ExplainWait(task=task))).reason == "starting"


async def test_a_job_names_what_holds_up_the_start_of_its_pipeline(rig):
    first = await post(rig)
    last = await post(rig, after=(await post(rig, after=(first,)),))
    assert f"Job {first} has not started. No worker for kind" in (await rig.read(ExplainWait(last))).message
    await rig.send("wanda", i.ClaimJob(first))
    assert (await rig.read(ExplainWait(last))).message.endswith(f"Job {first} is running.")
    await rig.deliver(first)
    why = await rig.read(ExplainWait(last))
    assert why.reason == "review" and f"job approve {first}." in why.message and "review=0" in why.message
