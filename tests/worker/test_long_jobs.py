"""What a long job needs of its handler: progress, a log, a folder, the right machine, and being stopped."""

from pathlib import Path

import pytest

import piecework
from tests.support.processes import eventually
from tests.support.worker_harness import is_running

TALKATIVE = """
    import concurrent.futures, threading

    def in_a_pool(job):
        job.log("from a process")

    @worker.handler("plain")
    def plain(_):
        job = piecework.current_job()
        print("for the worker's eyes")
        job.log("one\\ntwo")
        (thread := threading.Thread(target=lambda: piecework.current_job().log("from a thread"))).start()
        thread.join()
        with concurrent.futures.ProcessPoolExecutor(1) as pool:
            pool.submit(in_a_pool, job).result()
        job.progress(1.5, "late \\ud800")
        hold("plain")
        job.log("last")

    @worker.handler("async")
    async def not_plain(_):
        job = piecework.current_job()
        job.log("one\\ntwo")
        (thread := threading.Thread(target=job.log, args=["from a thread"])).start()
        await asyncio.to_thread(thread.join)
        job.progress(1.5, "late \\ud800")
        await asyncio.to_thread(hold, "async")
        job.log("last")
"""

STOPPABLE = """
    import subprocess

    SLEEPER = ["timeout", "600", "sh", "-c", "echo $$ >> sleepers; exec sleep 600"]

    def use_folder():
        folder = piecework.current_job().folder
        assert not list(folder.iterdir())
        (folder / "locked").mkdir()
        (folder / "locked" / "draft").touch()
        (folder / "locked").chmod(0o500)
        with open("folders", "a") as file:
            print(folder, file=file)

    @worker.handler("plain")
    def plain(stay):
        use_folder()
        if stay:
            subprocess.run(SLEEPER)

    @worker.handler("async")
    async def not_plain(stay):
        use_folder()
        if stay:
            await (await asyncio.create_subprocess_exec(*SLEEPER)).wait()
"""


def last_folder(harness):
    return Path((harness.site.folder / "folders").read_text().splitlines()[-1])


def test_the_creator_sees_the_progress_and_the_lines_that_a_handler_sends(harness):
    harness.script(TALKATIVE, concurrency=2)
    jobs = {kind: harness.post(kind) for kind in ("plain", "async")}
    for kind, job in jobs.items():
        assert tuple(eventually(lambda job=job: job.progress)) == (1, "late ?")
        harness.release(kind)
        job.result(60)
    assert list(jobs["plain"].logs()) == ["one", "two", "from a thread", "from a process", "last"]
    assert list(jobs["async"].logs()) == ["one", "two", "from a thread", "last"]


def test_a_program_sends_news_apart_from_its_output(harness):
    harness.command("--kind", "sh", "--", "sh")
    script = """
        echo out; echo secret >&2
        echo soon > $PIECEWORK_PROGRESS; echo 40% first pass > $PIECEWORK_PROGRESS
        echo begun >> $PIECEWORK_LOG
        until [ -e go ]; do sleep 0.01; done
        printf unfinished > $PIECEWORK_LOG
    """
    job = harness.post("sh", script)
    assert tuple(eventually(lambda: job.progress)) == (0.4, "first pass")
    harness.release("go")
    assert (job.result(60), list(job.logs())) == ("out\n", ["begun", "unfinished"])


def test_a_job_leaves_no_folder_and_no_process_however_it_ends(harness):
    worker = harness.script(STOPPABLE)
    for count, kind in enumerate(("plain", "async"), 1):
        harness.post(kind, False).result(60)
        eventually(lambda: not last_folder(harness).exists())
        job = harness.post(kind, True)
        sleeper = harness.wait_for_marks("sleepers", count)[-1]
        assert last_folder(harness).exists()
        job.cancel(running=True)
        eventually(lambda sleeper=sleeper: not is_running(sleeper) and not last_folder(harness).exists())
    assert harness.record().slashed == 0
    harness.post("plain", True)
    sleeper = harness.wait_for_marks("sleepers", 3)[-1]
    worker.kill()
    eventually(lambda: not is_running(sleeper) and not last_folder(harness).exists())


def test_a_job_goes_to_the_machine_that_offers_what_it_needs(harness):
    harness.command("--kind", "do", "--offers", "gpu=a100", "--offers", "vram_gb=80", "--", "echo", "done")
    unfit = [harness.post("do", needs=needs) for needs in ({"gpu": "h100"}, {"vram_gb": 81})]
    assert harness.post("do", needs={"gpu": "a100", "vram_gb": 40}).result(60) == "done\n"
    assert [harness.job_record(job).state for job in unfit] == ["open", "open"]
    with pytest.raises(piecework.Refused, match="an offer is"):
        piecework.Worker(offers={"gpu": True})
