"""Time each dashboard page and each everyday command, on a small market and a large one: python -m benchmarks.dashboard

Both are on SQLite. A page is timed from the request to its last byte, and a command from the start of its process to
its exit. Each figure is a median.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import httpx

from benchmarks.harness import REWARD, Stage
from benchmarks.measures import timed
from piecework.local.home import load_key
from piecework.protocol.queries import ListJobs, ListRuns

STATEMENT_JOBS = 20


def fill(site, jobs):
    """Add what the market lacks of `jobs`: nine in ten are done by a worker, and the rest stay open."""
    with site.connect("operator") as operator:
        newest = operator.read(ListJobs(limit=1)).jobs
        missing = jobs - (newest[0].id if newest else 0)
        operator.mint(load_key(site.key()).address, 100_000)
    if missing > 0:
        site.hire("noop_async")
        site.perform("ours.creator", "map_jobs", jobs=missing - missing // 10, reward=REWARD)
        site.workers[0].destroy()
        site.perform("ours.crowd", "post_open", jobs=missing // 10)


def add_recent_work(site):
    """A task whose result waits for review, and a few jobs. Returns the task, and the period of them all."""
    # A statement's period is given in whole seconds, and must not reach into the filling.
    time.sleep(1)
    since, bidder = datetime.now(UTC), f"bidder-{time.time_ns()}"
    site.run("keygen", bidder)
    site.run("mint", bidder, 20, "--key", "operator")
    site.run("stake", "register", 20, "--key", bidder)
    with site.connect() as market:
        task = market.auction("recent", "question", price=REWARD, seats=1, bidding=60).id
        job = site.run("task", "bid", task, REWARD, "--key", bidder).stdout.strip()
        market.send("close_bidding", task=task)
        site.run("job", "submit", job, "answer", "--key", bidder)
        for _ in range(STATEMENT_JOBS):
            market.post("recent", "question", reward=REWARD)
    time.sleep(1)
    return task, [moment.isoformat(timespec="seconds") for moment in (since, datetime.now(UTC))]


def page_requests(site, http, job, task):
    login, _, code = site.run("dashboard", "--read-only").stdout.strip().partition("#")
    root, kind, worker = login.removesuffix("/login"), job.kind, job.worker
    http.post(login, data={"code": code})
    with site.connect() as market:
        run = market.read(ListRuns()).runs[0]
        (waiting,) = market.read(ListJobs(states=("open",), before=run.last_id + 50, limit=1)).jobs

    def get(url, **headers):
        http.get(url, headers=headers).raise_for_status()

    pages = {
        "Overview": "",
        "Runs": "/runs",
        "A run": f"/run?creator={run.creator}&id={run.id}",
        "Jobs": "/jobs",
        "Jobs, half way down": f"/jobs?before={job.id}",
        "Jobs by kind and worker": f"/jobs?kind={kind}&worker={worker}",
        "Jobs by filters that match none": f"/jobs?kind={kind}&queue=default&creator={worker}",
        "Jobs by two common filters that share none": f"/jobs?kind={kind}&state=open",
        "A job": f"/jobs/{job.id}",
        "A job that waits": f"/jobs/{waiting.id}",
        "A result, to read": f"/read/jobs/{job.id}/results",
        "Tasks": "/tasks",
        "A task": f"/tasks/{task}",
        "Schedules": "/schedules",
        "Kinds": "/kinds",
        "A kind": f"/kinds/{waiting.kind}",
        "Workers": "/workers",
        "Creators": "/creators",
        "Members": "/members",
        "A worker's account": f"/keys/{worker}",
        "A creator's account": f"/keys/{job.creator}",
        "Search": f"/search?q={kind}",
        "Review": "/review",
    }
    for name, path in pages.items():
        yield name, partial(get, root + path)
    position = re.search(r'data-position="(\d+)"', http.get(f"{root}/jobs").text)[1]
    yield "A poll that finds no change", partial(get, f"{root}/jobs", **{"piecework-shown": position})
    scraper = f"Bearer {site.run('metrics-token').stdout.strip()}"
    yield "`/metrics`", partial(get, f"{site.url}/metrics", authorization=scraper)


def command_runs(site, job, task, period):
    commands = {
        "balance": (),
        "job list": (),
        "job show": (job.id,),
        "task list": (),
        "task show": (task,),
        "queue list": (),
        "queue show": (),
        "stake list": (),
        "statement": ("--since", period[0], "--until", period[1]),
        "post": ("recent", "question", "--reward", REWARD),
        "crank": (),
    }
    for name, arguments in commands.items():
        yield f"`piecework {name}`", partial(site.run, *name.split(), *arguments)


def medians_ms(calls, repeats):
    return {name: 1000 * statistics.median(timed(call) for _ in range(repeats)) for name, call in calls}


def measure(folder, jobs, requests, runs):
    """The market's number of jobs, and its figures."""
    print(f"Preparing {jobs:,} jobs in {folder}", file=sys.stderr)
    with closing(Stage(folder)) as site, httpx.Client(timeout=60) as http:
        site.serve()
        fill(site, jobs)
        task, period = add_recent_work(site)
        with site.connect() as market:
            size = market.read(ListJobs(limit=1)).jobs[0].id
            (job,) = market.read(ListJobs(states=("completed",), before=jobs // 2, limit=1)).jobs
        pages = medians_ms(page_requests(site, http, job, task), requests)
        return size, pages | medians_ms(command_runs(site, job, task, period), runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=1000, help="jobs in the small market")
    parser.add_argument("--large", type=int, default=1_000_000, help="jobs in the large market")
    parser.add_argument(
        "--folder", type=Path, help="keep the large market in FOLDER/home, and add to one that is there"
    )
    parser.add_argument("--requests", type=int, default=21, help="for each page")
    parser.add_argument("--runs", type=int, default=5, help="for each command")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="piecework-bench-") as temporary:
        markets = {Path(temporary, "small"): given.small, given.folder or Path(temporary, "large"): given.large}
        (few, small), (many, large) = (
            measure(folder.resolve(), jobs, given.requests, given.runs) for folder, jobs in markets.items()
        )
    print(f"| Milliseconds | {few:,} jobs | {many:,} jobs |\n|---|--:|--:|")
    for name in small:
        print(f"| {name} | {small[name]:.1f} | {large[name]:.1f} |")


if __name__ == "__main__":
    main()
