"""Each feature at a usual size and at ten times that, on SQLite: python -m benchmarks.features [NAME ...]"""

import argparse
import asyncio
import json
import os
import random
import sys
import time
import urllib.request

import piecework
from benchmarks import payloads
from benchmarks.harness import cpu_s, market, memory_bytes
from benchmarks.measures import timed
from piecework.local.home import load_key
from piecework.protocol.credentials import issue_token
from piecework.protocol.instructions import ClaimJob, CreateJob, Mint
from piecework.protocol.keys import Key
from piecework.protocol.queries import GetReport, ListQueues
from tests.support.processes import eventually

_WORKER = """
import sys
import piecework

worker = piecework.Worker(stake="1000", concurrency=int(sys.argv[1]))
worker.handler("noop")(lambda payload: None)
worker.handler("count")(lambda payload: len(piecework.current_job().inputs))
worker.handler("batch", batch=32)(lambda texts: [len(text) for text in texts])

@worker.handler("size")
def size(file: piecework.File):
    return file.size

worker.run()
"""
_HOLDER = """
import asyncio, sys
import piecework

worker = piecework.Worker(stake="1000", concurrency=int(sys.argv[1]))

@worker.handler("long")
async def long(payload):
    await asyncio.sleep(3600)

worker.run()
"""


def _start(site, program, concurrency=1):
    worker = site.spawn(sys.executable, "-c", program, concurrency)
    worker.wait_for("Working on")
    return worker


def _map_s(site, kind, items, key="default"):
    with site.connect(key) as creator:
        return timed(lambda: [job.result() for job in creator.map(kind, items, reward="0.01")])


def _command_s(site, kind, source):
    return timed(lambda: site.run("map", kind, source, "--reward", "0.01", "-o", "out.jsonl"))


def _rows(site, count):
    (site.folder / "in.jsonl").write_text("".join(f"{json.dumps(text)}\n" for text in payloads(count)))
    return "in.jsonl"


def spot_checks(site, jobs):
    """Three strangers do the work."""
    site.hire("noop_plain", 3)
    return {"sdk_s": _map_s(site, "noop", payloads(jobs)), "cli_s": _command_s(site, "noop", _rows(site, jobs))}


def batches(site, jobs):
    _start(site, _WORKER)
    return {"sdk_s": _map_s(site, "batch", payloads(jobs)), "cli_s": _command_s(site, "batch", _rows(site, jobs))}


def grants(site, jobs):
    _start(site, _WORKER)
    site.run("keygen", "agent")
    site.run("grant", "agent", "--can", "post", "--cap", 10_000)
    return {"granted_s": _map_s(site, "noop", payloads(jobs), "agent"), "own_s": _map_s(site, "noop", payloads(jobs))}


def files(site, count):
    """Distinct files of 100 kB."""
    _start(site, _WORKER)
    for folder in ("sdk", "cli"):
        (site.folder / folder).mkdir()
        for number in range(count):
            (site.folder / folder / f"{number}.bin").write_bytes(os.urandom(100_000))
    sources = map(piecework.File, (site.folder / "sdk").iterdir())
    return {"sdk_s": _map_s(site, "size", sources), "cli_s": _command_s(site, "size", "cli")}


def pipelines(site, jobs):
    _start(site, _WORKER)

    async def fan_in():
        async with piecework.connect_async(site.url, site.key()) as creator:
            parts = await asyncio.gather(*[creator.post("noop", n, reward="0.01", review=0) for n in range(jobs)])
            assert await (await creator.post("count", reward="0.01", after=parts)).result() == jobs

    def chain():
        with site.connect() as creator:
            last = []
            for _ in range(jobs // 10):
                last = [creator.post("count", reward="0.01", review=0, after=last)]
            assert last[0].result() == 1

    return {"fan_in_s": timed(lambda: asyncio.run(fan_in())), "chain_of_a_tenth_s": timed(chain)}


def heartbeats(site, jobs):
    """The share of a core that running jobs cost, with a heartbeat of 10 s."""
    worker = _start(site, _HOLDER, jobs)
    with site.connect() as creator:
        creator.send_all([CreateJob("default", "long", 100, 3_600_000, heartbeat_ms=10_000)] * jobs)

        def queue():
            return creator.read(ListQueues("default")).queues[0]

        eventually(lambda: queue().jobs["claimed"] == jobs)
        time.sleep(5)
        processes, seconds = {"server_percent": site.server, "worker_percent": worker}, 15
        before = {name: cpu_s(process) for name, process in processes.items()}
        time.sleep(seconds)
        shares = {name: 100 * (cpu_s(process) - before[name]) / seconds for name, process in processes.items()}
        assert (queue().jobs["claimed"], queue().slashes) == (jobs, 0)
    return {**shares, "worker_mib": memory_bytes(worker) / 2**20}


def _claim_ms(site, **claim):
    """The median of 200 claims of one job."""
    with site.connect() as worker:
        worker.send("register_worker", queue="default", stake=10**9, max_active=1000)

        def take():
            assert worker.send_all([ClaimJob(queue="default", **claim)])[0].jobs

        return sorted(timed(take) for _ in range(200))[100] * 1000


def needs(site, jobs):
    """Dearer jobs of 1,000 different needs that the machine does not meet are ahead of those that it takes."""
    chance = random.Random(1)
    with site.connect() as creator:
        creator.send_all([CreateJob("default", "k", 9, needs={"gb": 9 + chance.randrange(1000)}) for _ in range(jobs)])
        creator.send_all([CreateJob("default", "k", 1, needs={"gb": 8})] * 200)
    return {"claim_ms": _claim_ms(site, offers={"gb": 8})}


def fair_share(site, creators):
    keys = [Key.generate() for _ in range(creators)]
    with site.connect("operator") as operator:
        operator.send_all([Mint(key.address, 10**6) for key in keys])
    for key in keys:
        with piecework.connect(site.url, key) as creator:
            creator.send_all([CreateJob("default", "k", 1)] * 20)
    return {"claim_ms": _claim_ms(site)}


def reports(site, jobs):
    site.hire("noop_async")
    site.perform("ours.creator", "map_jobs", jobs=jobs, reward="0.0001")
    with site.connect() as reader:
        token = issue_token(load_key(site.key()), reader.genesis.id, int(time.time() + 60) * 1000)
        request = urllib.request.Request(f"{site.url}/v1/report?by=kind", headers={"authorization": f"Bearer {token}"})
        assert reader.read(GetReport()).total.completed == jobs
        return {
            "sdk_s": timed(lambda: reader.read(GetReport(by=("kind", "worker")))),
            "http_s": timed(lambda: urllib.request.urlopen(request).close()),
            "cli_s": timed(lambda: site.run("report", "--by", "kind,worker")),
            "kinds_cli_s": timed(lambda: site.run("kinds")),
        }


_USUAL_SIZES = {
    spot_checks: 3000,
    batches: 3000,
    grants: 3000,
    files: 200,
    pipelines: 100,
    heartbeats: 1000,
    needs: 20_000,
    fair_share: 100,
    reports: 100_000,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME")
    only = parser.parse_args().only
    for measure, usual in _USUAL_SIZES.items():
        for size in (usual, 10 * usual) if not only or measure.__name__ in only else ():
            with market(None) as site:
                figures = measure(site, size)
            print(measure.__name__, f"{size:,}", *(f"{key}={value:.3g}" for key, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()
