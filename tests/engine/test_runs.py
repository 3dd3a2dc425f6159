"""What clients report of their runs."""

import pytest

from piecework.engine import runs
from piecework.protocol.errors import Refused
from piecework.protocol.queries import ListRuns, ReportRun
from piecework.protocol.replies import RunFailure


async def report(rig, id="a", reader="carol", **fields):
    await rig.read(ReportRun(**{"id": id, "at_ms": rig.clock.now_ms(), "queue": "q", "kind": "k"} | fields), reader)


async def listed(rig, reader="carol"):
    return (await rig.read(ListRuns(), reader)).runs


async def test_a_run_has_its_time_left_until_it_falls_silent_and_a_new_start_is_timed_afresh(rig):
    position = rig.engine.writer.position
    await report(rig, total=100)
    rig.wait(10_000)
    await report(rig, total=100, done=20)
    await report(rig, total=100, done=5, at_ms=rig.clock.now_ms() - 1)
    (run,) = await listed(rig)
    assert (run.done, run.left_ms, run.heard_ms - run.started_ms, run.silent) == (20, 40_000, 10_000, False)
    rig.wait(runs.SILENT_MS + 1)
    assert [(run.left_ms, run.silent) for run in await listed(rig)] == [(None, True)]
    await report(rig, total=100, done=20)
    rig.wait(1000)
    await report(rig, total=100, done=60)
    assert ((await listed(rig))[0].left_ms, rig.engine.writer.position) == (1000, position)


async def test_only_its_creator_sees_a_runs_words_and_only_members_report(rig):
    words = {"name": "secret", "why": "budget", "failures": (RunFailure("no such user", 2, 7),)}
    await report(rig, state="stopped", failed=2, **words)
    (own,), (others,) = await listed(rig), await listed(rig, "wanda")
    assert {name: getattr(own, name) for name in words} == words
    assert (others.name, others.why, others.failures, others.failed) == (None, "", (), 2)
    with pytest.raises(Refused, match="not a member"):
        await report(rig, reader="nobody")


async def test_each_accounts_latest_runs_outlive_a_restart(rig, monkeypatch):
    monkeypatch.setattr(runs, "MOST_PER_ACCOUNT", 2)
    await report(rig, "theirs", "wanda")
    for id in "abcd":
        rig.wait(5000)
        await report(rig, id, state="finished")
    await rig.node.reload()
    assert [run.id for run in await listed(rig)] == ["d", "c", "theirs"]


async def test_a_start_that_finds_all_done_keeps_the_checks(rig):
    whole = {"name": "in.csv", "total": 5, "done": 5, "spent": 7, "state": "finished"}
    await report(rig, checks_bought=2, checks_passed=2, lies=1, first_id=1, last_id=7, **whole)
    rig.wait(1000)
    await report(rig, **whole)
    (run,) = await listed(rig)
    assert (run.id, run.checks_bought, run.checks_passed, run.lies, run.last_id) == ("a", 2, 2, 1, 7)
