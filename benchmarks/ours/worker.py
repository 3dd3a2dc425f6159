"""Workers with default settings and handlers that do nothing."""

import time

import piecework
from benchmarks import role_and_arguments


async def noop_async(payload):
    return None


def noop_plain(payload):
    return None


async def clock(payload):
    return (time.monotonic_ns() - int(payload)) / 1e6


if __name__ == "__main__":
    role, arguments = role_and_arguments()
    worker = piecework.Worker(key=arguments["key"], url=arguments.get("url"))
    if role == "clock":
        worker.handler("clock")(clock)
    else:
        worker.handler("noop", bid=arguments.get("bid"))(globals()[role])
    worker.run()
