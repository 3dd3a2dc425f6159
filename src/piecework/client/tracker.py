"""Keeps job and task handles current: by one stream of the creator's changes, and by reads gathered into batches."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, ClassVar, Final, Protocol

from piecework.client.background import Background
from piecework.client.connection import Connection
from piecework.protocol.attachments import Role
from piecework.protocol.errors import Closed
from piecework.protocol.queries import GetChanges, ListJobs, ListTasks
from piecework.protocol.replies import Changes, Records

IDS_PER_READ: Final = 500
ANSWERS: Final[tuple[Role, ...]] = ("results", "errors")
# How far back the stream is asked to start. Beyond that it is cheaper to read the records.
_REPLAY_ENTRIES: Final = 1000
# With this many answers still to come, they are read only once in this time. Each read leads to a review and to more
# posts, and a few large transactions cost the market far less than many small ones.
_MANY_ANSWERS: Final = 1000
_GATHER_S: Final = 0.04


class Tracked(ABC):
    """A handle on a job or a task."""

    is_task: ClassVar[bool]
    id: int
    # The position at which its record was last known to be current.
    _position: int

    @abstractmethod
    def _update(self, record: Any, page: Records) -> None:
        """Take a newer record, or None if it is gone, and its attachments if `page` has them."""

    @abstractmethod
    def _lose_touch(self, error: BaseException) -> None:
        """No update will come."""


class Audience(Protocol):
    """Follows many jobs, with no handle on each."""

    def count_unanswered(self) -> int:
        """How many of its jobs it is waiting for."""

    def hear(self, page: Records, gone: Iterable[int]) -> None:
        """Take the current records of some jobs, not all of them its own, and the ids of closed ones."""

    def lose_touch(self, error: BaseException) -> None:
        """No update will come."""


class _Stream:
    """Follows one creator's changes for as long as it has an audience, or a job or task that is watched."""

    def __init__(self, tracker: "Tracker", connection: Connection, creator: str) -> None:
        self._tracker = tracker
        self._connection = connection
        self._creator = creator
        self.watched: dict[bool, dict[int, list[Tracked]]] = {False: {}, True: {}}
        self.audiences: set[Audience] = set()
        self.background = Background(self.fail)
        self._cursor: int | None = None

    def watch(self, handle: Tracked) -> None:
        self.watched[handle.is_task].setdefault(handle.id, []).append(handle)
        if handle._position < self._begin(handle._position):
            self.background.start(self._tracker.refresh([handle], ANSWERS))

    def admit(self, audience: Audience, ids: list[int], position: int) -> None:
        self.audiences.add(audience)
        if position < self._begin(position):
            self.background.start(self._retell(audience, ids))

    def _begin(self, since: int) -> int:
        """The position after which changes are delivered."""
        if self._cursor is None:
            latest = self._connection.position
            self._cursor = since if since and latest - since < _REPLAY_ENTRIES else latest
            self.background.start(self._follow())
        return self._cursor

    async def _retell(self, audience: Audience, ids: list[int]) -> None:
        async for part, page in self._tracker.pages(ListJobs, ids, ANSWERS):
            audience.hear(page, set(part) - {job.id for job in page.jobs})

    async def _follow(self) -> None:
        heard = 0
        try:
            while self._cursor is not None and (self.audiences or self.watched[False] or self.watched[True]):
                asked_at = time.monotonic()
                changes = await self._connection.read(
                    GetChanges(
                        after=self._cursor,
                        creator=self._creator,
                        about="answers",
                        include=ANSWERS,
                        wait_ms=self._connection.longest_wait_ms,
                    )
                )
                self._cursor = changes.through
                self._deliver(changes)
                heard += len(changes.jobs)
                # Even with no pause, those who were waiting for this get the chance to stop watching.
                await asyncio.sleep(asked_at + _GATHER_S - time.monotonic() if self._may_gather(changes, heard) else 0)
        finally:
            self._cursor = None

    def _may_gather(self, latest: Changes, heard: int) -> bool:
        """Whether a pause here cannot leave the workers idle.

        They need much left to do. And early in a run, what they may take depends on how much has been approved.
        """
        unanswered = sum([*map(len, self.watched.values()), *(each.count_unanswered() for each in self.audiences)])
        return min(unanswered, heard) >= max(_MANY_ANSWERS, 8 * len(latest.jobs)) and self._connection.is_remote

    def _deliver(self, changes: Changes) -> None:
        jobs, tasks = self.watched[False], self.watched[True]
        for audience in tuple(self.audiences):
            audience.hear(changes, changes.gone_jobs)
        for job in changes.jobs if jobs or tasks else ():
            # A task's handle keeps its jobs' results, so that it need not read them.
            for handle in (*jobs.get(job.id, ()), *tasks.get(job.task, ())):
                handle._update(job, changes)
        for task in changes.tasks:
            for handle in tuple(tasks.get(task.id, ())):
                handle._update(task, changes)
        for watched, gone in ((jobs, changes.gone_jobs), (tasks, changes.gone_tasks)):
            for id in gone:
                for handle in tuple(watched.get(id, ())):
                    handle._update(None, changes)

    def fail(self, error: BaseException) -> None:
        for handle in [handle for watched in self.watched.values() for same in watched.values() for handle in same]:
            handle._lose_touch(error)
        for audience in tuple(self.audiences):
            audience.lose_touch(error)


class Tracker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._streams: dict[str, _Stream] = {}
        self._wanted: dict[tuple[bool, tuple[Role, ...]], tuple[list[Tracked], asyncio.Task[int]]] = {}

    def watch(self, creator: str, handle: Tracked) -> None:
        """Update `handle` until `unwatch`. A job is updated when it is answered."""
        self._stream(creator).watch(handle)

    def unwatch(self, creator: str, handle: Tracked) -> None:
        watched = self._streams[creator].watched[handle.is_task]
        watched[handle.id].remove(handle)
        if not watched[handle.id]:
            del watched[handle.id]

    def admit(self, audience: Audience, ids: list[int], position: int) -> None:
        """Until `dismiss`, tell `audience` of this key's answered jobs. It knows `ids` as they were at `position`."""
        self._stream(self._connection.account).admit(audience, ids, position)

    def dismiss(self, audience: Audience) -> None:
        self._stream(self._connection.account).audiences.discard(audience)

    def _stream(self, creator: str) -> _Stream:
        if creator not in self._streams:
            self._streams[creator] = _Stream(self, self._connection, creator)
        return self._streams[creator]

    async def refresh(self, handles: Sequence[Tracked], include: tuple[Role, ...] = ()) -> None:
        await self.fetch(handles, include)

    async def fetch(self, handles: Sequence[Tracked], include: tuple[Role, ...]) -> int:
        """Read the current records, together with any other caller's. Returns how many attachments came."""
        if not handles:
            return 0
        group = (handles[0].is_task, include)
        if group not in self._wanted:
            reading = asyncio.create_task(self._read(group))
            # Every caller may have been cancelled by the time that it fails.
            reading.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._wanted[group] = ([], reading)
        wanted, reading = self._wanted[group]
        wanted += handles
        return await asyncio.shield(reading)

    async def _read(self, group: tuple[bool, tuple[Role, ...]]) -> int:
        is_task, include = group
        by_id: defaultdict[int, list[Tracked]] = defaultdict(list)
        for handle in self._wanted.pop(group)[0]:
            by_id[handle.id].append(handle)
        attachments = 0
        async for part, page in self.pages(ListTasks if is_task else ListJobs, list(by_id), include):
            attachments += sum(len(getattr(page, role)) for role in include)
            found = {record.id: record for record in (page.tasks if is_task else page.jobs)}
            for id in part:
                for handle in by_id[id]:
                    handle._update(found.get(id), page)
        return attachments

    async def pages(
        self, listing: Callable[..., ListJobs | ListTasks], ids: list[int], include: tuple[Role, ...] = ()
    ) -> AsyncIterator[tuple[tuple[int, ...], Records]]:
        """The records of `ids`, a part at a time."""
        for start in range(0, len(ids), IDS_PER_READ):
            part = tuple(ids[start : start + IDS_PER_READ])
            yield part, await self._connection.read(listing(ids=part, include=include))

    async def close(self) -> None:
        for stream in self._streams.values():
            await stream.background.cancel()
            stream.fail(Closed())
