"""Making a market large: finished jobs, open jobs that nobody takes, and idle workers."""

import asyncio
import random
from itertools import islice

import uvloop

import piecework
from benchmarks import payloads, role_and_arguments
from piecework.protocol.attachments import digest, pack
from piecework.protocol.instructions import ClaimJob, CreateJob
from piecework.protocol.keys import Key

KINDS = 100


async def post_open(jobs):
    """Every job has a random kind and reward, so that no two share a row in the tables."""
    chance, source = random.Random(1), payloads(jobs)
    async with piecework.connect_async() as market:
        while attachments := [pack(text) for text in islice(source, 1000)]:
            orders = [
                CreateJob(
                    "default", f"kind{chance.randrange(KINDS)}", chance.randint(1, 1000), payload_hash=digest(one)
                )
                for one in attachments
            ]
            for outcome in (await market.session.outbox.send(orders, attachments)).outcomes:
                outcome.accepted()


async def idle(workers):
    """Each has its own key and connection, and waits as a worker does, for jobs dearer than any there are."""

    async def wait_for_ever(market, number):
        claim, never = ClaimJob(queue="default", kinds=(f"kind{number % KINDS}",), min_reward=10**9), asyncio.Event()
        await asyncio.sleep(number / workers * market.session.connection.longest_wait_ms / 1000)
        while True:
            await market.session.connection.claim_waiting(claim, never)

    markets = [await piecework.connect_async(key=Key.generate()) for _ in range(workers)]
    async with piecework.connect_async(key="operator") as operator:
        await asyncio.gather(*(operator.mint(market.address, 10) for market in markets))
    for market in markets:
        await market.send("register_worker", queue="default", stake=10_000_000)
    await asyncio.gather(*(wait_for_ever(market, number) for number, market in enumerate(markets)))


if __name__ == "__main__":
    role, arguments = role_and_arguments()
    uvloop.run(globals()[role](**arguments))
