"""How much a worker holds: claims ahead, `max_active`, its stake, and the pause after failures."""

import signal

from piecework.protocol.queries import GetHistory
from piecework.worker import failures
from piecework.worker.failures import Breaker
from piecework.worker.pace import Pace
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


def test_quick_jobs_are_claimed_by_the_thousand_under_default_settings(yard):
    yard.script(ECHO)
    start = yard.operator.read(GetHistory(address=yard.address())).position
    assert [job.result() for job in yard.map("echo", range(10_000))] == list(range(10_000))
    assert yard.record().max_active > 500
    assert yard.operator.read(GetHistory(address=yard.address())).position - start < 2000


def test_the_stake_bounds_the_claims_and_is_never_topped_up(yard):
    yard.client().send("register_worker", queue=yard.queue, stake=20_000_000)
    worker = yard.script(ECHO, stake="50")
    assert all(job.state == "completed" for job in yard.map("echo", range(2000), reward="0.1"))
    assert worker.output.count("Free stake is what holds this worker back") == 1
    assert "piecework stake add 30" in worker.output
    assert yard.record().stake == 20_000_000


def test_a_worker_waits_out_a_low_stake_and_a_paused_queue(yard):
    owner = yard.client()
    owner.send("register_worker", queue=yard.queue, stake=10_000_000)
    owner.send("withdraw_stake", queue=yard.queue, amount=4_000_000)
    job = yard.post("echo", "x")
    yard.operator.send("pause_queue", queue=yard.queue, paused=True)
    worker = yard.script(ECHO)
    worker.wait_for("paused")
    yard.operator.send("pause_queue", queue=yard.queue, paused=False)
    worker.wait_for("piecework stake add 4")
    owner.send("add_stake", queue=yard.queue, amount=4_000_000)
    assert job.result(60) == "x"


def test_processes_on_one_key_raise_its_limit_to_the_sum_and_only_the_user_lowers_it(yard):
    workers = [yard.script(WAITS, concurrency=count, wait=False) for count in (2, 3)]
    jobs = [yard.post("wait", "a") for _ in range(7)]
    yard.wait_for_marks("a", 5)
    assert yard.record().active == 5
    for worker in workers:
        worker.send_signal(signal.SIGINT)
        worker.wait_for("Draining")
    yard.release("a.go")
    assert [worker.wait(60) for worker in workers] == [0, 0]
    assert yard.record().max_active >= 5

    yard.script(WAITS, concurrency=4, max_active=2)
    assert [job.result(60) for job in jobs] == [None] * 7
    assert len(yard.map("wait", [None] * 100)) == 100
    assert yard.record().max_active == 2


def line_up(yard, kind, slow, behind):
    """Quick jobs, which earn claims ahead, then one called `slow`, then jobs with the options in `behind`."""
    for _ in range(40):
        yard.post(kind)
    return [yard.post(kind, "slow", **slow), *(yard.post(kind, **options) for options in behind)]


def test_jobs_claimed_ahead_are_given_back_when_work_turns_slow(yard):
    options = [{"max_retries": 0}, {"max_retries": 0, "timeout": 5}, {"max_retries": 1}]
    _, last_attempt, urgent, spare = line_up(yard, "wait", {}, options)
    worker = yard.script(SLEEPS)
    eventually(lambda: (spare.state, urgent.state) == ("open", "expired"))
    assert "not started" in urgent.error and last_attempt.state == "claimed"
    yard.release("slow.go")
    assert last_attempt.result(60) is spare.result(60) is None
    assert yard.record().slashed == 0 and "Gave back job" not in worker.output


def test_jobs_behind_one_that_hangs_still_run_before_their_shared_deadline(yard):
    options = {"max_retries": 0, "timeout": 4}
    hanging, *behind = line_up(yard, "wait", options, [options] * 10)
    yard.script(SLEEPS)
    assert [job.result(60) for job in behind] == [None] * 10
    assert eventually(lambda: hanging.state == "expired") and yard.record().slashed == 0


def test_payloads_and_results_beyond_one_reply_all_arrive(yard):
    yard.script("worker.handler('flip')(lambda data: data[::-1])")
    items = [b"small"] * 100 + [bytes([number]) * (1 << 20) + b"." for number in range(30)] + [b"x" * (8 << 20)]
    assert [job.result() for job in yard.map("flip", items)] == [item[::-1] for item in items]
    assert yard.record().given_back == 0


def test_each_kind_keeps_its_own_minimum_reward(yard):
    yard.script(ECHO + "    worker.handler('dear', min_reward='1')(str)")
    cheap = yard.post("dear", 1, reward="0.99")
    assert [yard.post("dear", 2, reward="1").result(60), yard.post("echo", 3).result(60)] == ["2", 3]
    assert cheap.state == "open"


def test_a_broken_machine_pauses_and_holds_nothing(yard):
    for number in range(20):
        yard.post("broken", number, max_retries=0)
    worker = yard.script("worker.handler('broken')(lambda _: open('/no/such/model'))")
    worker.wait_for("Pausing for 10 s")
    eventually(lambda: not yard.record().active)
    assert (yard.totals().jobs["expired"], yard.totals().jobs["open"], yard.takers("broken")) == (5, 15, 0)


def test_the_pause_doubles_until_a_success_and_retries_do_not_count(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(failures, "monotonic", lambda: now[0])
    breaker = Breaker()

    def pauses(jobs):
        now[0] += 1000
        assert not breaker.is_paused
        return [pause for job in jobs if (pause := breaker.failed(job))]

    assert pauses([1, 2, 3, 4] * 10) == []
    assert pauses([5]) == [10] and breaker.is_paused
    assert pauses([1, 2, 3, 4, 5] * 10) == []
    assert pauses(range(10, 30)) == [20]
    assert pauses(range(30, 35)) == [40]
    breaker.streak = 0
    assert not breaker.is_paused
    assert pauses(range(40, 45)) == [10]


def test_capacity_is_the_lanes_and_a_tenth_of_a_second_of_measured_work():
    def capacity(jobs, seconds_each, payload_bytes=0):
        pace = Pace(["k"], 2)
        pace.arrived(["k"])
        pace.payload_bytes = payload_bytes
        pace.meters["k"].new_jobs, pace.meters["k"].new_seconds = jobs, jobs * seconds_each
        return pace.capacity(pace.fresh_kinds())

    assert capacity(0, 0) == capacity(100, 1) == 2
    assert capacity(1, 1e-6) == 6
    assert capacity(128, 1 / 64) == 2 + 12
    assert capacity(10_000, 1e-6) == 3002
    assert capacity(10_000, 1e-6, payload_bytes=8 << 20) == 5
