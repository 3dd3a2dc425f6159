"""How the items of a caller's source reach a run."""

import asyncio
import os
import time
from collections import deque
from collections.abc import AsyncIterable, Iterable
from operator import length_hint
from typing import Any, Final, Generic, Self

from piecework.client.errors import RunStopped
from piecework.client.map.budget import Budget
from piecework.client.map.items import Encode, H, Item
from piecework.client.map.job_run import JobRun
from piecework.client.map.order import JobOrder, Order
from piecework.client.map.recovery import Earlier
from piecework.client.map.reporting import RunReporter, why_stopped
from piecework.client.map.run import Run
from piecework.client.map.spot_checks import SpotCheckedRun
from piecework.client.map.task_run import TaskRun
from piecework.client.outbox import BATCH_BYTES
from piecework.client.session import Session
from piecework.local.threads import in_thread
from piecework.protocol.attachments import WouldBlock

# How long a source is read before the run gets its turn.
_PULL_S: Final = 0.02


Source = Iterable[Any] | AsyncIterable[Any]


def source_of(items: Source) -> tuple[Source, int | None]:
    """The items to take from, and their number if that is known.

    Call this on the caller's thread, since starting to iterate can itself use a database.
    """
    if isinstance(items, str | bytes | dict):
        raise TypeError(f"map would pay for each element of this {type(items).__name__}. Pass a list of payloads.")
    if isinstance(items, AsyncIterable):
        return items, None
    # Asking the iterator, and not the source, keeps a lazy query from being run only to count it.
    return (iterator := iter(items)), length_hint(iterator) or None


class Intake(Generic[H]):
    """Starts a run and feeds it. Use it with `async with`, and take lists of finished handles with `async for`.

    From another thread, call `begin`, then `pull` there and `step` on the loop in turn, and at last `stop`.
    """

    def __init__(
        self,
        session: Session,
        order: Order,
        budget: Budget,
        earlier: Earlier,
        reporter: RunReporter,
        encode: Encode,
        source: Source,
        ordered: bool,
        window: int,
        *,
        is_whole_run: bool = True,
    ) -> None:
        loop = (SpotCheckedRun if order.verify else JobRun) if isinstance(order, JobOrder) else TaskRun
        self.run: Run[Any] = loop(session, order, budget, earlier, reporter, ordered, window)
        self._session, self._is_whole_run = session, is_whole_run
        self._why_stopped: str | None = "its program stopped taking results."
        self._encode = encode
        self._stream = source if isinstance(source, AsyncIterable) else None
        self._iterator = None if isinstance(source, AsyncIterable) else iter(source)
        self._feeder: asyncio.Task[None] | None = None
        # Filled on the caller's thread, and emptied on the loop's.
        self._pulled: deque[Item[H]] = deque()
        # A payload with files to hash or to write, which `pull` leaves to `step`.
        self._slow: list[Any] = []
        self._end: Exception | None = None

    async def __aenter__(self) -> Self:
        self.begin(asyncio.get_running_loop())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[H]:
        self.pull()
        if (done := await self._session.wait_for_work(self.step(), self.run.awaited)) is None:
            raise StopAsyncIteration
        return done

    def begin(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._pid = loop, os.getpid()
        self._session.runs.add(self)

    @property
    def is_under_way(self) -> bool:
        """False once it has stopped, and in a process that was forked from the one in which it began."""
        return self in self._session.runs

    def pull(self) -> None:
        """Take and encode what there is room for. This runs on the caller's thread, as a database cursor requires."""
        if os.getpid() != self._pid:
            raise RunStopped("this run began before a fork, and goes on only in the parent. Call `map` after the fork.")
        source = self._iterator
        if source is None or self._slow or not (room := self.run.room()):
            return
        size, until = 0, time.monotonic() + _PULL_S
        # If the source blocks, what it has given so far is posted all the same.
        self._loop.call_soon_threadsafe(self._loop.call_later, 2 * _PULL_S, self._offer_pulled)
        try:
            for _ in range(room):
                item = self._encode(payload := next(source), False)
                size += item.size
                self._pulled.append(item)
                if size >= BATCH_BYTES or time.monotonic() > until:
                    break
        except WouldBlock:
            self._slow.append(payload)
        except Exception as end:
            self._end = end

    async def step(self) -> list[H] | None:
        """The handles that have finished, or none if it is time to pull."""
        self.run.reporter.begin()
        if self._stream is not None and self._feeder is None:
            self._feeder = asyncio.create_task(self._feed(self._stream))
        self._offer_pulled()
        if self._slow:
            try:
                self.run.offer([await self._encode_aside(self._slow.pop())])
            except Exception as error:
                self._end = error
        if self._end is not None:
            self.run.end_input(None if isinstance(self._end, StopIteration) else self._end)
        # The work that was just offered gets its turn before the source does again.
        await asyncio.sleep(0)
        try:
            done = await self.run.take(or_room=self._stream is None)
        except BaseException as error:
            self._why_stopped = why_stopped(error)
            raise
        if done is None:
            self._why_stopped = None
        return done

    async def stop(self) -> None:
        if self.is_under_way:
            if self._feeder is not None:
                self._feeder.cancel()
            await self.run.stop()
            if self._is_whole_run:
                self.run.reporter.end(self._why_stopped)
            self._session.runs.discard(self)

    async def _encode_aside(self, payload: Any) -> Item[H]:
        self.run.has_files = True
        return await in_thread(lambda: self._encode(payload, True))

    def _offer_pulled(self) -> None:
        self.run.offer([self._pulled.popleft() for _ in range(len(self._pulled))])

    async def _feed(self, source: AsyncIterable[Any]) -> None:
        """Items are offered together, whenever the source waits or has given what there is room for."""
        pulled, room, size, error = self._pulled, 0, 0, None
        try:
            async for payload in source:
                try:
                    item = self._encode(payload, False)
                except WouldBlock:
                    item = await self._encode_aside(payload)
                if not pulled:
                    self._loop.call_soon(self._offer_pulled)
                    room, size = self.run.room(), 0
                pulled.append(item)
                if len(pulled) >= room or (size := size + item.size) >= BATCH_BYTES:
                    self._offer_pulled()
                    if not await self.run.wait_for_room():
                        break
        except Exception as raised:
            error = raised
        self._offer_pulled()
        self.run.end_input(error)
