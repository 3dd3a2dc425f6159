"""Annotated handlers, final errors, batches and the results of earlier jobs."""

import asyncio
import signal
from collections import Counter

import numpy
import pytest

import piecework
from piecework import File, JobFailed
from tests.support.processes import eventually

TYPED = """
    import dataclasses, functools, typing
    import numpy, pydantic

    @dataclasses.dataclass
    class Order:
        count: int
        weights: numpy.ndarray | None = None

    class User(pydantic.BaseModel):
        name: str
        age: int

    def with_database(function):
        return functools.wraps(function)(lambda payload: function("database", payload))

    @worker.handler("order")
    def order(payload: "Order") -> "NotImported":
        mark("ran")
        if payload.count < 0:
            raise piecework.Reject("no such order")
        if payload.count == 0:
            raise piecework.Retry("the shop is shut", after=600)
        return object() if payload.weights is None else payload.weights * payload.count

    @worker.handler("user")
    async def user(payload: User):
        return User(name=payload.name.title(), age=payload.age + 1)

    @worker.handler("file")
    def file(payload: piecework.File):
        return os.path.getsize(payload)

    @worker.handler("unreadable")
    def unreadable(payload: "NotImported"):
        return payload

    @worker.handler("injected")
    @with_database
    def injected(database: int, payload):
        return payload
"""

BATCHED = """
    def work(numbers):
        job = piecework.current_job()
        with open("sizes", "a") as file:
            print(len(numbers), file=file)
        for each, number in zip(job.batch, numbers, strict=True):
            each.log(number)
        if 13 in numbers:
            raise ValueError("unlucky")
        if 66 in numbers:
            os.kill(os.getpid(), signal.SIGKILL)
        return [piecework.Reject("odd one") if number == 7 else 2 * number for number in numbers]

    @worker.handler("plain", batch=8)
    def plain(numbers: list[int]):
        if 99 in numbers:
            mark("held")
            hold("go")
        return work(numbers)

    @worker.handler("async", batch=8)
    async def not_plain(numbers: list[int]):
        return work(numbers)

    @worker.handler("short", batch=8)
    def short(numbers):
        return numbers[1:]
"""


def outcome(job):
    try:
        return job.result(60)
    except JobFailed as failure:
        return failure.error


def test_annotations_decode_payloads_and_what_cannot_succeed_is_tried_once(harness):
    harness.script(TYPED)
    weights = numpy.array([0.5, 2], dtype="float32")
    scaled = harness.post("order", {"count": 3, "weights": weights}).result(60)
    assert (scaled.dtype, scaled.tolist()) == (weights.dtype, [1.5, 6])
    assert harness.post("user", {"name": "ann", "age": 40}).result(60) == {"name": "Ann", "age": 41}
    assert harness.post("file", b"12345").result(60) == 5
    for kind in ("unreadable", "injected"):
        assert harness.post(kind, {"a": 1}).result(60) == {"a": 1}
    for kind, payload, reason in (
        ("order", {"count": "three"}, "$.count"),
        ("user", {"name": "ann"}, "$.age"),
        ("order", {"count": -1}, "no such order"),
        ("order", {"count": 1}, "the result cannot be sent"),
    ):
        assert reason in outcome(harness.post(kind, payload))
    assert (len(harness.marks("ran")), harness.record().given_back) == (3, 4)

    later = harness.post("order", {"count": 0})
    eventually(lambda: harness.job_record(later).retry_count)
    record = harness.job_record(later)
    assert (record.state, record.delay.until_ms >= record.created_ms + 600_000) == ("open", True)


def test_a_programs_exit_status_rejects_a_job_or_puts_it_off(harness):
    harness.command("--kind", "sh", "--", "sh")
    assert "no such user" in outcome(harness.post("sh", "echo $$ >> ran; echo no such user >&2; exit 65"))
    later = harness.post("sh", "echo $$ >> ran; exit 75")
    eventually(lambda: harness.job_record(later).retry_count)
    record = harness.job_record(later)
    assert record.delay.until_ms >= record.created_ms + 60_000 and len(harness.marks("ran")) == 2


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_one_bad_payload_of_a_batch_fails_alone(harness, kind):
    payloads = [*range(20), "text", *[66, 21, 22] * (kind == "plain")]
    jobs = [harness.post(kind, payload, max_retries=0) for payload in payloads]
    harness.script(BATCHED)
    bad = {7: "odd one", 13: "unlucky", "text": "Expected `int`", 66: "killed by signal 9"}
    for payload, job in zip(payloads, jobs, strict=True):
        assert bad[payload] in outcome(job) if payload in bad else outcome(job) == 2 * payload
    assert max(harness.marks("sizes")) == 8
    assert list(jobs[3].logs()) == ["3"]
    assert "a list of 1 results, not 0" in outcome(harness.post("short", 1, max_retries=0))


def test_cancelling_one_job_leaves_the_rest_of_its_batch_running(harness):
    first, *others = [harness.post("plain", number) for number in (99, 1, 2)]
    worker = harness.script(BATCHED)
    harness.wait_for_marks("held")
    first.cancel(running=True)
    worker.wait_for(f"job {first.id}")
    harness.release("go")
    assert ([job.result(60) for job in others], harness.marks("sizes")) == ([2, 4], [3])
    worker.send_signal(signal.SIGINT)
    assert worker.wait(60) == 0


def test_a_job_receives_the_results_of_those_that_it_comes_after(harness, tmp_path):
    harness.script("""
        worker.handler("echo")(lambda payload: payload)
        worker.handler("id")(lambda _: piecework.current_job().id)

        @worker.handler("merge")
        def merge(_):
            file, *numbers = piecework.current_job().inputs
            return [pathlib.Path(file).read_text(), *numbers]
    """)
    harness.command("--kind", "cat", "--output", "json", "--", "cat", "{inputs}")
    (tmp_path / "part").write_text("a file")
    parts = [harness.post("echo", payload, review=0) for payload in (File(tmp_path / "part"), 1, 2, 3)]
    assert harness.post("merge", after=[parts[0], *parts[:0:-1]]).result(60) == ["a file", 3, 2, 1]
    assert harness.post("cat", after=parts[1:]).result(60) == [1, 2, 3]

    async def post_many():
        async with piecework.connect_async(harness.site.url, harness.site.key("creator")) as market:
            posts = [market.post("id", reward="0.0001", review=0, queue=harness.queue) for _ in range(999)]
            return [job.id for job in await asyncio.gather(*posts)]

    many = asyncio.run(post_many())
    assert harness.post("merge", after=[parts[0], *many]).result(60) == ["a file", *many]


def test_claims_fill_whole_batches_and_leave_room_for_other_kinds(harness):
    jobs = [harness.post("plain", 100 + number) for number in range(64)]
    harness.script(BATCHED + '    worker.handler("echo")(str)')
    assert harness.post("echo", 1).result(60) == "1"
    assert [job.result(60) for job in jobs] == list(range(200, 328, 2))
    assert harness.marks("sizes").count(8) >= 6


def test_a_job_with_an_earlier_deadline_than_its_batch_is_given_back_in_time(harness):
    first, hurried = harness.post("plain", 99), harness.post("plain", 1, timeout=1, max_retries=0)
    harness.script(BATCHED)
    assert "as the deadline neared" in outcome(hurried)
    harness.release("go")
    assert (first.result(60), harness.record().slashed) == (198, 0)


def test_a_rate_limits_starts_and_no_job_is_held_that_cannot_start(harness):
    jobs = {kind: [harness.post(kind) for _ in range(12)] for kind in ("hourly", "brisk")}
    harness.script(
        """
        worker.handler("hourly", rate="1/h")(str)
        worker.handler("brisk", rate="8/s", batch=32)(lambda many: [time.monotonic()] * len(many))
        """,
        concurrency=2,
    )
    starts = [job.result(60) for job in jobs["brisk"]]
    assert sorted(Counter(starts).values()) == [4, 8]
    records = [harness.job_record(job) for job in jobs["hourly"]]
    assert [(each.state, len(each.released_by)) for each in records[1:]] == [("open", 0)] * 11
    assert jobs["hourly"][0].result(60) == "None"


def test_settings_are_honoured_or_refused():
    worker = piecework.Worker()
    worker.url, worker.concurrency = "sandbox://1", 3
    assert (worker.plan.url, worker.plan.concurrency, worker.queue) == ("sandbox://1", 3, "default")
    with pytest.raises(AttributeError, match="would change nothing"):
        worker.offers = {"gpu": "a100"}
    worker.handler("slow", rate="30/m")(print)
    assert worker.plan.handlers["slow"].rate == 0.5
    for options in ({"rate": "10"}, {"rate": "0/s"}, {"batch": 0}, {"batch": True}):
        with pytest.raises(piecework.Refused):
            worker.handler("other", **options)
