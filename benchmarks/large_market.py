"""A market with many finished and many open jobs, against an empty one."""

import statistics
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psycopg

from benchmarks import percentiles
from benchmarks.harness import market, memory_bytes
from benchmarks.measures import create, timed
from benchmarks.ours.crowd import KINDS
from piecework.protocol.queries import CountTakers, ListJobs
from tests.support.processes import eventually


def large_market(cluster, size, idle_workers, jobs):
    with market(cluster) as empty, market(cluster) as site:
        for each in (empty, site):
            each.hire("noop_async")
        # The first jobs fill the caches and buffers, which then stay the same size.
        create(site, "map_jobs", size // 4)
        warm = memory_bytes(site.server)
        create(site, "map_jobs", size - size // 4)
        finished = memory_bytes(site.server)
        posting_s, waits = _with_probes(site, lambda: site.perform("ours.crowd", "post_open", jobs=size))
        figures = {
            "bytes_per_finished": (finished - warm) / (size - size // 4),
            "bytes_per_open": (memory_bytes(site.server) - finished) / size,
            "open_posted_per_s": size / posting_s,
            **waits,
            "start_s": _restart(site),
        }
        site.begin("ours.crowd", "idle", workers=idle_workers)
        with psycopg.connect(site.database, autocommit=True) as admin:
            # Autovacuum would do this at some point, and it can change a query's plan.
            admin.execute("ANALYZE")
        with site.connect() as client:
            takers = CountTakers("default", f"kind{KINDS - 1}", 10**9)
            eventually(lambda: client.read(takers).waiting >= idle_workers // KINDS, timeout=120)
            figures["slowest_list_ms"] = _slowest_list_ms(client, size)
        rates = [[create(each, "map_jobs", jobs)["rate"] for each in (empty, site)] for _ in range(3)]
        on_empty, on_large = map(statistics.median, zip(*rates, strict=True))
        return figures | {"rate": on_large, "over_empty": on_large / on_empty}


def _with_probes(site, load):
    """How long `load` takes, and how long others wait meanwhile: another key, and another client of PostgreSQL."""
    done = threading.Event()

    def waits_ms(commit):
        waits = []
        while not done.wait(0.02):
            waits.append(timed(commit) * 1000)
        return waits or [0]

    with (
        site.connect("operator") as operator,
        psycopg.connect(site.database, autocommit=True) as bystander,
        ThreadPoolExecutor() as threads,
    ):
        bystander.execute("CREATE TABLE bystander (number int)")
        ours = threads.submit(waits_ms, lambda: operator.mint(operator.address, 1))
        bare = threads.submit(waits_ms, lambda: bystander.execute("INSERT INTO bystander VALUES (1)"))
        try:
            seconds = timed(load)
        finally:
            done.set()
    return seconds, {
        "commit_p99_ms": percentiles(ours.result())["p99_ms"],
        "slowest_commit_ms": max(ours.result()),
        "slowest_bare_ms": max(bare.result()),
    }


def _restart(site):
    def is_ready():
        with urllib.request.urlopen(f"{site.url}/readyz") as response:
            return response.status == 200

    site.server.destroy()
    started = time.perf_counter()
    site.server = site.serve("--db", site.database, port=site.server.port)
    assert is_ready()
    return time.perf_counter() - started


def _slowest_list_ms(client, size):
    worker = client.read(ListJobs(ids=(1,))).jobs[0].worker
    filters = [
        {},
        {"before": size // 2},
        {"states": ("open",)},
        {"states": ("completed",)},
        {"states": ("disputed",)},
        {"kind": "kind7"},
        {"kind": "absent"},
        {"creator": client.address, "kind": "noop"},
        {"creator": client.address, "kind": "absent"},
        {"worker": worker},
        {"worker": worker, "kind": "kind7"},
        {"queue": "default", "kind": "kind7", "before": size + size // 2},
    ]
    client.read(ListJobs(limit=1))
    return max(timed(lambda given=given: client.read(ListJobs(**given))) for given in filters) * 1000
