"""What a client's handles and runs share."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import TYPE_CHECKING, Any, Final, Protocol, TypeVar

from msgspec.structs import replace

from piecework.client.background import Background
from piecework.client.bonds import BondWatch
from piecework.client.connection import Connection
from piecework.client.copies import pack_aside, upload_files
from piecework.client.options import Create
from piecework.client.outbox import Outbox
from piecework.client.sandboxing import Awaited
from piecework.client.secrets import AccountSecret
from piecework.client.tracker import Tracker
from piecework.local import waits
from piecework.local.forks import abandon, notify_after_fork
from piecework.protocol.attachments import digest, has_parts, needs_for_parts
from piecework.protocol.errors import Closed, PieceworkError, no_such_queue
from piecework.protocol.instructions import CreateJob, CreateSchedule, CreateTask, Instruction
from piecework.protocol.queries import ListQueues
from piecework.protocol.records import Terms
from piecework.protocol.replies import Receipt
from piecework.protocol.transactions import Outcome

if TYPE_CHECKING:
    from piecework.local.loop_thread import LoopThread

T = TypeVar("T")

_DOWNLOADS_AT_ONCE: Final = 16
_LAST_REPORT_S: Final = 1.0


class Stoppable(Protocol):
    async def stop(self) -> None: ...


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.account = connection.account
        self.names = connection.names
        self.secret = AccountSecret(connection.key, connection.genesis.id, connection.identity.grant)
        self.token = connection.genesis.token
        self.outbox = Outbox(connection)
        self.tracker = Tracker(connection)
        self.bonds = BondWatch(self)
        self._terms: dict[str, Terms] = {}
        # The runs that have begun in this process, and have not stopped.
        self.runs: set[Stoppable] = set()
        self.last_reports = Background(lambda _: None)
        self._closer: AsyncGenerator[None, None] | None = None
        self.download_turns = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)
        self._loop = asyncio.get_running_loop()
        # A blocking client's, which has a new loop after a fork.
        self.thread: LoopThread | None = None
        notify_after_fork(self)

    def after_fork(self) -> None:
        """What the parent is sending, waiting for or running stays the parent's."""
        abandon(self.outbox, self.tracker, self.runs, self.bonds, self.last_reports)
        self.last_reports = Background(lambda _: None)
        self.bonds = BondWatch(self)
        self.outbox, self.tracker, self.runs = Outbox(self.connection), Tracker(self.connection), set()
        self.download_turns = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)

    def wait_for(self, download: Coroutine[Any, Any, T]) -> T:
        """Block another thread than the client's until a download is done."""
        loop = None if self.connection.is_closed else self.thread.loop if self.thread else self._loop
        if loop is None or loop is asyncio._get_running_loop():
            download.close()
            raise (
                Closed
                if loop is None
                else RuntimeError(
                    "this has to be downloaded first, which would block the event loop. "
                    "Use it on a thread, as in: await asyncio.to_thread(lambda: job.payload.save(path))"
                )
            )
        waiting = asyncio.run_coroutine_threadsafe(download, loop)
        try:
            return waiting.result()
        finally:
            waiting.cancel()

    async def wait_for_work(self, wait: Coroutine[Any, Any, T], awaited: Callable[[], Awaited]) -> T:
        """Every wait for jobs or tasks passes through here, so that a worker or a sandbox can run them meanwhile."""
        sandbox = self.connection.sandbox
        with waits.for_jobs():
            # A blocking client lends its caller's thread to the sandbox instead.
            return await (wait if sandbox is None or self.thread else sandbox.work_during(wait, awaited))

    async def do(self, instruction: Instruction, attachment: bytes | None = None) -> tuple[Outcome, int]:
        """The outcome of one instruction, and the position that the market had reached. Raises a refusal."""
        (outcome,), receipt = await self.outbox.send([instruction], [bytes(attachment)] if attachment else [])
        return outcome.accepted(), receipt.committed_at or receipt.position

    async def terms(self, queue: str) -> Terms:
        if queue not in self._terms:
            found = (await self.connection.read(ListQueues(queue))).queues
            if not found:
                raise no_such_queue(queue)
            self._terms[queue] = found[0].terms
        return self._terms[queue]

    async def with_payload(self, create: Create, payload: object) -> tuple[Create, bytes | None, Any]:
        """The instruction with the payload's hash, the attachment, and the payload as it is now."""
        return (create, None, None) if payload is None else await self.attach(create, payload)

    async def attach(self, create: Create, payload: object) -> tuple[Create, bytes, Any]:
        """The same for any payload. Its files are uploaded."""
        # The same key gives the same salt, so that the same payload gives the same hash.
        key = f"schedule {create.name}" if isinstance(create, CreateSchedule) else create.idempotency_key
        salt = None if key is None else self.secret.salt_for(key)
        attachment, sent = await pack_aside(payload, salt, sort_keys=key is not None)
        if has_parts(attachment):
            create = replace(create, needs=needs_for_parts(create.needs))
            await upload_files(self.connection, [attachment])
        return replace(create, payload_hash=digest(attachment)), attachment, sent

    async def create(self, create: CreateJob | CreateTask, attachment: bytes | None) -> tuple[Any, bool, Receipt]:
        """Make a job or a task. Returns its record, whether its key found an earlier one, and the receipt."""
        (outcome,), receipt = await self.outbox.send([create], [bytes(attachment)] if attachment else [], records=True)
        noun, id = ("job", outcome.job) if outcome.accepted().job else ("task", outcome.task)
        if (record := receipt.by_id[noun].get(id or 0)) is None:
            raise PieceworkError(f"{noun} {id} was posted, and another process has closed it since.")
        return record, bool(outcome.existing), receipt

    async def close_with_the_loop(self) -> None:
        """An event loop closes its unfinished generators as it ends, which is its only hook for a forgotten client."""

        async def until_the_end() -> AsyncGenerator[None, None]:
            try:
                yield
            finally:
                await self._close()

        self._closer = until_the_end()
        await anext(self._closer)

    async def close(self) -> None:
        closer, self._closer = self._closer, None
        await (closer.aclose() if closer else self._close())

    async def _close(self) -> None:
        # Leaving an `async for` early does not close its generator.
        await asyncio.gather(*[run.stop() for run in list(self.runs)])
        await self.last_reports.finish_within(_LAST_REPORT_S)
        await self.tracker.close()
        await self.outbox.close()
        await self.connection.close()
