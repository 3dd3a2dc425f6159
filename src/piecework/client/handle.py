"""What the handles on jobs and on tasks have in common."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Final, Generic, NamedTuple, Self, TypeVar

from piecework.client.copies import Copies
from piecework.client.errors import ResultTimeout
from piecework.client.sandboxing import Awaited
from piecework.client.session import Session
from piecework.client.tracker import Tracked
from piecework.local.threads import in_thread
from piecework.protocol.attachments import Role, has_parts, unpack
from piecework.protocol.costs import Cost, total_cost
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.events import Moment
from piecework.protocol.instructions import Instruction
from piecework.protocol.paging import pages
from piecework.protocol.queries import ExplainWait, GetHistory, ListJobs, ListTasks
from piecework.protocol.records import Job, Task, Terms
from piecework.protocol.replies import Receipt, Records
from piecework.protocol.units import Seconds, show_duration, to_ms

if TYPE_CHECKING:
    from piecework.client.job import AsyncJob

T = TypeVar("T")
RecordT = TypeVar("RecordT", Job, Task)

UNREAD: Final[Any] = object()
# How long a market that is slow to answer can hold up a wait whose time is over.
_LAST_READ_S: Final = 2.0


class Deadline(NamedTuple):
    """When a wait of `length_ms` ends, on the event loop's clock."""

    at: float
    length_ms: int


def deadline_in(timeout: Seconds | None) -> Deadline | None:
    if timeout is None:
        return None
    return Deadline(asyncio.get_running_loop().time() + to_ms(timeout) / 1000, to_ms(timeout))


def as_type(result: Any, type: Any) -> Any:
    # Only those who ask for a type pay for loading this.
    from piecework.protocol.typed import decoder_for

    if (decode := decoder_for(type)) is None and type not in (Any, object):
        raise TypeError(f"no result can be decoded into {type!r}. Give a dataclass, a struct, a model or a JSON type.")
    return decode(result) if decode else result


def payload_place(record: Job | Task) -> tuple[Role, int]:
    """The role and the id under which the market keeps its payload. A task's jobs share the task's."""
    task = record.id if isinstance(record, Task) else record.task
    return ("task_payloads", task) if task else ("payloads", record.id)


class Handle(Tracked, Generic[RecordT]):
    # A run makes a handle for every job, so what most never change is a default of the class.

    noun: ClassVar[str]
    # In a `map`, the key of its item, if that was `Keyed`.
    key: str | None = None
    closed = False
    # Gives a payload with parts that was read from the market. That may need a download, so it is put off.
    _unpack_payload: Callable[[], Any] | None = None
    # How it had ended when it was closed. This has no hashes, so it cannot take the place of `record`.
    _closed_record: RecordT | None = None
    _waiters: tuple[asyncio.Future[None], ...] = ()

    def __init__(self, session: Session, record: RecordT, position: int, payload: Any = UNREAD) -> None:
        self._session = session
        self.id = record.id
        # The market's record as last seen, in base units. Once the handle is `closed`, the last.
        self.record: RecordT = record
        self._position = position
        self._payload = payload

    def __repr__(self) -> str:
        return f"<{self.noun} {self.id} {self.record.kind} {'closed' if self.closed else self.record.state}>"

    @property
    def kind(self) -> str:
        return self.record.kind

    @property
    def payload(self) -> Any:
        if self._payload is UNREAD:
            if self._unpack_payload is None:
                raise Refused("not_allowed", f"the payload of {self.noun} {self.id} is not for this key to see.")
            self._payload, self._unpack_payload = self._unpack_payload(), None
        return self._payload

    async def _read_payload(self) -> Any:
        """`payload`, for a caller on the client's event loop."""
        return await in_thread(lambda: self.payload) if self._unpack_payload else self.payload

    async def refresh(self) -> Self:
        """Read the current state."""
        await self._session.tracker.refresh([self], ("errors",))
        if self.closed and self._closed_record is None:
            listing = ListTasks if self.is_task else ListJobs
            page = await self._session.connection.read(listing(ids=(self.id,), closed=True))
            found: list[Any] = page.tasks or page.jobs
            self._closed_record = found[0] if found else self.record
        return self

    async def history(self) -> list[Moment]:
        """Everything that has happened to it, with every payment."""
        subject: dict[str, Any] = {self.noun: self.id}
        listed = pages(self._session.connection.read, GetHistory(**subject))
        return [moment async for page in listed for moment in page.moments]

    async def why(self) -> str | None:
        """Why no worker has started on it, and what would help. None if it is not waiting for one."""
        subject: dict[str, Any] = {self.noun: self.id}
        waiting = await self._session.connection.read(ExplainWait(**subject))
        return None if waiting.reason == "not_waiting" else waiting.message

    async def _explained(self, timeout: ResultTimeout, deadline: Deadline | None) -> ResultTimeout:
        """A caller that only looks, with a timeout of 0, may do so often, and is spared the further request."""
        if deadline and deadline.length_ms > 0 and self.record.state in ("open", "accepting_bids"):
            with suppress(TimeoutError, PieceworkError):
                async with asyncio.timeout(_LAST_READ_S):
                    return ResultTimeout(f"{timeout}\n{why}") if (why := await self.why()) else timeout
        return timeout

    @property
    @abstractmethod
    def _jobs_seen(self) -> Sequence["AsyncJob"]:
        """The job itself, or the task's jobs."""

    @property
    @abstractmethod
    def _is_ready(self) -> bool:
        """Whether `_outcome` needs nothing more from the market."""

    @abstractmethod
    def _outcome(self) -> Any:
        """The result, or the failure raised."""

    @property
    def _is_detached(self) -> bool:
        """Whether nothing more can be read about it."""
        return self.closed or self._session.connection.is_closed

    @property
    def _billed(self) -> Sequence["AsyncJob"]:
        """Every job that was paid for to get its outcome."""
        return self._jobs_seen

    def _cost(self, terms: Terms) -> Cost:
        return total_cost(self.record, [job.record for job in self._billed], terms)

    async def _do(self, instruction: Instruction, attachment: bytes | None = None) -> None:
        attachments = [attachment] if attachment else []
        (outcome,), receipt = await self._session.outbox.send([instruction], attachments, records=True)
        outcome.accepted()
        self._take_from(receipt)

    def _take_from(self, receipt: Receipt) -> None:
        self._update(receipt.by_id[self.noun].get(self.id), receipt)

    def _take(self, record: RecordT | None, page: Records) -> None:
        if record is None:
            self.closed = True
        elif page.position >= self._position:
            self.record, self._position = record, page.position

    def _take_payload(self, attachment: bytes | None) -> None:
        if self.record.payload_hash is None:
            self._payload = None
        elif attachment is not None and has_parts(attachment):
            copies = Copies(self._session, *payload_place(self.record))
            self._unpack_payload = partial(unpack, attachment, self.record.payload_hash, copies)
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

    async def _until(self, condition: Callable[[], bool], deadline: Deadline | None) -> None:
        if not condition() and (deadline is None or deadline.length_ms > 0):
            try:
                async with asyncio.timeout_at(deadline.at if deadline else None) as limit:
                    await self._session.wait_for_work(self._watch(condition), self._awaited)
            except TimeoutError:
                # A sandbox raises `ResultTimeout` at once for work that can never start.
                if not limit.expired():
                    raise
        if condition() or deadline is None:
            return
        # The time may have been too short to hear of what had happened before the wait began.
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_READ_S):
                await Handle.refresh(self)
        if not condition():
            self._require_unclosed()
            raise ResultTimeout(
                f"{self.noun} {self.id} has no result after {show_duration(max(0, deadline.length_ms))}. It is still "
                f"in the market: wait again, or cancel it."
            )

    def _awaited(self) -> Awaited:
        return Awaited(tasks=(self.id,)) if self.is_task else Awaited(jobs=(self.id,))

    async def _watch(self, condition: Callable[[], bool]) -> None:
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
