"""The stream of changes: recent ones from memory, older ones from the log's history."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from functools import cache
from itertools import chain, islice
from operator import attrgetter
from typing import Any, Final, NamedTuple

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

_ANSWERS: Final = frozenset(("submitted", "expired", "cancelled", "bid_cancelled", "closed"))
_BIDS: Final = frozenset(("bid", "bid_withdrawn", "bidding_opened"))
_ROUND_ENDS: Final = frozenset(("bidding_closed", "cancelled", "created"))


class _Index:
    """A way to group an entry's changes: of jobs or of tasks, which of them count, and by which of their fields."""

    def __init__(self, tasks: bool, about: str | None, fields: tuple[str, ...]) -> None:
        self.tasks, self.about = tasks, about
        # Gives the group of a record, or the group that a query asks for, since their fields have the same names.
        self.key: Callable[[Any], Hashable] = attrgetter(*fields) if fields else lambda _: None


# Indexes are compared by identity, so each is made only once.
_index = cache(_Index)


class Page(NamedTuple):
    through: int
    jobs: list[Job]
    tasks: list[Task]
    gone_jobs: list[int]
    gone_tasks: list[int]


def _groups(query: GetChanges) -> list[tuple[_Index, Hashable]]:
    """Where the changes that a query asks for are found."""
    fields = ("creator",) * (query.creator is not None) + ("queue",) * (query.queue is not None)
    indexes = []
    if query.only != "tasks":
        indexes.append(_index(False, query.about, fields + ("worker",) * (query.worker is not None)))
    if query.only != "jobs":
        indexes.append(_index(True, query.about, fields))
    return [(index, index.key(query)) for index in indexes]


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
        self.size = len(commit.delta.jobs) + len(commit.delta.tasks)
        self._commit = commit
        self._groups: dict[_Index, dict[Hashable, list[int]]] = {}

    def _records(self, index: _Index) -> Mapping[int, Job | Task | None]:
        return self._commit.delta.tasks if index.tasks else self._commit.delta.jobs

    def grouped(self, index: _Index) -> dict[Hashable, list[int]]:
        """The ids in each group. A job whose worker changes later is in the right group of that later entry."""
        if index not in self._groups:
            groups = self._groups[index] = defaultdict(list)
            commit, records, key = self._commit, self._records(index), index.key
            removed = {record.id: record for record in commit.removed if isinstance(record, Task) == index.tasks}
            wanted = _changed_ids(commit.events, index.about, tasks=index.tasks) if index.about and records else records
            # A vote's event names its job's task, though the task has not changed.
            for id in filter(records.__contains__, wanted):
                groups[key(records[id] or removed[id])].append(id)
        return self._groups[index]

    def has_state(self, index: _Index, ids: list[int], states: Collection[str]) -> bool:
        """Whether any of these records is in one of `states`, or is gone."""
        return any(record is None or record.state in states for record in map(self._records(index).get, ids))


class Feed:
    """Answers `GetChanges`. A commit wakes only the waiting readers whose filters it matches."""

    def __init__(self, log: Log, loader: RecordLoader, position: int) -> None:
        self._log = log
        self._loader = loader
        self._position = position
        self._recent: deque[_Recent] = deque()
        self._recent_records = 0
        # By index, then group, then the states that they ask for.
        self._waiters: dict[_Index, dict[Hashable, dict[frozenset[str], set[asyncio.Future[int]]]]] = {}

    def publish(self, commit: Commit) -> None:
        entry = _Recent(commit)
        self._position = commit.position
        self._recent.append(entry)
        self._recent_records += entry.size
        while len(self._recent) > _RECENT_ENTRIES or (self._recent_records > _RECENT_RECORDS and len(self._recent) > 1):
            self._recent_records -= self._recent.popleft().size
        for index, by_group in self._waiters.items():
            for group, ids in entry.grouped(index).items() if by_group else ():
                for states, waiters in by_group.get(group, {}).items():
                    if not states or entry.has_state(index, ids, states):
                        _wake(waiters, commit.position - 1)

    def close(self) -> None:
        for by_group in self._waiters.values():
            for by_states in by_group.values():
                _wake(chain.from_iterable(by_states.values()), self._position)

    async def wait(self, query: GetChanges, timeout_s: float) -> int:
        """Wait for a change that matches. Returns the position up to which there was none."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[int] = loop.create_future()
        places = [
            (self._waiters.setdefault(index, {}), group, frozenset(query.task_states if index.tasks else query.states))
            for index, group in _groups(query)
        ]
        for by_group, group, states in places:
            by_group.setdefault(group, {}).setdefault(states, set()).add(waiter)
        timer = loop.call_later(timeout_s, lambda: _wake([waiter], self._position))
        try:
            return await waiter
        finally:
            timer.cancel()
            for by_group, group, states in places:
                by_states = by_group[group]
                by_states[states].remove(waiter)
                if not by_states[states]:
                    del by_states[states]
                if not by_states:
                    del by_group[group]

    def page(self, query: GetChanges, after: int) -> Page:
        behind = self._position - after
        if behind <= len(self._recent):
            through, job_ids, task_ids = self._recent_ids(query, behind)
        else:
            through, job_ids, task_ids = self._old_ids(query, after)
        if not (job_ids or task_ids):
            return Page(through, [], [], [], [])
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
        groups, through = _groups(query), self._position
        jobs: dict[int, None] = {}
        tasks: dict[int, None] = {}
        for entry in reversed(list(islice(reversed(self._recent), behind))):
            for index, group in groups:
                if ids := entry.grouped(index).get(group):
                    (tasks if index.tasks else jobs).update(dict.fromkeys(ids))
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
