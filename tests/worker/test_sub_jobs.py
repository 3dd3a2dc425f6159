"""A handler that waits for jobs of its own does not deadlock, even with one slot."""

import signal

import pytest

WAITS_FOR_JOBS = """
    queue = {"queue": worker.queue, "reward": "1", "review": 0}

    @worker.setup
    def connect():
        global market
        market = piecework.connect()

    @worker.handler("double")
    def double(number):
        return 2 * number

    @worker.handler("plain")
    def plain(count):
        mark("began")
        hold("go")
        return sum(job.result() for job in market.map("double", range(count), verify=False, **queue))

    @worker.handler("async")
    async def not_plain(count):
        async with piecework.connect_async() as market:
            jobs = [await market.post("double", number, **queue) for number in range(count)]
            return sum([await job.result() for job in jobs])

    @worker.handler("leaves")
    def leaves(depth):
        mark("leaves")
        jobs = [market.post("leaves", depth - 1, **queue) for _ in range(2 * bool(depth))]
        return sum(job.result() for job in jobs) or 1
"""


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_more_waiting_jobs_than_the_stake_covers_all_finish(harness, kind):
    # At this reward the stake covers six jobs at a time.
    jobs = [harness.post(kind, 3, reward="1") for _ in range(8)]
    harness.release("go")
    harness.script(WAITS_FOR_JOBS)
    assert [job.result(60) for job in jobs] == [6] * 8
    assert harness.record().slashed == harness.record().given_back == 0


def test_a_handler_that_calls_itself_needs_a_process_for_each_level(harness):
    harness.address()
    jobs = [harness.client().post("leaves", 2, reward="1", queue=harness.queue) for _ in range(2)]
    harness.script(WAITS_FOR_JOBS)
    assert [job.result(60) for job in jobs] == [4, 4]
    assert len(harness.marks("leaves")) == 14 and len(set(harness.marks("leaves"))) <= 5


def test_a_draining_worker_still_runs_what_its_handler_waits_for(harness):
    job, later = harness.post("plain", 3), harness.post("plain", 3)
    worker = harness.script(WAITS_FOR_JOBS)
    harness.wait_for_marks("began")
    worker.send_signal(signal.SIGINT)
    worker.wait_for("Draining")
    harness.release("go")
    assert (job.result(60), worker.wait(60), later.state) == (6, 0, "open")
