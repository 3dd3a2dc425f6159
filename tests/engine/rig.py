"""A node on the test's own event loop, with a clock and a checkpoint that move only when they are told to."""

import asyncio

from piecework.audit import Auditor
from piecework.engine.clock import Clock, StillClock
from piecework.engine.engine import Settings
from piecework.engine.founding import Founding
from piecework.engine.node import Node
from piecework.engine.outages import OUTAGE_MS
from piecework.protocol.attachments import digest, pack
from piecework.protocol.instructions import ClaimJob, CreateJob, CreateQueue, Mint, RegisterWorker, SubmitResult
from piecework.protocol.queries import GetLog, ListJobs, ListTasks
from piecework.protocol.transactions import Outcome, sign
from piecework.testing import Sandbox

key = Sandbox.key
WORKERS = ("wanda", "walt")
TIMEOUT_MS, REVIEW_MS, ARBITRATION_MS = 10_000, 20_000, 30_000


def founding():
    terms = {"min_stake": 10, "job_rent": 2, "review_ms": REVIEW_MS, "arbitration_ms": ARBITRATION_MS}
    credit = [Mint(key(name).address, 10**6) for name in ("carol", *WORKERS)]
    return Founding(key("operator"), key("node"), [CreateQueue("q", (key("operator").address,), **terms), *credit])


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


class Rig:
    def __init__(self, database, *, url="", crank=True, clock=None, node_key=None):
        self.clock = clock or StillClock(1_800_000_000_000)
        settings = Settings(url=url, sandbox=not crank)
        self.node = Node(database, settings, node_key=node_key or key("node"), found=founding, clock=self.clock)

    async def __aenter__(self):
        await self.node.start()
        return self

    async def __aexit__(self, *_):
        await self.node.close()

    @property
    def engine(self):
        return self.node.service().engine

    def signed(self, name, *instructions, attachments=()):
        envelope = sign(key(name), self.engine.market.genesis.id, self.clock.now_ms() + 60_000, instructions)
        envelope.attachments = list(attachments)
        return envelope

    async def submit(self, envelope):
        return await self.node.service().submit(envelope, None)

    async def send(self, name, *instructions, attachments=()):
        """The first outcome. None may be a refusal."""
        receipt = await self.submit(self.signed(name, *instructions, attachments=attachments))
        first, *_ = map(Outcome.accepted, receipt.outcomes)
        return first

    async def read(self, query, name="carol"):
        return await self.node.service().read(query, key(name).address)

    async def job(self, id):
        return (await self.read(ListJobs(ids=(id,)))).jobs[0]

    async def task(self, id):
        return (await self.read(ListTasks(ids=(id,)))).tasks[0]

    async def register(self):
        for name in WORKERS:
            await self.send(name, RegisterWorker("q", 1000, 100))

    async def claimed_job(self, **options):
        payload = pack("payload")
        order = CreateJob("q", "kind", 100, TIMEOUT_MS, payload_hash=digest(payload), **options)
        id = (await self.send("carol", order, attachments=[payload])).job
        await self.send("wanda", ClaimJob(id))
        return id

    async def deliver(self, id, name="wanda"):
        result = pack("result")
        await self.send(name, SubmitResult(id, digest(result)), attachments=[result])

    def jump(self, ms):
        """Time passes, and the engine does not run."""
        self.clock.catch_up(self.clock.now_ms() + ms)

    def wait(self, ms, hop_ms=OUTAGE_MS):
        """Time passes, and the engine runs often enough to see no outage."""
        while ms:
            hop = min(ms, hop_ms)
            self.jump(hop)
            self.engine.persist_time()
            ms -= hop

    def run(self, ms):
        """Time passes, and the engine runs often enough to see no stall."""
        self.wait(ms, Clock.stall_ms)

    async def audit(self, auditor=None):
        """The market as the rules make it from the log alone."""
        auditor = auditor or Auditor()
        while entries := (await self.read(GetLog(auditor.position))).entries:
            for entry in entries:
                auditor.check(entry)
        return auditor.market
