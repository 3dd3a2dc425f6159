"""Loading records and attachments."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, filterfalse, groupby
from operator import attrgetter
from typing import Final, TypeVar

from piecework.engine.checkpoint import Checkpointer
from piecework.engine.requests import Request
from piecework.protocol.attachments import STORED_ROLES, Role, StoredRole
from piecework.protocol.delta import job_key, task_key
from piecework.protocol.instructions import (
    ClaimJob,
    CloseTask,
    CreateJob,
    CreateTask,
    Grant,
    Instruction,
    OnJob,
    OnTask,
    RotateKey,
)
from piecework.protocol.limits import MIB
from piecework.protocol.records import Job, Task
from piecework.rules.market import Market
from piecework.store.packed_table import PackedTable
from piecework.store.store import Attached, Store

T = TypeVar("T")
# The ids of jobs, of tasks and of tasks to be closed, and the idempotency keys of jobs and of tasks.
_Needs = tuple[list[int], list[int], list[int], list[str], list[str]]

_CACHE_BYTES: Final = 32 * MIB
_CACHE_OVERHEAD_BYTES: Final = 150

_after = attrgetter("after")


class RecordLoader:
    """Finds jobs, tasks, idempotency keys and attachments, whether they are in memory or only in the tables."""

    def __init__(self, store: Store, market: Market, unwritten: Checkpointer) -> None:
        self._store = store
        self._market = market
        self._unwritten = unwritten
        self._cache: dict[StoredRole, dict[int, bytes | None]] = {role: {} for role in STORED_ROLES}
        self._cached: deque[tuple[StoredRole, list[int], int]] = deque()
        self._cached_bytes = 0

    def jobs(self, ids: Collection[int]) -> list[Job]:
        return _in_order(ids, self._market.jobs, self._stored_jobs)

    def tasks(self, ids: Collection[int]) -> list[Task]:
        return _in_order(ids, self._market.tasks, self._stored_tasks)

    def with_closed_jobs(self, ids: Collection[int]) -> tuple[list[Job], Collection[int]]:
        """The jobs, closed or not, and the ids of those that are."""
        return _with_closed(ids, {job.id: job for job in self.jobs(ids)}, self._store.closed_jobs)

    def with_closed_tasks(self, ids: Collection[int]) -> tuple[list[Task], Collection[int]]:
        return _with_closed(ids, {task.id: task for task in self.tasks(ids)}, self._store.closed_tasks)

    def keyed(self, keys: Collection[str]) -> list[int]:
        known, stored = self._market.keys, self._stored_keys(keys)
        return [id for key in keys if (id := known.get(key) or stored.get(key))]

    def _stored_jobs(self, ids: Iterable[int]) -> dict[int, Job]:
        return _stored(self._store.jobs, ids, self._market.jobs, self._unwritten.jobs, self._market.totals.last_job)

    def _stored_tasks(self, ids: Iterable[int]) -> dict[int, Task]:
        return _stored(self._store.tasks, ids, self._market.tasks, self._unwritten.tasks, self._market.totals.last_task)

    def _stored_keys(self, keys: Iterable[str]) -> dict[str, int]:
        wanted = list(filterfalse(self._market.keys.__contains__, keys))
        return self._store.find_keys(wanted) if wanted else {}

    @contextmanager
    def preload(self, requests: list[Request], own: list[Instruction]) -> Iterator[None]:
        """Load the finished records and the idempotency keys that `requests` name, since a rule cannot read the tables.

        `own` are the node's instructions. Afterwards, those records that the commit did not change leave memory again.
        """
        market = self._market
        job_ids, task_ids, closing, job_keys, task_keys = needs = _needs(market, requests, own)
        if not any(needs):
            yield
            return
        keys = self._stored_keys([*job_keys, *task_keys])
        market.keys.update(keys)
        tasks = self._stored_tasks([*task_ids, *filter(None, map(market.keys.get, task_keys))])
        market.tasks.update(tasks)
        job_ids += [id for task in closing if task in market.tasks for id in market.tasks[task].jobs]
        jobs = self._stored_jobs([*job_ids, *filter(None, map(market.keys.get, job_keys))])
        market.jobs.update(jobs)
        yield
        for key in keys:
            if key not in self._unwritten.keys:
                del market.keys[key]
        for id in tasks:
            if id not in self._unwritten.tasks:
                del market.tasks[id]
        for id in jobs:
            if id not in self._unwritten.jobs:
                market.jobs.pop(id, None)

    def cache_attachments(self, attached: Attached) -> None:
        """Keep the newest attachments in memory, since most are read once, soon after they arrive."""
        for role, changes in attached.items():
            size = sum(map(len, filter(None, changes.values()))) + _CACHE_OVERHEAD_BYTES * len(changes)
            self._cache[role].update(changes)
            self._cached.append((role, list(changes), size))
            self._cached_bytes += size
        while self._cached_bytes > _CACHE_BYTES:
            role, ids, size = self._cached.popleft()
            self._cached_bytes -= size
            forget = self._cache[role].pop
            for id in ids:
                forget(id, None)

    def attachments(self, role: Role, ids: list[int], room: int) -> dict[int, bytes]:
        """The attachments of as many `ids` as fit in `room` bytes, and of the one that fills it."""
        cache = self._cache[role]
        missing = [id for id in ids if id not in cache]
        stored = self._store.attachments[role].read_some(missing, room) if missing else {}
        found = {}
        for id in ids:
            if attachment := cache.get(id) or stored.get(id):
                found[id] = attachment
                room -= len(attachment)
                if room <= 0:
                    break
        return found


def _in_order(ids: Collection[int], live: Mapping[int, T], load: Callable[[Iterable[int]], dict[int, T]]) -> list[T]:
    try:
        return [live[id] for id in ids]
    except KeyError:
        stored = load(ids)
        return [record for id in ids if (record := live.get(id) or stored.get(id)) is not None]


def _with_closed(ids: Collection[int], found: dict[int, T], table: PackedTable[T]) -> tuple[list[T], Collection[int]]:
    closed = table.read([id for id in ids if id not in found])
    return _in_order(ids, found, lambda _: closed), closed.keys()


def _stored(
    table: PackedTable[T], ids: Iterable[int], live: Mapping[int, T], unwritten: Collection[int], last: int
) -> dict[int, T]:
    # A record that awaits the checkpoint and is not in memory has been deleted, though the tables still have it.
    wanted = [id for id in ids if id not in live and id not in unwritten and id <= last]
    return table.read(wanted) if wanted else {}


def _needs(market: Market, requests: list[Request], own: list[Instruction]) -> _Needs:
    needs: _Needs = ([], [], [], [], [])
    jobs, tasks, closing, job_keys, task_keys = needs
    signed = [(request.message.signer, request.groups) for request in requests]
    if own:
        signed.append((market.node, [(declared, list(group)) for declared, group in groupby(own, type)]))
    # The accounts that a key may come to act for within this very entry.
    new_owners: defaultdict[str, set[str]] = defaultdict(set)
    for signer, groups in signed:
        accounts = {market.owner_of(signer), *new_owners.get(signer, ())}
        for declared, group in groups:
            if declared in (CreateJob, CreateTask):
                keys, key_of = (job_keys, job_key) if declared is CreateJob else (task_keys, task_key)
                for account in accounts:
                    keys += [key_of(one.queue, account, one.idempotency_key) for one in group if one.idempotency_key]
                if declared is CreateJob:
                    jobs += chain.from_iterable(map(_after, group))
            elif issubclass(declared, (OnJob, ClaimJob)):
                jobs += [order.job for order in group if order.job is not None]
            elif issubclass(declared, OnTask):
                tasks += [order.task for order in group]
                closing += [order.task for order in group if declared is CloseTask]
            elif declared in (Grant, RotateKey):
                for order in group:
                    new_owners[order.key] |= accounts if declared is Grant else {getattr(market.genesis, order.role)}
    return needs
