"""One measurement each. They return figures by name."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg

from benchmarks import payloads
from benchmarks.harness import REWARD, cpu_s, fresh_database, market, memory_bytes, stage, stored_bytes
from tests.support.processes import eventually, free_port
from tests.support.relay import Relay

_GAP_S = 0.005
_PROGRAM = ("wc", "-w")


def create(site, role, jobs, reward=REWARD, **arguments):
    """Run a creator, and add the server's and the workers' CPU time to its figures."""
    processes = {"server_us": [site.server], "worker_us": site.workers}
    before = {name: sum(map(cpu_s, group)) for name, group in processes.items()}
    figures = site.perform("ours.creator", role, jobs=jobs, reward=reward, **arguments)
    figures |= {name: (sum(map(cpu_s, group)) - before[name]) / jobs * 1e6 for name, group in processes.items()}
    return figures | {"cpu_us": sum(value for name, value in figures.items() if name.endswith("_us"))}


def ours(cluster, jobs, role="map_jobs", handler="noop_async", **arguments):
    with market(cluster) as site:
        site.hire(handler)
        return create(site, role, jobs, **arguments) | {"max_active": site.most_claims_allowed()}


def ours_untuned(cluster, jobs, reward, workers=1, round_trip_s=0):
    """The blocking SDK, plain functions and the default stake."""
    with market(cluster) as site, ExitStack() as stack:
        relay = stack.enter_context(Relay(site.server.port, round_trip_s=round_trip_s)) if round_trip_s else None
        site.hire("noop_plain", workers, url=relay and relay.url)
        return create(site, "map_blocking", jobs, reward)


def ours_program(cluster, jobs):
    with market(cluster) as site:
        site.workers = [site.start("worker", "--kind", "wc", "--concurrency", 2, "--", *_PROGRAM)]
        site.workers[0].wait_for("Working on")
        return create(site, "map_blocking", jobs, "0.01", kind="wc")


def xargs(jobs):
    # The program is given an empty file in place of a job's payload.
    command, names = ["xargs", "-P2", "-n1", *_PROGRAM], b"/dev/null\n" * jobs
    return {"rate": jobs / timed(lambda: subprocess.run(command, input=names, stdout=subprocess.PIPE, check=True))}


def with_slow_sync(cluster, measure):
    """PostgreSQL waits 2 ms before each sync of its log, and whatever commits meanwhile shares that sync."""
    with psycopg.connect(cluster.url, autocommit=True) as admin:
        admin.execute("ALTER ROLE ALL SET commit_siblings = 0; ALTER ROLE ALL SET commit_delay = 2000")
        try:
            return measure()
        finally:
            admin.execute("ALTER ROLE ALL RESET ALL")


def ours_starting(cluster, jobs):
    return ours(cluster, jobs, "time_starts", "clock", gap_s=_GAP_S)


def ours_posting(cluster, jobs):
    with market(cluster) as site:
        site.workers = []
        return create(site, "post_in_a_loop", jobs)


def ours_auctions(cluster, jobs):
    with market(cluster) as site:
        site.hire("noop_async", 3, bid=REWARD)
        return create(site, "map_auctions", jobs)


def ours_command(cluster, jobs):
    with market(cluster) as site:
        site.hire("noop_async")
        (site.folder / "in.jsonl").write_text("".join(f"{json.dumps(text)}\n" for text in payloads(jobs)))
        seconds = timed(lambda: site.run("map", "noop", "in.jsonl", "--reward", REWARD, "-o", "out.jsonl"))
        assert (site.folder / "out.jsonl").read_text().count('"completed"') == jobs
        return {"rate": jobs / seconds}


def ours_large(cluster, jobs):
    with market(cluster) as site:
        site.hire("noop_async")
        figures = create(site, "map_jobs", jobs, payload_bytes=1 << 20)
        peaks = {"server_peak_mib": site.server, "worker_peak_mib": site.workers[0]}
        return figures | {name: memory_bytes(process, "VmHWM") / 2**20 for name, process in peaks.items()}


def ours_audited(cluster, jobs):
    with market(cluster) as site:
        site.hire("noop_async")
        empty = stored_bytes(site.database)
        written = create(site, "map_jobs", jobs)["rate"]
        rate = jobs / timed(lambda: site.run("audit", site.database))
        site.server.terminate()
        site.server.wait()
        return {
            "rate": rate,
            "over_writing": rate / written,
            "bytes_per_job": (stored_bytes(site.database) - empty) / jobs,
        }


def ours_twice(cluster, jobs):
    with market(cluster) as one, market(cluster) as other, ThreadPoolExecutor() as threads:
        for site in (one, other):
            site.hire("noop_async")
        slowest = min(threads.map(lambda site: create(site, "map_jobs", jobs)["rate"], (one, other)))
        return {"rate": 2 * slowest}


def ours_commands(cluster):
    with market(cluster) as site:
        commands = {"help_ms": "--help", "balance_ms": "balance"}
        return {
            name: sorted(timed(lambda command=command: site.run(command)) for _ in range(7))[3] * 1000
            for name, command in commands.items()
        }


def file_writes(jobs):
    block = os.urandom(1 << 20)
    with stage() as site, (site.folder / "blocks").open("wb", buffering=0) as file:
        return {"rate": jobs / timed(lambda: [(file.write(block), os.fsync(file.fileno())) for _ in range(jobs)])}


def peer(site, name, where, consumers, consuming, role="produce", **producing):
    module = f"peers.{name}_peer"
    site.perform(module, "setup", **where)
    site.workers = [site.begin(module, "consume", **where, **consuming) for _ in range(consumers)]
    for worker in site.workers:
        worker.wait_for("ready")
    # They say so just before they begin to listen.
    time.sleep(0.3)
    return site.perform(module, role, **where, **producing)


def pgqueuer(cluster, jobs, consumers, batch):
    with fresh_database(cluster) as url, stage() as site:
        return peer(site, "pgqueuer", {"url": url}, consumers, {"batch": batch}, jobs=jobs, batch=1000)


def pgqueuer_singly(cluster, jobs, callers, consumers):
    with fresh_database(cluster) as url, stage() as site:
        options = {"jobs": jobs, "callers": callers, "until_done": bool(consumers)}
        return peer(site, "pgqueuer", {"url": url}, consumers, {"batch": 1000}, "produce_singly", **options)


def pgqueuer_starting(cluster, jobs):
    with fresh_database(cluster) as url, stage() as site:
        peer(site, "pgqueuer", {"url": url}, 1, {"batch": 10, "timed": jobs}, "produce_timed", jobs=jobs, gap_s=_GAP_S)
        site.workers[0].wait_for("p99_ms")
        return json.loads(site.workers[0].output.splitlines()[-1])


def procrastinate(cluster, jobs, consumers, concurrency):
    with fresh_database(cluster) as url, stage() as site:
        return peer(site, "procrastinate", {"url": url}, consumers, {"concurrency": concurrency}, jobs=jobs)


def huey(jobs, processes):
    with stage() as site:
        return peer(site, "huey", {"path": str(site.folder / "huey.db")}, 1, {"processes": processes}, jobs=jobs)


def dramatiq(jobs, consumers, threads):
    with stage() as site:
        port = free_port()
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        redis = site.spawn("redis-server", "--bind", "127.0.0.1", "--port", port, *durable)
        eventually(lambda: "Ready to accept" in redis.output)
        return peer(site, "dramatiq", {"port": port}, consumers, {"threads": threads}, jobs=jobs)


def timed(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
