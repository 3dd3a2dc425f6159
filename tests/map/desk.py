"""A creator who runs `piecework map`, and workers whose every step the test controls."""

import asyncio
import json
import os
import sys
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import piecework
from piecework.cli.app import run
from piecework.local.home import create_key
from piecework.local.loop_thread import LoopThread
from piecework.protocol.attachments import PARTS_NEED, digest, pack, pack_reason, unpack
from piecework.protocol.instructions import ClaimJob, FailJob, PlaceBid, SubmitResult
from piecework.protocol.queries import GetBalance, ListJobs, ListTasks
from tests.client.scene import Raw

KILLED_AFTER_A_SYNC = """
import os, signal, sys
from piecework.cli import main
left, sync = int(sys.argv.pop(1)), os.fsync
def fsync(descriptor):
    global left
    sync(descriptor)
    if not (left := left - 1):
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = fsync
main()
"""


class Ran(NamedTuple):
    code: int
    out: str
    err: str


def write_rows(rows, name="in.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_lines(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def pairs(name="out.jsonl"):
    return [(line["input"], line["result"]) for line in read_lines(name)]


class Hand:
    """A worker. It gives a job back if `work` raises, and `seen` has every payload that it has answered."""

    def __init__(self, desk, work):
        self.work, self.seen, self._queue = work, [], desk.queue
        self._thread, self._serving, self._stop = LoopThread("hand"), None, False
        self._market = piecework.connect_async(desk.site.url, create_key(f"worker-{len(desk.hands)}"))
        self._thread.run(self._market.__aenter__())
        self.address = self._market.address
        desk.operator.mint(self.address, 1)
        self._thread.run(self._market.send("register_worker", queue=desk.queue, stake=1, max_active=10_000))

    def claim(self, limit=1000):
        return self._thread.run(self._claim(limit))

    def answer(self, claimed):
        self._thread.run(self._answer(claimed))

    def serve(self, bid=None, at_once=1000):
        async def start():
            self._serving = asyncio.create_task(self._serve(bid, at_once))

        self._thread.run(start())
        return self

    def close(self):
        async def end():
            self._stop = True
            if self._serving:
                await self._serving
            await self._market.close()

        self._thread.run(end())
        self._thread.close()

    async def _claim(self, limit):
        receipt = await self._market.session.connection.commit(
            [ClaimJob(queue=self._queue, limit=limit, offers=PARTS_NEED)]
        )
        return [(job, unpack(receipt.payloads[job.id])) for job in receipt.jobs]

    async def _answer(self, claimed):
        answers, attachments = [], []
        for job, payload in claimed:
            self.seen.append(payload)
            try:
                result = self.work(payload)
                attachments.append(bytes(result) if isinstance(result, Raw) else pack(result))
                answers.append(SubmitResult(job.id, digest(attachments[-1]), job.attempt))
            except ValueError as error:
                attachments.append(pack_reason(str(error)))
                answers.append(FailJob(job.id, job.attempt, digest(attachments[-1])))
        if answers:
            await self._market.session.outbox.send(answers, attachments)

    async def _serve(self, bid, at_once):
        while not self._stop:
            await self._answer(await (self._claim(at_once) if bid is None else self._bid(bid)))
            await asyncio.sleep(0.02)

    async def _bid(self, price):
        market = self._market
        tasks = (await market.read(ListTasks(queue=self._queue, states=("accepting_bids",)))).tasks
        await market.send_all([PlaceBid(task.id, market.token.to_units(price)) for task in tasks])
        won = await market.read(ListJobs(worker=market.address, states=("claimed",), include=("task_payloads",)))
        return [(job, unpack(won.task_payloads[job.task])) for job in won.jobs]


class Desk:
    def __init__(self, site, operator, capsys):
        self.site, self.operator, self._capsys = site, operator, capsys
        self.hands = []
        self.new_queue()
        self.start_with = Decimal(10)
        operator.mint(create_key("default").address, self.start_with)
        self.market = site.connect()

    def new_queue(self, **terms):
        self.queue = f"q{os.urandom(6).hex()}"
        terms = {"min_stake": 0, "retry_backoff_ms": 1, "dispute_bond_bps": 0} | terms
        self.operator.send("create_queue", queue=self.queue, arbiters=[self.operator.address], **terms)

    def close(self):
        for hand in self.hands:
            hand.close()
        self.market.close()

    def hand(self, work=str.upper):
        self.hands.append(Hand(self, work))
        return self.hands[-1]

    def words(self, *more, kind="k", file="in.jsonl", output="out.jsonl", pay=("--reward", "0.01")):
        return ["map", kind, file, *pay, "--queue", self.queue, *(["-o", output] if output else []), *more]

    def map(self, *more, expect=0, **how):
        """In this process, which saves starting one."""
        self._capsys.readouterr()
        ran = Ran(run(self.words(*more, **how)), *self._capsys.readouterr())
        assert ran.code == expect, ran
        return ran

    def start(self, *more, **how):
        return self.site.start(*self.words(*more, **how))

    def map_killed_after(self, syncs, **how):
        """Returns whether it lived long enough to be killed."""
        process = self.site.spawn(sys.executable, "-c", KILLED_AFTER_A_SYNC, syncs, *self.words(**how))
        assert process.wait() in (0, -9), process.output
        return process.returncode != 0

    def jobs(self, *states):
        return self.market.read(ListJobs(queue=self.queue, states=states, limit=1000)).jobs

    def keep_only(self, amount):
        self.market.burn(self.start_with - Decimal(amount))
        self.start_with = Decimal(amount)

    def has_paid(self, amount):
        """Asserts that this much is gone from the wallet, and that nothing is left in escrow."""
        account = self.market.read(GetBalance(self.market.address)).account
        assert (self.start_with - self.market.balance(), account.escrowed) == (Decimal(amount), 0)
