"""A market with many finished and many open jobs, against an empty one."""

import statistics
import threading
import time
import urllib.request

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
        posting_s, slowest_ms = _with_probe(site, lambda: site.perform("ours.crowd", "post_open", jobs=size))
        figures = {
            "bytes_per_finished": (finished - warm) / (size - size // 4),
            "bytes_per_open": (memory_bytes(site.server) - finished) / size,
            "open_posted_per_s": size / posting_s,
            "slowest_commit_ms": slowest_ms,
            "start_s": _restart(site),
        }
        site.begin("ours.crowd", "idle", workers=idle_workers)
        with site.connect() as client:
            takers = CountTakers("default", f"kind{KINDS - 1}", 10**9)
            eventually(lambda: client.read(takers).waiting >= idle_workers // KINDS, timeout=120)
            figures["slowest_list_ms"] = _slowest_list_ms(client, size)
        rates = [[create(each, "map_jobs", jobs)["rate"] for each in (empty, site)] for _ in range(3)]
        on_empty, on_large = map(statistics.median, zip(*rates, strict=True))
        return figures | {"rate": on_large, "over_empty": on_large / on_empty}


def _with_probe(site, load):
    """How long `load` takes, and the longest that another key waits for a commit meanwhile."""
    waits, done = [], threading.Event()

    def probe():
        with site.connect("operator") as operator:
            while not done.wait(0.02):
                waits.append(timed(lambda: operator.mint(operator.address, 1)))

    prober = threading.Thread(target=probe)
    prober.start()
    try:
        return timed(load), max(waits, default=0) * 1000
    finally:
        done.set()
        prober.join()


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
