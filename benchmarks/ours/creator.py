"""Creators. Each checks afterwards that the market has paid for every job."""

import asyncio
import os
import time

import uvloop

import piecework
from benchmarks import PAYLOAD_BYTES, payloads, percentiles, report, role_and_arguments
from piecework.protocol.keys import Key
from piecework.protocol.queries import ListJobs, ListQueues


class Clock:
    """Times until the workers are paid and the tables have caught up."""

    def __init__(self, market, payments):
        self._market, self._payments = market, payments

    async def _paid(self):
        return (await self._market.read(ListQueues("default"))).queues[0].payments

    async def __aenter__(self):
        self._before = await self._paid()
        self._started, self._started_cpu = time.perf_counter(), time.process_time()
        return self

    async def __aexit__(self, kind, *_):
        if kind is None:
            # A list is answered from the tables, so it waits for them.
            await self._market.read(ListJobs(limit=1))
            self.seconds, self.cpu_s = time.perf_counter() - self._started, time.process_time() - self._started_cpu
            assert await self._paid() - self._before == self._payments


async def map_jobs(jobs, reward, name=None, payload_bytes=None):
    items = payloads(jobs) if payload_bytes is None else _large(jobs, payload_bytes)
    async with piecework.connect_async() as market, Clock(market, jobs) as clock:
        async for job in market.map("noop", items, reward=reward, name=name):
            await job.result()
    report(rate=jobs / clock.seconds, creator_us=clock.cpu_s / jobs * 1e6)


def map_blocking(jobs, reward, kind="noop"):
    """As the README shows it."""
    with piecework.connect() as market:
        started, started_cpu = time.perf_counter(), time.process_time()
        for job in market.map(kind, payloads(jobs), reward=reward):
            job.result()
        market.read(ListJobs(limit=1))
        seconds, cpu_s = time.perf_counter() - started, time.process_time() - started_cpu
        payments = market.read(ListQueues("default")).queues[0].payments
    assert payments >= jobs
    report(rate=jobs / seconds, creator_us=cpu_s / jobs * 1e6, checks_percent=100 * (payments - jobs) / jobs)


def _large(jobs, size):
    block = os.urandom(size)
    return (number.to_bytes(8) + block[8:] for number in range(jobs))


async def map_auctions(jobs, reward):
    async with piecework.connect_async() as market, Clock(market, 3 * jobs) as clock:
        async for task in market.map("noop", payloads(jobs), price=reward, seats=3, agree=3, bidding=1, rounds=5):
            await task.result()
    report(rate=jobs / clock.seconds, creator_us=clock.cpu_s / jobs * 1e6)


async def time_starts(jobs, reward, gap_s):
    delays_ms = []
    async with piecework.connect_async() as market:
        for _ in range(jobs):
            await asyncio.sleep(gap_s)
            job = await market.post("clock", f"{time.monotonic_ns():0{PAYLOAD_BYTES}d}", reward=reward)
            delays_ms.append(await job.result())
            await job.approve()
    report(**percentiles(delays_ms[jobs // 10 :]))


async def many_keys(jobs, reward, keys):
    source = payloads(jobs)

    async def one_at_a_time(market):
        for text in source:
            job = await market.post("noop", text, reward=reward)
            await job.result()
            await job.approve()

    async with piecework.connect_async(key="operator") as operator:
        markets = [await piecework.connect_async(key=Key.generate()) for _ in range(keys)]
        await asyncio.gather(*(operator.mint(market.address, 100) for market in markets))
        async with Clock(operator, jobs) as clock:
            await asyncio.gather(*map(one_at_a_time, markets))
        for market in markets:
            await market.close()
    report(rate=jobs / clock.seconds, creator_us=clock.cpu_s / jobs * 1e6)


def post_in_a_loop(jobs, reward):
    with piecework.connect() as market:
        started, started_cpu = time.perf_counter(), time.process_time()
        for text in payloads(jobs):
            market.post("noop", text, reward=reward)
        report(rate=jobs / (time.perf_counter() - started), creator_us=(time.process_time() - started_cpu) / jobs * 1e6)


if __name__ == "__main__":
    role, arguments = role_and_arguments()
    if coroutine := globals()[role](**arguments):
        uvloop.run(coroutine)
