"""A node that answers HTTP on the test's own event loop, with a clock that moves only when it is told to."""

import os
from contextlib import AsyncExitStack

from piecework.client.connection import Connection
from piecework.engine.clock import StillClock
from piecework.engine.engine import Settings
from piecework.engine.node import Node
from piecework.protocol.attachments import digest, pack
from piecework.protocol.files import File
from piecework.protocol.instructions import CancelJob, ClaimJob, CloseJob, CreateJob, RegisterWorker, SubmitResult
from piecework.protocol.limits import DAY
from piecework.server import serving
from piecework.server.app import create_app
from tests.engine.rig import founding, key


class Served:
    def __init__(self, database, folder, **options):
        self.database, self.folder, self.clock = database, folder, StillClock(1_800_000_000_000)
        settings = Settings(sandbox=True)
        self.node = Node(database, settings, node_key=key("node"), found=founding, clock=self.clock, **options)
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        await self.node.start()
        self._stack.push_async_callback(self.node.close)
        listener = serving.listen(port=0)
        self.url, self.port = listener.url, listener.socket.getsockname()[1]
        await self._stack.enter_async_context(serving.answering(create_app(self.node), listener))
        self.carol, self.wanda, self.walt = [await self.connect(name) for name in ("carol", "wanda", "walt")]
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def connect(self, name, url=None):
        connection = await Connection.open(url or self.url, key(name), patience_s=20, check_history=False)
        self._stack.push_async_callback(connection.close)
        return connection

    def new_file(self, size=100):
        path = self.folder / os.urandom(6).hex()
        path.write_bytes(os.urandom(size))
        return File(path)

    async def send(self, who, instruction, *attachments):
        return (await who.commit([instruction], list(map(bytes, attachments)))).outcomes[0].accepted()

    async def name_in_job(self, file, who=None):
        payload = pack({"input": file})
        order = CreateJob("q", "kind", 100, DAY, payload_hash=digest(payload))
        return (await self.send(who or self.carol, order, payload)).job

    async def post(self, file, who=None):
        who = who or self.carol
        await self.upload(who, file)
        return await self.name_in_job(file, who)

    async def upload(self, who, file):
        """Returns the number of bytes that were sent."""
        sent = []
        # What a client remembers goes by the real time, which the market's clock outruns here.
        who.files._stored_at.clear()
        await who.files.upload(file.ref, self.folder / file.name, sent.append)
        return sum(sent)

    async def claim(self, job):
        await self.wanda.commit([RegisterWorker("q", 1000, 100)])
        await self.send(self.wanda, ClaimJob(job))

    async def answer(self, job, file):
        await self.claim(job)
        await self.upload(self.wanda, file)
        await self.send(self.wanda, SubmitResult(job, digest(result := pack(file))), result)

    async def cancel_and_close(self, job):
        for instruction in (CancelJob(job), CloseJob(job)):
            await self.send(self.carol, instruction)

    async def content(self, who, file, id, role="payloads"):
        await who.files.download(file.ref, role, id, to := self.folder / "downloaded")
        return to.read_bytes()

    async def sweep_after(self, ms):
        self.clock.catch_up(self.clock.now_ms() + ms)
        self.node.service().engine.persist_time()
        await self.node.files().sweep()

    @property
    def ledger(self):
        return self.node.service().engine.writer.files

    def blob_of(self, file):
        return next(record.blob for record in self.ledger.each() if record.ref == file.ref)

    def has_blob(self, blob):
        return self.node.files().blobs.exists(blob)


def content_of(file):
    with file.open() as stream:
        return stream.read()
