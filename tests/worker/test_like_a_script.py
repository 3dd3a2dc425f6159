"""A handler behaves as the same function does in a plain script, however its worker was started."""

import ctypes.util
import gzip
import os
import signal
import sys
import textwrap

import pytest

from piecework import JobFailed
from tests.support.processes import eventually
from tests.support.worker_harness import is_running

SCRIPT_STATE = """
    import dataclasses, enum, functools, logging, threading

    logging.basicConfig(filename="app.log", level=logging.INFO)
    lock = threading.Lock()
    Colour = enum.Enum("Colour", "RED")
    mark("top")

    @dataclasses.dataclass
    class Point:
        x: int

    @functools.cache
    def square(number):
        mark("computed")
        return number**2

    def register(offset):
        @worker.handler("do")
        def do(number):
            logging.info("info %d", number)
            logging.error("error %d", number)
            with lock:
                return [square(number) + offset, isinstance(Point(1), Point), Colour(1) is Colour.RED]

    register(1)
"""


def start(harness, handlers, how="script", **options):
    """Start the same code in one of the ways that users do."""
    folder, python = harness.site.folder, sys.executable
    script = folder / harness.write(handlers, name="app", **options)
    if how == "command":
        return harness.command("app:worker", wait=False)
    if how == "package":
        (folder / "package").mkdir()
        script.rename(folder / "package" / "__main__.py")
        return harness.site.spawn(python, "-m", "package")
    if how == "-c":
        return harness.site.spawn(python, "-c", script.read_text())
    if how == "prompt":
        script.write_text(f"exec({script.read_text()!r})\n")
        with script.open() as typed:
            return harness.site.spawn(python, "-i", stdin=typed)
    if how == "run_async":
        script.write_text(script.read_text().replace("worker.run()", "asyncio.run(worker.run_async())"))
    if how == "host":
        (folder / "host.py").write_text("import asyncio, app\nasyncio.run(app.worker.run_async())\n")
        script.write_text(script.read_text().replace("worker.run()", ""))
        return harness.site.spawn(python, "host.py")
    return harness.site.spawn(python, script.name)


def result(harness, worker, payload=None):
    job = harness.post("do", payload, max_retries=0, timeout=20)
    eventually(lambda: worker.poll() is not None or job.state not in ("open", "claimed"))
    assert job.state == "submitted", worker.output
    return job.result(60)


def stop(worker):
    worker.send_signal(signal.SIGINT)
    assert worker.wait(60) == 0, worker.output


def posted(harness, kind):
    return [job for job in harness.job_records() if job.kind == kind]


@pytest.mark.parametrize("how", ["script", "command", "package", "-c", "prompt", "run_async"])
def test_a_handler_has_its_scripts_caches_locks_classes_and_logging(harness, how):
    worker = start(harness, SCRIPT_STATE, how)
    assert [result(harness, worker, 3) for _ in range(2)] == [[10, True, True]] * 2
    assert len(harness.marks("computed")) == 1 and harness.marks("top") == [worker.pid]
    logged = (harness.site.folder / "app.log").read_text()
    assert (logged.count("INFO:root:info 3"), logged.count("ERROR:root:error 3")) == (2, 2)


def test_a_handler_logs_to_the_scripts_file(harness):
    code = "import logging\nlogging.basicConfig(filename='app.log', level='INFO')\nworker.handler('do')(logging.info)"
    result(harness, start(harness, code), "hello")
    assert "INFO:root:hello" in (harness.site.folder / "app.log").read_text()


@pytest.mark.parametrize("prefix", ["", "async "], ids=["plain", "async"])
def test_every_failure_is_logged_with_its_file_line_and_cause(harness, prefix):
    handlers = f"""
        @worker.handler("do")
        {prefix}def do(number):
            mark("ran")
            while len(open("ran").readlines()) < 8:
                {"await asyncio" if prefix else "time"}.sleep(0.01)
            try:
                {{}}[number]
            except KeyError as error:
                raise (piecework.PieceworkError if number % 2 else ValueError)("no good") from error
    """
    jobs = [harness.post("do", number, max_retries=0) for number in range(8)]
    worker = start(harness, handlers, concurrency=8)
    eventually(lambda: all(job.state == "expired" for job in jobs))
    assert "Pausing" in worker.output
    assert worker.output.count('app.py", line') == 16
    assert worker.output.count('("no good") from error') == worker.output.count("KeyError") == 8


def test_a_crash_is_logged_with_its_line(harness):
    worker = start(harness, "import ctypes\nworker.handler('do')(lambda _: ctypes.string_at(0))")
    with pytest.raises(JobFailed, match="signal 11"):
        harness.post("do", max_retries=0).result(60)
    assert 'app.py", line' in worker.output


# A driver in miniature: starting it makes a thread that Python does not know of, and it is of no use after a fork.
GPU = """
    import ctypes

    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
    gpu_owner = os.getpid()

    def use_gpu():
        assert os.getpid() == gpu_owner, "cannot use the GPU in a fork"
"""


@pytest.mark.parametrize("gpu", ["", GPU], ids=["fork", "fresh"])
def test_a_clean_stop_lets_the_process_end_normally(harness, gpu):
    handlers = """
    import atexit, gzip, tempfile, threading

    shared = open("shared", "a")
    shared.write("top\\n")
    scratch, files = tempfile.TemporaryDirectory(), {}
    atexit.register(mark, "top-level hook")

    @worker.setup
    def prepare():
        global own
        own, files["zipped"] = open("own", "w"), gzip.open("zipped", "wt")
        files["folder"] = tempfile.TemporaryDirectory()
        atexit.register(mark, "hook")

    @worker.handler("do")
    def do(_):
        for file in (own, shared, files["zipped"]):
            file.write("line\\n")
        threading.Thread(target=lambda: (threading.main_thread().join(), mark("thread"))).start()
        return [os.getpid(), files["folder"].name]

    try:
        worker.run()
    finally:
        mark("finally" if os.path.exists(scratch.name) else "lost")
    sys.exit()
    """
    worker, folder = start(harness, gpu + handlers), harness.site.folder
    pid, temporary = result(harness, worker)
    stop(worker)
    assert (folder / "own").read_text() == gzip.decompress((folder / "zipped").read_bytes()).decode() == "line\n"
    assert harness.marks("hook") == harness.marks("thread") == [pid] and not os.path.lexists(temporary)
    ran_the_top = [pid, worker.pid] if gpu else [worker.pid]
    assert (harness.marks("top-level hook"), harness.marks("finally")) == (ran_the_top, [worker.pid])
    assert (folder / "shared").read_text() == "top\n" * len(ran_the_top) + "line\n"


def test_an_exit_hook_that_hangs_does_not_keep_the_worker(harness):
    handlers = "import atexit\nworker.setup(lambda: atexit.register(hold, 'never'))\n"
    worker = start(harness, handlers + "worker.handler('do')(lambda _: os.getpid())", grace=0)
    pid = result(harness, worker)
    stop(worker)
    assert not is_running(pid) and "did not end in time" in worker.output


def test_what_a_plain_function_returns_is_awaited_if_it_can_be(harness):
    handlers = """
        import functools

        def logged(function):
            return functools.wraps(function)(lambda *arguments: function(*arguments))

        @worker.setup
        @logged
        async def prepare():
            global loop
            loop = asyncio.get_running_loop()

        @logged
        async def price(task):
            return "0.5"

        @worker.handler("do", bid=price)
        @logged
        async def do(number):
            await asyncio.sleep(0)
            return [number, loop is asyncio.get_running_loop(), piecework.current_job().kind]
    """
    assert result(harness, start(harness, handlers, "run_async"), 7) == [7, True, "do"]
    task = harness.auction("do", 1)
    assert str(eventually(lambda: task.bids)[0].price) == "0.5"


@pytest.mark.parametrize("prefix", ["", "async "], ids=["plain", "async"])
def test_each_job_starts_with_the_context_variables_of_the_setup(harness, prefix):
    handlers = f"""
        import contextvars

        user = contextvars.ContextVar("user")
        worker.setup(lambda: user.set("nobody"))

        @worker.handler("do")
        {prefix}def do(name):
            before, _ = user.get(), user.set(name)
            {"await asyncio" if prefix else "time"}.sleep(0.001)
            return [before, user.get()]
    """
    worker = start(harness, handlers)
    assert [result(harness, worker, name) for name in "abc"] == [["nobody", name] for name in "abc"]
    assert [job.result() for job in harness.map("do", range(200))] == [["nobody", number] for number in range(200)]


@pytest.mark.parametrize("how", ["script", "command", "run_async"])
def test_a_handler_can_use_processes_signals_and_a_loop(harness, how):
    handlers = """
        import concurrent.futures, multiprocessing, subprocess

        def double(number):
            return 2 * number

        def ring(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, ring)

        @worker.handler("do")
        def do(what):
            if what in ("fork", "spawn"):
                context = multiprocessing.get_context(what)
                with concurrent.futures.ProcessPoolExecutor(1, context) as executor, context.Pool(1) as pool:
                    pool.apply_async(double, [0]).wait()
                    pool.apply_async(time.sleep, [600])
                    return executor.submit(double, 21).result()
            if what == "terminate":
                (process := multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])).start()
                process.terminate()
                process.join()
                return [process.exitcode, subprocess.run(["sh", "-c", "kill $$; sleep 9"]).returncode]
            if what == "exit":
                return os.waitstatus_to_exitcode(os.waitpid(os.fork() or sys.exit(5), 0)[1])
            if what == "loop":
                return asyncio.run(asyncio.sleep(0, "slept"))
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                time.sleep(600)
            except TimeoutError:
                return "rang"
    """
    worker = start(harness, handlers, how)
    expected = {"fork": 42, "spawn": 42, "terminate": [-15, -15], "exit": 5, "loop": "slept", "alarm": "rang"}
    assert {what: result(harness, worker, what) for what in expected} == expected
    assert worker.output.count("Working on") == 1


def test_an_async_handler_can_end_the_processes_that_it_starts(harness):
    handlers = """
        import multiprocessing

        @worker.handler("do")
        async def do(_):
            (process := multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])).start()
            process.terminate()
            await asyncio.to_thread(process.join, 5)
            program = await asyncio.create_subprocess_exec("sh", "-c", "kill $$; sleep 9")
            return [process.exitcode, await program.wait()]
    """
    assert result(harness, start(harness, handlers)) == [-15, -15]


@pytest.mark.parametrize(
    ("top", "use"),
    [
        ("pool = ProcessPoolExecutor(1)", "pool.submit(abs, number).result()"),
        ("pool = multiprocessing.Pool(1)", "pool.apply(abs, [number])"),
        ("pool = ThreadPoolExecutor(1); pool.submit(int).result()", "pool.submit(abs, number).result()"),
        ("db = sqlite3.connect('db')", "db.execute('select ?', [number]).fetchone()[0]"),
        (
            "cat = Popen('cat', stdin=-1, stdout=-1, bufsize=0)",
            "(cat.stdin.write(b'%c' % number), cat.stdout.read(1))[1][0]",
        ),
        ("data = open('data', 'rb', 0)", "(data.seek(number), time.sleep(0.005), data.read(1))[2][0]"),
    ],
    ids=["executor", "pool", "threads", "sqlite", "program", "file"],
)
def test_processes_do_not_share_what_the_top_level_code_opened(harness, top, use):
    (harness.site.folder / "data").write_bytes(bytes(range(60)))
    imports = "import multiprocessing, sqlite3\nfrom concurrent.futures import *\nfrom subprocess import Popen"
    worker = start(harness, f"{imports}\n{top}\nworker.handler('do')(lambda number: {use})", concurrency=2)
    worker.wait_for("Working on")
    assert [job.result() for job in harness.map("do", range(60), max_retries=0)] == list(range(60))
    stop(worker)
    assert "did not end" not in worker.output


def test_each_process_has_a_connection_of_its_own(harness):
    port = harness.site.url.rpartition(":")[2]
    handlers = f"""
        import socket

        connection = socket.create_connection(("127.0.0.1", {port}))
        worker.setup(lambda: print(connection.getsockname()[1], file=open("ports", "a"), flush=True))
        worker.handler("do")(len)
    """
    start(harness, handlers, concurrency=2).wait_for("Working on")
    assert len(set(harness.marks("ports"))) == 2


def test_a_log_queue_is_still_served(harness):
    handlers = """
        import logging.handlers, queue

        logging.getLogger("app").addHandler(logging.handlers.QueueHandler(lines := queue.Queue()))
        (listener := logging.handlers.QueueListener(lines, logging.FileHandler("app.log"))).start()
        worker.handler("do")(logging.getLogger("app").error)
    """
    result(harness, start(harness, handlers), "hello")
    eventually(lambda: "hello" in (harness.site.folder / "app.log").read_text())


def test_numpy_works_after_its_threads_have_and_each_process_draws_its_own_numbers(harness):
    handlers = """
        import numpy

        ones = numpy.ones((300, 300))
        (ones @ ones, numpy.random.rand(), mark("top"))
        worker.setup(lambda: print(numpy.random.randint(2**62), file=open("drawn", "a"), flush=True))
        worker.handler("do")(lambda _: float((ones @ ones)[0, 0]))
    """
    worker = start(harness, handlers, concurrency=2)
    assert result(harness, worker) == 300
    assert len(set(harness.marks("drawn"))) == 2 and harness.marks("top") == [worker.pid]


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="GNU OpenMP is not installed")
def test_openmp_works_in_a_fork_after_its_threads_have(harness):
    handlers = """
        import ctypes

        openmp = ctypes.CDLL("libgomp.so.1")

        @worker.handler("do")
        def team(_):
            numbers = []
            body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: numbers.append(openmp.omp_get_thread_num()))
            openmp.GOMP_parallel(body, None, 3, 0)
            return sorted(numbers)

        (team(None), mark("top"))
    """
    worker = start(harness, handlers)
    assert result(harness, worker) == [0, 1, 2] and harness.marks("top") == [worker.pid]


USES_GPU = """
    @worker.handler("do")
    def do(what):
        use_gpu()
        return os._exit(1) if what == "crash" else what
"""


@pytest.mark.parametrize("how", ["script", "command", "package", "-c", "run_async", "host"])
def test_a_gpu_that_is_started_at_the_top_works_also_after_a_crash(harness, how):
    worker = start(harness, GPU + USES_GPU, how)
    assert result(harness, worker, "before") == "before"
    with pytest.raises(JobFailed, match="exited with status 1"):
        harness.post("do", "crash", max_retries=0).result(60)
    assert result(harness, worker, "after") == "after"


def posting(harness):
    return f"""
    market = piecework.connect(key="creator")
    post = lambda kind: market.post(kind, reward="0.01", queue={harness.queue!r}).id
    """.rstrip(" ")


@pytest.mark.parametrize("how", ["script", "command"])
@pytest.mark.parametrize("gpu", ["\n    use_gpu = int\n", GPU], ids=["fork", "fresh"])
def test_top_level_code_posts_once_and_handlers_can_use_its_market(harness, gpu, how):
    handlers = """
    import atexit

    first = post("top")
    atexit.register(post, "exit")
    worker.handler("do")(lambda _: (use_gpu(), first, post("inner"))[1:])
    """
    worker = start(harness, gpu + posting(harness) + handlers, how, concurrency=2)
    first, inner = result(harness, worker)
    stop(worker)
    assert [[job.id for job in posted(harness, kind)] for kind in ("top", "inner")] == [[first], [inner]]
    assert len(posted(harness, "exit")) == 1


@pytest.mark.parametrize("gpu", ["", GPU], ids=["fork", "fresh"])
def test_a_map_that_a_handler_leaves_open_is_cancelled_when_the_worker_stops(harness, gpu):
    handlers = """
    @worker.handler("do")
    def do(_):
        global jobs
        jobs = market.map("inner", range(3), reward="0.01", queue=worker.plan.queue)
        return next(jobs).id
    """
    worker = start(harness, gpu + posting(harness) + handlers)
    job = harness.post("do")
    only_the_first = "@worker.handler('inner')\nasync def inner(number):\n    await asyncio.sleep(600 * number)"
    helper = harness.script(only_the_first, key="helper", grace=0)
    job.result(60)
    helper.terminate()
    assert helper.wait(60) == 0
    assert "open" in {each.state for each in posted(harness, "inner")}
    stop(worker)
    assert "open" not in {each.state for each in posted(harness, "inner")} and "Traceback" not in worker.output


@pytest.mark.parametrize(
    "top",
    [
        "threading.Thread(target=lambda: (hold('go'), mark('tried'), post('top'))).start()",
        "os.system(f'{sys.executable} -m piecework post top 1 --reward 1 --queue {worker.plan.queue}')",
        "post('top')\n    worker.setup(lambda: multiprocessing.get_context('spawn').Process(target=int).start())",
    ],
    ids=["thread", "program", "spawn"],
)
def test_what_the_top_level_code_starts_does_not_post_twice_either(harness, top):
    handlers = f"    import multiprocessing, threading\n    {top}\n"
    worker = start(harness, GPU + posting(harness) + handlers + USES_GPU)
    assert result(harness, worker, "x") == "x"
    harness.release("go")
    worker.wait_for("could be paid for twice")
    eventually(lambda: posted(harness, "top"))
    stop(worker)
    assert len(posted(harness, "top")) == 1


@pytest.mark.parametrize(("how", "top"), [("script", "os.mkdir('once')"), ("prompt", "")])
def test_a_program_that_cannot_be_run_again_is_forked_and_told_so(harness, how, top):
    worker = start(harness, f"{textwrap.dedent(GPU)}\n{top}\nworker.handler('do')(lambda x: x)", how, concurrency=2)
    assert result(harness, worker, "x") == "x"
    assert worker.output.count("make it in a @worker.setup function") == 1


def test_a_killed_launcher_stops_the_worker_and_gets_nobody_slashed(harness):
    worker = start(harness, "worker.handler('do')(lambda _: (mark('ran'), os.kill(os.getppid(), 9), hold('never')))")
    job = harness.post("do", max_retries=0)
    assert worker.wait(60) == 1 and "Start the worker again" in worker.output
    assert (job.state, harness.record().slashed) == ("expired", 0)
    eventually(lambda: not is_running(harness.marks("ran")[0]))


def test_the_orphans_of_a_program_are_reaped_when_nobody_else_would(harness):
    # A subreaper inherits orphans as a container's first process does.
    first_process = "import ctypes; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); from piecework.cli import main; main()"
    program = ["bash", "-c", "exec 2> >(echo $BASHPID >> orphans; exec cat >&2); wc -w"]
    harness.address()
    worker = harness.site.spawn(
        sys.executable, "-c", first_process, "worker", "--queue", harness.queue, "--kind", "do", "--", *program
    )
    assert [result(harness, worker, "a b") for _ in range(3)] == ["2\n"] * 3
    orphans = harness.wait_for_marks("orphans", 3)
    eventually(lambda: not any(os.path.lexists(f"/proc/{pid}") for pid in orphans), 10)


@pytest.mark.parametrize("how", ["def", "async def"])
@pytest.mark.parametrize("batch", [None, 1])
def test_the_child_of_a_handler_that_forks_answers_no_job(harness, how, batch):
    handlers = f"""
        @worker.handler("do", batch={batch})
        {how} do(payload):
            if not (child := os.fork()):
                return ["the child"]
            return [[payload, os.waitpid(child, 0)[1]]]
    """
    worker = start(harness, handlers)
    for name in "ab":
        assert result(harness, worker, name) == ([[name], 0] if batch else [[name, 0]])


def test_a_handler_that_changes_into_its_jobs_folder_does_not_leave_the_next_job_there(harness):
    handlers = """
        @worker.handler("do")
        def do(_):
            before = os.getcwd()
            os.chdir(piecework.current_job().folder)
            return before
    """
    worker = start(harness, handlers)
    assert [result(harness, worker) for _ in range(2)] == [str(harness.site.folder)] * 2
