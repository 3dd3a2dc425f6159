"""What the handles on jobs and on tasks have in common."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, ClassVar, Final, Generic, Self, TypeVar

from piecework.client.errors import ResultTimeout
from piecework.client.session import Session
from piecework.client.tracker import Tracked
from piecework.protocol.attachments import Role, unpack
from piecework.protocol.errors import Refused
from piecework.protocol.events import Moment
from piecework.protocol.queries import GetHistory
from piecework.protocol.records import Job, Task
from piecework.protocol.replies import Records
from piecework.protocol.units import Seconds, show_duration, to_ms

RecordT = TypeVar("RecordT", Job, Task)

UNREAD: Final[Any] = object()


class Handle(Tracked, Generic[RecordT]):
    __slots__ = ("_payload", "_position", "_session", "_waiters", "closed", "id", "key", "record")

    noun: ClassVar[str]

    def __init__(self, session: Session, record: RecordT, position: int, payload: Any = UNREAD) -> None:
        self._session = session
        self.id = record.id
        # In a `map`, the key of its item, if that was `Keyed`.
        self.key: str | None = None
        # The latest record seen, in base units. Once the handle is `closed`, the last.
        self.record: RecordT = record
        self.closed = False
        self._position = position
        self._payload = payload
        self._waiters: tuple[asyncio.Future[None], ...] = ()

    def __repr__(self) -> str:
        return f"<{self.noun} {self.id} {self.record.kind} {'closed' if self.closed else self.record.state}>"

    @property
    def kind(self) -> str:
        return self.record.kind

    @property
    def payload(self) -> Any:
        if self._payload is UNREAD:
            raise Refused("not_allowed", f"the payload of {self.noun} {self.id} is not for this key to see.")
        return self._payload

    async def refresh(self) -> Self:
        """Read the current state."""
        await self._session.tracker.refresh([self], ("errors",))
        return self

    async def history(self) -> list[Moment]:
        """Everything that has happened to it, with every payment."""
        subject: dict[str, Any] = {self.noun: self.id}
        moments: list[Moment] = []
        after: int | None = 0
        while after is not None:
            page = await self._session.connection.read(GetHistory(**subject, after=after))
            moments += page.moments
            after = page.next
        return moments

    def _take(self, record: RecordT | None, page: Records) -> None:
        if record is None:
            self.closed = True
        elif page.position >= self._position:
            self.record, self._position = record, page.position

    def _take_payload(self, attachment: bytes | None) -> None:
        if self.record.payload_hash is None:
            self._payload = None
        elif attachment is not None:
            self._payload = unpack(attachment, self.record.payload_hash)

    def _announce(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def _lose_touch(self, error: BaseException) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_exception(error)

    async def _until(self, condition: Callable[[], bool]) -> None:
        if condition():
            return
        tracker, creator = self._session.tracker, self.record.creator
        tracker.watch(creator, self)
        try:
            while not condition():
                self._require_unclosed()
                waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
                self._waiters += (waiter,)
                try:
                    await waiter
                finally:
                    self._waiters = tuple(other for other in self._waiters if other is not waiter)
        finally:
            tracker.unwatch(creator, self)

    async def _load(self, role: Role, has_it: Callable[[], bool]) -> None:
        """Read an attachment. A reply has room for only so many, so it can take several."""
        while not has_it():
            self._require_unclosed()
            if not await self._session.tracker.fetch([self], (role,)) and not has_it():
                self._require_unclosed()
                raise Refused("not_allowed", f"that part of {self.noun} {self.id} is not for this key to see.")

    def _require_unclosed(self) -> None:
        if self.closed:
            raise Refused("not_found", f"{self.noun} {self.id} was closed, which deleted its payload and result.")

    @asynccontextmanager
    async def _within(self, timeout: Seconds | None) -> AsyncIterator[None]:
        limit_ms = None if timeout is None else to_ms(timeout)
        try:
            async with asyncio.timeout(None if limit_ms is None else limit_ms / 1000):
                yield
        except TimeoutError:
            if limit_ms is None:
                raise
            raise ResultTimeout(
                f"{self.noun} {self.id} has no result after {show_duration(limit_ms)}. It is still in the market: "
                f"wait again, or cancel it. Is a worker running for the kind {self.kind!r}?"
            ) from None
