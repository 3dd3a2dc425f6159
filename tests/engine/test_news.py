"""Progress and log lines."""

import asyncio

import pytest

from piecework.engine import news as board
from piecework.protocol import instructions as i
from piecework.protocol.errors import Refused
from piecework.protocol.http import MAX_LINE_CHARS, MAX_NOTE_CHARS
from piecework.protocol.queries import GetNews, JobNews, SendHeartbeat


@pytest.fixture
def database(in_memory):
    return in_memory


async def held(rig, name="wanda"):
    id = (await rig.send("carol", i.CreateJob("q", "kind", 100))).job
    await rig.send(name, i.ClaimJob(id, holder="one"))
    return id


async def tell(rig, id, *lines, name="wanda", **news):
    await rig.read(SendHeartbeat("q", ("one",), news=[JobNews(id, lines=lines, **news)]), name)


async def test_lines_arrive_once_and_progress_stays_until_it_changes(rig):
    id, position = await held(rig), rig.engine.writer.position
    await tell(rig, id, "a", "b", fraction=0.5, note="half")
    await tell(rig, id, "a", "b", "c")
    await tell(rig, id, "b", first_line=1)
    news = await rig.read(GetNews(id, after=1))
    assert (news.fraction, news.note, news.ended) == (0.5, "half", False)
    assert (news.first_line, news.lines, news.next_line, news.position) == (1, ["b", "c"], 3, position)


async def test_dropped_lines_show_as_a_gap(rig):
    await tell(rig, id := await held(rig), "a")
    await tell(rig, id, "z", first_line=25)
    news = await rig.read(GetNews(id, after=1))
    assert (news.first_line, news.lines) == (25, ["z"])


async def test_only_the_holder_writes_and_only_the_parties_read(rig):
    id = await held(rig)
    await tell(rig, id, "forged", name="walt")
    await tell(rig, id, "true")
    assert (await rig.read(GetNews(id))).lines == (await rig.read(GetNews(id), "wanda")).lines == ["true"]
    for name in ("walt", "operator"):
        with pytest.raises(Refused, match="creator and worker"):
            await rig.read(GetNews(id), name)


async def test_a_retry_goes_on_with_the_log_and_its_worker_cannot_read_the_earlier_part(rig):
    await tell(rig, id := await held(rig), "first", fraction=0.9)
    await rig.send("wanda", i.FailJob(id))
    rig.wait(1000)
    await rig.send("walt", i.ClaimJob(id, holder="one"))
    assert ((await rig.read(GetNews(id))).fraction, (await rig.read(GetNews(id), "walt")).lines) == (None, [])
    await tell(rig, id, "second", name="walt")
    news = await rig.read(GetNews(id))
    assert (news.lines, news.attempt, news.fraction) == (["first", "second"], 2, None)
    assert (await rig.read(GetNews(id), "walt")).lines == ["second"]


async def test_a_follower_is_woken_by_a_line_by_progress_and_by_the_end(rig):
    id = await held(rig)

    async def after(action, line):
        reading = asyncio.create_task(rig.read(GetNews(id, line, wait_ms=20_000)))
        await asyncio.sleep(0.01)
        assert not reading.done()
        await action
        return await asyncio.wait_for(reading, 10)

    assert (await after(tell(rig, id, "a"), 0)).lines == ["a"]
    assert (await after(tell(rig, id, fraction=0.25), 1)).fraction == 0.25
    assert (await after(rig.deliver(id), 1)).ended


async def test_a_long_log_ends_with_its_last_page_and_outlives_its_job_for_the_creator(rig):
    await tell(rig, id := await held(rig), *map(str, range(1500)))
    await rig.deliver(id)
    await rig.send("carol", i.ApproveResult(id), i.CloseJob(id))
    first = await rig.read(GetNews(id))
    last = await rig.read(GetNews(id, first.next_line))
    assert (first.ended, last.ended, first.lines + last.lines) == (False, True, [*map(str, range(1500))])
    assert (await rig.read(GetNews(id), "walt")).lines == []


async def test_a_follower_keeps_its_place_through_a_restart(rig):
    await tell(rig, id := await held(rig), "a", "b")
    await rig.node.reload()
    assert (await rig.read(GetNews(id, 2))).next_line == 2
    await tell(rig, id, "c", first_line=2)
    assert (await rig.read(GetNews(id, 2))).lines == ["c"]


async def test_a_flood_is_cut_and_costs_only_its_sender(rig, monkeypatch):
    monkeypatch.setattr(board, "MOST_BYTES_IN_ALL", 3 * board.MOST_BYTES_FOR_A_JOB)
    await tell(rig, quiet := await held(rig, "walt"), "kept", name="walt")
    for _ in range(5):
        await tell(rig, id := await held(rig), *["x" * 5000] * 1000, note="n" * 5000)
    news = await rig.read(GetNews(id))
    assert (len(news.note), {*map(len, news.lines)}, news.next_line) == (MAX_NOTE_CHARS, {MAX_LINE_CHARS}, 1000)
    assert news.first_line > 0 and rig.engine.news.total_bytes <= board.MOST_BYTES_IN_ALL
    assert (await rig.read(GetNews(quiet))).lines == ["kept"]
