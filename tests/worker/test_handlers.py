"""Plain and async handlers, and what becomes of a job when its handler goes wrong."""

import asyncio
import signal
import time
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import piecework
from piecework import JobFailed
from piecework.testing import Sandbox
from tests.support.processes import eventually
from tests.support.yard import is_running

MISBEHAVING = """
    import subprocess

    @worker.handler("do")
    {prefix}def do(what):
        if what == "raise":
            raise ValueError("no such \\x1b[31mcolour")
        if what == "exit":
            sys.exit(3)
        if what == "huge":
            return b"x" * (9 << 20)
        if what == "odd":
            return object()
        if what == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if what == "block":
            time.sleep(600)
        if what == "hang":
            mark("hanging")
            {hang}
        return what
"""
PLAIN = MISBEHAVING.format(prefix="", hang='subprocess.run(["sh", "-c", "echo $$ >> hanging; exec sleep 600"])')
ASYNC = MISBEHAVING.format(prefix="async ", hang="await asyncio.sleep(600)")


def failure(job):
    with pytest.raises(JobFailed) as raised:
        job.result(60)
    return raised.value.error


@pytest.mark.parametrize("handlers", [PLAIN, ASYNC], ids=["plain", "async"])
def test_a_failing_handler_gives_its_job_back_with_the_reason(yard, handlers):
    worker = yard.script(handlers)
    for what, reason in {
        "raise": "ValueError: no such \x1b[31mcolour",
        "exit": "SystemExit: 3",
        "huge": "over the limit of 8 MiB",
        "odd": "cannot be sent as JSON",
        "hang": "still running",
    }.items():
        assert reason in failure(yard.post("do", what, max_retries=0, timeout=3 if what == "hang" else 60))
        assert yard.post("do", {"after": what}).result(60) == {"after": what}
    assert (yard.record().slashed, yard.record().given_back) == (0, 5)
    assert "in do" in worker.output and "\x1b" not in worker.output
    eventually(lambda: not any(is_running(pid) for pid in yard.marks("hanging") if pid != worker.pid))


def test_a_crash_in_the_middle_of_a_chunk_fails_only_that_job_and_runs_no_other_twice(yard):
    yard.script("""
        @worker.handler("do")
        def do(number):
            mark("ran")
            if number % 500 == 499:
                os.kill(os.getpid(), signal.SIGKILL)
            return number
    """)
    jobs = yard.map("do", range(1600), max_retries=0)
    failed = [job for job in jobs if job.state != "completed"]
    assert [job.payload for job in failed] == [499, 999, 1499]
    assert "killed by signal 9" in failure(failed[0])
    assert all(job.result() == job.payload for job in jobs if job not in failed)
    assert len(yard.marks("ran")) == 1600


def test_a_job_that_holds_up_its_chunk_does_not_hold_up_the_others(yard):
    yard.script(
        """
        @worker.handler("do")
        def do(number):
            mark("ran")
            if number == 700:
                hold("go")
            return number
        """,
        concurrency=2,
    )
    finished = []
    for job in yard.creator.map("do", range(1000), reward="0.0001", queue=yard.queue, ordered=False):
        finished.append(job.result())
        if len(finished) == 999:
            yard.release("go")
    assert finished[-1] == 700
    assert len(yard.marks("ran")) == 1000


def test_plain_handlers_run_in_parallel_each_after_its_own_setup(yard):
    worker = yard.script(
        """
        @worker.setup
        def load():
            global model
            mark("setup")
            model = os.getpid()

        @worker.handler("meet")
        def meet(_):
            mark("met")
            while len(open("met").readlines()) < 3:
                pass
            job = piecework.current_job()
            return [model, job.id, job.attempt, str(job.reward), job.deadline.timestamp()]
        """,
        concurrency=3,
    )
    assert len(yard.marks("setup")) == 3
    before = time.time()
    jobs = [yard.post("meet", reward="0.25", timeout=1000) for _ in range(3)]
    results = [job.result(60) for job in jobs]
    assert sorted(result[0] for result in results) == sorted(yard.marks("setup"))
    assert worker.pid not in yard.marks("setup")
    assert [result[1:4] for result in results] == [[job.id, 1, "0.25"] for job in jobs]
    assert all(before + 900 < result[4] < time.time() + 1000 for result in results)


def test_a_child_that_dies_while_idle_costs_no_job(yard):
    yard.script("""
        worker.setup(lambda: mark("setup"))
        worker.handler("stop")(lambda _: signal.setitimer(signal.ITIMER_REAL, 0.3))
    """)
    yard.post("stop").result(60)
    yard.wait_for_marks("setup", 2)
    yard.post("stop", max_retries=0).result(60)
    assert yard.record().given_back == 0


def test_an_async_handler_that_blocks_the_loop_is_broken_off(yard):
    yard.script(ASYNC)
    assert "blocked" in failure(yard.post("do", "block", max_retries=0, timeout=5))
    assert yard.post("do", "next").result(60) == "next"
    assert yard.record().slashed == 0


def test_an_async_handler_that_kills_the_worker_gets_nobody_slashed(yard):
    worker = yard.script(ASYNC, concurrency=2)
    bystander = yard.post("do", "hang")
    yard.wait_for_marks("hanging")
    assert failure(yard.post("do", "crash", max_retries=0)) == "the handler killed the worker."
    assert worker.wait(60) == -signal.SIGKILL
    assert yard.job_record(bystander).state == "open"
    assert (yard.record().slashed, yard.record().active) == (0, 0)


def test_an_extended_deadline_is_used(yard):
    yard.script("""
        @worker.handler("slow")
        def slow(_):
            mark("started")
            time.sleep((piecework.current_job().deadline.timestamp() - time.time()) + 1.6)
            return "done"
    """)
    job = yard.post("slow", timeout=3, max_retries=0)
    yard.wait_for_marks("started")
    job.extend(600)
    assert job.result(60) == "done"


@pytest.mark.parametrize(
    ("handlers", "said"),
    [
        ("worker.handler('k')(len)\nworker.setup(lambda: 1 / 0)", "ZeroDivisionError"),
        ("import _thread\nlock = _thread.allocate_lock()\nworker.handler('k')(lambda _: lock)", "@worker.setup"),
    ],
)
def test_a_worker_that_cannot_start_its_handlers_says_why_and_claims_nothing(yard, handlers, said):
    job = yard.post("k")
    worker = yard.script(handlers, wait=False)
    assert worker.wait(60) == 1
    assert said in worker.output
    assert (yard.job_record(job).state, yard.job_record(job).attempt) == ("open", 1)


async def test_async_handlers_share_the_callers_loop_and_cancelling_gives_back():
    with Sandbox() as box:
        operator, creator = box.client("operator"), box.client("creator")
        operator.send("create_queue", queue="default", arbiters=[operator.address])
        for name in ("creator", "worker"):
            operator.mint(box.key(name).address, 100)
        worker = piecework.Worker(url=box.url, key=box.key("worker"), concurrency=2)
        seen = asyncio.Queue()

        @worker.handler("wait")
        async def wait(payload):
            await asyncio.sleep(0)
            seen.put_nowait((payload, piecework.current_job()))
            await asyncio.Event().wait()

        jobs = [creator.post("wait", number, reward="0.5") for number in range(2)]
        running = asyncio.create_task(worker.run_async())
        found = dict([await seen.get(), await seen.get()])
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running

        assert [(found[at].id, found[at].reward) for at in range(2)] == [(job.id, Decimal("0.5")) for job in jobs]
        assert found[0].deadline > datetime.now(UTC)
        assert [job["state"] for job in box.snapshot()["jobs"].values()] == ["open", "open"]


def test_mistakes_in_declaring_a_worker_are_explained():
    worker = piecework.Worker(concurrency=0)
    with pytest.raises(piecework.PieceworkError, match="no handler"):
        worker.run()
    with pytest.raises(TypeError, match="needs its kind"):
        worker.handler(len)
    with pytest.raises(piecework.Refused, match="cannot name a kind"):
        worker.handler("two words")
    worker.handler("k")(len)
    with pytest.raises(piecework.PieceworkError, match="already"):
        worker.handler("k")(len)
    with pytest.raises(piecework.Refused, match="concurrency"):
        worker.run()
    with pytest.raises(piecework.PieceworkError, match="inside a handler"):
        piecework.current_job()
