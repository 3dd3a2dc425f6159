"""Reads that search the tables or the log. They run on a thread with its own connection, so no commit waits."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Final, TypeVar, get_args

from piecework.protocol.errors import Unavailable
from piecework.protocol.events import Event, Moment
from piecework.protocol.queries import GetHistory, ListEvents, ListJobs, ListTasks
from piecework.protocol.records import JobState, TaskState
from piecework.protocol.replies import History
from piecework.store.database import StoreError
from piecework.store.log import RARE_EVENTS, job_subject, task_subject
from piecework.store.store import Store

T = TypeVar("T")

_HISTORY_PAGE_EVENTS: Final = 5000
_HISTORY_PAGE_ENTRIES: Final = 1000


class SlowReader:
    """The reading thread, and its connection, which is made at the first read."""

    def __init__(self, writer_store: Store) -> None:
        self._writer_database = writer_store.database
        self._thread = ThreadPoolExecutor(1, "piecework-reader")
        self._store: Store | None = None
        self._is_closed = False

    async def run(self, read: Callable[[Store], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._run, read)

    def _run(self, read: Callable[[Store], T]) -> T:
        if self._is_closed:
            raise Unavailable("the market's writer has stopped, and is starting again.")
        try:
            self._store = self._store or Store(self._writer_database.another())
            return read(self._store)
        except StoreError as error:
            self._disconnect()
            raise Unavailable("the market's database failed. Try again.") from error

    def _disconnect(self) -> None:
        store, self._store = self._store, None
        if store is not None and store.database is not self._writer_database:
            store.close()

    def close(self) -> None:
        self._is_closed = True
        self._thread.submit(self._disconnect)
        self._thread.shutdown()


def listed_ids(store: Store, query: ListJobs | ListTasks) -> list[int]:
    """The newest ids that match. Every index ends in state and id, so each state is one short scan."""
    is_jobs = isinstance(query, ListJobs)
    tables = (store.jobs, store.closed_jobs) if is_jobs else (store.tasks, store.closed_tasks)
    where = {name: value for name in ("worker", "kind", "creator", "queue") if (value := getattr(query, name, None))}
    before = 2**63 - 1 if query.before is None else query.before
    states = set(query.states or get_args(JobState if is_jobs else TaskState))
    with store.database.read_transaction():
        ids = {
            id
            for table in tables[: 1 + query.closed]
            for state in states
            for id in table.newest_ids({**where, "state": state}, before, query.limit)
        }
    return sorted(ids, reverse=True)[: query.limit]


def history(store: Store, query: GetHistory) -> History:
    subject, concerns = _subject(query)
    after = max(query.after, store.log.position_before(query.since_ms)) if query.since_ms else query.after
    page, size = History(moments=[]), 0
    for read, position in enumerate(store.log.positions_about(subject, after), 1):
        moment = store.log.moment(position)
        if query.until_ms is not None and moment.time_ms >= query.until_ms:
            break
        if events := [event for event in moment.events if concerns(event)]:
            page.moments.append(Moment(position, moment.time_ms, events))
            size += len(events)
        if size >= _HISTORY_PAGE_EVENTS or read >= _HISTORY_PAGE_ENTRIES:
            page.next = position
            break
    return page


def latest_events(store: Store, query: ListEvents) -> History:
    page, size = History(moments=[]), 0
    before = 2**63 - 1 if query.before is None else query.before
    for position in store.log.latest_about(f"{query.about} {query.address}", before):
        moment = store.log.moment(position)
        events = [e for e in moment.events if e.address == query.address and RARE_EVENTS.get(e.what) == query.about]
        page.moments.append(Moment(position, moment.time_ms, events[::-1]))
        size += len(events)
        if size >= query.limit:
            page.next = position
            break
    return page


def _subject(query: GetHistory) -> tuple[str, Callable[[Event], bool]]:
    if query.job is not None:
        return job_subject(query.job), lambda event: 0 < event.job == query.job
    if query.task is not None:
        return task_subject(query.task), lambda event: 0 < event.task == query.task
    return str(query.address), lambda event: event.address == query.address and event.moves_money
