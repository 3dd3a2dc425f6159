"""Procrastinate on psycopg and uvloop, deferring in batches."""

import asyncio
import time
from itertools import islice

import procrastinate
import uvloop

from benchmarks import payloads, report, role_and_arguments

_UNFINISHED = "SELECT EXISTS (SELECT FROM procrastinate_jobs WHERE status IN ('todo', 'doing')) AS any"


def _app(url):
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))

    @app.task(name="noop")
    async def noop(payload):
        pass

    return app


async def setup(url):
    async with _app(url).open_async() as app:
        await app.schema_manager.apply_schema_async()


async def consume(url, concurrency):
    async with _app(url).open_async() as app:
        print("ready", flush=True)
        await app.run_worker_async(concurrency=concurrency)


async def produce(url, jobs):
    async with _app(url).open_async() as app:
        source, started = payloads(jobs), time.perf_counter()
        while part := [{"payload": text} for text in islice(source, 1000)]:
            await app.tasks["noop"].batch_defer_async(*part)
        while (await app.connector.execute_query_one_async(_UNFINISHED))["any"]:
            await asyncio.sleep(0.05)
        report(rate=jobs / (time.perf_counter() - started))


if __name__ == "__main__":
    role, arguments = role_and_arguments()
    uvloop.run(globals()[role](**arguments))
