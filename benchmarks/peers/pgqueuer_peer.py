"""PGQueuer on asyncpg and uvloop, with its default, fully logged tables."""

import asyncio
import time
from itertools import islice

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from benchmarks import PAYLOAD_BYTES, payloads, percentiles, report, role_and_arguments


async def setup(url):
    await Queries(AsyncpgDriver(await asyncpg.connect(url))).install()


async def consume(url, batch, timed=0):
    manager = QueueManager(Queries(AsyncpgDriver(await asyncpg.connect(url))))
    delays_ms = []

    @manager.entrypoint("noop")
    async def noop(job):
        pass

    @manager.entrypoint("clock")
    async def clock(job):
        delays_ms.append((time.monotonic_ns() - int(job.payload)) / 1e6)
        if len(delays_ms) == timed:
            report(**percentiles(delays_ms[timed // 10 :]))

    print("ready", flush=True)
    await manager.run(batch_size=batch)


async def _until_empty(connection):
    while await connection.fetchval("SELECT EXISTS (SELECT FROM pgqueuer)"):
        await asyncio.sleep(0.05)


async def produce(url, jobs, batch):
    connection = await asyncpg.connect(url)
    queries, source = Queries(AsyncpgDriver(connection)), payloads(jobs)
    started = time.perf_counter()
    while part := [text.encode() for text in islice(source, batch)]:
        await queries.enqueue(["noop"] * len(part), part, [0] * len(part))
    await _until_empty(connection)
    report(rate=jobs / (time.perf_counter() - started))


async def produce_singly(url, jobs, callers, until_done):
    """One enqueue per call."""
    pool = await asyncpg.create_pool(url, min_size=min(callers, 8), max_size=min(callers, 8))
    connection, source = await asyncpg.connect(url), payloads(jobs)
    queries = Queries(AsyncpgPoolDriver(pool) if callers > 1 else AsyncpgDriver(connection))

    async def call():
        for text in source:
            await queries.enqueue("noop", text.encode())

    started = time.perf_counter()
    await asyncio.gather(*(call() for _ in range(callers)))
    if until_done:
        await _until_empty(connection)
    report(rate=jobs / (time.perf_counter() - started))


async def produce_timed(url, jobs, gap_s):
    queries = Queries(AsyncpgDriver(await asyncpg.connect(url)))
    for _ in range(jobs):
        await asyncio.sleep(gap_s)
        await queries.enqueue("clock", b"%0*d" % (PAYLOAD_BYTES, time.monotonic_ns()))


if __name__ == "__main__":
    role, arguments = role_and_arguments()
    uvloop.run(globals()[role](**arguments))
