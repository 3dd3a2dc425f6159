"""How much a worker holds: claims ahead, `max_active`, its stake, and the pause after failures."""

import signal

from piecework.protocol.queries import GetHistory
from piecework.worker.link import Link
from piecework.worker.prefetch import Prefetch
from tests.support.processes import eventually

ECHO = """
    @worker.handler("echo")
    async def echo(payload):
        return payload
"""
SLEEPS = """
    @worker.handler("wait")
    async def wait(name):
        while name and not os.path.exists(f"{name}.go"):
            await asyncio.sleep(0.01)
"""
WAITS = """
    @worker.handler("wait")
    def wait(name):
        if name:
            mark(name)
            hold(f"{name}.go")
"""


def test_quick_jobs_are_claimed_by_the_thousand_under_default_settings(harness):
    harness.script(ECHO)
    start = harness.operator.read(GetHistory(address=harness.address())).position
    assert [job.result() for job in harness.map("echo", range(10_000))] == list(range(10_000))
    assert harness.record().max_active > 500
    assert harness.operator.read(GetHistory(address=harness.address())).position - start < 2000


def test_the_stake_bounds_the_claims_and_is_never_topped_up(harness):
    harness.client().send("register_worker", queue=harness.queue, stake=20_000_000)
    worker = harness.script(ECHO, stake="50")
    assert all(job.state == "completed" for job in harness.map("echo", range(2000), reward="0.1"))
    assert worker.output.count("Free stake is what holds this worker back") == 1
    assert "piecework stake add 30" in worker.output
    assert harness.record().stake == 20_000_000


def test_a_worker_waits_out_a_low_stake_and_a_paused_queue(harness):
    owner = harness.client()
    owner.send("register_worker", queue=harness.queue, stake=10_000_000)
    owner.send("withdraw_stake", queue=harness.queue, amount=4_000_000)
    job = harness.post("echo", "x")
    harness.operator.send("pause_queue", queue=harness.queue, paused=True)
    worker = harness.script(ECHO)
    worker.wait_for("paused")
    harness.operator.send("pause_queue", queue=harness.queue, paused=False)
    worker.wait_for("piecework stake add 4")
    owner.send("add_stake", queue=harness.queue, amount=4_000_000)
    assert job.result(60) == "x"


def test_processes_on_one_key_raise_its_limit_to_the_sum_and_only_the_user_lowers_it(harness):
    workers = [harness.script(WAITS, concurrency=count, wait=False) for count in (2, 3)]
    jobs = [harness.post("wait", "a") for _ in range(7)]
    harness.wait_for_marks("a", 5)
    assert harness.record().active == 5
    for worker in workers:
        worker.send_signal(signal.SIGINT)
        worker.wait_for("Draining")
    harness.release("a.go")
    assert [worker.wait(60) for worker in workers] == [0, 0]
    assert harness.record().max_active >= 5

    harness.script(WAITS, concurrency=4, max_active=2)
    assert [job.result(60) for job in jobs] == [None] * 7
    assert len(harness.map("wait", [None] * 100)) == 100
    assert harness.record().max_active == 2


def line_up(harness, kind, slow, behind):
    """Quick jobs, which earn claims ahead, then one called `slow`, then jobs with the options in `behind`."""
    for _ in range(40):
        harness.post(kind)
    return [harness.post(kind, "slow", **slow), *(harness.post(kind, **options) for options in behind)]


def test_jobs_claimed_ahead_are_given_back_when_work_turns_slow(harness):
    options = [{"max_retries": 0}, {"max_retries": 0, "timeout": 5}, {"max_retries": 1}]
    slow, *behind = line_up(harness, "wait", {}, options)
    worker = harness.script(SLEEPS)
    eventually(lambda: all(job.released_by for job in map(harness.job_record, behind)))
    assert [job.state for job in behind] == ["open"] * 3 and slow.state == "claimed"
    harness.release("slow.go")
    assert [job.result(60) for job in behind] == [None] * 3
    assert [harness.job_record(job).retry_count for job in behind] == [0] * 3
    assert (harness.record().slashed, harness.record().given_back) == (0, 0) and "Gave back job" not in worker.output


def test_jobs_behind_one_that_hangs_still_run_before_their_shared_deadline(harness):
    options = {"max_retries": 0, "timeout": 4}
    hanging, *behind = line_up(harness, "wait", options, [options] * 10)
    harness.script(SLEEPS)
    assert [job.result(60) for job in behind] == [None] * 10
    assert eventually(lambda: hanging.state == "expired") and harness.record().slashed == 0


def test_payloads_and_results_beyond_one_reply_all_arrive(harness):
    harness.script("worker.handler('flip')(lambda data: data[::-1])")
    items = [b"small"] * 100 + [bytes([number]) * (1 << 20) + b"." for number in range(30)] + [b"x" * (8 << 20)]
    assert [job.result() for job in harness.map("flip", items)] == [item[::-1] for item in items]
    assert harness.record().given_back == 0


def test_each_kind_keeps_its_own_minimum_reward(harness):
    harness.script(ECHO + "    worker.handler('dear', min_reward='1')(str)")
    cheap = harness.post("dear", 1, reward="0.99")
    assert [harness.post("dear", 2, reward="1").result(60), harness.post("echo", 3).result(60)] == ["2", 3]
    assert cheap.state == "open"


def test_a_broken_machine_pauses_and_holds_nothing(harness):
    for number in range(20):
        harness.post("broken", number, max_retries=0)
    worker = harness.script("worker.handler('broken')(lambda _: open('/no/such/model'))")
    worker.wait_for("Pausing for 10 s")
    eventually(lambda: not harness.record().active)
    assert (harness.totals().jobs["expired"], harness.totals().jobs["open"], harness.takers("broken")) == (5, 15, 0)


def test_capacity_is_the_slots_and_a_tenth_of_a_second_of_measured_work():
    def capacity(jobs, seconds_each, payload_bytes=0):
        prefetch = Prefetch(["k"], 2, link := Link(None), {})
        link.down.bytes_per_s = 1e9
        prefetch.arrived(["k"])
        prefetch.payload_bytes = payload_bytes
        prefetch.meters["k"].new_jobs, prefetch.meters["k"].new_seconds = jobs, jobs * seconds_each
        return 2 + prefetch.ahead(prefetch.measured_kinds())

    assert capacity(0, 0) == capacity(100, 1) == 2
    assert capacity(1, 1e-6) == 6
    assert capacity(128, 1 / 64) == 2 + 12
    assert capacity(10_000, 1e-6) == 3002
    assert capacity(10_000, 1e-6, payload_bytes=8 << 20) == 5
