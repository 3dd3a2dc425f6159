"""What a worker tells the market while it works, and what it does when a job is no longer its own."""

import signal

from piecework.protocol.queries import GetNews
from piecework.worker.unsent_news import UnsentNews
from tests.support.processes import eventually
from tests.support.worker_harness import is_running

WAITS = """
    @worker.handler("wait")
    def wait(name):
        mark(name)
        hold(f"{name}.go")
        return name
"""
HOLDS_THE_GIL = """
    import ctypes

    @worker.handler("plain")
    def plain(_):
        mark("holding")
        ctypes.PyDLL(None).sleep(600)

    @worker.handler("async")
    async def not_plain(_):
        plain(_)
"""
BLOCKS = """
    @worker.handler("wait")
    async def wait(name):
        if name:
            mark(name)
            hold(f"{name}.go")
        return name
"""


def test_a_worker_is_listed_with_what_it_runs_and_is_offline_once_it_has_left(harness):
    worker = harness.script(WAITS, concurrency=2)
    harness.post("wait", "a")
    harness.wait_until_heard(running=1)
    (seen,) = harness.seen()
    assert (seen.kinds, seen.slots, seen.online) == (("wait",), 2, True)
    harness.release("a.go")
    worker.send_signal(signal.SIGINT)
    assert worker.wait(60) == 0 and [each.online for each in harness.seen()] == [False]


def test_a_cancelled_job_is_stopped_and_the_worker_goes_on(harness):
    worker = harness.script(WAITS)
    job = harness.post("wait", "a", timeout=3600)
    (handler,) = harness.wait_for_marks("a")
    harness.creator.send("cancel_job", job=job.id, running=True)
    eventually(lambda: not is_running(handler))
    harness.release("b.go")
    assert harness.post("wait", "b").result(60) == "b"
    assert "its creator has cancelled it" in worker.output and "refused" not in worker.output
    assert (harness.record().slashed, harness.record().given_back) == (0, 0)


def test_a_killed_workers_long_job_moves_on_while_handlers_that_hold_the_gil_keep_theirs(harness):
    harness.script(HOLDS_THE_GIL, key="busy", concurrency=2, wait=False)
    doomed, options = harness.script(WAITS), {"timeout": 3600, "heartbeat": 1}
    kept = [harness.post("plain", **options)]
    harness.wait_until_heard("busy", running=1)
    kept.append(harness.post("async", **options))
    harness.wait_for_marks("holding", 2)
    moved = harness.post("wait", "a", **options)
    harness.wait_until_heard(running=1)
    doomed.destroy()
    harness.release("a.go")
    harness.script(WAITS, key="other")
    assert moved.result(60) == "a" and harness.job_record(moved).worker == harness.address("other")
    assert [(job.state, job.attempt) for job in map(harness.job_record, kept)] == [("claimed", 1)] * 2
    assert harness.record().slashed > 0 == harness.record("busy").slashed


def test_a_cancelled_program_is_killed(harness):
    harness.command("--kind", "sh", "--", "sh")
    job = harness.post("sh", "trap '' TERM INT; echo $$ >> program; exec sleep 600", timeout=3600)
    (program,) = harness.wait_for_marks("program")
    job.cancel(running=True)
    eventually(lambda: not is_running(program))
    assert harness.post("sh", "echo next").result(60) == "next\n" and harness.record().slashed == 0


def test_the_watchdog_speaks_for_a_blocked_loop_and_releases_what_waits_behind_it(harness):
    for _ in range(40):
        harness.post("wait", "")
    blocking, behind = harness.post("wait", "a", timeout=3600), harness.post("wait", "b", max_retries=0)
    harness.script(BLOCKS)
    harness.wait_for_marks("a")
    blocked_ms = harness.creator.read(GetNews(blocking.id)).now_ms
    eventually(lambda: harness.job_record(behind).released_by)
    eventually(lambda: [each for each in harness.seen() if each.last_seen_ms > blocked_ms + 1000 and each.running])
    harness.release("b.go")
    harness.creator.send("cancel_job", job=blocking.id, running=True)
    assert behind.result(60) == "b" and len(harness.marks("b")) == 1
    assert harness.record().slashed == 0


def test_news_is_bounded_numbered_and_safe_to_send():
    news = UnsentNews(lambda: None)
    for number in range(10_000):
        news.log(1, f"{number} {'x' * 100}")
    news.progress(2, float("nan"), "\ud800" + "y" * 1000)
    sent = []
    while taken := news.take(8000, {1, 2}):
        assert sum(len(line) for each in taken for line in each.lines) < 8200
        sent += taken
        news.arrived()
    assert [(each.fraction, each.note) for each in sent[:2] if each.job == 2] == [(0, "?" + "y" * 199)]
    numbers = [(int(line.split()[0]), at) for each in sent for at, line in enumerate(each.lines, each.first_line)]
    assert 1000 < len(numbers) < 3000 and numbers == [(at, at) for at in range(10_000 - len(numbers), 10_000)]
    assert not news.end(1) and list(news.by_job) == [2]
