"""`piecework arbiter`, with real processes."""

import signal
from pathlib import Path

import pytest

from piecework import File
from piecework.protocol.queries import ListJobs
from tests.support.processes import Site, eventually
from tests.support.worker_harness import is_running

# The worker's result is whatever the payload tells it to say.
SAYS = """
    for kind in ("judged", "unknown"):
        worker.handler(kind, bid="1")(lambda payload: payload["say"])
"""
JUDGES = """
    import functools, random

    cached = functools.cache(random.random)

    @worker.handler("judged")
    async def judged(payload):
        mark("runs")
        match payload["do"]:
            case "raise": raise ValueError("\\x1b[2Jwiped\\nVoted for the worker")
            case "hang": time.sleep(600)
            case "die": os._exit(3)
            case "cache": return cached()
            case "set": return list(set(map(str, range(50))))
            case "clock": return int(time.time())
            case answer: return answer
"""


@pytest.fixture
def court(harness):
    harness.queue += "-judged"
    arbiters = [harness.address("judge"), harness.address("second")]
    harness.operator.send(
        "create_queue", queue=harness.queue, arbiters=arbiters, arbiter_threshold=2, min_timeout_ms=100
    )
    # Any other worker would soon stop serving a creator that disputes everything.
    harness.script(SAYS, stake="1000", key="creator")
    harness.write(JUDGES, name="judges")
    return harness


def dispute(court, say, do, kind="judged", **options):
    job = court.post(kind, {"say": say, "do": do}, **options)
    job.result(60)
    job.dispute("The arbiter must vote for the creator.")
    return job


def start(court, *arguments):
    arbiter = court.site.start("arbiter", "judges:worker", "--key", "judge", *arguments)
    arbiter.wait_for("Ruling on judged")
    return arbiter


def votes(court, job):
    return [vote.worker_wins for vote in court.job_record(job).votes]


def test_it_votes_once_on_old_and_new_disputes_and_stakes_nothing(court):
    large = "x" * (3 << 20)
    earlier = [dispute(court, 3, 3), dispute(court, 0, 3), dispute(court, large, large)]
    arbiter = start(court, "--tolerance", "0.01")
    task = court.auction("judged", {"say": 0, "do": 3}, seats=1, agree=1)
    of_task = court.creator.job(eventually(lambda: task.bids)[0].job)
    task.close_bidding()
    of_task.result(60)
    of_task.dispute("wrong")
    jobs = [*earlier, of_task, dispute(court, 1.0, 1.001)]
    assert [eventually(lambda job=job: votes(court, job)) for job in jobs] == [[True], [False], [True], [False], [True]]
    arbiter.send_signal(signal.SIGINT)
    assert arbiter.wait(60) == 0 and "Traceback" not in arbiter.output

    runs, again = len(court.marks("runs")), start(court)
    again.wait_for(f"Voted for the worker on job {dispute(court, 4, 4).id}")
    assert len(court.marks("runs")) == runs + 1
    assert court.client("judge").balance() == 10_000


def test_it_abstains_once_with_the_reason_when_it_cannot_tell(court):
    reasons = {
        dispute(court, 0, 1, kind="unknown"): "no handler for the kind unknown",
        dispute(court, 0, "raise"): "ValueError: \\x1b[2Jwiped",
        dispute(court, 0, "hang", timeout=2): "still running after 1s",
        dispute(court, 0, "die"): "exited with status 3",
        dispute(court, "3\n", "3"): "differ only by",
        **{dispute(court, 0, how): "own answers vary" for how in ("cache", "set", "clock")},
    }
    arbiter = start(court)
    eventually(lambda: arbiter.output.count("Abstained") == len(reasons))
    last = dispute(court, 1, 1)
    arbiter.wait_for(f"on job {last.id}")
    lines = arbiter.output.splitlines()
    for job, reason in reasons.items():
        (line,) = [line for line in lines if line.startswith(f"Abstained on job {job.id}:")]
        assert reason in line and votes(court, job) == []
    assert "\x1b" not in arbiter.output and sum(line.startswith("Voted") for line in lines) == 1


def test_a_job_that_never_ends_holds_up_neither_other_disputes_nor_a_stop(court):
    endless, quick = dispute(court, 0, "hang", timeout=86400), dispute(court, 1, 1)
    arbiter = start(court)
    arbiter.wait_for(f"Voted for the worker on job {quick.id}")
    again = court.wait_for_marks("runs", 3)[-1]
    arbiter.terminate()
    assert arbiter.wait(60) == 0 and not is_running(again)
    assert votes(court, endless) == [] and "Abstained" not in arbiter.output


def test_a_program_rules_with_the_operators_key_through_a_restart_of_the_server(tmp_path):
    site = Site(tmp_path)
    try:
        server = site.serve()
        site.start("worker", "--kind", "wc", "--", "echo", "2")
        with site.connect() as market:
            jobs = [market.post("wc", text, reward="1") for text in ("a b", "a b c")]
            assert [job.result(60) for job in jobs] == ["2\n"] * 2
            arbiter = site.start("arbiter", "--kind", "wc", "--", "wc", "-w")
            arbiter.wait_for("Ruling on wc")
            server.destroy()
            site.serve(port=server.port)
            for job in jobs:
                job.dispute("wrong")
            ruled = ListJobs(ids=tuple(job.id for job in jobs))
            eventually(lambda: [job.state for job in market.read(ruled).jobs] == ["completed", "expired"])
        program = ("--kind", "wc", "--", "wc")
        assert "is not an arbiter of any queue" in site.run("arbiter", "--key", "default", *program, expect=1).stderr
        assert "a tolerance is" in site.run("arbiter", "--tolerance", "5", *program, expect=1).stderr
        assert "piecework arbiter --kind" in site.run("arbiter", expect=2).stderr
    finally:
        site.close()


RICH = """
    import dataclasses

    @dataclasses.dataclass
    class Order:
        file: piecework.File
        lie: bool

    @worker.handler("judged", batch=4)
    def judged(orders: list[Order]):
        results = []
        for job, order in zip(piecework.current_job().batch, orders):
            is_lying = order.lie and worker.key == "liar"
            content = b"".join(pathlib.Path(each).read_bytes() for each in (order.file, *job.inputs))
            (job.folder / "out").write_bytes(content + b"!" * is_lying)
            results.append(piecework.File(job.folder / "out", name=f"{os.getpid()}.bin"))
        return results
"""


def test_a_granted_key_redoes_typed_batches_with_files_and_inputs(harness, tmp_path):
    harness.queue += "-judged"
    harness.operator.send("create_queue", queue=harness.queue, arbiters=[harness.address("arbiter")])
    harness.client("arbiter").grant(harness.new_key("judge"), can=["rule"])
    harness.script(RICH, key="liar")
    harness.write(RICH, name="judges")
    (tmp_path / "in").write_bytes(b"abc")
    first = harness.post("judged", {"file": File(tmp_path / "in"), "lie": False}, review=0)
    jobs = [harness.post("judged", {"file": File(tmp_path / "in"), "lie": lie}, after=[first]) for lie in (False, True)]
    for job, content in zip(jobs, (b"abcabc", b"abcabc!"), strict=True):
        assert Path(job.result(60)).read_bytes() == content
        job.dispute("wrong")
    arbiter = start(harness)
    assert [eventually(lambda job=job: votes(harness, job)) for job in jobs] == [[True], [False]]
    assert f"as {harness.address('arbiter')}" in arbiter.output
