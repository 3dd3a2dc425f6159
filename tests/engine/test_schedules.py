"""Schedules fire once for each tick."""

from datetime import datetime

import pytest

from piecework.protocol import instructions as i
from piecework.protocol.cron import next_tick
from piecework.protocol.errors import Refused
from piecework.protocol.limits import HOUR, MINUTE
from piecework.protocol.queries import ListSchedules


async def add(rig, cron="* * * * *", budget=1000, **fields):
    await rig.send("carol", i.CreateSchedule("q", "often", "kind", 100, budget, cron, **fields))


def posted(rig):
    return rig.engine.market.totals.last_job


async def listed(rig):
    (one,) = (await rig.read(ListSchedules())).schedules
    return one


async def test_each_tick_fires_once_whatever_restarts_and_missed_ticks_become_one(rig):
    await add(rig)
    assert (await listed(rig)).next_ms == rig.clock.now_ms() + MINUTE
    rig.wait(MINUTE - 1)
    assert posted(rig) == 0
    rig.wait(1)
    await rig.node.reload()
    rig.wait(MINUTE - 1)
    assert posted(rig) == 1
    rig.jump(HOUR)
    await rig.node.reload()
    assert posted(rig) == 2
    rig.wait(1)
    assert posted(rig) == 3
    await rig.audit()


async def test_a_schedule_that_cannot_fire_says_why_and_logs_nothing(rig):
    await add(rig, budget=200)
    await rig.send("operator", i.PauseQueue("q", True))
    position = rig.engine.writer.position
    rig.wait(3 * MINUTE)
    assert "paused" in (await listed(rig)).problem and rig.engine.writer.position == position
    await rig.send("operator", i.PauseQueue("q", False))
    rig.wait(1000)
    assert posted(rig) == 1
    rig.wait(3 * MINUTE)
    spent = await listed(rig)
    assert (posted(rig), spent.next_ms) == (2, None) and "spent its budget" in spent.problem


async def test_a_schedule_that_is_replaced_keeps_only_its_new_ticks(rig):
    await add(rig)
    await rig.send("carol", i.RemoveSchedule("often"))
    await add(rig, "*/2 * * * *")
    rig.wait(2 * MINUTE)
    assert posted(rig) == 1


@pytest.mark.parametrize("database", [":memory:"])
@pytest.mark.parametrize(
    ("cron", "tz", "words"),
    [
        ("daily", "UTC", "number of fields"),
        ("0 0 */31 * MON#2", "UTC", "no date matches"),
        ("* * * * *", "Oslo", "no time zone"),
        ("* * * * *", "../../etc/passwd", "no time zone"),
    ],
)
async def test_a_schedule_that_could_never_fire_is_not_logged(rig, cron, tz, words):
    position = rig.engine.writer.position
    with pytest.raises(Refused, match=words):
        await add(rig, cron, tz=tz)
    assert rig.engine.writer.position == position


@pytest.mark.parametrize(
    ("cron", "after", "tick"),
    [
        # The clocks skip 02:30, and then have it twice.
        ("30 2 * * *", "2027-03-27T02:30+01:00", "2027-03-28T03:00+02:00"),
        ("30 2 * * *", "2027-10-30T02:30+02:00", "2027-10-31T02:30+02:00"),
        ("30 2 * * *", "2027-10-31T02:30+02:00", "2027-11-01T02:30+01:00"),
        ("30 2 * * *", "2027-10-31T02:10+01:00", "2027-11-01T02:30+01:00"),
        ("30 * * * *", "2027-10-31T02:30+02:00", "2027-10-31T02:30+01:00"),
    ],
)
def test_a_change_of_the_clocks_neither_drops_a_tick_nor_repeats_one(cron, after, tick):
    after_ms, tick_ms = (int(datetime.fromisoformat(time).timestamp()) * 1000 for time in (after, tick))
    assert next_tick(cron, "Europe/Oslo", after_ms + 4) == tick_ms
