"""Signals, kills and outages, none of which gets an honest worker slashed."""

import os
import signal
import sys
import time
from contextlib import closing

import pytest

from tests.support.processes import eventually
from tests.support.worker_harness import WorkerHarness, is_running

WAITS = """
    @worker.handler("wait", bid="0.5")
    def wait(name):
        mark(name)
        hold(f"{name}.go")
        mark(f"{name}.done")
        return name
"""


def test_sigint_to_the_whole_group_finishes_what_runs_and_takes_no_more(harness):
    worker = harness.script(WAITS, concurrency=2, grace=0)
    running = harness.post("wait", "a")
    (child,) = harness.wait_for_marks("a")
    os.killpg(worker.pid, signal.SIGINT)
    worker.wait_for("Draining")
    eventually(lambda: not harness.takers("wait"))
    later = harness.post("wait", "b")
    harness.release("a.go")
    assert worker.wait(60) == 0
    assert running.result(60) == "a"
    assert (harness.job_record(later).state, harness.job_record(later).attempt) == ("open", 1)
    assert not is_running(child)
    assert not list(harness.site.home.glob("workers/*/*"))


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT, signal.SIGINT]], ids=["grace", "twice"])
def test_everything_is_given_back_after_the_grace_or_a_second_signal(harness, signals):
    worker = harness.script(WAITS, concurrency=6, grace=0.5)
    jobs = [harness.post("wait", "a") for _ in range(6)]
    harness.wait_for_marks("a", 6)
    for number in signals:
        worker.send_signal(number)
        worker.wait_for("Draining")
    assert worker.wait(60) == 0
    assert [job.state for job in jobs] == ["open"] * 6
    assert (harness.record().active, harness.record().slashed) == (0, 0)
    assert "Pausing" not in worker.output


def test_sigterm_lets_a_job_finish_within_the_grace(harness):
    worker = harness.script(WAITS, grace=600)
    job = harness.post("wait", "a")
    harness.wait_for_marks("a")
    worker.terminate()
    worker.wait_for("Draining")
    harness.release("a.go")
    assert (worker.wait(60), job.result(60)) == (0, "a")


def test_sigterm_ends_a_worker_whose_loop_is_blocked(harness):
    worker = harness.script(WAITS.replace("def wait", "async def wait"), grace=0)
    job = harness.post("wait", "a")
    harness.wait_for_marks("a")
    worker.terminate()
    assert (worker.wait(60), job.state) == (0, "open")


@pytest.mark.parametrize("prefix", ["", "async "], ids=["plain", "async"])
def test_sigterm_ends_a_worker_that_is_still_being_set_up(harness, prefix):
    setup = "    worker.setup(lambda: (mark('loading'), hold('never')))"
    worker = harness.script(WAITS.replace("def wait", f"{prefix}def wait") + setup, grace=0, wait=False)
    (loader,) = harness.wait_for_marks("loading")
    worker.terminate()
    assert worker.wait(60) == 0
    assert not is_running(loader)


def test_a_restart_resumes_what_the_killed_process_held_and_leaves_its_sibling_alone(harness):
    sibling = harness.script(WAITS)
    siblings_job = harness.post("wait", "s")
    harness.wait_for_marks("s")
    doomed = harness.script(WAITS + "    worker.handler('other')(lambda name: wait(name))", concurrency=4)
    claimed, strange = harness.post("wait", "a"), harness.post("other", "o")
    won, standing = harness.auction("wait", "w"), harness.auction("wait", "t")
    eventually(lambda: won.bids and standing.bids)
    won.close_bidding()
    children = [harness.wait_for_marks(name)[0] for name in "aow"]
    doomed.kill()
    doomed.wait()
    if sys.platform == "linux":
        eventually(lambda: not any(map(is_running, children)))

    harness.script(WAITS, concurrency=3).wait_for("Resuming 4")
    standing.close_bidding()
    for name in "sawt":
        harness.release(f"{name}.go")
    assert [each.result(60) for each in (claimed, won, standing, siblings_job)] == list("awts")
    assert harness.job_record(claimed).attempt == 1
    assert eventually(lambda: strange.state == "open") and harness.job_record(strange).attempt == 1
    assert len(harness.marks("s")) == 1 and sibling.poll() is None
    assert harness.record().slashed == 0


def test_a_short_stall_of_the_server_across_a_deadline_costs_no_slash(site):
    server = site.serve()
    harness = WorkerHarness(site, site.folder / "stalled")
    with closing(harness):
        harness.script(WAITS)
        job = harness.post("wait", "a", timeout=2, max_retries=0)
        harness.wait_until_heard(running=1)
        server.send_signal(signal.SIGSTOP)
        harness.release("a.go")
        time.sleep(2.5)
        server.send_signal(signal.SIGCONT)
        assert job.result(60) == "a" and harness.record().slashed == 0


def test_a_result_outlasts_an_outage_that_is_longer_than_its_deadline(site):
    server = site.serve()
    harness = WorkerHarness(site, site.folder / "harness")
    try:
        worker = harness.script(WAITS, concurrency=2)
        finishing, going_on = (harness.post("wait", name, timeout=4, max_retries=0) for name in "ab")
        harness.wait_for_marks("a"), harness.wait_for_marks("b")
        server.destroy()
        harness.release("a.go")
        time.sleep(4)
        site.serve(port=server.port)
        assert finishing.result(60) == "a"
        harness.release("b.go")
        assert going_on.result(60) == "b"
        assert harness.post("wait", "a").result(60) == "a"
        assert (harness.record().slashed, harness.record().given_back, worker.poll()) == (0, 0, None)
    finally:
        harness.close()
