"""The stream of changes: recent ones from memory, older ones from the log's history."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import islice
from typing import Final, NamedTuple

from piecework.engine.commit import Commit
from piecework.engine.record_loader import RecordLoader
from piecework.protocol.events import Event
from piecework.protocol.queries import GetChanges
from piecework.protocol.records import Job, Task
from piecework.store.log import Log

_RECENT_RECORDS: Final = 50_000
_RECENT_ENTRIES: Final = 5000
_PAGE_RECORDS: Final = 4000
_OLD_PAGE_ENTRIES: Final = 1000
_OLD_PAGE_EVENTS: Final = 20_000

# The group of the records that are gone. Their queue is not known, so every queue's readers are told.
_GONE: Final = ""
_ANSWERS: Final = frozenset(("submitted", "expired", "cancelled", "bid_cancelled", "closed"))
_BIDS: Final = frozenset(("bid", "bid_withdrawn", "bidding_opened"))
_ROUND_ENDS: Final = frozenset(("bidding_closed", "cancelled", "created"))


class _Index(NamedTuple):
    """Which changes count, and by which field of their records they are grouped."""

    about: str | None
    field: str


class Page(NamedTuple):
    through: int
    jobs: list[Job]
    tasks: list[Task]
    gone_jobs: list[int]
    gone_tasks: list[int]


def _topic(query: GetChanges) -> tuple[_Index, str]:
    """The one filter that waiters and recent changes are indexed by. A job's worker can change, so that is not one."""
    if query.creator is not None:
        return _Index(query.about, "creator"), query.creator
    return _Index(query.about, "" if query.queue is None else "queue"), query.queue or _GONE


def _changed_ids(events: list[Event], about: str | None, *, tasks: bool) -> dict[int, None]:
    if about == "bids":
        ends_or_bids = (e for e in events if e.what in _BIDS or (e.what == "task_moved" and e.detail in _ROUND_ENDS))
        return {event.task: None for event in ends_or_bids} if tasks else {}
    if tasks:
        return {event.task: None for event in events if event.task}
    if about == "answers":
        return {event.job: None for event in events if event.what in _ANSWERS}
    return {event.job: None for event in events if event.job}


class _Recent:
    """One entry's changes, grouped when a reader first asks."""

    def __init__(self, commit: Commit) -> None:
        self.position = commit.position
        self.jobs = commit.delta.jobs
        self.tasks = commit.delta.tasks
        self._events = commit.events
        self._groups: dict[tuple[_Index, bool], dict[str, list[int]]] = {}

    def ids(self, index: _Index, value: str, *, tasks: bool) -> Iterable[int]:
        groups = self.grouped(index, tasks=tasks)
        return [*groups.get(value, ()), *(groups.get(_GONE, ()) if index.field == "queue" else ())]

    def grouped(self, index: _Index, *, tasks: bool) -> dict[str, list[int]]:
        """Ids by their record's value of a field. Of one that is gone, only its creator is still known."""
        if (index, tasks) not in self._groups:
            groups = self._groups[index, tasks] = defaultdict(list)
            field, records = index.field, self.tasks if tasks else self.jobs
            wanted = _changed_ids(self._events, index.about, tasks=tasks) if index.about and records else records
            # A vote names its job's task, and leaves it as it is.
            for id in filter(records.__contains__, wanted):
                groups[getattr(records[id], field, _GONE) if field else _GONE].append(id)
            for event in self._events if field == "creator" and _GONE in groups else ():
                if event.what == ("task_closed" if tasks else "closed"):
                    groups[event.address].append(event.task if tasks else event.job)
        return self._groups[index, tasks]


class Feed:
    def __init__(self, log: Log, loader: RecordLoader, position: int) -> None:
        self._log = log
        self._loader = loader
        self._position = position
        self._recent: deque[_Recent] = deque()
        self._recent_records = 0
        self._waiters: dict[_Index, dict[str, set[asyncio.Future[int]]]] = {}

    def publish(self, commit: Commit) -> None:
        entry = _Recent(commit)
        self._position = commit.position
        self._recent.append(entry)
        self._recent_records += len(entry.jobs) + len(entry.tasks)
        while len(self._recent) > _RECENT_ENTRIES or (self._recent_records > _RECENT_RECORDS and len(self._recent) > 1):
            oldest = self._recent.popleft()
            self._recent_records -= len(oldest.jobs) + len(oldest.tasks)
        for index, by_value in self._waiters.items():
            if by_value:
                values = entry.grouped(index, tasks=False).keys() | entry.grouped(index, tasks=True).keys()
                for value in set(by_value) if index.field == "queue" and _GONE in values else values:
                    _wake(by_value.pop(value, ()), commit.position - 1)

    def close(self) -> None:
        for by_value in self._waiters.values():
            while by_value:
                _wake(by_value.popitem()[1], self._position)

    async def wait(self, query: GetChanges, timeout_s: float) -> int:
        """Wait for a change that may match. Returns the position up to which there was none."""
        index, value = _topic(query)
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[int] = loop.create_future()
        by_value = self._waiters.setdefault(index, {})
        by_value.setdefault(value, set()).add(waiter)
        timer = loop.call_later(timeout_s, lambda: _wake([waiter], self._position))
        try:
            return await waiter
        finally:
            timer.cancel()
            by_value.get(value, set()).discard(waiter)
            if not by_value.get(value, True):
                del by_value[value]

    def page(self, query: GetChanges, after: int) -> Page:
        behind = self._position - after
        if behind <= len(self._recent):
            through, job_ids, task_ids = self._recent_ids(query, behind)
        else:
            through, job_ids, task_ids = self._old_ids(query, after)
        jobs = [] if query.only == "tasks" else self._loader.jobs(job_ids)
        tasks = [] if query.only == "jobs" else self._loader.tasks(task_ids)
        gone_jobs = [] if query.only == "tasks" else _gone(job_ids, jobs)
        gone_tasks = [] if query.only == "jobs" else _gone(task_ids, tasks)
        if query.states:
            jobs = [job for job in jobs if job.state in query.states]
        if query.task_states:
            tasks = [task for task in tasks if task.state in query.task_states]
        if query.worker is not None:
            jobs = [job for job in jobs if job.worker == query.worker]
        if query.creator is not None:
            jobs = [job for job in jobs if job.creator == query.creator]
            tasks = [task for task in tasks if task.creator == query.creator]
        if query.queue is not None:
            jobs = [job for job in jobs if job.queue == query.queue]
            tasks = [task for task in tasks if task.queue == query.queue]
        return Page(through, jobs, tasks, gone_jobs, gone_tasks)

    def _recent_ids(self, query: GetChanges, behind: int) -> tuple[int, dict[int, None], dict[int, None]]:
        topic, through = _topic(query), self._position
        jobs: dict[int, None] = {}
        tasks: dict[int, None] = {}
        for entry in reversed(list(islice(reversed(self._recent), behind))):
            if query.only != "tasks":
                jobs |= dict.fromkeys(entry.ids(*topic, tasks=False))
            if query.only != "jobs":
                tasks |= dict.fromkeys(entry.ids(*topic, tasks=True))
            if len(jobs) + len(tasks) >= _PAGE_RECORDS:
                through = entry.position
                break
        return through, jobs, tasks

    def _old_ids(self, query: GetChanges, after: int) -> tuple[int, dict[int, None], dict[int, None]]:
        jobs: dict[int, None] = {}
        tasks: dict[int, None] = {}
        events = 0
        for moment in islice(self._log.moments(after), _OLD_PAGE_ENTRIES):
            after = moment.position
            events += len(moment.events)
            jobs |= _changed_ids(moment.events, query.about, tasks=False)
            tasks |= _changed_ids(moment.events, query.about, tasks=True)
            if len(jobs) + len(tasks) >= _PAGE_RECORDS or events >= _OLD_PAGE_EVENTS:
                break
        return after, jobs, tasks


def _wake(waiters: Iterable[asyncio.Future[int]], position: int) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(position)


def _gone(ids: dict[int, None], found: list[Job] | list[Task]) -> list[int]:
    return [] if len(found) == len(ids) else sorted(ids.keys() - {record.id for record in found})
