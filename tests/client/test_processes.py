"""However a program ends or forks, it does not hang, and leaves no job of a run open."""

import json
import subprocess
import sys
import textwrap
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.processes import eventually, free_port

PRELUDE = """
import asyncio, atexit, logging, multiprocessing, os, sys, threading, time, warnings
import piecework
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
QUEUE = sys.argv[1]
# With one worker, a run says that nobody can check it.
logging.getLogger("piecework").setLevel(logging.ERROR)
"""


@pytest.fixture
def script(plain, served):
    def run(code, expect=0):
        command = [sys.executable, "-Wdefault", "-c", PRELUDE + textwrap.dedent(code), plain.queue]
        done = subprocess.run(command, env=served.env, cwd=served.folder, capture_output=True, text=True, timeout=60)
        assert done.returncode == expect, done.stderr
        assert not done.stderr if expect == 0 else done.stderr.endswith("KeyError: 'mine'\n"), done.stderr
        return done.stdout.split()

    return run


@pytest.fixture
def one_answer(plain):
    hand = plain.hand()
    with ThreadPoolExecutor() as pool:
        yield pool.submit(lambda: hand.answer(*hand.claim(), "done"))


START = 'jobs = market.map("work", range(5), reward="0.01", queue=QUEUE, check=lambda *_: True)'
ENDINGS = {
    "next": f"market = piecework.connect()\n{START}\nnext(jobs)",
    "raise": f"market = piecework.connect()\n{START}\nfor job in jobs: raise KeyError('mine')",
    "exit": f"market = piecework.connect()\n{START}\nfor job in jobs: sys.exit()",
    "daemon thread": f"""
        market = piecework.connect()
        {START}
        first = threading.Event()
        def work():
            for job in jobs:
                first.set()
                time.sleep(600)
        threading.Thread(target=work, daemon=True).start()
        first.wait()
    """,
    "after the main thread": f"""
        market = piecework.connect()
        def work():
            threading.main_thread().join()
            {START}
            next(jobs)
        threading.Thread(target=work).start()
    """,
    "async": f"""
        async def main():
            global jobs
            market = await piecework.connect_async()
            {START}
            await anext(jobs)
        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("how", ENDINGS)
def test_a_program_that_never_closes_its_client_exits_and_cancels_its_jobs(plain, script, one_answer, how):
    script(ENDINGS[how], expect=int(how == "raise"))
    assert plain.counts() == {"completed": 1, "cancelled": 4}


def test_a_programs_own_exit_hook_can_use_the_client(script):
    code = """
        atexit.register(lambda: print(market.balance() > 0))
        market = piecework.connect()
    """
    assert script(code) == ["True"]


def test_a_market_in_the_process_is_closed_at_exit_and_refused_to_a_child(script, tmp_path):
    code = f"""
        os.environ["PIECEWORK_HOME"] = {str(tmp_path / "other")!r}
        market = piecework.connect({str(tmp_path / "own.db")!r})
        job = market.post("work", reward=1)
        job.history()
        if not os.fork():
            try:
                market.balance()
            except piecework.PieceworkError as error:
                print("piecework serve" in str(error))
            sys.exit()
        os.wait()
        print(job.state)
    """
    assert script(code) == ["True", "open"]


POSTS = "print(job.result(), market.post('work', 5, reward=1, queue=QUEUE).result())"


@pytest.mark.parametrize("child", ["pass", POSTS], ids=["only leaves", "posts"])
def test_parent_and_child_both_go_on_after_a_fork(plain, script, child):
    plain.hand().serve(lambda number: 2 * number)
    code = f"""
        with piecework.connect() as market:
            job = market.post("work", 1, reward=1, queue=QUEUE)
            if not os.fork():
                {child}
                sys.exit()
            assert os.wait()[1] == 0
            print(job.result(), market.post("work", 2, reward=1, queue=QUEUE).result())
    """
    assert script(code) == [*(["2", "10"] if child != "pass" else []), "2", "4"]


def test_a_pool_posts_through_its_parents_client(plain, script):
    plain.hand().serve(lambda number: 2 * number)
    code = """
        market = piecework.connect()
        def double(numbers):
            return sum(job.result() for job in market.map("work", numbers, reward="0.01", queue=QUEUE))
        with multiprocessing.get_context("fork").Pool(3) as pool:
            print(*pool.map(double, [[1, 2], [3], [4, 5], [6]]), double([7]))
    """
    assert script(code) == ["6", "6", "18", "12", "14"]


def test_a_child_leaves_its_parents_run_alone(plain, script):
    plain.hand().serve(lambda number: number)
    code = """
        with piecework.connect() as market:
            jobs = market.map("work", range(6), reward="0.01", queue=QUEUE, window=2)
            next(jobs)
            for goes_on in (False, True):
                if not os.fork():
                    try:
                        goes_on and list(jobs)
                    except piecework.RunStopped as error:
                        print("fork" in str(error))
                    sys.exit()
                os.wait()
            print(*[job.result() for job in jobs])
    """
    assert script(code) == ["True", "1", "2", "3", "4", "5"]
    assert plain.counts() == {"completed": 6}


def test_an_asynchronous_client_works_on_a_childs_own_loop(script):
    code = """
        async def main():
            async with piecework.connect_async() as market:
                async def child():
                    print(await market.balance() > 0, flush=True)
                    await market.close()
                process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(child()))
                process.start()
                process.join()
                print(await market.balance() > 0)
        asyncio.run(main())
    """
    assert script(code) == ["True", "True"]


WEB_APP = """
import os
import fastapi, piecework

market = piecework.connect()
market.balance()
app = fastapi.FastAPI()

@app.get("/double/{number}")
def double(number: int):
    job = market.post("work", number, reward="0.01", queue=os.environ["QUEUE"])
    result = job.result(timeout=30)
    job.approve()
    return result
"""


def test_a_web_app_that_connects_before_its_server_forks(plain, served, tmp_path):
    plain.hand().serve(lambda number: 2 * number)
    (tmp_path / "shop.py").write_text(WEB_APP)
    port = free_port()
    options = [
        "--preload",
        "--workers",
        2,
        "--worker-class",
        "uvicorn_worker.UvicornWorker",
        "--bind",
        f"127.0.0.1:{port}",
    ]
    environment = served.env | {"QUEUE": plain.queue, "HOME": str(tmp_path)}
    server = served.spawn(sys.executable, "-m", "gunicorn", *options, "shop:app", cwd=tmp_path, env=environment)

    def get(number):
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/double/{number}", timeout=30) as reply:
            return json.load(reply)

    eventually(lambda: server.poll() is not None or get(1))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(get, range(40))) == [2 * number for number in range(40)], server.output
    server.terminate()
    assert server.wait(60) == 0
    assert "Traceback" not in server.output and "Unclosed" not in server.output, server.output
    assert plain.counts() == {"completed": 41}
