"""The test kit, used as a user's tests would."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest

import piecework
from piecework.testing import FundedSandbox, Sandbox


@dataclass
class Point:
    x: int
    y: int


@pytest.fixture
def worker():
    worker = piecework.Worker()
    worker.handler("double")(lambda number: 2 * number)
    return worker


@pytest.fixture
def box(worker):
    with FundedSandbox(worker, start=datetime(2030, 1, 1, tzinfo=UTC)) as box:
        yield box


def test_a_handler_runs_on_the_tests_thread_and_only_when_it_waits(box, worker):
    threads = []

    @worker.handler("sum")
    def add(point: Point):
        threads.append(threading.current_thread())
        return point.x + point.y

    job, later = box.market.post("sum", {"x": 1, "y": 2}, reward=5), box.market.post("sum", {"x": 1}, reward=1)
    with pytest.raises(piecework.ResultTimeout):
        job.result(timeout=0)
    assert (job.result(), later.state, threads) == (3, "open", [threading.current_thread()])
    with pytest.raises(piecework.JobRejected, match="`y`"):
        later.result()
    job.approve()
    assert (box.market.balance(), box.client("worker").balance()) == (Decimal("994.996"), 1005)


def test_retries_and_delays_move_the_clock(box, worker):
    @worker.handler("flaky")
    def flaky(failures):
        attempt = piecework.current_job().attempt
        if attempt <= failures:
            raise piecework.Retry(after=3600) if attempt == 2 else OSError("down")
        return attempt

    start = box.now
    assert box.market.post("flaky", 3, reward=1).result(timeout=30) == 4
    assert box.now - start == 3_600_000
    with pytest.raises(piecework.JobFailed, match=r"4 attempts.*OSError: down"):
        box.market.post("flaky", 4, reward=1).result()
    start = box.now
    assert box.market.post("double", 1, reward=1, not_before=timedelta(days=2)).result() == 2
    assert box.now - start == 2 * 86_400_000


def test_a_bad_payload_fails_alone_in_its_batch(box, worker):
    sizes = []

    @worker.handler("invert", batch=4)
    def invert(numbers: list[int]):
        sizes.append(len(numbers))
        return [1 / number for number in numbers]

    jobs = list(box.market.map("invert", [1, 2, 0, 4, 5], reward=1, max_retries=0))
    assert [job.state for job in jobs] == ["completed", "completed", "expired", "completed", "completed"]
    assert (jobs[3].result(), sizes[0]) == (0.25, 4)


def test_files_progress_and_logs(box, worker, tmp_path):
    @worker.handler("upper")
    def upper(file):
        job = piecework.current_job()
        for step in (0.5, 1):
            job.progress(step, "shouting")
            job.log(f"at {step}")
        (job.folder / "out.txt").write_bytes(Path(file).read_bytes().upper())
        return piecework.File(job.folder / "out.txt")

    (tmp_path / "in.txt").write_text("abc")
    job = box.market.post("upper", piecework.File(tmp_path / "in.txt"), reward=1)
    assert list(job.logs(follow=True)) == ["at 0.5", "at 1"]
    job.result().save(tmp_path / "out.txt")
    assert (tmp_path / "out.txt").read_text() == "ABC"
    assert box.progress(job) == [(0.5, "shouting"), (1, "shouting")]


def test_pipelines(box, worker, caplog):
    worker.handler("merge")(lambda _: piecework.current_job().inputs)
    post, start = box.market.post, box.now
    parts = [post("double", number, reward=1, review=0) for number in (1, 2)]
    assert post("merge", reward=1, after=[parts[1], parts[0].id]).result() == [4, 2]
    assert box.now - start < 1000
    assert post("merge", reward=1, after=[post("double", 3, reward=1)]).result() == [6]
    assert "review=0" in caplog.text

    bad = post("double", None, reward=1)
    with pytest.raises(piecework.EarlierJobFailed, match=f"because job {bad.id},") as caught:
        post("merge", reward=1, after=[bad]).result()
    assert caught.value.earlier == bad.id


def test_a_schedule_fires_at_each_tick_until_its_budget_is_spent(box, worker):
    runs = []
    worker.handler("report")(lambda payload: runs.append((payload, datetime.fromtimestamp(box.now / 1000, UTC).hour)))
    market, terms = box.market, {"cron": "0 3 * * *", "tz": "Europe/Oslo", "reward": 1, "budget": 3}
    first = market.schedule("nightly", "report", {"of": "sales"}, **terms)
    assert market.schedule("nightly", "report", {"of": "sales"}, **terms) == first
    box.advance(timedelta(days=2))
    assert runs == [({"of": "sales"}, 2)] * 2
    box.advance(timedelta(days=30))
    assert len(runs) == 3
    market.unschedule("nightly")
    assert (market.schedules(), market.balance()) == ([], Decimal("996.994"))
    with pytest.raises(piecework.Refused, match="no time zone"):
        market.schedule("other", "report", **terms | {"tz": "Oslo"})


def test_handlers_can_wait_for_jobs_of_their_own(box, worker):
    @worker.handler("plain")
    def plain(numbers):
        with piecework.connect() as market:
            return sum(job.result() for job in market.map("async", numbers, reward=1))

    @worker.handler("async")
    async def in_a_loop(number):
        async with piecework.connect_async() as market:
            return await (await market.post("double", number, reward=1)).result()

    assert box.market.post("plain", [1, 2, 3], reward=1).result() == 12


async def test_async_handlers_run_on_the_tests_loop(box, worker):
    loop = asyncio.get_running_loop()

    @worker.handler("here")
    async def here(_):
        return asyncio.get_running_loop() is loop

    async with piecework.connect_async() as market:
        jobs = [await market.post("here", reward=1) for _ in range(10)]
        assert await asyncio.gather(*(job.result() for job in jobs)) == [True] * 10
        assert [await job.result() async for job in market.map("double", [1, 2], reward=1)] == [2, 4]
        with pytest.raises(piecework.ResultTimeout, match="handler for 'typo'"):
            await (await market.post("typo", reward=1)).result()


def test_drain_runs_setups_once_and_everything_that_can_run(box, worker):
    calls = []
    worker.setup(lambda: calls.append("setup"))
    worker.handler("note")(calls.append)
    first = box.market.post("note", 1, reward=1, review=0)
    box.market.post("note", 2, reward=1, after=[first])
    box.market.post("note", 3, reward=1, not_before=60)
    box.drain()
    assert calls == ["setup", 1, 2]


def test_a_wait_that_could_never_end_says_why(box):
    with pytest.raises(piecework.ResultTimeout, match="handler for 'typo'"):
        list(box.market.map("typo", [1], reward=1))
    with pytest.raises(piecework.ResultTimeout, match="gpu"):
        box.market.post("double", 1, reward=1, needs={"gpu": "a100"}).result()
    with pytest.raises(piecework.TaskFailed, match="too few bids"):
        box.market.auction("double", 1, price=1).result()


def test_no_real_market_or_home_is_reached(tmp_path, monkeypatch):
    with closing(socket.create_server(("127.0.0.1", 0))) as real:
        real.setblocking(False)
        url = f"http://127.0.0.1:{real.getsockname()[1]}"
        monkeypatch.setenv("PIECEWORK_URL", url)
        monkeypatch.setenv("PIECEWORK_KEY", "production")
        worker, before = piecework.Worker(url=url, key="production"), dict(os.environ)
        worker.handler("id")(lambda _: piecework.connect(url, "production").genesis.id)
        with FundedSandbox(worker) as box:
            for where in (None, url, tmp_path / "real.db"):
                assert piecework.connect(where).post("id", reward=1).result() == box.market.genesis.id
            code = f"import piecework; piecework.connect({url!r})"
            assert (
                "sandbox is active"
                in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
            )
            cached = piecework.connect()
        with pytest.raises(BlockingIOError):
            real.accept()
    assert (dict(os.environ), list(tmp_path.iterdir())) == (before, [])
    with closing(cached), pytest.raises(piecework.PieceworkError, match="sandbox that is closed"):
        cached.balance()


def test_a_client_from_before_the_sandbox_is_stopped(plain):
    with FundedSandbox(), Sandbox() as other:
        with pytest.raises(piecework.PieceworkError, match="opened before the test's sandbox"):
            plain.post(reward=1)
        assert other.snapshot()["supply"] == 0
    assert plain.spent() == 0


def test_the_fixture_loads_the_kit_only_when_it_is_used(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import sys\n"
        "def test_other():\n"
        "    assert not {'piecework.testing', 'piecework.client', 'msgspec'} & set(sys.modules)\n"
        "def test_funded(piecework_sandbox):\n"
        "    assert piecework_sandbox.market.balance() == 1000\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "piecework.pytest_plugin"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "2 passed" in subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
