"""How the items of a caller's source reach a run."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterable, Iterable
from typing import Any, Final, Generic

from piecework.client.items import Encoder, H, Item
from piecework.client.outbox import BATCH_BYTES
from piecework.client.run import Run

# How long a source is read before the run gets its turn.
_PULL_S: Final = 0.02


class Intake(Generic[H]):
    """A front calls `pull` and then `step` until that returns None."""

    def __init__(
        self, run: Run[H], encoder: Encoder, source: Iterable[Any] | AsyncIterable[Any], loop: asyncio.AbstractEventLoop
    ) -> None:
        self.run = run
        self._encode = encoder.encode
        self._loop = loop
        self._stream = source if isinstance(source, AsyncIterable) else None
        self._iterator = None if isinstance(source, AsyncIterable) else iter(source)
        self._feeder: asyncio.Task[None] | None = None
        # Filled on the caller's thread, and emptied on the loop's.
        self._pulled: deque[Item[H]] = deque()
        self._end: Exception | None = None

    def pull(self) -> None:
        """Take and encode what there is room for. This runs on the caller's thread, as a database cursor requires."""
        source = self._iterator
        if source is None or not (room := self.run.room()):
            return
        size, until = 0, time.monotonic() + _PULL_S
        # If the source blocks, what it has given so far is posted all the same.
        self._loop.call_soon_threadsafe(self._loop.call_later, 2 * _PULL_S, self._offer_pulled)
        try:
            for _ in range(room):
                item = self._encode(next(source))
                size += item.size
                self._pulled.append(item)
                if size >= BATCH_BYTES or time.monotonic() > until:
                    break
        except Exception as end:
            self._end = end

    async def step(self) -> list[H] | None:
        """The handles that have finished, or none if it is time to pull."""
        if self._stream is not None and self._feeder is None:
            self._feeder = asyncio.create_task(self._feed(self._stream))
        self._offer_pulled()
        if self._end is not None:
            self.run.end_input(None if isinstance(self._end, StopIteration) else self._end)
        # The work that was just offered gets its turn before the source does again.
        await asyncio.sleep(0)
        return await self.run.take(or_room=self._stream is None)

    async def stop(self) -> None:
        if self._feeder is not None:
            self._feeder.cancel()
        await self.run.stop()

    def _offer_pulled(self) -> None:
        self.run.offer([self._pulled.popleft() for _ in range(len(self._pulled))])

    async def _feed(self, source: AsyncIterable[Any]) -> None:
        """Items are offered together, whenever the source waits or has given what there is room for."""
        pulled, room, size, error = self._pulled, 0, 0, None
        try:
            async for payload in source:
                if not pulled:
                    self._loop.call_soon(self._offer_pulled)
                    room, size = self.run.room(), 0
                pulled.append(item := self._encode(payload))
                if len(pulled) >= room or (size := size + item.size) >= BATCH_BYTES:
                    self._offer_pulled()
                    if not await self.run.wait_for_room():
                        break
        except Exception as raised:
            error = raised
        self._offer_pulled()
        self.run.end_input(error)
