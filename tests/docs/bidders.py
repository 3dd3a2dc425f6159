"""The workers that the docs' examples count on: one for each key that is named, each with its own price."""

import asyncio
import sys

import piecework


async def wordcount(payload):
    return len(payload["text"].split())


async def wc(text):
    return f"{len(text.split())}\n"


async def main(keys):
    workers = [piecework.Worker(key=key, stake=100, concurrency=8) for key in keys]
    for cents, worker in enumerate(workers, 1):
        worker.handler("wordcount", bid=f"0.0{cents}")(wordcount)
        worker.handler("wc", bid=f"0.0{cents}")(wc)
    await asyncio.gather(*(worker.run_async() for worker in workers))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
