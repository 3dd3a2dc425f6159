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
from tests.support.worker_harness import is_running

MISBEHAVING = """
    import subprocess

    @worker.handler("do")
    {prefix}def do(what):
        if what == "raise":
            raise ValueError("no such \\x1b[31mcolour")
        if what == "exit":
            sys.exit(3)
        if what == "missing":
            return piecework.File("never-written")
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
def test_a_failing_handler_gives_its_job_back_with_the_reason(harness, handlers):
    worker = harness.script(handlers)
    for what, reason in {
        "raise": "ValueError: no such \x1b[31mcolour",
        "exit": "SystemExit: 3",
        "missing": "never-written: No such file",
        "odd": "cannot be sent as JSON",
        "hang": "still running",
    }.items():
        assert reason in failure(harness.post("do", what, max_retries=0, timeout=3 if what == "hang" else 60))
        assert harness.post("do", {"after": what}).result(60) == {"after": what}
    assert (harness.record().slashed, harness.record().given_back) == (0, 5)
    assert "in do" in worker.output and "\x1b" not in worker.output
    eventually(lambda: not any(is_running(pid) for pid in harness.marks("hanging") if pid != worker.pid))


def test_a_crash_in_the_middle_of_a_chunk_fails_only_that_job_and_runs_no_other_twice(harness):
    harness.script("""
        @worker.handler("do")
        def do(number):
            mark("ran")
            if number % 500 == 499:
                os.kill(os.getpid(), signal.SIGKILL)
            return number
    """)
    jobs = harness.map("do", range(1600), max_retries=0)
    failed = [job for job in jobs if job.state != "completed"]
    assert [job.payload for job in failed] == [499, 999, 1499]
    assert "killed by signal 9" in failure(failed[0])
    assert all(job.result() == job.payload for job in jobs if job not in failed)
    assert len(harness.marks("ran")) == 1600


def test_a_job_that_holds_up_its_chunk_does_not_hold_up_the_others(harness):
    harness.script(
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
    for job in harness.creator.map("do", range(1000), reward="0.0001", queue=harness.queue, ordered=False):
        finished.append(job.result())
        if len(finished) == 999:
            harness.release("go")
    assert finished[-1] == 700
    assert len(harness.marks("ran")) == 1000


def test_plain_handlers_run_in_parallel_each_after_its_own_setup(harness):
    worker = harness.script(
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
    assert len(harness.marks("setup")) == 3
    before = time.time()
    jobs = [harness.post("meet", reward="0.25", timeout=1000) for _ in range(3)]
    results = [job.result(60) for job in jobs]
    assert sorted(result[0] for result in results) == sorted(harness.marks("setup"))
    assert worker.pid not in harness.marks("setup")
    assert [result[1:4] for result in results] == [[job.id, 1, "0.25"] for job in jobs]
    assert all(before + 900 < result[4] < time.time() + 1000 for result in results)


def test_a_child_that_dies_while_idle_costs_no_job(harness):
    harness.script("""
        worker.setup(lambda: mark("setup"))
        worker.handler("stop")(lambda _: signal.setitimer(signal.ITIMER_REAL, 0.3))
    """)
    harness.post("stop").result(60)
    harness.wait_for_marks("setup", 2)
    harness.post("stop", max_retries=0).result(60)
    assert harness.record().given_back == 0


def test_an_async_handler_that_blocks_the_loop_is_broken_off(harness):
    harness.script(ASYNC)
    assert "blocked" in failure(harness.post("do", "block", max_retries=0, timeout=5))
    assert harness.post("do", "next").result(60) == "next"
    assert harness.record().slashed == 0


def test_an_async_handler_that_kills_the_worker_gets_nobody_slashed(harness):
    worker = harness.script(ASYNC, concurrency=2)
    bystander = harness.post("do", "hang")
    harness.wait_for_marks("hanging")
    assert failure(harness.post("do", "crash", max_retries=0)) == "the handler killed the worker."
    assert worker.wait(60) == -signal.SIGKILL
    assert harness.job_record(bystander).state == "open"
    assert (harness.record().slashed, harness.record().active) == (0, 0)


def test_an_extended_deadline_is_used(harness):
    harness.script("""
        @worker.handler("slow")
        def slow(_):
            mark("started")
            time.sleep((piecework.current_job().deadline.timestamp() - time.time()) + 1.6)
            return "done"
    """)
    job = harness.post("slow", timeout=3, max_retries=0)
    harness.wait_for_marks("started")
    job.extend(600)
    assert job.result(60) == "done"


@pytest.mark.parametrize("prefix", ["", "async "], ids=["plain", "async"])
def test_a_running_handler_sees_its_deadline_move(harness, prefix):
    harness.script(f"""
        @worker.handler("slow")
        {prefix}def slow(_):
            first = piecework.current_job().deadline
            mark("started")
            while (moved_s := (piecework.current_job().deadline - first).total_seconds()) < 60:
                {"await asyncio" if prefix else "time"}.sleep(0.01)
            return moved_s
    """)
    job = harness.post("slow", timeout=600)
    harness.wait_for_marks("started")
    job.extend(3000)
    assert job.result(20) == pytest.approx(3000, abs=60)


def test_a_result_may_hold_numpys_numbers_and_subclasses_of_the_plain_types(harness):
    harness.script("""
        import numpy

        Metres, Count, Name = (type("Own", (base,), {}) for base in (float, int, str))
        values = [numpy.mean([1, 2]), numpy.float32(0.5), numpy.int64(3), numpy.True_, Metres(2), Count(4), Name("a")]
        worker.handler("one")(lambda at: values[at])
        worker.handler("all")(lambda _: {"values": values})
    """)
    expected = [1.5, 0.5, 3, True, 2.0, 4, "a"]
    assert repr([harness.post("one", at, max_retries=0).result(60) for at in range(7)]) == repr(expected)
    assert repr(harness.post("all", max_retries=0).result(60)) == repr({"values": expected})


def test_a_worker_can_have_more_kinds_than_one_claim_can_name(harness):
    harness.script("for number in range(250):\n    worker.handler(f'kind{number}')(str)")
    assert [harness.post(f"kind{number}", number).result(60) for number in (0, 149, 249)] == ["0", "149", "249"]


def test_a_worker_needs_no_home_that_it_can_write_to(harness):
    harness.address()
    (harness.site.folder / "file").touch()
    env = harness.site.env | {"PIECEWORK_HOME": str(harness.site.folder / "file" / "home")}
    options = ["--queue", harness.queue, "--key", harness.site.key(), "--kind", "cat"]
    worker = harness.site.start("worker", *options, "--", "cat", env=env)
    worker.wait_for("Working on")
    assert harness.post("cat", "x").result(60) == "x"
    worker.terminate()
    assert worker.wait(60) == 0 and "set PIECEWORK_HOME" in worker.output


def test_a_python_without_memfd_create_will_do(harness):
    harness.script("del os.memfd_create\nworker.handler('plain')(str)\nworker.handler('async')(asyncio.sleep)")
    assert [harness.post(kind, 0).result(60) for kind in ("plain", "async")] == ["0", None]


async def test_run_inside_a_running_loop_says_what_to_do():
    worker = piecework.Worker()
    worker.handler("k")(len)
    with pytest.raises(piecework.PieceworkError, match=r"await worker\.run_async"):
        worker.run()


@pytest.mark.parametrize(
    ("handlers", "said"),
    [
        ("worker.handler('k')(len)\nworker.setup(lambda: 1 / 0)", "ZeroDivisionError"),
        ("worker.handler('k')(len)\nworker.setup(lambda: os._exit(3))", "exited with status 3"),
    ],
)
def test_a_worker_that_cannot_start_its_handlers_says_why_and_claims_nothing(harness, handlers, said):
    job = harness.post("k")
    worker = harness.script(handlers, wait=False)
    assert worker.wait(60) == 1
    assert said in worker.output
    assert (harness.job_record(job).state, harness.job_record(job).attempt) == ("open", 1)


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
