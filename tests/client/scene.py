"""A queue with a creator and scripted workers, and the asynchronous client dressed as the blocking one."""

import asyncio
import inspect
import os
from decimal import Decimal
from functools import partial

import piecework
from piecework.client.copies import Copies, pack_aside, upload_files
from piecework.local.loop_thread import LoopThread
from piecework.protocol.attachments import PARTS_NEED, digest, files_of, pack, unpack
from piecework.protocol.instructions import ClaimJob, FailJob, SubmitResult
from piecework.protocol.keys import Key
from piecework.protocol.queries import GetBalance, ListJobs, ListQueues, ListTasks
from tests.support.processes import eventually

RENT = Decimal("0.002")
FUNDS = Decimal(1000)


class Raw(bytes):
    """A result that is sent as it is: salt, type and all."""


class Awaited:
    """Awaits whatever the asynchronous client returns, so that one test serves both clients."""

    def __init__(self, inner, thread):
        self._inner, self._thread = inner, thread

    def __getattr__(self, name):
        inner = self._inner
        # The blocking handles read these again by themselves.
        if name in ("state", "worker", "error", "bids", "jobs") and not inner.closed:
            self._thread.run(inner.refresh())
        value = getattr(inner, name)
        return (lambda *args, **kwargs: self._dress(value(*args, **kwargs))) if callable(value) else self._dress(value)

    def _dress(self, value):
        if inspect.iscoroutine(value):
            return self._dress(self._thread.run(value))
        if inspect.isasyncgen(value):
            return self._iterate(value)
        if isinstance(value, list):
            return [self._dress(part) for part in value]
        return Awaited(value, self._thread) if isinstance(value, piecework.AsyncJob | piecework.AsyncTask) else value

    def _iterate(self, stream):
        try:
            while True:
                yield self._dress(self._thread.run(stream.asend(None)))
        except StopAsyncIteration:
            return
        finally:
            if not self._thread.is_closed:
                self._thread.run(stream.aclose())


class Hand:
    """A worker that does exactly what the test says."""

    def __init__(self, scene, max_active, key=None):
        self._scene = scene
        self.client = scene.awaited(key or scene.member())
        self.address, self.send = self.client.address, self.client.send
        self._session = self.client._inner.session
        self.send("register_worker", queue=scene.queue, stake=100_000_000, max_active=max_active)
        self.seen = []
        self._serving = None

    def claim(self, limit=1):
        return eventually(lambda: self.send("claim_job", queue=self._scene.queue, limit=limit)["jobs"])

    def answer(self, job, result):
        """An exception gives the job back."""
        self._scene.thread.run(self._answer({job: result}))

    def bid(self, task, price):
        return self.send("place_bid", task=task, price=int(Decimal(price) * 10**6))["job"]

    def serve(self, handler):
        self._stop = asyncio.Event()
        self._serving = asyncio.run_coroutine_threadsafe(self._serve(handler), self._scene.thread.loop)
        return self

    def stop(self):
        if self._serving is not None:
            self._scene.thread.loop.call_soon_threadsafe(self._stop.set)
            self._serving.result()
            self._serving = None

    async def _serve(self, handler):
        connection, claim = self._session.connection, ClaimJob(queue=self._scene.queue, limit=1000, offers=PARTS_NEED)
        while not self._stop.is_set():
            if receipt := await connection.claim_waiting(claim, self._stop):
                for job in receipt.jobs:
                    if job.payload_hash and job.id not in receipt.payloads:
                        receipt.payloads |= (await connection.read(ListJobs((job.id,), include=("payloads",)))).payloads
                payloads = {id: await self._unpack(id, attachment) for id, attachment in receipt.payloads.items()}
                self.seen += [job.id for job in receipt.jobs]
                await self._answer({job.id: handler(payloads.get(job.id)) for job in receipt.jobs})

    async def _unpack(self, job, payload):
        if not files_of(payload):
            return unpack(payload)
        return await asyncio.to_thread(unpack, payload, None, Copies(self._session, "payloads", job))

    async def _answer(self, results):
        async def send(job, result):
            if isinstance(result, Exception):
                reason = pack(str(result))
                await self._session.do(FailJob(job, reason_hash=digest(reason)), reason)
            else:
                attachment = bytes(result) if isinstance(result, Raw) else (await pack_aside(result))[0]
                await upload_files(self._session.connection, [attachment])
                await self._session.do(SubmitResult(job, digest(attachment)), attachment)

        await asyncio.gather(*map(send, results, results.values()))


class Scene:
    def __init__(self, url, operator_key, *, blocking=True):
        self.url = url
        self.thread = LoopThread("scene")
        self._blocking = blocking
        self._clients, self._hands = [], []
        self.operator = self.awaited(operator_key)
        self.key = self.member()
        self.market = self.connect()
        self.open_queue()

    def open_queue(self, **terms):
        """`post`, `auction`, `map` and new workers use this queue from now on."""
        self.queue = f"q{os.urandom(6).hex()}"
        terms = {"min_timeout_ms": 1, "retry_backoff_ms": 0, "min_stake": 0, "dispute_bond_bps": 0} | terms
        self.operator.send("create_queue", queue=self.queue, arbiters=[self.operator.address], **terms)
        self.post, self.auction, self.map = (
            partial(getattr(self.market, name), "work", queue=self.queue) for name in ("post", "auction", "map")
        )

    def member(self):
        key = Key(os.urandom(32))
        self.operator.mint(key.address, FUNDS)
        return key

    def awaited(self, key, url=None, **options):
        self._clients.append(
            Awaited(self.thread.run(piecework.connect_async(url or self.url, key, **options).__aenter__()), self.thread)
        )
        return self._clients[-1]

    def connect(self, key=None, url=None, **options):
        """A client of the kind under test; by default the creator's."""
        if not self._blocking:
            return self.awaited(key or self.key, url, **options)
        self._clients.append(piecework.connect(url or self.url, key or self.key, **options))
        return self._clients[-1]

    def hand(self, max_active=1000):
        self._hands.append(Hand(self, max_active))
        return self._hands[-1]

    def counts(self, of="jobs"):
        counts = getattr(self.operator.read(ListQueues(self.queue)).queues[0], of)
        return {state: count for state, count in counts.items() if count}

    def tasks(self, *states):
        return self.operator.read(ListTasks(queue=self.queue, states=states, limit=1000)).tasks[::-1]

    def spent(self):
        """What has left the creator's wallet, for good or into escrow."""
        return FUNDS - self.operator.token.to_decimal(self.operator.read(GetBalance(self.key.address)).account.wallet)

    def close(self):
        try:
            for hand in self._hands:
                hand.stop()
        finally:
            for client in reversed(self._clients):
                client.close()
            self.thread.close()
