"""The market's users, each a process: `python -m tests.faults.actors ROLE NAME`. NAME is its key.

Each writes what the market acknowledged to it in NAME.receipts, and a creator writes its results in NAME.results.
"""

import asyncio
import itertools
import logging
import os
import random
import sys
import time
from pathlib import Path

import piecework
from piecework.client.connection import Connection
from piecework.client.http import HttpTransport
from piecework.protocol.attachments import digest, pack
from piecework.protocol.instructions import Burn, ClaimJob, CreateJob, SubmitResult
from tests.faults.checks import fingerprint
from tests.faults.faults import JOB_TIMEOUT_S

PATIENCE_S = 300
_RACE_MS = 200
# Long enough for a file on a poor link. The heartbeat is short, so that a fault which silences it shows.
_FAR_OPTIONS = {"reward": "0.01", "timeout": 120, "heartbeat": 20, "max_retries": 20}


def keep_receipts(journal):
    deliver = Connection._deliver

    async def deliver_and_note(*arguments):
        if receipt := await deliver(*arguments):
            print(receipt.id.hex(), receipt.committed_at, fingerprint(receipt.outcomes), file=journal)
        return receipt

    Connection._deliver = deliver_and_note


def creator(name):
    """Buys the squares of the numbers from FIRST up to END, for each line "FIRST END WINDOW" of its input."""
    with piecework.connect(key=name, patience=PATIENCE_S) as market, Path(f"{name}.results").open("a", 1) as results:
        for line in sys.stdin:
            first, end, window = map(int, line.split())
            options = {"reward": "0.0001", "timeout": JOB_TIMEOUT_S, "max_retries": 20, "window": window}
            # The jobs have no idempotency keys, which would hide a transaction that was applied twice.
            # Nor are they checked, since spot checks would add to the count of jobs that were posted.
            for job in market.map("square", range(first, end), ordered=False, verify=False, **options):
                assert (job.state, job.result()) == ("completed", job.payload**2)
                results.write(f"{job.id:15} {job.payload:15}\n")


def square(number):
    return number * number


async def square_slowly(number):
    await asyncio.sleep(0.02)
    return number * number


def quick_worker(name):
    _work(piecework.Worker(key=name, stake="1000"), square)


def slow_worker(name):
    """It is in the middle of some jobs at nearly every moment."""
    _work(piecework.Worker(key=name, stake="1000", concurrency=20), square_slowly)


def _work(worker, handler):
    worker.handler("square")(handler)
    worker.run()


def reverse(payload):
    job = piecework.current_job()
    job.progress(0.5, "reversing")
    job.log("reversing")
    (job.folder / "out").write_bytes(_reversed(payload["own"], payload["shared"]))
    return {"reversed": piecework.File(job.folder / "out")}


def _reversed(own, shared):
    return (Path(own).read_bytes() + Path(shared).read_bytes()[:100])[::-1]


def wait_for_ever(_):
    """The canceller waits for a line, and a new writer has none of the earlier ones."""
    while True:
        piecework.current_job().log("running")
        time.sleep(0.5)


def far_worker(name):
    """Reaches every node through a relay. FAR_URLS has pairs of a node's URL and its relay's."""
    relayed = dict(pair.split("=") for pair in os.environ["FAR_URLS"].split(","))
    next_url = HttpTransport._next_url
    # A standby names the writer by its own URL, which would let this worker leave its poor link.
    HttpTransport._next_url = lambda self, failed, writer: next_url(self, failed, relayed.get(writer))
    worker = piecework.Worker(key=name, stake="1000", concurrency=3, url=",".join(relayed.values()))
    worker.handler("reverse")(reverse)
    worker.handler("wait")(wait_for_ever)
    worker.run()


def file_creator(name):
    """Has files reversed, one after another. Each job also has a file that all share, and every other job is closed."""
    dice, own, shared = random.Random(name), Path(f"{name}.own"), Path(f"{name}.shared")
    shared.write_bytes(dice.randbytes(500_000))
    with piecework.connect(key=name, patience=PATIENCE_S) as market, Path(f"{name}.files").open("a", 1) as journal:
        for serial in itertools.count():
            own.write_bytes(dice.randbytes(dice.randint(1, 400_000)))
            payload = {"own": piecework.File(own), "shared": piecework.File(shared)}
            job = market.post("reverse", payload, **_FAR_OPTIONS)
            with job.result()["reversed"].open() as result:
                assert result.read() == _reversed(own, shared)
            job.approve()
            if serial % 2:
                job.close()
            print(job.id, file=journal)


def canceller(name):
    """Cancels jobs that would never end. The worker has three slots, so it soon stalls if it does not stop them."""
    with piecework.connect(key=name, patience=PATIENCE_S) as market, Path(f"{name}.cancels").open("a", 1) as journal:
        while True:
            job = market.post("wait", **_FAR_OPTIONS)
            next(iter(job.logs(follow=True)))
            job.cancel(running=True)
            print(job.id, file=journal)


def racer(name):
    asyncio.run(_race(name))


async def _race(name):
    """Submits just before or just after the deadline, so that payment and slash compete for each of its jobs."""
    dice, result = random.Random(name), pack("done")
    order = CreateJob("races", "race", 100, timeout_ms=_RACE_MS, max_retries=0, review_ms=0)
    async with piecework.connect_async(key=name, patience=PATIENCE_S) as market:
        await market.send("register_worker", queue="races", stake=10**9, max_active=10_000)
        for serial in itertools.count():
            _, posted = await market.send_all([Burn(1, memo=str(serial)), order])
            await market.send_all([ClaimJob(job=posted.job)])
            await asyncio.sleep(dice.uniform(0, 2 * _RACE_MS / 1000))
            await market.session.outbox.send([SubmitResult(posted.job, digest(result), 1)], [result])


if __name__ == "__main__":
    role, name = sys.argv[1:]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    with Path(f"{name}.receipts").open("a", 1) as journal:
        keep_receipts(journal)
        globals()[role](name)
